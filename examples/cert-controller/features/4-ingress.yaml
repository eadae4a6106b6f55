# A certificate for an Ingress's hosts, kept in the Secret storefront-tls. It needs the chart's ingress.enabled.
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: ClusterIssuer
metadata:
  name: intranet
spec:
  issuerLabel: kubeca.svc
  profiles: [server]
  defaultProfile: server
  policy:
    maxDuration: 2160h
    # Each namespace has a subdomain.
    allowedDNSNames:
      - ^(([a-z0-9-]+|\*)\.)?${NAMESPACE}\.example\.com$
    allowedURIs: []
    allowedEmailAddresses: []
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: storefront
  namespace: shop
  annotations:
    kubeca.effectivesecurity/issuer: intranet
    kubeca.effectivesecurity/duration: 720h
spec:
  tls:
    - secretName: storefront-tls
      hosts: [shop.example.com]
  rules:
    - host: shop.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: web
                port:
                  number: 443
