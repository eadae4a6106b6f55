# The least that keyvault-ingress needs, in parts. The harness binds those that a run's flags call for.
apiVersion: v1
kind: Namespace
metadata: {name: kubetrust-keyvault-ingress}
---
# Always.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-base}
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
# In csi mode.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-csi}
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
# In direct mode. All but the first rule serve the hand-over from csi mode.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-direct}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [list, watch, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
# With --enable-gateway-tls.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-gateways}
rules:
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [patch]
---
# Without --ingress-class.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-nginx}
rules:
  - apiGroups: [approuting.kubernetes.azure.com]
    resources: [nginxingresscontrollers]
    verbs: [list, watch]
---
# In csi mode, unless --watch-secrets=false.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-secrets}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
---
# In direct mode, bound in each namespace whose ServiceAccounts read a vault.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: e2e-keyvault-tokens}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: e2e-leader-election, namespace: kubetrust-keyvault-ingress}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [keyvault-ingress]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: e2e-leader-election, namespace: kubetrust-keyvault-ingress}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: e2e-leader-election}
subjects:
  - {kind: Group, name: "system:serviceaccounts:kubetrust-keyvault-ingress"}
