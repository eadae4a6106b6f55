{{- if and (gt (int .Values.replicas) 1) (not .Values.leaderElection.enabled) }}
{{- fail "leaderElection.enabled=false needs replicas=1" }}
{{- end }}

{{- define "registration-approver.args" }}
- --enabled-registration-drivers={{ join "," .Values.drivers }}
- --rejoin={{ .Values.rejoin }}
- --gc-resource-list={{ join "," .Values.gcResources }}
{{- $users := .Values.autoApprove.users | default list }}
{{- if .Values.autoApprove.bootstrapAccount }}
{{- $users = append $users (printf "system:serviceaccount:%s:registration-bootstrap" .Release.Namespace) }}
{{- end }}
{{- with $users }}
- {{ print "--auto-approved-csr-users=" (join "," .) | quote }}
{{- end }}
{{- if has "token" .Values.drivers }}
- --token-namespace={{ .Values.token.namespace }}
- --token-max-seconds={{ int .Values.token.maxSeconds }}
{{- end }}
{{- if not .Values.leaderElection.enabled }}
- --disable-leader-election
{{- end }}
{{- end }}

{{- $args := include "registration-approver.args" . | fromYamlArray -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kubetrust.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.leaderElection.enabled }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "kubetrust.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kubetrust.labels" (list . .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kubetrust.pod" . | nindent 6 }}
      {{- include "kubetrust.spread" . | nindent 6 }}
      containers:
        - {{ include "kubetrust.container" (list . $args) | indent 10 | trim }}
          {{- with .Values.extraVolumeMounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with .Values.extraVolumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
