{{/* What the program is given: flags, variables and files. Each volume is mounted at /etc/kubetrust/NAME. */}}

{{- define "keyvault-ingress.args" }}
- --mode={{ .Values.mode }}
- --tenant-id={{ .Values.tenantId }}
- {{ print "--cloud=" .Values.cloud | quote }}
{{- with .Values.vaultDnsSuffix }}
- --vault-dns-suffix={{ . }}
{{- end }}
{{- range .Values.ingressClasses }}
- --ingress-class={{ . }}
{{- end }}
{{- if .Values.gateways.enabled }}
- --enable-gateway-tls
{{- range .Values.gateways.classes }}
- --gateway-class={{ . }}
{{- end }}
{{- end }}
{{- with .Values.sharedIdentity.clientId }}
- {{ print "--msi=" . | quote }}
{{- end }}
{{- $files := include "keyvault-ingress.files" . | fromYaml }}
{{- if hasKey $files "grants.yaml" }}
- --grants=/etc/kubetrust/config/grants.yaml
{{- end }}
{{- if hasKey $files "ca.crt" }}
- --azure-ca-file=/etc/kubetrust/config/ca.crt
{{- end }}
{{- if eq .Values.mode "csi" }}
{{- with .Values.csi.placeholder }}
- {{ print "--registry=" (trimSuffix "/" .registry) | quote }}
{{- with .image }}
- {{ print "--placeholder-image=" . | quote }}
{{- end }}
- --placeholder-scheduling={{ .scheduling }}
{{- end }}
{{- if not .Values.csi.watchSecrets }}
- --watch-secrets=false
{{- end }}
{{- else }}
- --poll-interval={{ .Values.direct.pollInterval }}
- {{ print "--token-audience=" .Values.direct.tokenAudience | quote }}
{{- with .Values.direct.authorityHost }}
- --authority-host={{ . }}
{{- end }}
{{- end }}
{{- if not .Values.leaderElection.enabled }}
- --disable-leader-election
{{- end }}
{{- end }}

{{- define "keyvault-ingress.env" }}
{{- if eq .Values.mode "direct" }}
{{- if .Values.sharedIdentity.clientId }}
- {name: AZURE_FEDERATED_TOKEN_FILE, value: /etc/kubetrust/shared-identity/token}
{{- end }}
{{- with .Values.direct.proxy.url }}
- {name: HTTPS_PROXY, value: {{ quote . }}}
{{- end }}
{{- with .Values.direct.proxy.except }}
- {name: NO_PROXY, value: {{ join "," . | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{/* The ConfigMap's data. An empty list of grants is a file too, so that a first grant needs no restart. */}}
{{- define "keyvault-ingress.files" }}
{{- if kindIs "slice" .Values.sharedIdentity.grants }}
grants.yaml: {{ toYaml .Values.sharedIdentity.grants | quote }}
{{- end }}
{{- if and (eq .Values.mode "direct") .Values.direct.extraCA }}
ca.crt: {{ quote .Values.direct.extraCA }}
{{- end }}
{{- end }}

{{- define "keyvault-ingress.volumes" }}
{{- if include "keyvault-ingress.files" . }}
- name: config
  configMap:
    name: {{ include "kubetrust.name" . }}
{{- end }}
{{- if and (eq .Values.mode "direct") .Values.sharedIdentity.clientId }}
- name: shared-identity
  projected:
    sources:
      - serviceAccountToken:
          path: token
          audience: {{ quote .Values.direct.tokenAudience }}
          expirationSeconds: 3600
{{- end }}
{{- end }}
