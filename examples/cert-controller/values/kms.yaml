# Signs with a key in AWS KMS. The Secret my-ca holds ca-config.yaml and the files that it names, and my-kms holds
# hsm.yaml (docs/ca-keys.md). The config has an issuer internal.example with the profile server-24h.
# With webhook.enabled, also set webhook.signer: internal.example/server-24h.
ca:
  config:
    secretName: my-ca
  hsm:
    secretName: my-kms
serviceAccount:
  # Not needed with EKS Pod Identity.
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/cert-controller
defaultIssuer:
  name: internal
  spec:
    issuerLabel: internal.example
    profiles: [server-24h]
    defaultProfile: server-24h
podSigner:
  domains: [internal.example]
