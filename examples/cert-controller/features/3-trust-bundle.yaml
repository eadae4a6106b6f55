# Publishes this cluster's root and another cluster's in the ConfigMap trusted-roots, in every namespace labelled
# example.com/trust=mesh. The issuer allows no name, so it issues nothing.
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: ClusterIssuer
metadata:
  name: mesh-trust
spec:
  issuerLabel: kubeca.svc
  policy:
    allowedDNSNames: []
    allowedURIs: []
    allowedEmailAddresses: []
  caBundle:
    configMapName: trusted-roots
    namespaceSelector:
      matchLabels:
        example.com/trust: mesh
    # Replace it with the other cluster's: kubectl get cissuer kubeca -o jsonpath='{.status.rootCertificate}'
    additionalRoots: |
      -----BEGIN CERTIFICATE-----
      MIIBrzCCAVWgAwIBAgIUG7I/3Hm+yOZvl4h1+f97qUewwoQwCgYIKoZIzj0EAwIw
      JDEiMCAGA1UEAwwZQW5vdGhlciBjbHVzdGVyIChleGFtcGxlKTAgFw0yNjEyMjUx
      NzU2MzhaGA8yMTI2MTIwMTE3NTYzOFowJDEiMCAGA1UEAwwZQW5vdGhlciBjbHVz
      dGVyIChleGFtcGxlKTBZMBMGByqGSM49AgEGCCqGSM49AwEHA0IABECfzaCvwhxN
      9MzfMAkxAa+gFHh3RMNBcEJpVu6TLusFwt4VLt/rA3kEE2H0X6jRFXzEPcF79OeE
      YwvEpXRieaijYzBhMB0GA1UdDgQWBBTB4FgUamWPyQGyoDzpAuE5a5dhRzAfBgNV
      HSMEGDAWgBTB4FgUamWPyQGyoDzpAuE5a5dhRzAPBgNVHRMBAf8EBTADAQH/MA4G
      A1UdDwEB/wQEAwICBDAKBggqhkjOPQQDAgNIADBFAiEAmlugiZCRuv+IPhl6WAr4
      qB9cJU53Ht79BXKdcIfXIpgCIGB3AU6EUGZi92NLhJPDU/X/McXVOh9PR4Jgj7oV
      VYXn
      -----END CERTIFICATE-----
---
apiVersion: v1
kind: Namespace
metadata:
  name: reports
  labels:
    example.com/trust: mesh
