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
  verbs: [create, get, list, patch, delete]
- apiGroups: [""]
  resources: [pods, namespaces]
  verbs: [get]
- apiGroups: [apps]
  resources: [daemonsets, deployments, replicasets, statefulsets]
  verbs: [get]
- apiGroups: [batch]
  resources: [cronjobs, jobs]
  verbs: [get]
{{- end }}
{{- with include "runtime-policy-daemon.pendingViewRole" . }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [{{ . }}]
  verbs: [get, patch]
- apiGroups: [openreports.io]
  resources: [reports]
  verbs: [watch]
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

{{- define "runtime-policy-daemon.viewRules" }}
- apiGroups: [openreports.io]
  resources: [reports]
  verbs: [get, list, watch]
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

{{- $account := include "kubetrust.serviceAccount" . }}
{{- $cluster := include "kubetrust.grant" (list . "ClusterRole" (include "runtime-policy-daemon.clusterRules" .)) }}
{{- $own := include "kubetrust.grant" (list . "Role" (include "runtime-policy-daemon.ownRules" .)) }}
{{- /* Argo CD deletes an earlier wave later, so the daemons can still write that they have been removed. */}}
{{- range join "\n---\n" (list $account $cluster $own) | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "annotations" (merge ($object.metadata.annotations | default dict) (dict "argocd.argoproj.io/sync-wave" "-1")) }}
---
{{ toYaml $object }}
{{- end }}
{{- if include "runtime-policy-daemon.aggregates" . }}
---
{{- $rbac := dict "aggregate" (empty (include "runtime-policy-daemon.pendingViewRole" .)) }}
{{- $context := dict "Chart" .Chart "Release" .Release "Values" (dict "commonLabels" .Values.commonLabels "rbac" $rbac) }}
{{ include "kubetrust.userRole" (list $context "view" (include "runtime-policy-daemon.viewRules" .)) }}
{{- end }}
