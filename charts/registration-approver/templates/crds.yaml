{{ include "kubetrust.crds" . }}
