---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: runtimepolicies.runtime.nirmata.io
spec:
  group: runtime.nirmata.io
  names:
    categories:
    - kubetrust
    kind: RuntimePolicy
    plural: runtimepolicies
    shortNames:
    - rpol
    singular: runtimepolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Applied")].status
      name: Applied
      type: string
    - jsonPath: .status.conditions[?(@.type=="Applied")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Applied")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Limits what running pods open, execute and talk to.
        properties:
          spec:
            description: Which pods the policy covers, and what they may do.
            properties:
              behaviors:
                description: The rules. Entries of the same kind are joined.
                items:
                  description: The rules for exactly one kind of thing that a pod does.
                  properties:
                    dns:
                      description: |-
                        Which names it looks up: host names and `*.DOMAIN`. Denied names are reported, and so are all that a
                        non-empty allow list lacks. Only for mode `monitor`.
                      nullable: true
                      properties:
                        allow:
                          description: The exceptions to a `*` in a deny list.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                        deny:
                          description: What is refused even if it is allowed too. `*` refuses all that is not allowed.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                    exec:
                      description: "What it runs: absolute paths, with symbolic links resolved, and `/dir/*` for all below a directory."
                      nullable: true
                      properties:
                        allow:
                          description: The exceptions to a `*` in a deny list.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                        deny:
                          description: What is refused even if it is allowed too. `*` refuses all that is not allowed.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                    network:
                      description: "Where it sends: addresses, CIDRs, host names, and Services as `[HOST.]NAME.NAMESPACE.svc.cluster.local`."
                      nullable: true
                      properties:
                        allow:
                          description: The exceptions to a `*` in a deny list.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                        deny:
                          description: What is refused even if it is allowed too. `*` refuses all that is not allowed.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                    open:
                      description: Which files it opens, written as for `exec`.
                      nullable: true
                      properties:
                        allow:
                          description: The exceptions to a `*` in a deny list.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                        deny:
                          description: What is refused even if it is allowed too. `*` refuses all that is not allowed.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                    protocol:
                      description: |-
                        What it speaks, going by a flow's first payload: `tls`, `tls/ALPN`, `quic`, `ssh`, `dns`, `http/1.1`
                        and `http/2`.
                      nullable: true
                      properties:
                        allow:
                          description: The exceptions to a `*` in a deny list.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                        deny:
                          description: What is refused even if it is allowed too. `*` refuses all that is not allowed.
                          nullable: true
                          properties:
                            expression:
                              description: >-
                                CEL that yields a list of strings. A wrong result is skipped. While it fails,
                                its last list applies.
                              type: string
                            values:
                              description: Fixed values. A wrong one fails the whole policy.
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of network, protocol, exec, open and dns in each entry
                    rule: "[has(self.network), has(self.protocol), has(self.exec), has(self.open), has(self.dns)].exists_one(given, given)"
                maxItems: 64
                type: array
              evaluationInterval:
                description: |-
                  How often each node runs the expressions again, such as `30s` or `1h`. Less than 5s counts as 5s.
                  The default is every 5 minutes if one calls `http.get` or `resource`. Otherwise, and with `0s`, they
                  run only when the policy changes or the daemon starts.
                nullable: true
                type: string
              mode:
                default: monitor
                description: "`monitor` reports what would be blocked. `enforce` blocks it, and reports each block."
                enum:
                - monitor
                - enforce
                type: string
              monitorFilter:
                description: Drops findings that are of no interest. Only for mode `monitor`.
                nullable: true
                properties:
                  expressions:
                    description: >-
                      They run in order, and the first that is false drops the finding. One that
                      fails keeps it.
                    items:
                      description: One test of a finding.
                      properties:
                        expression:
                          description: |-
                            CEL that yields a bool from `event`. That has `kind`, `time`, `comm`, `pid`, `count`, `kernelDenied`,
                            `wouldDeny`, `pod`, and one of `open`, `exec`, `net`, `dns` and `protocol`; ask which with `has()`.
                          minLength: 1
                          type: string
                        name:
                          description: Stands for it in the metric that counts its failures.
                          minLength: 1
                          type: string
                      required:
                      - expression
                      - name
                      type: object
                    maxItems: 64
                    minItems: 1
                    type: array
                required:
                - expressions
                type: object
              namespaceSelector:
                description: |-
                  The labels that its namespace must have. Absent or `{}` selects all. The label
                  `kubernetes.io/metadata.name` holds a namespace's name.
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
              podSelector:
                description: The labels that a pod must have. Absent or `{}` selects all.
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
              variables:
                description: >-
                  Values that later expressions see as `variables.NAME`. Each is computed when it
                  is first used.
                items:
                  description: A named value.
                  properties:
                    expression:
                      description: CEL of any type. It sees the variables before it.
                      type: string
                    name:
                      description: What follows `variables.` in expressions. No two may be the same.
                      type: string
                  required:
                  - expression
                  - name
                  type: object
                  x-kubernetes-map-type: atomic
                type: array
            type: object
            x-kubernetes-validations:
            - message: >-
                a dns behavior only reports; use mode monitor, or block the names with a
                network behavior
              rule: "!has(self.mode) || self.mode != 'enforce' || !has(self.behaviors) || self.behaviors.all(it, !has(it.dns))"
            - message: mode enforce reports every block; remove monitorFilter, or use mode monitor
              rule: "!has(self.mode) || self.mode != 'enforce' || !has(self.monitorFilter)"
            - message: "mode enforce needs podSelector or namespaceSelector; to enforce on every pod, write podSelector: {}"
              rule: "!has(self.mode) || self.mode != 'enforce' || has(self.podSelector) || has(self.namespaceSelector)"
          status:
            description: How the policy fares on the nodes.
            nullable: true
            properties:
              conditions:
                description: They cover all nodes. `Applied` sums up the others.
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
              lastEvaluatedTime:
                description: The newest of the nodes' times.
                format: date-time
                nullable: true
                type: string
              nodes:
                description: >-
                  Each node's word. In a large cluster only some are listed, the failing ones
                  first.
                items:
                  description: How the policy fares on one node.
                  properties:
                    enforcementAvailable:
                      description: In mode `enforce`, whether its kernel has all the rules.
                      nullable: true
                      type: boolean
                    eventSources:
                      description: In mode `monitor`, the streams of events that the policy needs.
                      items:
                        description: A stream of events from a node's kernel.
                        properties:
                          message:
                            description: The cause of a failure.
                            nullable: true
                            type: string
                          name:
                            description: "`openexec-observe`, `exec-trace`, `egress-observe` or `dnsquery`."
                            type: string
                          reason:
                            description: The same in one word, such as `Ready` or `InitializationFailed`.
                            nullable: true
                            type: string
                          status:
                            description: "`True` if it works, `False` if it has failed, and `Unknown` while it starts."
                            type: string
                        required:
                        - name
                        - status
                        type: object
                      type: array
                    lastEvaluatedTime:
                      description: When an evaluation last changed what the node reports.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      description: What is wrong there, or worth knowing.
                      nullable: true
                      type: string
                    nodeName:
                      description: The node.
                      type: string
                    observationAvailable:
                      description: In mode `monitor`, whether its kernel watches for all of them.
                      nullable: true
                      type: boolean
                    podsMatched:
                      description: Whether the policy selects a pod on it.
                      nullable: true
                      type: boolean
                  required:
                  - nodeName
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - nodeName
                x-kubernetes-list-type: map
            type: object
        required:
        - spec
        title: RuntimePolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reports.openreports.io
spec:
  group: openreports.io
  names:
    kind: Report
    plural: reports
    shortNames:
    - reps
    singular: report
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.ownerReferences[0].name
      name: Owner
      type: string
    - jsonPath: .summary.fail
      name: Fail
      type: integer
    - jsonPath: .summary.warn
      name: Warn
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "What policies found in one object: `results` lists it, and `summary` counts it."
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
