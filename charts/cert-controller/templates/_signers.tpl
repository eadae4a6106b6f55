{{/* Both blocks of values may be absent, as after `helm upgrade --reuse-values`. That signer is then off. */}}

{{- define "cert-controller.agentUser" -}}
system:serviceaccount:{{ .Values.podSigner.agent.namespace }}:{{ .Values.podSigner.agent.serviceAccount }}
{{- end }}

{{- define "cert-controller.signerArgs" }}
{{- if (.Values.podSigner).enabled }}
- --enable-pod-signer=true
- --pod-signer-domains={{ join "," .Values.podSigner.domains }}
{{- else }}
- --enable-pod-signer=false
{{- end }}
{{- if .Values.podSigner }}
- --pod-agent-user={{ include "cert-controller.agentUser" . }}
{{- end }}
{{- with (.Values.csrSigner).signers }}
{{- if and ($.Values.podSigner).enabled (ne $.Values.csrSigner.approve "enforce") }}
{{- fail "csrSigner.approve must be enforce while podSigner.enabled is true, or any node could get any pod's identity" }}
{{- end }}
- --csr-signers={{ join "," . }}
- --approve={{ $.Values.csrSigner.approve }}
- {{ print "--approve-allowed-names=" (join "," $.Values.csrSigner.allowedNames) | quote }}
{{- end }}
{{- end }}

{{/* Takes a dict of approves, domains and verbs: what answering CertificateSigningRequests needs. */}}
{{- define "cert-controller.csrRules" }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [get, list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/status{{ if .approves }}, certificatesigningrequests/approval{{ end }}]
  verbs: [patch]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames:
    {{- range .domains }}
    - {{ . }}/*
    {{- end }}
  verbs: [{{ if .approves }}approve, {{ end }}{{ .verbs }}]
{{- end }}

{{- define "cert-controller.signerRules" }}
{{- if (.Values.podSigner).enabled }}
- apiGroups: [""]
  resources: [pods, serviceaccounts]
  verbs: [get]
- apiGroups: [certificates.k8s.io]
  resources: [podcertificaterequests]
  verbs: [get, list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [podcertificaterequests/status]
  verbs: [patch]
- apiGroups: [certificates.k8s.io]
  resources: [clustertrustbundles]
  verbs: [list, watch, create, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [kubetrust-pod-certificates]
  verbs: [list, watch]
{{- include "cert-controller.csrRules" (dict "approves" true "domains" .Values.podSigner.domains "verbs" "sign, attest") }}
{{- end }}
{{- with (.Values.csrSigner).signers }}
{{- $domains := list }}
{{- range . }}{{ $domains = append $domains (splitList "/" . | first) }}{{ end }}
{{- include "cert-controller.csrRules" (dict "approves" (eq $.Values.csrSigner.approve "enforce") "domains" (uniq $domains) "verbs" "sign") }}
{{- if ne $.Values.csrSigner.approve "off" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- end }}
{{- end }}
