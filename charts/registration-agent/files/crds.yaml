---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterclaims.cluster.open-cluster-management.io
spec:
  group: cluster.open-cluster-management.io
  names:
    kind: ClusterClaim
    plural: clusterclaims
    singular: clusterclaim
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A fact about this cluster, which its agent reports to the hub.
        properties:
          spec:
            description: The fact.
            properties:
              value:
                description: What is claimed under the object's name.
                maxLength: 1024
                minLength: 1
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ClusterClaim
        type: object
    served: true
    storage: true
