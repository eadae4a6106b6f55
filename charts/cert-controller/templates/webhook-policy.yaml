{{- if (.Values.webhook).enabled }}
{{- range regexSplit "(?m)^---\\s*$" (.Files.Get "files/pod-injection-policy.yaml") -1 }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "labels" (include "kubetrust.labels" (list $ dict) | fromYaml) }}
{{- with $object.spec.variables }}
{{- $user := printf "system:serviceaccount:%s:%s" $.Release.Namespace (include "kubetrust.name" $) }}
{{- $_ = set (first .) "expression" (toJson $user) }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
