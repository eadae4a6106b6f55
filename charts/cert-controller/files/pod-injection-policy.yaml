# Keeps a Pod's Certificate to what the Pod's creator asked for. docs/pod-injection.md explains why.
# The chart fills in the first variable, which must stay a JSON literal.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubetrust-pod-injection
spec:
  failurePolicy: Fail
  # Server-side apply takes this as one value, so the defaults are spelt out, or a second apply would conflict.
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [kubeca.effectivesecurity]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [certificates]
        scope: "*"
      # Bindings are left alone: nodes cannot bind, and some schedulers copy a Pod's annotations to its Binding.
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [pods, pods/status]
        scope: "*"
  variables:
    - name: controller
      expression: '"system:serviceaccount:kubetrust-cert-controller:cert-controller"'
    - name: isCertificate
      expression: request.resource.resource == 'certificates'
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([])
    - name: oldOwners
      expression: "oldObject == null ? [] : oldObject.metadata.?ownerReferences.orValue([])"
    - name: isForPod
      expression: >-
        (variables.owners + variables.oldOwners).exists(owner,
          owner.?controller.orValue(false) && owner.apiVersion == 'v1' && owner.kind == 'Pod')
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: >-
        !variables.isCertificate || !variables.isForPod
        || request.userInfo.?username.orValue('') == variables.controller
        || (oldObject != null && object.spec == oldObject.spec
            && variables.owners.all(owner, owner in variables.oldOwners))
      reason: Forbidden
      message: only cert-controller may create a Certificate that a Pod controls, change its spec, or add to its owners
    - expression: >-
        variables.isCertificate || variables.annotations == variables.oldAnnotations
        || (variables.annotations.all(key, !key.startsWith('kubeca.effectivesecurity/') || key in variables.oldAnnotations)
            && variables.oldAnnotations.all(key, !key.startsWith('kubeca.effectivesecurity/')
                 || (key in variables.annotations && variables.annotations[key] == variables.oldAnnotations[key])))
      reason: Forbidden
      message: a Pod's annotations under kubeca.effectivesecurity/ are fixed when it is created; replace the Pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubetrust-pod-injection
spec:
  policyName: kubetrust-pod-injection
  validationActions: [Deny]
