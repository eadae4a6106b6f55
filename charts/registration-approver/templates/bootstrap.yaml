{{- /* The account in the kubeconfigs that `registration-approver bootstrap-kubeconfig` prints. It can only ask. */ -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: registration-bootstrap
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubetrust-registration-bootstrap
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
rules:
  # Only Open Cluster Management's agent needs list and watch.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get, list, watch]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [managedclusters]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubetrust-registration-bootstrap
  labels:
    {{- include "kubetrust.labels" (list . dict) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubetrust-registration-bootstrap
subjects:
  - kind: ServiceAccount
    name: registration-bootstrap
    namespace: {{ .Release.Namespace | quote }}
