# An Ed25519 certificate with a subject and an IP address, renewed when half of its life is left.
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: ClusterIssuer
metadata:
  name: brokers
spec:
  issuerLabel: kubeca.svc
  profiles: [peer-24h]
  defaultProfile: peer-24h
  policy:
    allowedDNSNames:
      - ^[a-z0-9-]+\.${NAMESPACE}\.svc$
    allowedURIs: []
    allowedEmailAddresses: []
    # Servers read a subject as groups, so each part must be allowed.
    allowedSubjects:
      - ^O=${NAMESPACE}$
      - ^OU=(producers|consumers)$
    allowIPAddresses: true
    allowedIPRanges: [192.0.2.0/24]
---
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: Certificate
metadata:
  name: broker
  namespace: shop
spec:
  issuerRef:
    name: brokers
  secretName: broker-tls
  dnsNames: [broker.shop.svc]
  ipAddresses: [192.0.2.10]
  subject:
    organizations: [shop]
    organizationalUnits: [producers]
  privateKey:
    algorithm: Ed25519
  renewBeforePercentage: 50
