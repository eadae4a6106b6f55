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
