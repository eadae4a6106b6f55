# A client certificate that carries a SPIFFE ID, lasts 8 hours, and is renewed with 2 hours left.
apiVersion: kubeca.effectivesecurity/v1alpha1
kind: Certificate
metadata:
  name: checkout
  namespace: shop
spec:
  issuerRef:
    name: kubeca
  profile: client-24h
  secretName: checkout-tls
  uris:
    - spiffe://cluster.local/ns/shop/sa/checkout
  duration: 8h
  renewBefore: 2h
  secretTemplate:
    labels:
      app: checkout
