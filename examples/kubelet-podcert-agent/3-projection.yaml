# The kubelet's own projection, from the same signer and without the agent. The cluster must serve
# PodCertificateRequests and ClusterTrustBundles, which need feature gates before Kubernetes 1.37.
apiVersion: v1
kind: Pod
metadata: {name: native, namespace: mesh}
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
      projected:
        sources:
          - podCertificate:
              signerName: kubeca.svc/peer
              keyType: ECDSAP256
              credentialBundlePath: creds.pem
          - clusterTrustBundle:
              signerName: kubeca.svc/peer
              labelSelector: {}
              path: ca.crt
