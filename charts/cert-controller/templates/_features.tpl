{{/* Each block of values may be absent, as after `helm upgrade --reuse-values`. Its feature is then off. */}}

{{/* The Secrets that hold a CA of the user's, as a list of volume, secret, path and flag. */}}
{{- define "cert-controller.caSecrets" }}
{{- $ca := .Values.ca | default dict }}
{{- if and $ca.existingSecret ($ca.config).secretName }}
{{- fail "set only one of ca.existingSecret and ca.config.secretName" }}
{{- end }}
{{- if and ($ca.hsm).secretName (not (or ($ca.config).secretName $ca.existingSecret)) }}
{{- fail "ca.hsm.secretName needs ca.config.secretName or ca.existingSecret; the embedded CA cannot use an HSM" }}
{{- end }}
{{- with $ca.existingSecret }}
- {volume: kubetrust-ca, secret: {{ quote . }}, path: /etc/kubetrust-ca, flag: --ca-dir=/etc/kubetrust-ca}
{{- end }}
{{- with ($ca.config).secretName }}
- volume: kubetrust-ca
  secret: {{ quote . }}
  path: /etc/kubetrust-ca
  flag: --ca-cfg=/etc/kubetrust-ca/{{ $ca.config.key | default "ca-config.yaml" }}
{{- end }}
{{- with ($ca.hsm).secretName }}
- volume: kubetrust-hsm
  secret: {{ quote . }}
  path: /etc/kubetrust-hsm
  flag: --hsm-cfg=/etc/kubetrust-hsm/{{ $ca.hsm.key | default "hsm.yaml" }}
{{- end }}
{{- end }}

{{/* Only what differs from the program's defaults, so that the default values also fit an earlier image. */}}
{{- define "cert-controller.featureArgs" }}
{{- $overlap := (.Values.ca).overlap | default "1h" }}
{{- if ne $overlap "1h" }}
- --ca-overlap={{ $overlap }}
{{- end }}
{{- $rate := (.Values.ca).rotationRate | default 50 | int }}
{{- if ne $rate 50 }}
- --ca-rotation-rate={{ $rate }}
{{- end }}
{{- if (.Values.ingress).enabled }}
- --enable-ingress
{{- end }}
{{- if (.Values.restart).enabled }}
- --enable-restart
{{- end }}
{{- end }}

{{- define "cert-controller.featureRules" }}
{{- if (.Values.ingress).enabled }}
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list, watch]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [list, watch]
- apiGroups: [kubeca.effectivesecurity]
  resources: [certificates]
  verbs: [create, patch, delete]
{{- end }}
{{- if (.Values.restart).enabled }}
- apiGroups: [apps]
  resources: [deployments, statefulsets, daemonsets]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- end }}
