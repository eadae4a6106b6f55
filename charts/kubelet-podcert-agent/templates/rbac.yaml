{{- define "kubelet-podcert-agent.rules" }}
- apiGroups: [""]
  resources: [pods, services]
  verbs: [list, watch]
{{- /* By name in any namespace, so that this chart installs nothing in cert-controller's. */}}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [kubetrust-trust-bundles]
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- if ne .Values.api "csr" }}
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [get]
- apiGroups: [certificates.k8s.io]
  resources: [podcertificaterequests]
  verbs: [create, list, watch]
{{- end }}
{{- if ne .Values.api "pcr" }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, list, watch]
{{- end }}
{{- end -}}

{{ include "kubetrust.serviceAccount" . }}
---
{{ include "kubetrust.grant" (list . "ClusterRole" (include "kubelet-podcert-agent.rules" .)) }}
