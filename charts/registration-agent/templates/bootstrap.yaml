{{- with .Values.bootstrapKubeconfig }}
{{- if not (regexMatch "[:\\n]" .) }}
{{- fail "bootstrapKubeconfig takes the file's content, not its name: use --set-file" }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  name: bootstrap-hub-kubeconfig
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list $ dict) | nindent 4 }}
type: Opaque
data:
  kubeconfig: {{ b64enc . | quote }}
{{- end }}
