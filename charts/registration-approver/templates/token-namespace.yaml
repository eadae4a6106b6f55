{{- /* Kept at uninstall: deleting it would void the token of every cluster. */}}
{{- if has "token" .Values.drivers }}
{{- $namespace := .Values.token.namespace }}
{{- if or (has $namespace (list .Release.Namespace "default")) (hasPrefix "kube-" $namespace) }}
{{- fail "token.namespace must be one that nothing else uses: a cluster gets tokens for the account of its name there" }}
{{- end -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
  annotations:
    {{- include "kubetrust.keep" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "kubetrust.name" . }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "kubetrust.name" . }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "kubetrust.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubetrust.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
