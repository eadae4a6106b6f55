# shellcheck shell=bash
# Package managers. Each function fails quietly where its manager is absent, so callers can chain.

apt_updated=

have() {
  command -v "$1" >/dev/null
}

on_macos() {
  [ "$(uname -s)" = Darwin ]
}

have_homebrew() {
  on_macos && have brew
}

# system_install "DEBIAN PACKAGES" HOMEBREW_FORMULA
system_install() {
  if have_homebrew; then
    slow_step "Installing $2 from Homebrew" brew install "$2"
  else
    [ "$(id -u)" -eq 0 ] && have apt-get && slow_step "Installing $1 with apt" apt_install "$1"
  fi
}

apt_install() {
  local packages
  read -r -a packages <<<"$1"
  if [ -z "$apt_updated" ]; then
    # apt refuses to work until an interrupted installation is finished.
    DEBIAN_FRONTEND=noninteractive dpkg --configure -a || true
    # One unreachable third-party source must not stop us.
    apt-get update || true
    apt_updated=yes
  fi
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    -o DPkg::Lock::Timeout=120 "${packages[@]}"
}

# conda_prefix SPEC: where conda_install puts SPEC.
conda_prefix() {
  printf '%s\n' "$STORE/conda-${1//=/-}"
}

# conda_install SPEC. Each package has an environment of its own, so that one which conda-forge
# lacks for this platform does not hold back the rest.
conda_install() {
  install_once "$(basename "$(conda_prefix "$1")")" conda_create "$1"
}

conda_create() {
  local manager
  manager=$(conda_manager) && slow_step "Installing $1 from conda-forge" \
    "$manager" create --yes --quiet --override-channels --channel conda-forge --prefix "$2" "$1"
}

conda_manager() {
  local manager
  # An activated shell may know its manager only as a function, with the file in a variable.
  for manager in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    if [ -n "$manager" ] && have "$manager"; then
      printf '%s\n' "$manager"
      return 0
    fi
  done
  return 1
}

conda_advice() {
  local manager
  if manager=$(conda_manager); then
    echo "see why $manager got no working copy from conda-forge"
  else
    echo "install micromamba, mamba or conda, so that set-up can try conda-forge"
  fi
}

# use_conda NAME SPEC
use_conda() {
  conda_install "$2" && use_file "$1" "$(conda_prefix "$2")/bin/$1"
}

# need_program NAME "DEBIAN PACKAGES" HOMEBREW_FORMULA CONDA_SPEC
need_program() {
  use_path "$1" ||
    use_file "$1" "$(conda_prefix "$4")/bin/$1" ||
    { system_install "$2" "$3" && use_path "$1"; } ||
    use_conda "$1" "$4" ||
    cannot_install "$1" "$2" "$3"
}

# cannot_install WHAT "DEBIAN PACKAGES" HOMEBREW_FORMULA
cannot_install() {
  local command="sudo apt-get install $2"
  ! on_macos || command="brew install $3"
  die "Set-up could not find or install $1. Do one of these, then run make again:" \
    "  - $command (or your system's equivalent)" \
    "  - $(conda_advice)"
}
