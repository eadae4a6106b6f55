apiVersion: v2
name: cert-controller
description: A private CA that issues and renews certificates in Kubernetes
type: application
# Both are the crate's version, and the image's tag.
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.32.0-0"
annotations:
  # Names the objects. The chart's own name changes under a parent chart's alias.
  kubetrust.io/program: cert-controller
dependencies:
  # charts/library is a link, so a fresh clone needs no `helm dependency build`.
  - name: library
    version: 0.1.0
