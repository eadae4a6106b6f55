{{/* Both blocks of values may be absent, as after `helm upgrade --reuse-values`. That signer is then off. */}}

{{- define "cert-controller.agentUser" -}}
system:serviceaccount:{{ .Values.podSigner.agent.namespace }}:{{ .Values.podSigner.agent.serviceAccount }}
{{- end }}

{{- define "cert-controller.signerArgs" }}
{{- if (.Values.podSigner).enabled }}
- --enable-pod-signer=true
- --pod-signer-domains={{ join "," .Values.podSigner.domains }}
- --pod-agent-user={{ include "cert-controller.agentUser" . }}
{{- else }}
- --enable-pod-signer=false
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

{{/* Takes (list APPROVES DOMAINS VERBS): what answering CertificateSigningRequests needs. */}}
{{- define "cert-controller.csrRules" }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/status{{ if first . }}, certificatesigningrequests/approval{{ end }}]
  verbs: [patch]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames:
    {{- range index . 1 }}
    - {{ . }}/*
    {{- end }}
  verbs: [{{ if first . }}approve, {{ end }}{{ last . }}]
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
{{- include "cert-controller.csrRules" (list true .Values.podSigner.domains "sign, attest") }}
{{- end }}
{{- with (.Values.csrSigner).signers }}
{{- $domains := list }}
{{- range . }}{{ $domains = append $domains (splitList "/" . | first) }}{{ end }}
{{- include "cert-controller.csrRules" (list (eq $.Values.csrSigner.approve "enforce") (uniq $domains) "sign") }}
{{- if ne $.Values.csrSigner.approve "off" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- end }}
{{- end }}
