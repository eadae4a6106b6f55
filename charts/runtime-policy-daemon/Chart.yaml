apiVersion: v2
name: runtime-policy-daemon
description: Limits in the kernel what pods open, execute and talk to
type: application
# Both are the crate's version, and the image's tag.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.32.0-0"
annotations:
  # Names the objects. The chart's own name changes under a parent chart's alias.
  kubetrust.io/program: runtime-policy-daemon
dependencies:
  # charts/library is a link, so a fresh clone needs no `helm dependency build`.
  - name: library
    version: 0.1.0
