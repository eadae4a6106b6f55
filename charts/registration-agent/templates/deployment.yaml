{{- if and (gt (int .Values.replicas) 1) (not .Values.leaderElection.enabled) }}
{{- fail "leaderElection.enabled=false needs replicas=1" }}
{{- end }}
{{- if not .Values.clusterName }}
{{- fail "clusterName is required: pass --set clusterName=NAME, this cluster's name on the hub" }}
{{- end }}
{{- if and .Values.bootstrapKubeconfig .Values.bootstrap.existingSecret }}
{{- fail "set either bootstrapKubeconfig or bootstrap.existingSecret; other hubs go in bootstrap.moreSecrets" }}
{{- else if not (or .Values.bootstrapKubeconfig .Values.bootstrap.existingSecret) }}
{{- fail "pass --set-file bootstrapKubeconfig=FILE or --set bootstrap.existingSecret=NAME; on the hub, `registration-approver bootstrap-kubeconfig` prints that file" }}
{{- end }}

{{- define "registration-agent.args" }}
- --spoke-cluster-name={{ .Values.clusterName }}
- --registration-auth={{ .Values.driver }}
{{- if eq .Values.driver "token" }}
- --token-namespace={{ .Values.token.namespace }}
{{- end }}
- --client-cert-expiration-seconds={{ int .Values.lifetimeSeconds }}
- --hub-connection-timeout-seconds={{ int .Values.bootstrap.timeoutSeconds }}
- --max-custom-cluster-claims={{ int .Values.claims.maxCustom }}
{{- with .Values.claims.reservedSuffixes }}
- {{ print "--reserved-cluster-claim-suffixes=" (join "," .) | quote }}
{{- end }}
{{- with .Values.externalServerURLs }}
- {{ print "--spoke-external-server-urls=" (join "," .) | quote }}
{{- end }}
{{- range $key, $value := .Values.clusterLabels }}
- {{ printf "--cluster-labels=%s=%s" $key $value | quote }}
{{- end }}
{{- range $key, $value := .Values.clusterAnnotations }}
- {{ printf "--cluster-annotations=%s=%s" $key $value | quote }}
{{- end }}
{{- if not .Values.leaderElection.enabled }}
- --disable-leader-election
{{- end }}
{{- end }}

{{- $args := include "registration-agent.args" . | fromYamlArray }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- /* Whole folders, so that a change reaches the running agent. By name, since a CA's path can be in the hub Secret. */}}
{{- $first := .Values.bootstrap.existingSecret | default "bootstrap-hub-kubeconfig" }}
{{- range $at, $secret := prepend (.Values.bootstrap.moreSecrets | default list) $first | uniq }}
{{- $name := printf "bootstrap-%d" $at }}
{{- $folder := print "/etc/kubetrust/bootstrap/" $secret }}
{{- $args = append $args (printf "--bootstrap-kubeconfig=%s/kubeconfig" $folder) }}
{{- $volumes = append $volumes (dict "name" $name "secret" (dict "secretName" $secret)) }}
{{- $mounts = append $mounts (dict "name" $name "mountPath" $folder "readOnly" true) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kubetrust.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- /* The leader is unready until the hub lets it in, so a rollout must not wait for that. */}}
  strategy:
    {{- if gt (int .Values.replicas) 1 }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 1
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
          volumeMounts:
            {{- toYaml $mounts | nindent 12 }}
      volumes:
        {{- toYaml $volumes | nindent 8 }}
