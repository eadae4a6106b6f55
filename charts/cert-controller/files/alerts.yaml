- alert: KubetrustCertControllerDown
  expr: absent(kubetrust_leader{job="cert-controller"} == 1)
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: No cert-controller replica is at work, so nothing is renewed.
    description: Read the pods' logs; an unready one says what it lacks.
    runbook_url: docs/operations.md#kubetrustcertcontrollerdown
- alert: KubetrustCertificateNotReady
  expr: max by (namespace, name) (kubeca_certificate_ready) == 0
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: Certificate {{ $labels.namespace }}/{{ $labels.name }} is not Ready.
    description: Run `kubectl -n {{ $labels.namespace }} describe ktcert {{ $labels.name }}` for the cause.
    runbook_url: docs/operations.md#kubetrustcertificatenotready
- alert: KubetrustCertificateNamesOmitted
  expr: max by (namespace, name) (kubetrust_certificate_names_omitted) == 1
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: Some names of Certificate {{ $labels.namespace }}/{{ $labels.name }} are not issued or renewed.
    description: Run `kubectl -n {{ $labels.namespace }} describe ktcert {{ $labels.name }}` for the names and the cause.
    runbook_url: docs/operations.md#kubetrustcertificatenamesomitted
# Lifetimes run from minutes to a year, so no fixed time left would suit. This fires once a quarter of the
# time between renewal and expiry has passed or, with no renewal ahead, in the last hour.
- alert: KubetrustCertificateExpiring
  expr: |
    max by (namespace, name) (kubeca_certificate_expiration_timestamp_seconds) - time()
    < (
      0.75 * (
        max by (namespace, name) (kubeca_certificate_expiration_timestamp_seconds)
        - max by (namespace, name) (kubeca_certificate_renewal_timestamp_seconds)
      )
      or 3600 * group by (namespace, name) (kubeca_certificate_expiration_timestamp_seconds)
    )
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: Certificate {{ $labels.namespace }}/{{ $labels.name }} nears its end and has not been renewed.
    description: Run `kubectl -n {{ $labels.namespace }} describe ktcert {{ $labels.name }}` for the cause.
    runbook_url: docs/operations.md#kubetrustcertificateexpiring
- alert: KubetrustCAExpiring
  expr: max by (issuer) (kubeca_clusterissuer_ca_expiration_timestamp_seconds) - time() < 30 * 86400
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: The CA of ClusterIssuer {{ $labels.issuer }} ends within 30 days.
    description: Renew or rotate the CA.
    runbook_url: docs/operations.md#kubetrustcaexpiring
- alert: KubetrustCASecretProblem
  expr: max by (reason) (kubetrust_ca_secret_problem) == 1
  for: 0m
  labels:
    severity: critical
  annotations:
    summary: The CA is at risk at the next restart or rotation ({{ $labels.reason }}).
    description: Run `kubectl describe cissuer` for the cause, before any cert-controller pod is restarted.
    runbook_url: docs/operations.md#kubetrustcasecretproblem
- alert: KubetrustCARotationIncomplete
  expr: max by (issuer) (kubetrust_clusterissuer_rotation_incomplete) == 1
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: Some Secrets or bundles lack the new root of ClusterIssuer {{ $labels.issuer }}.
    description: Run `kubectl describe cissuer {{ $labels.issuer }}` for their names.
    runbook_url: docs/operations.md#kubetrustcarotationincomplete
