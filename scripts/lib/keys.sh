# shellcheck shell=bash
# What the tests of CA keys run on: SoftHSM for PKCS#11, and moto for AWS KMS. Neither needs root.
# Needs output.sh, store.sh, programs.sh, packages.sh and guest.sh.

need_softhsm() {
  local util
  { util=$(find_on_path softhsm2-util) && use_softhsm "${util%/bin/*}"; } ||
    use_softhsm "$STORE/softhsm/usr" ||
    { fetch_softhsm && use_softhsm "$STORE/softhsm/usr"; } ||
    die "Set-up could not find or fetch SoftHSM 2. Install it, with softhsm2-util on PATH, then run make again."
}

# use_softhsm PREFIX
use_softhsm() {
  local module
  for module in "$1"/{lib/softhsm,lib64/pkcs11,lib/pkcs11}/libsofthsm2.so; do
    if [ -f "$module" ] && use_file softhsm2-util "$1/bin/softhsm2-util"; then
      [ "$module" -ef "$TOOLS/libsofthsm2.so" ] || ln -sfn "$module" "$TOOLS/libsofthsm2.so"
      return
    fi
  done
  return 1
}

fetch_softhsm() {
  have apt-get && have dpkg-deb && install_once softhsm slow_step "Fetching SoftHSM with apt" unpack_softhsm
}

unpack_softhsm() {
  unpack_packages "$1" softhsm2 libsofthsm2
}

need_moto() {
  local name
  name=moto-$(sed -n 's/^moto==//p' "$ROOT/scripts/moto.txt")
  install_once "$name" install_moto ||
    die "Set-up could not install moto. It needs Python 3.11 or later with venv, and PyPI."
  [ "$STORE/$name" -ef "$TOOLS/moto" ] || ln -sfn "$STORE/$name" "$TOOLS/moto"
}

install_moto() {
  local python=python3
  if ! makes_environments "$python" && ! { system_install python3-venv python && makes_environments "$python"; }; then
    conda_install python=3.12 || return 1
    python=$(conda_prefix python=3.12)/bin/python3
  fi
  slow_step "Installing moto from PyPI" fill_environment "$python" "$1"
}

makes_environments() {
  "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' </dev/null >/dev/null 2>&1
}

# fill_environment PYTHON FOLDER
fill_environment() {
  "$1" -m venv "$2" &&
    "$2/bin/python" -m pip install --disable-pip-version-check --no-deps --requirement "$ROOT/scripts/moto.txt"
}
