# Offers the embedded CA to every namespace, each for its own names only.
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: ClusterIssuer
metadata:
  name: kubeca
spec:
  issuerLabel: kubeca.svc
  profiles: [peer-24h, server-24h, client-24h]
  defaultProfile: peer-24h
  spiffe:
    trustDomain: cluster.local
  policy:
    # Expressions match anywhere in a name, so anchor them.
    allowedDNSNames:
      - ^[a-z0-9-]+\.${NAMESPACE}\.svc(\.${CLUSTER_DOMAIN})?$
    allowedURIs:
      - ^spiffe://cluster\.local/ns/${NAMESPACE}/sa/[a-z0-9-]+$
    allowedEmailAddresses: []
  caBundle:
    # Each namespace with a Certificate gets the root in this ConfigMap.
    configMapName: kubeca-ca
