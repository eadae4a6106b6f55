{{- define "kubetrust.serviceAccount" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubetrust.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ "Role"|"ClusterRole" RULES), and grants the rules to the program's account. */}}
{{- define "kubetrust.grant" -}}
{{- $ := first . }}
{{- $kind := index . 1 }}
{{- $metadata := include "kubetrust.metadata" $ | fromYaml }}
{{- if eq $kind "ClusterRole" }}
{{- $metadata = dict "name" (include "kubetrust.clusterName" $) "labels" $metadata.labels }}
{{- end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- last . | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubetrust.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}

{{/* Takes (list $ "view"|"edit" RULES). Kubernetes passes view on to edit, and edit on to admin. */}}
{{- define "kubetrust.userRole" -}}
{{- $ := first . }}
{{- $role := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kubetrust.clusterName" $ }}-{{ $role }}
  labels:
    {{- $aggregate := dict (printf "rbac.authorization.k8s.io/aggregate-to-%s" $role) "true" }}
    {{- include "kubetrust.labels" (list $ (ternary $aggregate dict $.Values.rbac.aggregate)) | nindent 4 }}
rules:
  {{- last . | trim | nindent 2 }}
{{- end }}
