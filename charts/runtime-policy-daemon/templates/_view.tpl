{{/* Not empty if the role view is to read Reports. An upgrade with --reuse-values has no .Values.rbac. */}}
{{- define "runtime-policy-daemon.aggregates" -}}
{{- if and .Values.reports.enabled (dig "aggregate" true (.Values.rbac | default dict)) }}true{{ end }}
{{- end }}

{{/*
The name of the ClusterRole for viewers, if it must not be aggregated yet. Version 0.2.0 put command lines in Reports.
So where Reports exist that view could not read so far, the daemon aggregates the role once it has removed those.
*/}}
{{- define "runtime-policy-daemon.pendingViewRole" -}}
{{- if and (include "runtime-policy-daemon.aggregates" .) (.Capabilities.APIVersions.Has "openreports.io/v1alpha1") }}
{{- $name := printf "%s-view" (include "kubetrust.clusterName" .) }}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" $name }}
{{- if not (dig "metadata" "labels" "rbac.authorization.k8s.io/aggregate-to-view" "" $role) }}{{ $name }}{{ end }}
{{- end }}
{{- end }}
