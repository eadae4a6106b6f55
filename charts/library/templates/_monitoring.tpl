{{/* Headless and with unready pods, since every replica is scraped and an unready one most needs to be. */}}
{{- define "kubetrust.metricsService" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "kubetrust.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kubetrust.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics, protocol: TCP}
{{- end }}

{{- define "kubetrust.serviceMonitor" -}}
{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kubetrust.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kubetrust.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # Keeps an object's own namespace label, which the pod's would otherwise replace.
      honorLabels: true
{{- end }}
{{- end }}

{{/* Takes (list $ RULES). */}}
{{- define "kubetrust.prometheusRule" -}}
{{- $ := first . }}
{{- if $.Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kubetrust.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list $ $.Values.prometheusRule.labels) | nindent 4 }}
spec:
  groups:
    - name: {{ include "kubetrust.clusterName" $ }}
      rules:
        {{- $docs := $.Values.prometheusRule.docsUrl | default "docs" | trimSuffix "/" }}
        {{- last . | replace "runbook_url: docs/" (printf "runbook_url: %s/" $docs) | trim | nindent 8 }}
{{- end }}
{{- end }}
