{{- define "runtime-policy-daemon.clusterRules" }}
- apiGroups: [runtime.nirmata.io]
  resources: [runtimepolicies]
  verbs: [list, watch]
- apiGroups: [runtime.nirmata.io]
  resources: [runtimepolicies/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods, namespaces, services]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- if .Values.reports.enabled }}
- apiGroups: [openreports.io]
  resources: [reports]
  verbs: [create, get, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- end }}
{{- if .Values.events.enabled }}
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
{{- end }}
{{- range .Values.extraReadRules }}
- {{ merge (dict "verbs" (list "get" "list")) . | toJson }}
{{- end }}
{{- end }}

{{- /* The admission policy narrows the writes to two Leases. */}}
{{- define "runtime-policy-daemon.ownRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, get, list, watch, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [runtime-policy-daemon]
  verbs: [update]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [list, watch]
{{- end -}}

{{ include "kubetrust.serviceAccount" . }}
---
{{ include "kubetrust.grant" (list . "ClusterRole" (include "runtime-policy-daemon.clusterRules" .)) }}
---
{{ include "kubetrust.grant" (list . "Role" (include "runtime-policy-daemon.ownRules" .)) }}
