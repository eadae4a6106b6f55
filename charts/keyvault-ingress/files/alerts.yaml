- alert: KubetrustKeyVaultIngressDown
  expr: absent(kubetrust_leader{job="keyvault-ingress"} == 1)
  for: 10m
  labels:
    severity: critical
  annotations:
    summary: No keyvault-ingress replica is at work, so no new certificate reaches an Ingress or a Gateway.
    description: Read the pods' logs; an unready one says what it lacks.
    runbook_url: docs/operations.md#kubetrustkeyvaultingressdown
# Without the reason, so that a failure whose cause changes still counts as one.
- alert: KubetrustKeyVaultReferenceFailing
  expr: max by (namespace, secret) (keyvault_reference_failing) == 1
  for: 15m
  labels:
    severity: warning
  annotations:
    summary: Secret {{ $labels.namespace }}/{{ $labels.secret }} is not being kept in step with its vault.
    description: Run `kubectl -n {{ $labels.namespace }} events --types=Warning` for the cause.
    runbook_url: docs/operations.md#kubetrustkeyvaultreferencefailing
# A certificate of one month that its vault renews at 80% of its life has over five days left by then.
- alert: KubetrustKeyVaultCertificateExpiring
  expr: max by (namespace, secret) (keyvault_certificate_expiration_timestamp_seconds) - time() < 4 * 86400
  for: 15m
  labels:
    severity: critical
  annotations:
    summary: The certificate in Secret {{ $labels.namespace }}/{{ $labels.secret }} ends within four days.
    description: Renew it in the vault, and see that its URI does not pin an old version.
    runbook_url: docs/operations.md#kubetrustkeyvaultcertificateexpiring
- alert: KubetrustKeyVaultThrottled
  expr: sum(increase(keyvault_requests_total{endpoint="vault", status="429"}[20m])) > 0
  for: 1h
  labels:
    severity: warning
  annotations:
    summary: A vault has been throttling keyvault-ingress for an hour.
    description: Raise direct.pollInterval, or find what else reads that vault.
    runbook_url: docs/operations.md#kubetrustkeyvaultthrottled
