# Confines each node's agent to its own node, and to our signers. docs/security.md explains why.
# The chart fills in the first two variables. cert-controller reads them, so they must stay JSON literals.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubetrust-pod-certificates
spec:
  failurePolicy: Fail
  # Server-side apply takes this as one value, so the defaults are spelt out, or a second apply would conflict.
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [certificates.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [podcertificaterequests, certificatesigningrequests]
        scope: "*"
  variables:
    - name: agent
      expression: '"system:serviceaccount:kubetrust-kubelet-podcert-agent:kubelet-podcert-agent"'
    - name: domains
      expression: '["kubeca.svc"]'
    - name: byAgent
      expression: request.userInfo.?username.orValue('') == variables.agent
    - name: forOurSigner
      expression: variables.domains.exists(domain, object.spec.?signerName.orValue('').startsWith(domain + '/'))
    - name: forPod
      expression: request.resource.resource == 'podcertificaterequests'
  validations:
    - expression: "!variables.byAgent || variables.forOurSigner"
      reason: Forbidden
      messageExpression: "'the pod agent may ask only signers in these domains: ' + variables.domains.join(', ')"
    - expression: >-
        !variables.forPod || !variables.forOurSigner || variables.byAgent
        || ('system:nodes' in request.userInfo.?groups.orValue([])
            && request.userInfo.username == 'system:node:' + object.spec.nodeName)
      reason: Forbidden
      messageExpression: "'only the kubelet of that node, or ' + variables.agent + ', may ask this signer for a pod'"
    - expression: >-
        !variables.forPod || !variables.byAgent
        || (request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.spec.nodeName]
            && request.userInfo.?extra[?'authentication.kubernetes.io/node-uid'].orValue([]) == [object.spec.nodeUID])
      reason: Forbidden
      message: the pod agent may ask only as the node that its token is bound to
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubetrust-pod-certificates
spec:
  policyName: kubetrust-pod-certificates
  validationActions: [Deny]
