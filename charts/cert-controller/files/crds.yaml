---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: certificates.kubeca.effectivesecurity
spec:
  group: kubeca.effectivesecurity
  names:
    categories:
    - kubetrust
    kind: Certificate
    plural: certificates
    shortNames:
    - cert
    - certs
    - ktcert
    singular: certificate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.secretName
      name: Secret
      type: string
    - jsonPath: .spec.issuerRef.name
      name: Issuer
      type: string
    - jsonPath: .spec.profile
      name: Profile
      type: string
    - jsonPath: .status.notAfter
      name: Not After
      type: string
    - jsonPath: .status.renewalTime
      name: Renewal
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A certificate and its key, kept in a TLS Secret and renewed before it ends.
        properties:
          spec:
            description: The names, lifetime and key that the certificate should have.
            properties:
              additionalOutputFormats:
                description: More files to keep in the Secret.
                items:
                  description: One more file in the Secret.
                  properties:
                    type:
                      description: "`CombinedPEM` adds `tls-combined.pem`: the key, then the chain. `DER` adds `key.der`: the key in binary."
                      enum:
                      - CombinedPEM
                      - DER
                      type: string
                  required:
                  - type
                  type: object
                maxItems: 2
                type: array
              commonName:
                description: >-
                  The subject's common name. It is not added to the other names, and TLS clients
                  ignore it.
                maxLength: 64
                nullable: true
                type: string
              dnsNames:
                description: DNS names. The first label may be `*`.
                items:
                  type: string
                type: array
              duration:
                description: |-
                  The lifetime, such as `24h` or `90m`. Defaults to the profile's expiry, and is shortened to that
                  and to the issuer's maxDuration. The condition `LifetimeShortened` then says so.
                maxLength: 64
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 1m in the units h, m and s, such as 2160h for 90
                    days
                  optionalOldSelf: true
                  rule: >-
                    (oldSelf.hasValue() && oldSelf.value() == self) ||
                    (self.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$') && duration(self) >=
                    duration('1m'))
              emailAddresses:
                description: Email addresses.
                items:
                  type: string
                type: array
              ipAddresses:
                description: IPv4 and IPv6 addresses.
                items:
                  type: string
                type: array
              issuerRef:
                description: The ClusterIssuer that signs.
                properties:
                  name:
                    description: The ClusterIssuer's name.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              keystores:
                description: Password-protected stores to keep in the Secret, such as Java reads.
                nullable: true
                properties:
                  pkcs12:
                    description: "`keystore.p12`, with the key and the chain, and `truststore.p12`, with the roots."
                    nullable: true
                    properties:
                      create:
                        description: Whether to keep the two stores in the Secret.
                        type: boolean
                      passwordSecretRef:
                        description: Where the password of both is. It is read each minute.
                        nullable: true
                        properties:
                          key:
                            description: The key in its data.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - key
                        - name
                        type: object
                    required:
                    - create
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .passwordSecretRef
                      message: is required when create is true
                      rule: "!self.create || has(self.passwordSecretRef)"
                type: object
              kubernetesNames:
                description: Names taken from Services in the same namespace.
                nullable: true
                properties:
                  includeClusterIP:
                    description: Also add each Service's cluster IPs.
                    type: boolean
                  includeUnqualified:
                    description: Also add `<service>.<namespace>.svc`.
                    type: boolean
                  services:
                    description: |-
                      Each adds `<service>.<namespace>.svc.<cluster domain>`. The first certificate waits for all of these
                      Services. A renewal leaves out those that no longer exist.
                    items:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    type: array
                type: object
              privateKey:
                description: The kind of key. Defaults to a new ECDSA P-256 key for each certificate.
                nullable: true
                properties:
                  algorithm:
                    default: ECDSA
                    description: "`ECDSA`, `RSA` or `Ed25519`."
                    enum:
                    - ECDSA
                    - RSA
                    - Ed25519
                    type: string
                  encoding:
                    description: How a private key is written.
                    enum:
                    - PKCS1
                    - PKCS8
                    nullable: true
                    type: string
                  rotationPolicy:
                    default: Always
                    description: |-
                      `Always` makes a new key for each certificate. `Never` keeps the stored key while its algorithm
                      and size fit.
                    enum:
                    - Always
                    - Never
                    type: string
                  size:
                    description: "Bits: 256 (default), 384 or 521 for ECDSA; 2048 (default), 3072 or 4096 for RSA."
                    format: int64
                    nullable: true
                    type: integer
                type: object
                x-kubernetes-validations:
                - fieldPath: .size
                  message: must be 256, 384 or 521 for ECDSA, and 2048, 3072 or 4096 for RSA
                  rule: "!has(self.size) || (has(self.algorithm) && self.algorithm == 'Ed25519') || self.size in (has(self.algorithm) && self.algorithm == 'RSA' ? [2048, 3072, 4096] : [256, 384, 521])"
                - fieldPath: .size
                  message: must be left out for Ed25519
                  rule: "!has(self.size) || !has(self.algorithm) || self.algorithm != 'Ed25519'"
              profile:
                description: |-
                  One of the issuer's profiles, which sets the usages and the longest lifetime. Defaults to the
                  issuer's defaultProfile.
                nullable: true
                type: string
              renewBefore:
                description: >-
                  How long before its end the certificate is renewed. Defaults to a third of the
                  lifetime.
                maxLength: 64
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: >-
                    must be a duration of at least 30s in the units h, m and s, such as 2160h for
                    90 days
                  optionalOldSelf: true
                  rule: >-
                    (oldSelf.hasValue() && oldSelf.value() == self) ||
                    (self.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$') && duration(self) >=
                    duration('30s'))
              renewBeforePercentage:
                description: "In place of renewBefore: the share of the certificate's life, from 1 to 99, that is left when it is renewed."
                format: int32
                maximum: 99.0
                minimum: 1.0
                nullable: true
                type: integer
              secretName:
                description: >-
                  The Secret to keep, in the same namespace. Defaults to the Certificate's name.
                  Fixed once set.
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              secretTemplate:
                description: Labels and annotations to keep on the Secret.
                nullable: true
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations for the Secret.
                    type: object
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels for the Secret.
                    type: object
                type: object
              subject:
                description: >-
                  The rest of the subject. The issuer's policy.allowedSubjects must allow each
                  value.
                nullable: true
                properties:
                  countries:
                    description: "`C`, as two capital letters."
                    items:
                      pattern: ^[A-Z]{2}$
                      type: string
                    maxItems: 16
                    type: array
                  localities:
                    description: "`L`."
                    items:
                      maxLength: 128
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                  organizationalUnits:
                    description: "`OU`."
                    items:
                      maxLength: 64
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                  organizations:
                    description: "`O`. Many servers read these as groups."
                    items:
                      maxLength: 64
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                  provinces:
                    description: "`ST`."
                    items:
                      maxLength: 128
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                type: object
              uris:
                description: URIs, such as a SPIFFE ID.
                items:
                  type: string
                type: array
            required:
            - issuerRef
            type: object
            x-kubernetes-validations:
            - message: >-
                give at least one name in dnsNames, ipAddresses, uris, emailAddresses or
                kubernetesNames.services
              rule: >-
                (has(self.dnsNames) && size(self.dnsNames) > 0) || (has(self.ipAddresses) &&
                size(self.ipAddresses) > 0) || (has(self.uris) && size(self.uris) > 0) ||
                (has(self.emailAddresses) && size(self.emailAddresses) > 0) || (has(self.kubernetesNames)
                && has(self.kubernetesNames.services) && size(self.kubernetesNames.services) > 0)
            - fieldPath: .secretName
              message: cannot be changed or removed once set; create another Certificate
              rule: "!has(oldSelf.secretName) || (has(self.secretName) && self.secretName == oldSelf.secretName)"
            - fieldPath: .renewBefore
              message: must be shorter than duration
              rule: "!has(self.duration) || !has(self.renewBefore) || !self.duration.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$') || !self.renewBefore.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$') || duration(self.renewBefore) < duration(self.duration)"
            - fieldPath: .renewBeforePercentage
              message: cannot be set together with renewBefore
              rule: "!has(self.renewBefore) || !has(self.renewBeforePercentage)"
          status:
            description: What the controller last saw and did.
            nullable: true
            properties:
              conditions:
                description: |-
                  `Ready` says whether the Secret holds a usable certificate, `Issuing` whether a new one is due.
                  With PKCS#12 stores, `KeystoresReady` says whether they are up to date. `LifetimeShortened` and
                  `NamesOmitted` are present only while the Certificate gets less than it asks for.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              failedAttempts:
                description: Failures to sign or to write the Secret since the last success.
                format: int32
                nullable: true
                type: integer
              issuerKeyID:
                description: The subject key identifier of the CA that signed it.
                nullable: true
                type: string
              issuerLabel:
                description: The ca-config issuer that signed it.
                nullable: true
                type: string
              lastFailureTime:
                description: When the last of those failures happened.
                format: date-time
                nullable: true
                type: string
              lastRenewRequest:
                description: The value of the renew-requested annotation that was last served.
                nullable: true
                type: string
              notAfter:
                description: When the certificate ends.
                format: date-time
                nullable: true
                type: string
              notBefore:
                description: When the certificate starts.
                format: date-time
                nullable: true
                type: string
              renewalTime:
                description: >-
                  When it will be renewed. Absent if it ends with its CA, and so waits for a new
                  CA.
                format: date-time
                nullable: true
                type: string
              revision:
                description: How many certificates have been issued.
                format: int64
                nullable: true
                type: integer
              serialNumber:
                description: The certificate's serial number.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Certificate
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterissuers.kubeca.effectivesecurity
spec:
  group: kubeca.effectivesecurity
  names:
    categories:
    - kubetrust
    kind: ClusterIssuer
    plural: clusterissuers
    shortNames:
    - cissuer
    singular: clusterissuer
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.issuerLabel
      name: Label
      type: string
    - jsonPath: .status.caNotAfter
      name: CA Not After
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Offers one of the controller's CAs to Certificates, under naming rules.
        properties:
          spec:
            description: Which CA is offered, with which profiles, to whom.
            properties:
              caBundle:
                description: |-
                  Publishes the root certificate to each namespace that holds one of this issuer's Certificates, and
                  to those that it selects.
                nullable: true
                properties:
                  additionalRoots:
                    description: |-
                      Further CA certificates for the ConfigMap, as PEM, such as another cluster's root. Secrets and pod
                      volumes do not get them.
                    maxLength: 262144
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must hold no private key
                      rule: "!self.contains('PRIVATE KEY')"
                  configMapName:
                    description: The ConfigMap whose key `ca.crt` holds the root.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  namespaceSelector:
                    description: >-
                      Further namespaces that get the ConfigMap, with or without Certificates. `{}`
                      selects all.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                required:
                - configMapName
                type: object
              defaultProfile:
                description: The profile of Certificates that name none.
                maxLength: 253
                nullable: true
                type: string
              issuerLabel:
                description: >-
                  The label of an issuer in the controller's ca-config, or `kubeca.svc` for the
                  embedded CA.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; create another ClusterIssuer
                  rule: self == oldSelf
              policy:
                description: |-
                  Who may ask for which names. Without a policy, a namespace may ask for its own names and for names outside
                  the cluster.
                nullable: true
                properties:
                  allowIPAddresses:
                    description: Whether certificates may hold IP addresses.
                    type: boolean
                  allowedCommonNames:
                    description: |-
                      The common name must match one of these. Servers read it as a user name, so absent allows only
                      `<user>@<namespace>` and host names that the issuer would sign. `[]` allows none.
                    items:
                      maxLength: 16384
                      pattern: ^(\$+\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}|\$+[^${]|[^$])*\$*$
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be an RE2 expression, such as ^[a-z0-9-]+\.example\.com$
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(expression,
                        ''.matches(expression) in [true, false]))
                  allowedDNSNames:
                    description: |-
                      Each DNS name must match one of these. Absent allows the namespace's own names and names outside the
                      cluster, `[]` none.
                    items:
                      maxLength: 16384
                      pattern: ^(\$+\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}|\$+[^${]|[^$])*\$*$
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be an RE2 expression, such as ^[a-z0-9-]+\.example\.com$
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(expression,
                        ''.matches(expression) in [true, false]))
                  allowedEmailAddresses:
                    description: Each email address must match one of these. Absent allows all, `[]` none.
                    items:
                      maxLength: 16384
                      pattern: ^(\$+\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}|\$+[^${]|[^$])*\$*$
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be an RE2 expression, such as ^[a-z0-9-]+\.example\.com$
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(expression,
                        ''.matches(expression) in [true, false]))
                  allowedIPRanges:
                    description: |-
                      Narrows `allowIPAddresses` to these CIDRs, such as `10.0.0.0/8`. Absent allows all but the cluster IPs of
                      other namespaces' Services, `[]` none.
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be a CIDR, such as 10.0.0.0/8 or fd00::/64
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(range,
                        isCIDR(range.trim())))
                  allowedSubjects:
                    description: |-
                      Each part of a Certificate's `subject`, written as `O=value`, `OU=value`, `C=value`, `ST=value` or
                      `L=value`, must match one of these. Servers read them as groups, so absent allows none.
                    items:
                      maxLength: 16384
                      pattern: ^(\$+\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}|\$+[^${]|[^$])*\$*$
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be an RE2 expression, such as ^[a-z0-9-]+\.example\.com$
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(expression,
                        ''.matches(expression) in [true, false]))
                  allowedURIs:
                    description: >-
                      Each URI must match one of these. Absent allows all but SPIFFE IDs outside
                      `/ns/<namespace>/`, `[]` none.
                    items:
                      maxLength: 16384
                      pattern: ^(\$+\{(NAMESPACE|NAME|CLUSTER_DOMAIN|SERVICE_ACCOUNT)\}|\$+[^${]|[^$])*\$*$
                      type: string
                    maxItems: 256
                    nullable: true
                    type: array
                    x-kubernetes-validations:
                    - message: each entry must be an RE2 expression, such as ^[a-z0-9-]+\.example\.com$
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) || (self.all(expression,
                        ''.matches(expression) in [true, false]))
                  maxDuration:
                    description: Longer lifetimes are shortened to this.
                    maxLength: 64
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        must be a duration of at least 1m in the units h, m and s, such as 2160h for 90
                        days
                      optionalOldSelf: true
                      rule: >-
                        (oldSelf.hasValue() && oldSelf.value() == self) ||
                        (self.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|μs|ms|s|m|h))+$') && duration(self) >=
                        duration('1m'))
                  namespaceSelector:
                    description: The namespaces that may use the issuer. Absent selects all.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: each operator must be In or NotIn with values, or Exists or DoesNotExist without
                      optionalOldSelf: true
                      rule: "(oldSelf.hasValue() && oldSelf.value() == self) || (!has(self.matchExpressions) || self.matchExpressions.all(term, has(term.values) && size(term.values) > 0 ? term.operator in ['In', 'NotIn'] : term.operator in ['Exists', 'DoesNotExist']))"
                type: object
              priority:
                description: |-
                  Of the issuers that could answer a pod's request or a CertificateSigningRequest, the one with the highest
                  priority does, and then the oldest. Absent means 0.
                format: int32
                nullable: true
                type: integer
              profiles:
                description: The profiles that Certificates may ask for. Empty offers all that the CA serves.
                items:
                  maxLength: 253
                  type: string
                maxItems: 256
                type: array
              selectProfileByDuration:
                description: |-
                  A Certificate that names no profile, and whose duration is longer than defaultProfile allows, gets an
                  offered profile with a longer expiry that has the same usages and allows the same names.
                type: boolean
              spiffe:
                description: The SPIFFE trust domain that this issuer speaks for.
                nullable: true
                properties:
                  trustDomain:
                    description: A lower-case DNS name, such as `cluster.local`.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - trustDomain
                type: object
            required:
            - issuerLabel
            type: object
            x-kubernetes-validations:
            - fieldPath: .defaultProfile
              message: must be one of profiles
              rule: "!has(self.defaultProfile) || size(self.defaultProfile) == 0 || !has(self.profiles) || size(self.profiles) == 0 || self.defaultProfile in self.profiles"
          status:
            description: The CA behind the issuer.
            nullable: true
            properties:
              caCertificate:
                description: The signing CA and any further intermediates, as PEM.
                nullable: true
                type: string
              caNotAfter:
                description: The earliest end of any certificate in the chain.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: "`Ready` says whether the issuer can sign. `CABundleValid` is there, and false, while `caBundle` is wrong."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              issuerKeyID:
                description: The signing CA's subject key identifier.
                nullable: true
                type: string
              profiles:
                description: The profiles on offer, by name.
                items:
                  description: A profile on offer.
                  properties:
                    backdate:
                      description: How far in the past certificates start, to allow for slow clocks.
                      type: string
                    expiry:
                      description: The longest lifetime.
                      type: string
                    name:
                      description: What a Certificate puts in `spec.profile`.
                      type: string
                    usages:
                      description: What certificates may be used for.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                nullable: true
                type: array
              rootCertificate:
                description: The root that clients should trust, as PEM. There are several during a rotation.
                nullable: true
                type: string
              rotation:
                description: Present while the CA is being replaced.
                nullable: true
                properties:
                  held:
                    description: >-
                      While publishing, whether the annotation kubetrust.io/hold-rotation keeps the
                      next CA from signing.
                    nullable: true
                    type: boolean
                  nextIssuerKeyID:
                    description: While publishing, the subject key identifier of the CA that will sign.
                    nullable: true
                    type: string
                  nextStepTime:
                    description: When the phase ends, if it waits only for that time.
                    format: date-time
                    nullable: true
                    type: string
                  phase:
                    description: |-
                      `Publishing`: the new root goes to every bundle while the old key signs. `Reissuing`: the new key
                      replaces every certificate. `Retiring`: the old root stays until all that it signed has ended.
                    enum:
                    - Publishing
                    - Reissuing
                    - Retiring
                    type: string
                  retiringKeyIDs:
                    description: The key identifiers of the earlier CAs whose roots are still trusted.
                    items:
                      type: string
                    nullable: true
                    type: array
                  unwrittenTargets:
                    description: Some of the Secrets and bundles that could not be given the new root.
                    items:
                      type: string
                    nullable: true
                    type: array
                required:
                - phase
                type: object
            type: object
        required:
        - spec
        title: ClusterIssuer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
