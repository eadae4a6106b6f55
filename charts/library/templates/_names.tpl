{{/* A program runs once in a cluster and has a namespace of its own, so names do not depend on the release's. */}}
{{- define "kubetrust.name" -}}
{{ index .Chart.Annotations "kubetrust.io/program" }}
{{- end }}

{{- define "kubetrust.clusterName" -}}
kubetrust-{{ include "kubetrust.name" . }}
{{- end }}

{{- define "kubetrust.selectorLabels" -}}
app.kubernetes.io/name: {{ include "kubetrust.name" . }}
app.kubernetes.io/part-of: kubetrust
{{- end }}

{{/* Takes (list $ EXTRA). Our own labels win, so that no value can break a selector. */}}
{{- define "kubetrust.labels" -}}
{{- $ := first . }}
{{- $ours := include "kubetrust.selectorLabels" $ | fromYaml }}
{{- $_ := set $ours "app.kubernetes.io/instance" $.Release.Name }}
{{- $_ = set $ours "app.kubernetes.io/version" $.Chart.AppVersion }}
{{- $_ = set $ours "app.kubernetes.io/managed-by" $.Release.Service }}
{{- merge $ours (last . | default dict) ($.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* The metadata of the program's own object of some namespaced kind. */}}
{{- define "kubetrust.metadata" -}}
name: {{ include "kubetrust.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kubetrust.labels" (list . dict) | nindent 2 }}
{{- end }}

{{/* The annotations of an object that stays at uninstall. */}}
{{- define "kubetrust.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{- end }}

{{- define "kubetrust.image" -}}
{{- with .Values.image -}}
{{ .registry | trimSuffix "/" }}/{{ .name }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}
