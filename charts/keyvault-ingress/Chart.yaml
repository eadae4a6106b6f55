apiVersion: v2
name: keyvault-ingress
description: Serves Azure Key Vault certificates to Ingresses and Gateways as TLS Secrets
type: application
# Both are the crate's version, and the image's tag.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.32.0-0"
annotations:
  # Names the objects. The chart's own name changes under a parent chart's alias.
  kubetrust.io/program: keyvault-ingress
dependencies:
  # charts/library is a link, so a fresh clone needs no `helm dependency build`.
  - name: library
    version: 0.1.0
