# On a managed cluster: facts that its agent copies to status.clusterClaims on the hub.
apiVersion: cluster.open-cluster-management.io/v1alpha1
kind: ClusterClaim
metadata:
  name: region.example.com
spec:
  value: eu-west
---
apiVersion: cluster.open-cluster-management.io/v1alpha1
kind: ClusterClaim
metadata:
  name: on-call.example.com
  labels:
    # Keeps it from the hub.
    open-cluster-management.io/spoke-only: ""
spec:
  value: platform-team
