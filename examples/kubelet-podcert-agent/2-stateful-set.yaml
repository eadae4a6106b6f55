# Each replica's certificate has its own name, such as db-0.db.mesh.svc, and no other replica's.
apiVersion: v1
kind: Service
metadata: {name: db, namespace: mesh}
spec:
  clusterIP: None
  selector: {app: db}
  ports: [{port: 8443}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: mesh}
spec:
  serviceName: db
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: app
          image: busybox:1.37
          command: [sleep, infinity]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: id, mountPath: /run/id}]
      volumes:
        - name: id
          csi:
            driver: podcert.kubetrust.io
            readOnly: true
            volumeAttributes:
              signerName: kubeca.svc/peer
              keyType: ECDSAP384
              # Attributes are strings, so numbers need quotes.
              maxExpirationSeconds: "28800"
              credentialBundlePath: creds.pem
              # For programs that want the two apart.
              keyPath: tls/tls.key
              certificateChainPath: tls/tls.crt
              trustBundlePath: ca.crt
              # Waits for this Service, and takes no other's name.
              userAnnotations: '{"podcert.kubetrust.io/services": "db"}'
