# For each alert, series that make it fire at a time, and series that leave it quiet.
# Time starts at 0 and samples are a minute apart: `5x20` is the value 5 for 20 minutes, and `0+1x20` counts up.
KubetrustCertControllerDown:
  fires:
    - {at: 10m, given: {'kubetrust_leader{job="cert-controller", pod="a"}': '0x20'}}
    - {at: 10m, given: {'kubetrust_leader{job="another"}': '1x20'}}
  quiet:
    - {at: 9m, given: {'kubetrust_leader{job="cert-controller", pod="a"}': '0x20'}}
    - at: 20m
      given:
        'kubetrust_leader{job="cert-controller", pod="a"}': '0x20'
        'kubetrust_leader{job="cert-controller", pod="b"}': '1x20'
KubetrustCertificateNotReady:
  fires:
    - {at: 15m, given: {'kubeca_certificate_ready{namespace="shop", name="web"}': '0x20'}}
  quiet:
    - {at: 14m, given: {'kubeca_certificate_ready{namespace="shop", name="web"}': '0x20'}}
    - {at: 20m, given: {'kubeca_certificate_ready{namespace="shop", name="web"}': '1x20'}}
KubetrustCertificateNamesOmitted:
  fires:
    - {at: 15m, given: {'kubetrust_certificate_names_omitted{namespace="shop", name="web"}': '1x20'}}
  quiet:
    - {at: 14m, given: {'kubetrust_certificate_names_omitted{namespace="shop", name="web"}': '1x20'}}
    - {at: 20m, given: {'kubetrust_certificate_names_omitted{namespace="shop", name="web"}': '0x20'}}
KubetrustCertificateExpiring:
  fires:
    - at: 32m
      given:
        'kubeca_certificate_expiration_timestamp_seconds{namespace="shop", name="web", issuer="ca"}': '3600x60'
        'kubeca_certificate_renewal_timestamp_seconds{namespace="shop", name="web"}': '1200x60'
    - {at: 62m, given: {'kubeca_certificate_expiration_timestamp_seconds{namespace="shop", name="web", issuer="ca"}': '7200x70'}}
  quiet:
    - at: 30m
      given:
        'kubeca_certificate_expiration_timestamp_seconds{namespace="shop", name="web", issuer="ca"}': '3600x60'
        'kubeca_certificate_renewal_timestamp_seconds{namespace="shop", name="web"}': '1200x60'
    - {at: 60m, given: {'kubeca_certificate_expiration_timestamp_seconds{namespace="shop", name="web", issuer="ca"}': '7200x70'}}
KubetrustCAExpiring:
  fires:
    - {at: 16m, given: {'kubeca_clusterissuer_ca_expiration_timestamp_seconds{issuer="ca"}': '2592000x20'}}
  quiet:
    - {at: 20m, given: {'kubeca_clusterissuer_ca_expiration_timestamp_seconds{issuer="ca"}': '2678400x20'}}
KubetrustCASecretProblem:
  fires:
    - {at: 1m, given: {'kubetrust_ca_secret_problem{reason="CASecretDeleted", pod="a"}': '0 1'}}
  quiet:
    - {at: 9m, given: {'kubetrust_ca_secret_problem{reason="CASecretDeleted", pod="a"}': '0x9'}}
KubetrustCARotationIncomplete:
  fires:
    - {at: 5m, given: {'kubetrust_clusterissuer_rotation_incomplete{issuer="ca"}': '1x9'}}
  quiet:
    - {at: 4m, given: {'kubetrust_clusterissuer_rotation_incomplete{issuer="ca"}': '1x9'}}
    - {at: 9m, given: {'kubetrust_clusterissuer_rotation_incomplete{issuer="ca"}': '0x9'}}
KubetrustPodCertificateStuck:
  fires:
    - {at: 15m, given: {'kubelet_podcertificate_states{state="denied"}': '1x20'}}
    - {at: 15m, given: {'kubelet_podcertificate_states{state="failed"}': '1x20'}}
    - {at: 15m, given: {'kubelet_podcertificate_states{state="not_yet_issued"}': '1x20'}}
    - {at: 15m, given: {'kubelet_podcertificate_states{state="overdue_for_refresh"}': '1x20'}}
  quiet:
    - {at: 14m, given: {'kubelet_podcertificate_states{state="denied"}': '1x20'}}
    - at: 20m
      given:
        'kubelet_podcertificate_states{state="fresh"}': '9x20'
        'kubelet_podcertificate_states{state="denied"}': '0x20'
KubetrustPodCertificateExpired:
  fires:
    - {at: 1m, given: {'kubelet_podcertificate_states{state="expired"}': '1x9'}}
  quiet:
    - at: 9m
      given:
        'kubelet_podcertificate_states{state="fresh"}': '9x9'
        'kubelet_podcertificate_states{state="expired"}': '0x9'
