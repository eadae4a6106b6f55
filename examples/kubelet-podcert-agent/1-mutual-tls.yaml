# Two restricted pods, each with a SPIFFE ID of its own. Put your programs in place of busybox.
#   kubectl -n mesh exec web -- cat /run/id/creds.pem | openssl x509 -noout -ext subjectAltName
apiVersion: v1
kind: Namespace
metadata:
  name: mesh
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: web, namespace: mesh}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: checkout, namespace: mesh}
---
# It comes before its pod, whose first certificate then has the name web.mesh.svc.
apiVersion: v1
kind: Service
metadata: {name: web, namespace: mesh}
spec:
  selector: {app: web}
  ports: [{port: 8443}]
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: mesh
  labels: {app: web}
spec:
  serviceAccountName: web
  # With fsGroup, only root and that group can read the key.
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
          # The key and the chain in one file, so that one read gives a matching pair.
          credentialBundlePath: creds.pem
          trustBundlePath: ca.crt
---
apiVersion: v1
kind: Pod
metadata:
  name: checkout
  namespace: mesh
spec:
  serviceAccountName: checkout
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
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
          signerName: kubeca.svc/client
          credentialBundlePath: creds.pem
          trustBundlePath: ca.crt
