# One certificate in every format: PKCS#8, combined PEM for HAProxy, DER, and PKCS#12 stores for Java.
# Like the others in this folder, it needs ../2-server.yaml and the issuer kubeca: the chart's, or else ../1-issuer.yaml.
apiVersion: v1
kind: Secret
metadata:
  name: orders-store
  namespace: shop
stringData:
  password: replace-me
---
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: Certificate
metadata:
  name: orders
  namespace: shop
spec:
  issuerRef:
    name: kubeca
  secretName: orders-tls
  dnsNames: [orders.shop.svc]
  privateKey:
    encoding: PKCS8
  additionalOutputFormats:
    - type: CombinedPEM # tls-combined.pem
    - type: DER # key.der
  keystores:
    # keystore.p12 and truststore.p12
    pkcs12:
      create: true
      passwordSecretRef:
        name: orders-store
        key: password
