# Keeps bootstrap users and agents from deciding about their own cluster. docs/registration.md explains why.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubetrust-managed-clusters
spec:
  failurePolicy: Fail
  # Server-side apply takes this as one value, so the defaults are spelt out, or a second apply would conflict.
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [cluster.open-cluster-management.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        # A write to the status cannot change the spec, the labels or the annotations.
        resources: [managedclusters]
        scope: "*"
  # A variable is evaluated only when it is used, so most writes ask the authorizer nothing.
  variables:
    - name: isNew
      expression: request.operation == 'CREATE'
    - name: name
      expression: object.metadata.?name.orValue('')
    - name: mayAccept
      expression: >-
        authorizer.group('register.open-cluster-management.io').resource('managedclusters').subresource('accept')
        .name(variables.name).check('update').allowed()
    - name: set
      expression: object.metadata.?labels[?'cluster.open-cluster-management.io/clusterset'].orValue('')
    - name: oldSet
      expression: >-
        variables.isNew ? '' : oldObject.metadata.?labels[?'cluster.open-cluster-management.io/clusterset'].orValue('')
  validations:
    - expression: >-
        object.?spec.?hubAcceptsClient.orValue(false)
        == (variables.isNew ? false : oldObject.?spec.?hubAcceptsClient.orValue(false))
        || variables.mayAccept
      reason: Forbidden
      message: >-
        changing spec.hubAcceptsClient needs the right to update managedclusters/accept
        in register.open-cluster-management.io
    - expression: >-
        ['kubetrust.io/agent-name', 'open-cluster-management.io/automatically-accepted-on'].all(key,
        variables.isNew ? !object.metadata.?annotations[?key].hasValue()
        : object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
        || variables.mayAccept
      reason: Forbidden
      message: >-
        changing the annotation kubetrust.io/agent-name or open-cluster-management.io/automatically-accepted-on
        needs the right to update managedclusters/accept in register.open-cluster-management.io
    # One rule for each set, so that the message can name it.
    - expression: >-
        variables.set == variables.oldSet || variables.oldSet == ''
        || authorizer.group('cluster.open-cluster-management.io').resource('managedclustersets').subresource('join')
        .name(variables.oldSet).check('create').allowed()
      reason: Forbidden
      messageExpression: >-
        'leaving the cluster set ' + variables.oldSet + ' needs the right to create managedclustersets/join for it'
    - expression: >-
        variables.set == variables.oldSet || variables.set == ''
        || authorizer.group('cluster.open-cluster-management.io').resource('managedclustersets').subresource('join')
        .name(variables.set).check('create').allowed()
      reason: Forbidden
      messageExpression: >-
        'joining the cluster set ' + variables.set + ' needs the right to create managedclustersets/join for it'
    # The last three spare what is already stored, so that an older object can still be updated and deleted.
    - expression: >-
        object.?spec.?managedClusterClientConfigs.orValue([]).all(config,
        config.?url.orValue('').startsWith('https://')
        || (!variables.isNew && config in oldObject.?spec.?managedClusterClientConfigs.orValue([])))
      reason: Invalid
      message: each url in spec.managedClusterClientConfigs must start with https://
    - expression: "!variables.isNew || variables.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')"
      reason: Invalid
      message: a cluster's name is at most 63 lower-case letters and digits, with - between them
    - expression: >-
        !variables.isNew || !(variables.name.startsWith('kube-') || variables.name.startsWith('kubetrust-')
        || variables.name in ['work', 'registration', 'managed-clusters', 'default', 'open-cluster-management',
        'open-cluster-management-agent', 'open-cluster-management-hub'])
      reason: Invalid
      message: that name is reserved on the hub, as are all that begin with kube- or kubetrust-
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubetrust-managed-clusters
spec:
  policyName: kubetrust-managed-clusters
  validationActions: [Deny]
