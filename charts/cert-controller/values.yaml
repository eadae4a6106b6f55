image:
  # Where `make push` put the image. The default is the name that `make images` gives it.
  registry: localhost/kubetrust
  name: cert-controller
  # Empty means the chart's own version.
  tag: ""
  # Such as sha256:…, in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Such as [{name: registry-login}].
imagePullSecrets: []

# The suffix of Service names in this cluster.
clusterDomain: cluster.local

# The ClusterIssuer that the controller applies. It stays at uninstall, and when this is switched off.
defaultIssuer:
  enabled: true
  name: kubeca
  # Any ClusterIssuer spec. Set a key to null to drop it.
  spec:
    issuerLabel: kubeca.svc
    profiles: [peer, peer-24h, server, server-24h, client, client-24h]
    defaultProfile: peer-24h
    spiffe:
      trustDomain: cluster.local
    policy:
      maxDuration: 2160h
      allowedDNSNames:
        # Services, and one level below them for the pods of a StatefulSet.
        - ^(([a-z0-9-]+|\*)\.)?[a-z0-9-]+\.${NAMESPACE}\.svc(\.${CLUSTER_DOMAIN})?$
        - ^[a-f0-9-]+\.${NAMESPACE}\.pod\.${CLUSTER_DOMAIN}$
      allowedURIs:
        # The chart replaces ${TRUST_DOMAIN} with spiffe.trustDomain.
        - ^spiffe://${TRUST_DOMAIN}/ns/${NAMESPACE}/sa/[a-z0-9][a-z0-9.-]*$
      allowedEmailAddresses: []
      allowIPAddresses: false
    caBundle:
      configMapName: kubeca-ca

# Signs for pods, at the request of kubelet-podcert-agent or of a kubelet. It comes with an admission policy,
# which stays at uninstall (docs/security.md).
podSigner:
  enabled: true
  # The labels of the CAs that sign for pods. Each needs a dot. The agent's chart has the same as signerDomains.
  domains: [kubeca.svc]
  # The agent's account.
  agent:
    namespace: kubetrust-kubelet-podcert-agent
    serviceAccount: kubelet-podcert-agent

# Signs other CertificateSigningRequests (docs/signers.md).
csrSigner:
  # Such as [kubeca.svc/peer-24h] or [kubeca.svc/*]. Empty turns it off.
  signers: []
  # enforce, audit or "off" in quotes. The last two sign any name, and need podSigner.enabled: false.
  approve: enforce
  # Names that any ServiceAccount is approved for, if an issuer's policy allows them too.
  allowedNames: [localhost, 127.0.0.1]

crds:
  # Install and upgrade the CRDs. They stay at uninstall.
  enabled: true
  # CRDs that something else installed are left as they are. To manage them from now on, set this and
  # pass --take-ownership to helm.
  adopt: false

# One replica works while the others stand by.
replicas: 2
leaderElection:
  # Off needs replicas: 1, and drops the rights to Leases.
  enabled: true
podDisruptionBudget:
  # Lets one replica be evicted at a time.
  enabled: true

# The requests fit about 1,000 Certificates, and the limit well over 10,000 (docs/performance.md). There is no
# CPU limit: the program is idle between bursts, and throttling one could cost the leader its lease.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 192Mi

# error, warn, info, debug or trace.
logLevel: info
# text or json.
logFormat: text
# More flags, such as --ca-cfg=/ca/ca-config.yaml, and the files and variables that go with them.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# On every object.
commonLabels: {}
podLabels: {}
podAnnotations: {}
serviceAccount:
  annotations: {}
rbac:
  # Adds Certificates to Kubernetes' own view, edit and admin roles.
  aggregate: true

# The image runs as user 65532.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
# Empty prefers a different node for each replica.
topologySpreadConstraints: []
priorityClassName: ""

# These two need the Prometheus Operator's CRDs. Their labels are for its selectors.
serviceMonitor:
  enabled: false
  interval: 1m
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
