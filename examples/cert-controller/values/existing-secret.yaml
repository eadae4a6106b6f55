# Signs with an intermediate that something else issues and renews, in a TLS Secret in the release's namespace.
ca:
  existingSecret: issuing-ca
