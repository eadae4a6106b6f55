# Checkout may reach three places, by TLS and DNS only. Its replies to callers and to the kubelet's probes still pass.
apiVersion: runtime.nirmata.io/v1alpha1
kind: RuntimePolicy
metadata:
  name: checkout-egress
spec:
  mode: enforce
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: shop}
  podSelector:
    matchLabels: {app: checkout}
  behaviors:
    - network:
        deny: {values: ["*"]}
        allow:
          values:
            - kube-dns.kube-system.svc.cluster.local:53
            - ledger.shop.svc.cluster.local
            # Whatever addresses DNS gives the pod for this name.
            - payments.example.com:443
    - protocol:
        deny: {values: ["*"]}
        allow: {values: [tls, dns]}