KubetrustPodAgentDown:
  fires:
    - {at: 15m, given: {'up{job="kubelet-podcert-agent"}': '0x20'}}
  quiet:
    - {at: 14m, given: {'up{job="kubelet-podcert-agent"}': '0x20'}}
    - at: 20m
      given:
        'up{job="kubelet-podcert-agent"}': '1x20'
        'up{job="another"}': '0x20'
KubetrustRegistrationAgentDown:
  fires:
    - {at: 10m, given: {'kubetrust_leader{job="registration-agent", pod="a"}': '0x20'}}
    - {at: 10m, given: {'kubetrust_leader{job="another"}': '1x20'}}
  quiet:
    - {at: 9m, given: {'kubetrust_leader{job="registration-agent", pod="a"}': '0x20'}}
    - at: 20m
      given:
        'kubetrust_leader{job="registration-agent", pod="a"}': '0x20'
        'kubetrust_leader{job="registration-agent", pod="b"}': '1x20'
KubetrustHubHeartbeatStopped:
  fires:
    - {at: 16m, given: {'registration_last_heartbeat_timestamp_seconds{pod="a"}': '0x20'}}
  quiet:
    - {at: 15m, given: {'registration_last_heartbeat_timestamp_seconds{pod="a"}': '0x20'}}
    - at: 20m
      given:
        'registration_last_heartbeat_timestamp_seconds{pod="a"}': '0+60x20'
        'registration_last_heartbeat_timestamp_seconds{pod="standby"}': '0x20'
KubetrustHubCredentialExpiring:
  fires:
    - {at: 302m, given: {'registration_credential_expiration_timestamp_seconds': '21600x310'}}
    - {at: 7202m, given: {'registration_credential_expiration_timestamp_seconds': '518400x7210'}}
  quiet:
    - {at: 299m, given: {'registration_credential_expiration_timestamp_seconds': '21600x310'}}
    - {at: 7199m, given: {'registration_credential_expiration_timestamp_seconds': '518400x7210'}}
    - {at: 310m, given: {'registration_credential_expiration_timestamp_seconds': '1800+60x310'}}
    - {at: 310m, given: {'registration_credential_expiration_timestamp_seconds': '0x310'}}
KubetrustRegistrationApproverDown:
  fires:
    - {at: 10m, given: {'kubetrust_leader{job="registration-approver", pod="a"}': '0x20'}}
    - {at: 10m, given: {'kubetrust_leader{job="another"}': '1x20'}}
  quiet:
    - {at: 9m, given: {'kubetrust_leader{job="registration-approver", pod="a"}': '0x20'}}
    - at: 20m
      given:
        'kubetrust_leader{job="registration-approver", pod="a"}': '0x20'
        'kubetrust_leader{job="registration-approver", pod="b"}': '1x20'
KubetrustClustersUnavailable:
  fires:
    - {at: 15m, given: {'registration_clusters{availability="False"}': '1x20'}}
    - {at: 15m, given: {'registration_clusters{availability="Unknown"}': '1x20'}}
  quiet:
    - {at: 14m, given: {'registration_clusters{availability="False"}': '1x20'}}
    - at: 20m
      given:
        'registration_clusters{availability="True"}': '9x20'
        'registration_clusters{availability="False"}': '0x20'
KubetrustClusterRenewalFailing:
  fires:
    - {at: 15m, given: {'registration_cluster_renewal_failing{managed_cluster="prod"}': '1x20'}}
  quiet:
    - {at: 14m, given: {'registration_cluster_renewal_failing{managed_cluster="prod"}': '1x20'}}
    - {at: 20m, given: {'registration_cluster_renewal_failing{managed_cluster="prod"}': '0x20'}}
KubetrustClusterCredentialExpiring:
  fires:
    - at: 92m
      given:
        'registration_cluster_credential_start_timestamp_seconds{managed_cluster="prod"}': '-300x130'
        'registration_cluster_credential_expiration_timestamp_seconds{managed_cluster="prod"}': '6000x130'
    - at: 120m
      given:
        'registration_cluster_credential_start_timestamp_seconds{managed_cluster="prod"}': '-300x130'
        'registration_cluster_credential_expiration_timestamp_seconds{managed_cluster="prod"}': '6000x130'
  quiet:
    - at: 90m
      given:
        'registration_cluster_credential_start_timestamp_seconds{managed_cluster="prod"}': '-300x130'
        'registration_cluster_credential_expiration_timestamp_seconds{managed_cluster="prod"}': '6000x130'
KubetrustKeyVaultIngressDown:
  fires:
    - {at: 10m, given: {'kubetrust_leader{job="keyvault-ingress", pod="a"}': '0x20'}}
    - {at: 10m, given: {'kubetrust_leader{job="another"}': '1x20'}}
  quiet:
    - {at: 9m, given: {'kubetrust_leader{job="keyvault-ingress", pod="a"}': '0x20'}}
    - at: 20m
      given:
        'kubetrust_leader{job="keyvault-ingress", pod="a"}': '0x20'
        'kubetrust_leader{job="keyvault-ingress", pod="b"}': '1x20'
