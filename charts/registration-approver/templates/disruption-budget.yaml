{{ include "kubetrust.disruptionBudget" . }}
