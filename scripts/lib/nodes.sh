# shellcheck shell=bash
# What real nodes need besides Kubernetes itself.

# Only what is missing is asked for: Debian's containerd would replace the one that Docker brings.
need_node_packages() {
  local missing
  missing=$(missing_node_packages)
  [ -z "$missing" ] || { system_install "$missing" "$missing" && [ -z "$(missing_node_packages)" ]; } ||
    die "Set-up could not install what nodes need: apt-get install $missing (or your system's equivalent)"
}

missing_node_packages() {
  local PATH=$PATH:/usr/sbin:/sbin pair packages=()
  for pair in containerd:containerd runc:runc dnsmasq:dnsmasq-base ip:iproute2 iptables:iptables \
    buildah:buildah strip:binutils; do
    have "${pair%:*}" || packages+=("${pair#*:}")
  done
  [ -x "${CLUSTER_CNI_DIR:-/usr/lib/cni}/bridge" ] || packages+=(containernetworking-plugins)
  [ -s /etc/ssl/certs/ca-certificates.crt ] || packages+=(ca-certificates)
  # It becomes an image by itself, so it must need no library.
  { have busybox && ! ldd "$(command -v busybox)" >/dev/null 2>&1; } || packages+=(busybox-static)
  echo "${packages[*]:-}"
}