KubetrustKeyVaultReferenceFailing:
  fires:
    - at: 15m
      given:
        'keyvault_reference_failing{secret="web", reason="VaultError"}': '1x7 stale'
        'keyvault_reference_failing{secret="web", reason="Another"}': '_x8 1x12'
  quiet:
    - {at: 20m, given: {'keyvault_reference_failing{secret="web", reason="VaultError"}': '1x13 stale'}}
KubetrustKeyVaultCertificateExpiring:
  fires:
    - {at: 16m, given: {'keyvault_certificate_expiration_timestamp_seconds{secret="web"}': '345600x20'}}
  quiet:
    - {at: 20m, given: {'keyvault_certificate_expiration_timestamp_seconds{secret="web"}': '432000x20'}}
KubetrustKeyVaultThrottled:
  fires:
    - {at: 62m, given: {'keyvault_requests_total{endpoint="vault", status="429"}': '0+1x70'}}
  quiet:
    - {at: 70m, given: {'keyvault_requests_total{endpoint="vault", status="429"}': '0+1x10 10x60'}}
    - {at: 70m, given: {'keyvault_requests_total{endpoint="vault", status="200"}': '0+1x70'}}
KubetrustRuntimeDaemonDown:
  fires:
    - {at: 10m, given: {'up{job="runtime-policy-daemon"}': '0x20'}}
  quiet:
    - {at: 9m, given: {'up{job="runtime-policy-daemon"}': '0x20'}}
    - at: 20m
      given:
        'up{job="runtime-policy-daemon"}': '1x20'
        'up{job="another"}': '0x20'
KubetrustRuntimeStatusStale:
  fires:
    - {at: 10m, given: {'kubetrust_leader{job="runtime-policy-daemon", pod="a"}': '0x20'}}
    - {at: 10m, given: {'kubetrust_leader{job="another"}': '1x20'}}
  quiet:
    - at: 20m
      given:
        'kubetrust_leader{job="runtime-policy-daemon", pod="a"}': '0x20'
        'kubetrust_leader{job="runtime-policy-daemon", pod="b"}': '1x20'
KubetrustRuntimePolicyNotApplied:
  fires:
    - {at: 10m, given: {'nirmata_runtime_policy_applied{policy="db", reason="UnresolvedServices"}': '0x20'}}
    - {at: 10m, given: {'nirmata_runtime_policy_applied{policy="db", reason="CompileFailed"}': '0x20'}}
    - {at: 10m, given: {'nirmata_runtime_policy_applied{policy="db", reason="EnforcementUnavailable"}': '0x20'}}
    - {at: 10m, given: {'nirmata_runtime_policy_applied{policy="db", reason="DaemonNotReady"}': '0x20'}}
  quiet:
    - {at: 9m, given: {'nirmata_runtime_policy_applied{policy="db", reason="CompileFailed"}': '0x20'}}
    - {at: 20m, given: {'nirmata_runtime_policy_applied{policy="db", reason="Enforcing"}': '1x20'}}
    - {at: 20m, given: {'nirmata_runtime_policy_applied{policy="db", reason="NoMatchingPods"}': '0x20'}}
    - {at: 20m, given: {'nirmata_runtime_policy_applied{policy="db", reason="OnlyExemptPods"}': '0x20'}}
KubetrustRuntimeCannotEnforce:
  fires:
    - {at: 10m, given: {'nirmata_runtime_source_available{source="egress-observe"}': '0x20'}}
  quiet:
    - at: 20m
      given:
        'nirmata_runtime_source_available{source="egress-observe"}': '1x20'
        'nirmata_runtime_source_available{source="openexec-observe"}': '0x20'
KubetrustRuntimeFindingsLost:
  fires:
    - {at: 32m, given: {'nirmata_runtime_events_dropped_total{reason="buffer_full"}': '0+1x40'}}
  quiet:
    - {at: 40m, given: {'nirmata_runtime_events_dropped_total{reason="buffer_full"}': '0+1x5 5x35'}}
    - {at: 40m, given: {'nirmata_runtime_events_dropped_total{reason="pod_deleted"}': '0+1x40'}}
KubetrustRuntimeReportsFailing:
  fires:
    - {at: 32m, given: {'nirmata_runtime_report_writes_total{result="error"}': '0+1x40'}}
  quiet:
    - {at: 40m, given: {'nirmata_runtime_report_writes_total{result="error"}': '0+1x5 5x35'}}
    - {at: 40m, given: {'nirmata_runtime_report_writes_total{result="ok"}': '0+1x40'}}
