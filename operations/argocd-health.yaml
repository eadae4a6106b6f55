# Argo CD's health checks for kubetrust's kinds:
#
#   kubectl -n argocd patch configmap argocd-cm --type merge --patch-file operations/argocd-health.yaml
#
# They use none of Lua's libraries, which Argo CD leaves closed by default.
data:
  resource.customizations.health.kubeca.effectivesecurity_Certificate: |
    local seen = {}
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      seen[condition.type] = condition
    end
    local ready, issuing, stores = seen.Ready, seen.Issuing, seen.KeystoresReady
    if ready == nil or ready.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for cert-controller" }
    end
    if issuing ~= nil and issuing.status == "True" then
      return { status = (obj.status.failedAttempts or 0) > 0 and "Degraded" or "Progressing", message = issuing.message }
    end
    if ready.status ~= "True" then
      -- The issuer may be a later part of the same sync.
      return { status = ready.reason == "IssuerNotReady" and "Progressing" or "Degraded", message = ready.message }
    end
    -- Ready stays true while the old certificate lasts, even if its issuer has gone.
    if issuing ~= nil and issuing.reason == "Failed" then
      return { status = "Degraded", message = issuing.message }
    end
    if stores ~= nil and stores.status ~= "True" then
      return { status = stores.reason == "Pending" and "Progressing" or "Degraded", message = stores.message }
    end
    return { status = "Healthy", message = ready.message }

  resource.customizations.health.kubeca.effectivesecurity_ClusterIssuer: |
    local seen = {}
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      seen[condition.type] = condition
    end
    local ready, problem = seen.Ready, seen.CASecretHealthy or seen.CABundleValid
    if ready == nil or ready.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for cert-controller" }
    end
    if ready.status ~= "True" then
      return { status = "Degraded", message = ready.message }
    end
    if problem ~= nil and problem.status == "False" then
      return { status = "Degraded", message = problem.message }
    end
    return { status = "Healthy", message = ready.message }

  resource.customizations.health.cluster.open-cluster-management.io_ManagedCluster: |
    if not (obj.spec or {}).hubAcceptsClient then
      return { status = "Suspended", message = "The hub does not accept this cluster" }
    end
    local seen = {}
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      seen[condition.type] = condition
    end
    local joined, available = seen.ManagedClusterJoined, seen.ManagedClusterConditionAvailable
    if joined == nil or joined.status ~= "True" or available == nil then
      return { status = "Progressing", message = "Waiting for the cluster's agent" }
    end
    return { status = available.status == "True" and "Healthy" or "Degraded", message = available.message }

  resource.customizations.health.runtime.nirmata.io_RuntimePolicy: |
    local applied
    for _, condition in ipairs((obj.status or {}).conditions or {}) do
      if condition.type == "Applied" then
        applied = condition
      end
    end
    if applied == nil or applied.observedGeneration ~= obj.metadata.generation then
      return { status = "Progressing", message = "Waiting for runtime-policy-daemon" }
    end
    if applied.status == "Unknown" then
      return { status = "Progressing", message = applied.message }
    end
    -- A policy is best synced before its pods and Services, so their absence must not hold up the next wave.
    local harmless = { NoMatchingPods = true, OnlyExemptPods = true, UnresolvedServices = true }
    for _, condition in ipairs(obj.status.conditions) do
      if condition.status == "False" and not harmless[condition.reason] then
        return { status = "Degraded", message = condition.message }
      end
    end
    return { status = "Healthy", message = applied.message }
