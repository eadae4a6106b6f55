- alert: KubetrustPodCertificateStuck
  expr: sum by (signer_name, state) (kubelet_podcertificate_states{state=~"denied|failed|not_yet_issued|overdue_for_refresh"}) > 0
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: "{{ $value }} pod certificates of {{ $labels.signer_name }} are {{ $labels.state }}."
    description: Run `kubectl get events -A --field-selector type=Warning,involvedObject.kind=Pod` for the cause.
    runbook_url: docs/operations.md#kubetrustpodcertificatestuck
- alert: KubetrustPodCertificateExpired
  expr: sum by (signer_name) (kubelet_podcertificate_states{state="expired"}) > 0
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: "{{ $value }} pod certificates of {{ $labels.signer_name }} have expired."
    description: Run `kubectl get events -A --field-selector reason=CertificateExpired` to find the pods.
    runbook_url: docs/operations.md#kubetrustpodcertificateexpired
- alert: KubetrustPodAgentDown
  expr: up{job="kubelet-podcert-agent"} == 0
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: The agent {{ $labels.pod }} does not answer, so its node's certificates are not refreshed.
    description: Read that pod's log and events.
    runbook_url: docs/operations.md#kubetrustpodagentdown
