# On the hub: lets the group fleet-admins approve requests, and accept, deny and delete clusters.
# Whoever approves for kubernetes.io/kube-apiserver-client can get a certificate for any user, so give this only to
# people you would trust with the hub. With the token driver alone, drop that signer.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-admin
rules:
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [managedclusters]
    verbs: [get, list, watch, create, update, patch, delete]
  # The admission policy asks for this when spec.hubAcceptsClient changes.
  - apiGroups: [register.open-cluster-management.io]
    resources: [managedclusters/accept]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client, kubetrust.io/registration-token]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fleet-admin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fleet-admin}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: fleet-admins}
