{{- /* The controller applies it: Helm cannot create an object along with its CRD, and would delete it at uninstall. */}}
{{- define "cert-controller.defaultIssuer" -}}
{{- $spec := deepCopy .Values.defaultIssuer.spec }}
{{- if and $spec.profiles $spec.defaultProfile (not (has $spec.defaultProfile $spec.profiles)) }}
{{- fail "defaultIssuer.spec.defaultProfile must be one of defaultIssuer.spec.profiles" }}
{{- end }}
{{- $domain := dig "spiffe" "trustDomain" "" $spec }}
{{- $policy := $spec.policy | default dict }}
{{- /* Helm replaces a list as a whole, so the patterns of values.yaml are added back. An empty list stays empty. */}}
{{- if dig "keepDefaultPatterns" true .Values.defaultIssuer }}
{{- $hosts := list `^(([a-z0-9-]+|\*)\.)?[a-z0-9-]+\.${NAMESPACE}\.svc(\.${CLUSTER_DOMAIN})?$` `^[a-f0-9-]+\.${NAMESPACE}\.pod\.${CLUSTER_DOMAIN}$` }}
{{- $defaults := dict "allowedDNSNames" $hosts "allowedCommonNames" (append $hosts `^[A-Za-z0-9._-]+@${NAMESPACE}$`) }}
{{- /* A list that holds each pod to its own account would be undone by the pattern for all accounts. */}}
{{- if and $domain (not (contains "${SERVICE_ACCOUNT}" (join " " ($policy.allowedURIs | default list)))) }}
{{- $_ := set $defaults "allowedURIs" (list `^spiffe://${TRUST_DOMAIN}/ns/${NAMESPACE}/sa/[a-z0-9][a-z0-9.-]*$`) }}
{{- end }}
{{- range $field, $patterns := $defaults }}
{{- with get $policy $field }}
{{- $_ := set $policy $field (concat $patterns . | uniq) }}
{{- end }}
{{- end }}
{{- end }}
{{- with $policy.allowedURIs }}
{{- $rules := list }}
{{- range . }}
{{- if and (contains "${TRUST_DOMAIN}" .) (not $domain) }}
{{- fail "defaultIssuer.spec.policy.allowedURIs uses ${TRUST_DOMAIN}, so set defaultIssuer.spec.spiffe.trustDomain" }}
{{- end }}
{{- $rules = append $rules (replace "${TRUST_DOMAIN}" (regexQuoteMeta $domain) .) }}
{{- end }}
{{- $_ := set $policy "allowedURIs" $rules }}
{{- end }}
{{- range $field := list "allowedDNSNames" "allowedCommonNames" "allowedURIs" "allowedEmailAddresses" "allowedSubjects" }}
{{- range get $policy $field | default list }}
{{- /* With an empty alternative in front, a pattern matches the empty text unless it is malformed. */}}
{{- if not (regexMatch (print "|" .) "") }}
{{- fail (printf "defaultIssuer.spec.policy.%s: %s is not an RE2 expression, such as ^[a-z0-9-]+\\.example\\.com$" $field .) }}
{{- end }}
{{- if contains "${" (regexReplaceAllLiteral `\$\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}` . "x") }}
{{- fail (printf "defaultIssuer.spec.policy.%s: %s has a placeholder besides ${NAMESPACE}, ${NAME}, ${CLUSTER_DOMAIN} and ${SERVICE_ACCOUNT}" $field .) }}
{{- end }}
{{- end }}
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
