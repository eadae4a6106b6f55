# On the hub: accepts a cluster before its agent runs. The agent's first request still needs approval.
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata:
  name: prod
  labels:
    env: prod
spec:
  hubAcceptsClient: true
  # Seconds between heartbeats. The cluster is Unknown after five without one.
  leaseDurationSeconds: 20
