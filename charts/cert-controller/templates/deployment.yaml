{{- if and (gt (int .Values.replicas) 1) (not .Values.leaderElection.enabled) }}
{{- fail "leaderElection.enabled=false needs replicas=1" }}
{{- end }}
{{- $args := list (print "--cluster-domain=" .Values.clusterDomain) (print "--enable-leader-election=" .Values.leaderElection.enabled) }}
{{- range list "signerArgs" "webhookArgs" "featureArgs" }}
{{- $args = concat $args (include (print "cert-controller." .) $ | fromYamlArray) }}
{{- end }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- if .Values.defaultIssuer.enabled }}
{{- $args = append $args "--default-issuer=/etc/kubetrust/default-issuer.yaml" }}
{{- /* The file is read at start, so a change must roll the pods. */}}
{{- $_ := set $annotations "kubetrust.io/default-issuer-checksum" (include "cert-controller.defaultIssuer" . | sha256sum) }}
{{- $volumes = append $volumes (dict "name" "default-issuer" "configMap" (dict "name" (include "kubetrust.name" .))) }}
{{- $mounts = append $mounts (dict "name" "default-issuer" "mountPath" "/etc/kubetrust" "readOnly" true) }}
{{- end }}
{{- /* These files are followed while the program runs, so they have no checksum and no subPath. */}}
{{- range include "cert-controller.caSecrets" . | fromYamlArray }}
{{- $args = append $args .flag }}
{{- $volumes = append $volumes (dict "name" .volume "secret" (dict "secretName" .secret)) }}
{{- $mounts = append $mounts (dict "name" .volume "mountPath" .path "readOnly" true) }}
{{- end }}
{{- $container := include "kubetrust.container" (list . $args) | fromYaml }}
{{- $_ := set $container "ports" (concat $container.ports (include "cert-controller.webhookPorts" . | fromYamlArray)) }}
{{- $container = merge $container (include "cert-controller.webhookLifecycle" . | fromYaml) -}}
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
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kubetrust.pod" . | nindent 6 }}
      {{- include "kubetrust.spread" . | nindent 6 }}
      {{- with .Values.initContainers }}
      initContainers:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - {{ toYaml $container | indent 10 | trim }}
          {{- with $mounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with $volumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
