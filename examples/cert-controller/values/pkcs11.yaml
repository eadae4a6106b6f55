# Signs with a key in a PKCS#11 token. The Secret my-ca holds ca-config.yaml and the files that it names. The Secret
# my-hsm holds the PIN file and hsm.yaml, whose path is under /opt/hsm (docs/ca-keys.md). The config has an issuer
# kubeca.svc with the profile peer-24h. With webhook.enabled, it also needs the profile webhook.
ca:
  config:
    secretName: my-ca
  hsm:
    secretName: my-hsm
defaultIssuer:
  spec:
    profiles: [peer-24h]

# Copies the module, and the libraries that it needs, from an image of yours.
initContainers:
  - name: module
    image: registry.example/team/hsm-client:1.0
    command: [cp, -RL, /opt/hsm/., /out]
    volumeMounts:
      - {name: module, mountPath: /out}
    securityContext:
      runAsUser: 65532
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
extraVolumes:
  - {name: module, emptyDir: {}}
extraVolumeMounts:
  - {name: module, mountPath: /opt/hsm, readOnly: true}
extraEnv:
  - {name: LD_LIBRARY_PATH, value: /opt/hsm}
