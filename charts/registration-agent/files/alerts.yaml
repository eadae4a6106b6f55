- alert: KubetrustRegistrationAgentDown
  expr: absent(kubetrust_leader{job="registration-agent"} == 1)
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: No registration-agent replica is at work, so the hub hears nothing from this cluster.
    description: Read the pods' logs; an unready one says what it lacks.
    runbook_url: docs/operations.md#kubetrustregistrationagentdown
- alert: KubetrustHubHeartbeatStopped
  expr: time() - max(registration_last_heartbeat_timestamp_seconds) > 300
  for: 10m
  labels:
    severity: warning
  annotations:
    summary: This cluster's heartbeats do not reach the hub.
    description: The log of registration-agent names the cause.
    runbook_url: docs/operations.md#kubetrusthubheartbeatstopped
# Lifetimes run from minutes to a year, and renewal is due with a fifth left. So it is overdue in the last day of a
# credential that is five days old, and in the last hour of one that is five hours old.
- alert: KubetrustHubCredentialExpiring
  expr: |
    (
      max(registration_credential_expiration_timestamp_seconds > 0) < time() + 86400
      and max(registration_credential_expiration_timestamp_seconds)
      == max(registration_credential_expiration_timestamp_seconds offset 5d)
    ) or (
      max(registration_credential_expiration_timestamp_seconds > 0) < time() + 3600
      and max(registration_credential_expiration_timestamp_seconds)
      == max(registration_credential_expiration_timestamp_seconds offset 5h)
    )
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: This cluster's credential for the hub nears its end and has not been renewed.
    description: The log of registration-agent names the cause, as do the events of its request on the hub.
    runbook_url: docs/operations.md#kubetrusthubcredentialexpiring
