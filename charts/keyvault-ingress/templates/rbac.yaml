{{- define "keyvault-ingress.clusterRules" }}
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list, watch, patch]
{{- /* A listener can name an Ingress's Secret, so Gateways are watched even when they are not served. */}}
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [list, watch]
{{- if .Values.gateways.enabled }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [patch]
{{- end }}
{{- /* The Namespace becomes a second owner of a Secret that several Ingresses or Gateways name. */}}
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- if not .Values.ingressClasses }}
- apiGroups: [approuting.kubernetes.azure.com]
  resources: [nginxingresscontrollers]
  verbs: [list, watch]
{{- end }}
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- if eq .Values.mode "csi" }}
- apiGroups: [secrets-store.csi.x-k8s.io]
  resources: [secretproviderclasses]
  verbs: [list, watch, create, patch, delete]
{{- /* With OwnerReferencesPermissionEnforcement, it takes delete to adopt a restored Deployment. */}}
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
{{- /* To repeat a placeholder's failures on its owner. */}}
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- if .Values.csi.watchSecrets }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch]
{{- end }}
{{- else }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch, delete]
{{- /* The rest is to take Secrets over from csi mode. */}}
- apiGroups: [secrets-store.csi.x-k8s.io]
  resources: [secretproviderclasses]
  verbs: [list, watch, patch, delete]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, patch, delete]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- end }}

{{- define "keyvault-ingress.leaseRules" }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keyvault-ingress]
  verbs: [get, update]
{{- end -}}

{{ include "kubetrust.serviceAccount" . }}
---
{{ include "kubetrust.grant" (list . "ClusterRole" (include "keyvault-ingress.clusterRules" .)) }}
{{- if .Values.leaderElection.enabled }}
---
{{ include "kubetrust.grant" (list . "Role" (include "keyvault-ingress.leaseRules" .)) }}
{{- end }}
