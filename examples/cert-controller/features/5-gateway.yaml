# A wildcard certificate for a Gateway's listener. It needs Gateway API, the chart's ingress.enabled, and the issuer
# of 4-ingress.yaml.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: front
  namespace: shop
  annotations:
    kubeca.effectivesecurity/issuer: intranet
spec:
  gatewayClassName: example
  listeners:
    - name: https
      hostname: "*.shop.example.com"
      port: 443
      protocol: HTTPS
      tls:
        certificateRefs:
          - name: front-tls
