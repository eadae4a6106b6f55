# Everything that serves workloads without a Certificate of their own, or without reloading.
webhook:
  enabled: true
ingress:
  enabled: true
restart:
  enabled: true
