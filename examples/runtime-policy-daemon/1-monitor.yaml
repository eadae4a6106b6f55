# The first step: block nothing, and learn what the shop's pods talk to.
#   kubectl -n shop get reports -o yaml
apiVersion: v1
kind: Namespace
metadata:
  name: shop
---
apiVersion: runtime.nirmata.io/v1alpha1
kind: RuntimePolicy
metadata:
  name: shop-survey
spec:
  mode: monitor
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: shop}
  behaviors:
    - network:
        deny: {values: ["*"]}
    # Reports each name that is looked up outside the cluster.
    - dns:
        allow: {values: ["*.cluster.local"]}
  monitorFilter:
    expressions:
      - name: not-the-load-tests
        expression: event.pod.serviceAccount != "load-test"
