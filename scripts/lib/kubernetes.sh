# shellcheck shell=bash
# Kubernetes' programs, etcd and Helm. Each comes from the first source that has it:
# KUBEBUILDER_ASSETS, PATH, an earlier installation, conda-forge, the makers' downloads.

K8S_VERSION=${K8S_VERSION:-1.34.3}
K8S_VERSION=${K8S_VERSION#v}

# need_kubernetes NAME...
need_kubernetes() {
  local name missing='' release='^1\.[0-9]+(\.[0-9]+)?$'
  if ! [[ $K8S_VERSION =~ $release ]] || ! at_least 1 32 "$K8S_VERSION"; then
    die "K8S_VERSION=$K8S_VERSION is not a Kubernetes release from 1.32 on, such as 1.34.3."
  fi
  [ -z "${KUBEBUILDER_ASSETS:-}" ] || [ -d "$KUBEBUILDER_ASSETS" ] ||
    die "KUBEBUILDER_ASSETS=$KUBEBUILDER_ASSETS is not a folder. Correct it or unset it."

  for name in "$@"; do
    if ! { use_assets "$name" || use_path "$name" || use_installed "$name" ||
      use_conda_once "$name"; }; then
      rm -f "$BIN/$name"
      missing="$missing $name"
    fi
  done

  # The archives are large: fetch none unless they can complete the set.
  for name in $missing; do
    pinned "$name" >/dev/null || lacks_kubernetes "$name" "$(why_not_pinned "$name")"
  done
  for name in $missing; do
    use_download "$name" || lacks_kubernetes "$name" "its download gave no working program"
  done
}

use_assets() {
  [ -n "${KUBEBUILDER_ASSETS:-}" ] && [ -e "$KUBEBUILDER_ASSETS/$1" ] || return 1
  # The harness looks in this folder first, so no other source could make up for a bad file.
  use_file "$1" "$(CDPATH='' cd "$KUBEBUILDER_ASSETS" && pwd)/$1" ||
    die "$KUBEBUILDER_ASSETS/$1 does not run, or is older than Kubernetes 1.32, etcd 3.4 or Helm 3.17." \
      "Replace it, or unset KUBEBUILDER_ASSETS."
}

use_installed() {
  local prefix
  use_file "$1" "$(conda_prefix "$(conda_spec "$1")")/bin/$1" ||
    { prefix=$(download_prefix "$1") && use_file "$1" "$prefix/$1"; }
}

# Two programs share a package, and one failure to install it is enough.
failed_spec=
use_conda_once() {
  local spec
  spec=$(conda_spec "$1")
  [ "$spec" != "$failed_spec" ] && use_conda "$1" "$spec" && return 0
  failed_spec=$spec
  return 1
}

conda_spec() {
  case $1 in
    etcd) echo etcd ;;
    helm) echo kubernetes-helm ;;
    kubectl) echo "kubernetes-client=$K8S_VERSION" ;;
    *) echo "kubernetes-server=$K8S_VERSION" ;;
  esac
}

why_not_pinned() {
  if on_macos && [ "$1" = kube-controller-manager ]; then
    echo "Kubernetes publishes no macOS build of it"
  else
    echo "scripts/downloads.txt pins none for Kubernetes $K8S_VERSION on $(platform)"
  fi
}

# lacks_kubernetes NAME REASON
lacks_kubernetes() {
  local own="put $1 on PATH or in the folder that KUBEBUILDER_ASSETS names"
  if [[ $1 == kube* ]]; then
    own="$own (in a Kubernetes checkout, \`make WHAT=cmd/$1\` builds it)"
  fi
  die "Set-up could not find or install $1: $2." \
    "Do one of these, then run make again:" \
    "  - $(conda_advice)" \
    "  - $own"
}
