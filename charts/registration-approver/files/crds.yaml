---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: managedclusters.cluster.open-cluster-management.io
spec:
  group: cluster.open-cluster-management.io
  names:
    kind: ManagedCluster
    plural: managedclusters
    shortNames:
    - mcl
    - mcls
    singular: managedcluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.hubAcceptsClient
      name: Hub Accepted
      type: boolean
    - jsonPath: .spec.managedClusterClientConfigs[*].url
      name: Managed Cluster URLs
      type: string
    - jsonPath: .status.conditions[?(@.type=="ManagedClusterJoined")].status
      name: Joined
      type: string
    - jsonPath: .status.conditions[?(@.type=="ManagedClusterConditionAvailable")].status
      name: Available
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A cluster that has joined this hub, or asks to.
        properties:
          spec:
            description: How the hub treats the cluster.
            properties:
              hubAcceptsClient:
                description: True gives the cluster's agent its access to the hub, and false takes that away.
                nullable: true
                type: boolean
              leaseDurationSeconds:
                default: 60
                description: >-
                  Seconds between heartbeats. The cluster is Unknown after five without one. 0
                  means 60.
                format: int32
                type: integer
              managedClusterClientConfigs:
                description: Where others can reach the cluster's API server.
                items:
                  description: One address of a cluster's API server.
                  properties:
                    caBundle:
                      description: The CAs that it is verified by, as base64 of PEM.
                      format: byte
                      nullable: true
                      type: string
                    url:
                      description: It starts with https://.
                      type: string
                  required:
                  - url
                  type: object
                nullable: true
                type: array
              taints:
                description: >-
                  Reasons not to place work on the cluster. The hub keeps those for being
                  unreachable and unavailable.
                items:
                  description: One reason not to place work on a cluster.
                  properties:
                    effect:
                      description: What it does to placement.
                      enum:
                      - NoSelect
                      - PreferNoSelect
                      - NoSelectIfNew
                      type: string
                    key:
                      description: What tolerations name.
                      maxLength: 316
                      type: string
                    timeAdded:
                      description: When it was added.
                      format: date-time
                      nullable: true
                      type: string
                    value:
                      description: What they may also compare.
                      maxLength: 1024
                      nullable: true
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                nullable: true
                type: array
            type: object
          status:
            description: What the hub and the cluster's agent report.
            nullable: true
            properties:
              allocatable:
                additionalProperties:
                  description: >-
                    IntOrString is a type that can hold an int32 or a string.  When used in JSON or
                    YAML marshalling and unmarshalling, it produces or consumes the inner type. 
                    This allows you to have, for example, a JSON field that can accept a name or number.
                  x-kubernetes-int-or-string: true
                description: What its schedulable nodes offer to pods.
                nullable: true
                type: object
              capacity:
                additionalProperties:
                  description: >-
                    IntOrString is a type that can hold an int32 or a string.  When used in JSON or
                    YAML marshalling and unmarshalling, it produces or consumes the inner type. 
                    This allows you to have, for example, a JSON field that can accept a name or number.
                  x-kubernetes-int-or-string: true
                description: The resources of all its nodes together.
                nullable: true
                type: object
              clusterClaims:
                description: "Its ClusterClaims: the reserved ones, and then the others."
                items:
                  description: One fact that a cluster states about itself.
                  properties:
                    name:
                      description: The ClusterClaim's name.
                      maxLength: 253
                      minLength: 1
                      nullable: true
                      type: string
                    value:
                      description: Its value.
                      maxLength: 1024
                      minLength: 1
                      nullable: true
                      type: string
                  type: object
                nullable: true
                type: array
              conditions:
                description: Whether the cluster is accepted, has joined and is available.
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
              managedNamespaces:
                description: Kept for Open Cluster Management's cluster sets, which write it.
                items:
                  description: A namespace that a cluster set wants on the cluster.
                  properties:
                    clusterSet:
                      description: The set.
                      type: string
                    conditions:
                      description: Whether it is there.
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
                    name:
                      description: The namespace.
                      maxLength: 63
                      type: string
                  required:
                  - clusterSet
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - clusterSet
                - name
                x-kubernetes-list-type: map
              version:
                description: What it runs.
                nullable: true
                properties:
                  kubernetes:
                    description: Such as v1.34.3.
                    nullable: true
                    type: string
                type: object
            type: object
        required:
        - spec
        title: ManagedCluster
        type: object
    served: true
    storage: true
    subresources:
      status: {}
