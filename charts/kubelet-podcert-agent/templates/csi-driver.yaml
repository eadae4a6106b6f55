apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: podcert.kubetrust.io
  labels:
    {{- /* OpenShift admits an inline volume to a restricted pod only with this label on its driver. */}}
    {{- include "kubetrust.labels" (list . (dict "security.openshift.io/csi-ephemeral-volume-profile" "restricted")) | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  volumeLifecycleModes: [Ephemeral]
  # The agent applies fsGroup itself, to every set of files.
  fsGroupPolicy: None
