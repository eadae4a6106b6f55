- alert: KubetrustRuntimeDaemonDown
  expr: up{job="runtime-policy-daemon"} == 0
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: The daemon {{ $labels.pod }} does not answer, so new pods on its node get no rules.
    description: Read that pod's log and events.
    runbook_url: docs/operations.md#kubetrustruntimedaemondown
- alert: KubetrustRuntimeStatusStale
  expr: absent(kubetrust_leader{job="runtime-policy-daemon"} == 1)
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: No daemon writes the status of RuntimePolicies, so it may claim rules that are not in force.
    description: Check that the DaemonSet has running pods, and read their logs; an unready one says what it lacks.
    runbook_url: docs/operations.md#kubetrustruntimestatusstale
# A policy may well come before its pods.
- alert: KubetrustRuntimePolicyNotApplied
  expr: max by (policy, reason) (nirmata_runtime_policy_applied{reason!~"NoMatchingPods|OnlyExemptPods"}) == 0
  for: 10m
  labels:
    severity: warning
  annotations:
    summary: Some rules of the RuntimePolicy {{ $labels.policy }} are not in force ({{ $labels.reason }}).
    description: Run `kubectl get rpol {{ $labels.policy }}`. Its message names the value, the field or the node to correct.
    runbook_url: docs/operations.md#kubetrustruntimepolicynotapplied
# Not the sources of exec and open, which many kernels lack. The status of a policy that needs them says so.
- alert: KubetrustRuntimeCannotEnforce
  expr: nirmata_runtime_source_available{source="egress-observe"} == 0
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: The daemon {{ $labels.pod }} cannot load its programs.
    description: Run `kubectl get rpol`, or read that pod's log, for the cause. Repair the node, or take it out of the DaemonSet.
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
