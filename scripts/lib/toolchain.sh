# shellcheck shell=bash
# What building and linting need besides Rust itself.

# OpenSSL 3 is what Debian ships, and what the tests run on.
CONDA_OPENSSL=openssl=3

cargo_runs() {
  local cargo
  read -r -a cargo <<<"${CARGO:-cargo}"
  "${cargo[@]}" "$@" >/dev/null 2>&1
}

need_cargo() {
  cargo_runs --version ||
    die "${CARGO:-cargo} does not run. Install Rust with rustup, then run make again."
}

# need_rust_component COMPONENT CARGO_SUBCOMMAND
need_rust_component() {
  need_cargo
  cargo_runs "$2" --version ||
    { have rustup && slow_step "Installing $1 with rustup" rustup component add "$1"; } ||
    die "Set-up could not install $1. Add it to your Rust toolchain: rustup component add $1"
}

need_shellcheck() {
  need_program shellcheck shellcheck shellcheck shellcheck
}

need_curl() {
  need_program curl "curl ca-certificates" curl curl
}

need_compiler() {
  if on_macos; then
    # No package manager may supply Apple's SDK.
    use_path cc || die "There is no working C compiler. Install Apple's: xcode-select --install"
  else
    need_program cc "gcc libc6-dev" gcc c-compiler
  fi
}

need_openssl_command() {
  use_system_openssl_command ||
    use_file openssl "$(conda_prefix "$CONDA_OPENSSL")/bin/openssl" ||
    { system_install openssl openssl@3 && use_system_openssl_command; } ||
    use_conda openssl "$CONDA_OPENSSL" ||
    cannot_install "the openssl command of OpenSSL 3" openssl openssl@3
}

use_system_openssl_command() {
  # Homebrew's may be behind Apple's on PATH, or not on it at all.
  use_path openssl || { have_homebrew && use_file openssl "$(homebrew_openssl)/bin/openssl"; }
}

# Leaves .tools/openssl pointing at the library, unless cargo finds it through pkg-config.
need_openssl_library() {
  local debian="libssl-dev pkg-config" conda
  # Whoever sets these has chosen, and openssl-sys explains a wrong choice.
  [ -z "${OPENSSL_DIR:-}${OPENSSL_LIB_DIR:-}" ] || return 0
  conda=$(conda_prefix "$CONDA_OPENSSL")
  use_system_openssl ||
    use_openssl_in "$conda" ||
    { system_install "$debian" openssl@3 && use_system_openssl; } ||
    # With OPENSSL_DIR set, the build has no use for pkg-config.
    { conda_install "$CONDA_OPENSSL" && use_openssl_in "$conda"; } ||
    cannot_install "OpenSSL 3 with its headers" "$debian" openssl@3
}

homebrew_openssl() {
  printf '%s\n' "$(brew --prefix)/opt/openssl@3"
}

use_system_openssl() {
  local text flags
  if have_homebrew; then
    use_openssl_in "$(homebrew_openssl)"
  else
    text=$(pkg-config --cflags --libs openssl 2>/dev/null) && [ -n "$text" ] || return 1
    read -r -a flags <<<"$text"
    links_openssl "${flags[@]}" && rm -f "$TOOLS/openssl"
  fi
}

# use_openssl_in PREFIX
use_openssl_in() {
  [ -d "$1/include/openssl" ] && links_openssl "-I$1/include" "-L$1/lib" -lssl -lcrypto &&
    ln -sfn "$1" "$TOOLS/openssl"
}

# links_openssl CC_FLAG...: only a real link shows that the headers, the library and the compiler
# fit together. conda-forge's compiler, for one, does not see the system's headers.
# The names in the probe first appeared in OpenSSL 3.
links_openssl() {
  "$BIN/cc" -x c - -o "$SCRATCH/probe" "$@" >/dev/null 2>&1 <<'END'
#include <openssl/ssl.h>
int main(void) { return OPENSSL_version_major() < OPENSSL_VERSION_MAJOR || !TLS_method(); }
END
}
