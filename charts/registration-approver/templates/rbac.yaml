{{- /* It holds every right that it grants to a cluster, so it needs neither escalate nor bind. */}}
{{- define "registration-approver.clusterRules" }}
- apiGroups: [cluster.open-cluster-management.io]
  resources: [managedclusters]
  verbs: [get, list, watch, update, patch]
- apiGroups: [cluster.open-cluster-management.io]
  resources: [managedclusters/status]
  verbs: [patch, update]
- apiGroups: [register.open-cluster-management.io]
  resources: [managedclusters/accept]
  verbs: [update]
- apiGroups: [register.open-cluster-management.io]
  resources: [managedclusters/clientcertificates]
  verbs: [renew]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, get, list, watch{{ if has "token" .Values.drivers }}, patch, delete{{ end }}]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval]
  verbs: [patch]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames:
    {{- range .Values.drivers }}
    - {{ get (dict "csr" "kubernetes.io/kube-apiserver-client" "token" "kubetrust.io/registration-token") . }}
    {{- end }}
  verbs: [approve]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch, create, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles, clusterrolebindings, rolebindings]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: ["", events.k8s.io]
  resources: [events]
  verbs: [create, patch, update]
- apiGroups: [addon.open-cluster-management.io]
  resources: [managedclusteraddons]
  verbs: [get, list, watch]
- apiGroups: [addon.open-cluster-management.io]
  resources: [managedclusteraddons/status]
  verbs: [patch, update]
- apiGroups: [work.open-cluster-management.io]
  resources: [manifestworks]
  verbs: [get, list, watch, update, patch]
- apiGroups: [work.open-cluster-management.io]
  resources: [manifestworks/status]
  verbs: [patch, update]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [kubetrust-managed-clusters]
  verbs: [get]
{{- range .Values.gcResources }}
- apiGroups: [{{ splitList "/" . | first | quote }}]
  resources: [{{ splitList "/" . | last | quote }}]
  verbs: [list, delete]
{{- end }}
{{- end }}

{{- define "registration-approver.ownRules" }}
{{- /* The record of each cluster's holders. */}}
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch, create, patch]
{{- /* For `kubectl exec` of bootstrap-kubeconfig. */}}
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [registration-bootstrap]
  verbs: [create]
{{- end -}}

{{ include "kubetrust.serviceAccount" . }}
---
{{ include "kubetrust.grant" (list . "ClusterRole" (include "registration-approver.clusterRules" .)) }}
---
{{ include "kubetrust.grant" (list . "Role" (include "registration-approver.ownRules" .)) }}
