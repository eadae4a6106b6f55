{{- define "registration-agent.clusterRules" }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [cluster.open-cluster-management.io]
  resources: [clusterclaims]
  verbs: [list, watch]
- nonResourceURLs: [/livez, /healthz, /version]
  verbs: [get]
{{- end }}

{{- define "registration-agent.ownRules" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [hub-kubeconfig-secret]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [hub-kubeconfig-secret-pending]
  verbs: [get, patch, delete]
{{- if .Values.leaderElection.enabled }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [registration-agent-hub-kubeconfig-secret]
  verbs: [get, update]
{{- end }}
{{- end -}}

{{ include "kubetrust.serviceAccount" . }}
---
{{ include "kubetrust.grant" (list . "ClusterRole" (include "registration-agent.clusterRules" .)) }}
---
{{ include "kubetrust.grant" (list . "Role" (include "registration-agent.ownRules" .)) }}
