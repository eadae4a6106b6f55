- alert: KubetrustRuntimeDaemonDown
  expr: up{job="runtime-policy-daemon"} == 0
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: The daemon {{ $labels.pod }} does not answer, so new pods on its node get no rules.
    description: Read that pod's log and events.
    runbook_url: docs/operations.md#kubetrustruntimedaemondown
# Not the sources of exec and open, which many kernels lack. The status of a policy that needs them says so.
- alert: KubetrustRuntimeCannotEnforce
  expr: nirmata_runtime_source_available{source="egress-observe"} == 0
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: The daemon {{ $labels.pod }} cannot load its programs.
    description: Run `kubectl describe rpol`, or read that pod's log, for the cause.
    runbook_url: docs/operations.md#kubetrustruntimecannotenforce
- alert: KubetrustRuntimeFindingsLost
  expr: sum by (pod, reason) (rate(nirmata_runtime_events_dropped_total{reason!="pod_deleted"}[10m])) > 0
  for: 30m
  labels:
    severity: warning
  annotations:
    summary: The daemon {{ $labels.pod }} loses findings ({{ $labels.reason }}). Blocking is not affected.
    description: Narrow the policies that report most, which nirmata_runtime_findings_emitted_total shows.
    runbook_url: docs/operations.md#kubetrustruntimefindingslost
- alert: KubetrustRuntimeReportsFailing
  expr: sum by (pod) (rate(nirmata_runtime_report_writes_total{result="error"}[10m])) > 0
  for: 30m
  labels:
    severity: warning
  annotations:
    summary: The daemon {{ $labels.pod }} cannot write Reports.
    description: Read that pod's log for the cause.
    runbook_url: docs/operations.md#kubetrustruntimereportsfailing
