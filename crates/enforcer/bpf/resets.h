// Asks user space to reset a TCP connection that the rules block. A program can only drop its packets, which would leave
// both ends waiting for a quarter of an hour.
#pragma once

#include "flow.h"

// From `own_port` on, this is the kernel's `inet_diag_sockid`.
struct reset {
	__u64 pod;
	__u64 family;
	__be16 own_port, peer_port;
	__be32 own_address[4], peer_address[4];
	__u32 interface;
	__u64 cookie;
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 18);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
} resets SEC(".maps");

// A request that is lost is made again when TCP next tries to send.
static __noinline int request_reset(struct __sk_buff *skb, const struct bpf_sock *socket, struct flow *flow, __u64 pod)
{
	__u32 now = seconds_since_boot();
	if (flow->reset_requested == now)
		return 0;
	flow->reset_requested = now;
	struct reset reset = { pod, socket->family, bpf_htons(socket->src_port), socket->dst_port };
	if (reset.family == FAMILY_IPV4) {
		reset.own_address[0] = socket->src_ip4;
		reset.peer_address[0] = socket->dst_ip4;
	} else {
		READ_FOUR_WORDS(reset.own_address, socket->src_ip6);
		READ_FOUR_WORDS(reset.peer_address, socket->dst_ip6);
	}
	reset.interface = socket->bound_dev_if;
	reset.cookie = bpf_get_socket_cookie(skb);
	return bpf_ringbuf_output(&resets, &reset, sizeof(reset), 0);
}
