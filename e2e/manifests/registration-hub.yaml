# A test hub's namespaces, and two bootstrap accounts with the least that joining needs.
apiVersion: v1
kind: Namespace
metadata: {name: open-cluster-management-hub}
---
apiVersion: v1
kind: Namespace
metadata: {name: unlisted-bootstrap}
---
apiVersion: v1
kind: Namespace
metadata: {name: kubetrust-agents}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: registration-bootstrap, namespace: open-cluster-management-hub}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: registration-bootstrap, namespace: unlisted-bootstrap}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: registration-bootstrap}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [managedclusters]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: registration-bootstrap}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: registration-bootstrap}
subjects:
  - {kind: ServiceAccount, name: registration-bootstrap, namespace: open-cluster-management-hub}
  - {kind: ServiceAccount, name: registration-bootstrap, namespace: unlisted-bootstrap}
