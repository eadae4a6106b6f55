//! Label and annotation keys.

/// What kubeca's keys start with.
pub const PREFIX: &str = "kubeca.effectivesecurity/";

/// Label, `"true"` on the Secrets and ConfigMaps that the controller keeps.
pub const MANAGED: &str = "kubeca.effectivesecurity/managed";
/// Label, set to `"true"` by a user to hand an existing Secret to a Certificate.
pub const ADOPT: &str = "kubeca.effectivesecurity/adopt";

/// On a Certificate, each change renews once. On its Secret, the value that was served.
pub const RENEW_REQUESTED: &str = "kubeca.effectivesecurity/renew-requested";
/// On the embedded CA's Secret, each new value rotates the root.
pub const ROTATE_REQUESTED: &str = "kubeca.effectivesecurity/rotate-requested";
/// On a ClusterIssuer, `"true"` keeps the next CA from signing. Its root is published all the same.
pub const HOLD_ROTATION: &str = "kubetrust.io/hold-rotation";
/// On a ClusterIssuer, the key identifier of the embedded CA's successor that is to be discarded.
pub const CANCEL_ROTATION: &str = "kubetrust.io/cancel-rotation";
/// On a ClusterIssuer, the identifiers of stolen keys, as a comma-separated list. Their roots leave at once.
pub const DISTRUST: &str = "kubetrust.io/distrust";
/// `namespace/name` of a Secret's Certificate.
pub const CERTIFICATE: &str = "kubeca.effectivesecurity/certificate";
/// The ClusterIssuer behind a Secret or a bundle ConfigMap.
pub const ISSUER: &str = "kubeca.effectivesecurity/issuer";
/// The profile that the stored certificate was issued under.
pub const PROFILE: &str = "kubeca.effectivesecurity/profile";
/// The stored certificate's serial number.
pub const SERIAL: &str = "kubeca.effectivesecurity/serial";
/// When the stored certificate starts.
pub const NOT_BEFORE: &str = "kubeca.effectivesecurity/not-before";
/// When the stored certificate ends.
pub const NOT_AFTER: &str = "kubeca.effectivesecurity/not-after";
/// When the stored certificate was signed.
pub const ISSUED_AT: &str = "kubeca.effectivesecurity/issued-at";
/// The lifetime granted, before it was clipped to the CA's.
pub const DURATION: &str = "kubeca.effectivesecurity/duration";
/// How many certificates the Certificate has had.
pub const REVISION: &str = "kubeca.effectivesecurity/revision";

/// The labels on a Secret that came from `secretTemplate`, as a comma-separated list of keys.
pub const TEMPLATE_LABELS: &str = "kubetrust.io/template-labels";
/// The annotations on a Secret that came from `secretTemplate`, as a comma-separated list of keys.
pub const TEMPLATE_ANNOTATIONS: &str = "kubetrust.io/template-annotations";
/// The files of a Secret that were written in an optional format, as a comma-separated list.
pub const OUTPUTS: &str = "kubetrust.io/outputs";
/// On the default ClusterIssuer, a digest of each field of the manifest that was last applied, as a JSON object.
pub const APPLIED_FIELDS: &str = "kubetrust.io/applied-fields";

/// On a Pod, Ingress or Gateway, the `renewBefore` of its Certificates.
pub const RENEW_BEFORE: &str = "kubeca.effectivesecurity/renew-before";
/// On a workload, `"true"` has it rolled when a Certificate's Secret that it uses changes.
pub const RESTART_ON_RENEWAL: &str = "kubeca.effectivesecurity/restart-on-renewal";
/// On the pod template of such a workload, what the controller changes to roll it.
pub const SECRET_HASH: &str = "kubeca.effectivesecurity/secret-hash";
/// On such a workload, the digests of the certificates that its pods have read, as a JSON object.
pub const SECRETS_READ: &str = "kubetrust.io/secrets-read";
/// Label, `"true"` on the Certificates that are kept for Ingresses and Gateways.
pub const FOR_INGRESS: &str = "kubetrust.io/for-ingress";
/// On such a Certificate, `"true"` while it has no owner references because a Gateway in another namespace names
/// its Secret.
pub const USED_ACROSS_NAMESPACES: &str = "kubetrust.io/used-across-namespaces";

/// Label, set to `"true"` by a user on a Pod that should get a TLS Secret of its own.
pub const INJECT: &str = "kubeca.effectivesecurity/inject";
/// On such a Pod, more names for its certificate, as a comma-separated list.
pub const SAN: &str = "kubeca.effectivesecurity/san";
/// On such a Pod, the name of its Secret.
pub const SECRET_NAME: &str = "kubeca.effectivesecurity/secret-name";
/// On such a Pod, where the Secret is mounted.
pub const MOUNT_PATH: &str = "kubeca.effectivesecurity/mount-path";
/// On such a Pod, the containers that get the mount, as a comma-separated list.
pub const CONTAINERS: &str = "kubeca.effectivesecurity/containers";
