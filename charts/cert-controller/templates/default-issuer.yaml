{{- /* The controller applies it: Helm cannot create an object along with its CRD, and would delete it at uninstall. */}}
{{- define "cert-controller.defaultIssuer" -}}
{{- $spec := deepCopy .Values.defaultIssuer.spec }}
{{- if and $spec.profiles $spec.defaultProfile (not (has $spec.defaultProfile $spec.profiles)) }}
{{- fail "defaultIssuer.spec.defaultProfile must be one of defaultIssuer.spec.profiles" }}
{{- end }}
{{- $domain := dig "spiffe" "trustDomain" "" $spec }}
{{- with dig "policy" "allowedURIs" list $spec }}
{{- $rules := list }}
{{- range . }}
{{- if and (contains "${TRUST_DOMAIN}" .) (not $domain) }}
{{- fail "defaultIssuer.spec.policy.allowedURIs uses ${TRUST_DOMAIN}, so set defaultIssuer.spec.spiffe.trustDomain" }}
{{- end }}
{{- $rules = append $rules (replace "${TRUST_DOMAIN}" (regexQuoteMeta $domain) .) }}
{{- end }}
{{- $_ := set $spec.policy "allowedURIs" $rules }}
{{- end -}}
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: ClusterIssuer
metadata:
  name: {{ .Values.defaultIssuer.name | quote }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}

{{- if .Values.defaultIssuer.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kubetrust.metadata" . | nindent 2 }}
data:
  default-issuer.yaml: |
    {{- include "cert-controller.defaultIssuer" . | nindent 4 }}
{{- end }}
