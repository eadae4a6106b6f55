- alert: KubetrustRegistrationApproverDown
  expr: absent(kubetrust_leader{job="registration-approver"} == 1)
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: No registration-approver replica is at work, so no cluster's credential is renewed.
    description: Read the pods' logs; an unready one says what it lacks.
    runbook_url: docs/operations.md#kubetrustregistrationapproverdown
- alert: KubetrustClustersUnavailable
  expr: max by (availability) (registration_clusters{availability!="True"}) > 0
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: Available is {{ $labels.availability }} for {{ $value }} of the hub's clusters.
    description: Run `kubectl get managedclusters` to see which, and read their agents' logs.
    runbook_url: docs/operations.md#kubetrustclustersunavailable
- alert: KubetrustClusterRenewalFailing
  expr: max by (managed_cluster) (registration_cluster_renewal_failing) == 1
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: Cluster {{ $labels.managed_cluster }} cannot renew its credential for the hub.
    description: The condition ClusterCertificateRotated of its ManagedCluster names the cause.
    runbook_url: docs/operations.md#kubetrustclusterrenewalfailing
# Agents renew with at least a fifth of the lifetime left, so a renewal is overdue once a tenth is. Kubernetes starts
# a certificate 300 seconds before it is signed.
- alert: KubetrustClusterCredentialExpiring
  expr: |
    max by (managed_cluster) (registration_cluster_credential_expiration_timestamp_seconds) - time()
    < max by (managed_cluster) (
      registration_cluster_credential_expiration_timestamp_seconds
      - registration_cluster_credential_start_timestamp_seconds - 300
    ) / 10
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: The credential of cluster {{ $labels.managed_cluster }} has expired, or will soon, and has not been renewed.
    description: The conditions of its ManagedCluster give the time, and the cause if its agent is running.
    runbook_url: docs/operations.md#kubetrustclustercredentialexpiring
