# Each replica gets its own certificate in /etc/tls. Needs the chart's webhook.enabled=true.
apiVersion: v1
kind: ServiceAccount
metadata: {name: orders, namespace: shop}
---
# Its name goes into the certificates of the Pods that it selects.
apiVersion: v1
kind: Service
metadata: {name: orders, namespace: shop}
spec:
  selector: {app: orders}
  ports: [{port: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: orders, namespace: shop}
spec:
  replicas: 2
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels:
        app: orders
        kubeca.effectivesecurity/inject: "true"
      annotations:
        kubeca.effectivesecurity/issuer: kubeca
        # The rest is optional.
        kubeca.effectivesecurity/profile: peer-24h
        kubeca.effectivesecurity/mount-path: /etc/tls
        kubeca.effectivesecurity/containers: app
    spec:
      serviceAccountName: orders
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: app
          image: busybox:1.37
          command: [sleep, infinity]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
