# shellcheck shell=bash
# What checks the alerts, the Argo CD health checks and the dependencies. None of it needs root.
# Needs output.sh, store.sh, programs.sh, packages.sh and guest.sh.

need_promtool() {
  need_unpacked promtool promtool unpack_promtool prometheus ||
    cannot_install promtool prometheus prometheus
}

# Debian 12 has it in the server's package, and Debian 13 in one of its own.
unpack_promtool() {
  local tree=$SCRATCH/promtool
  { unpack_packages "$tree" promtool || unpack_packages "$tree" prometheus; } &&
    mkdir -p "$1/usr/bin" && mv "$tree/usr/bin/promtool" "$1/usr/bin/"
}

# 5.1 is the version that Argo CD's interpreter implements.
need_lua() {
  need_unpacked lua lua5.1 unpack_lua lua || cannot_install Lua lua5.1 lua
}

unpack_lua() {
  unpack_packages "$1" lua5.1
}

# need_unpacked NAME DEBIAN_NAME UNPACK CONDA_SPEC. Installing Debian's package could start a service.
need_unpacked() {
  local unpacked=$STORE/$1/usr/bin/$2
  use_path "$1" ||
    use_file "$1" "$unpacked" ||
    use_file "$1" "$(conda_prefix "$4")/bin/$1" ||
    { have apt-get && have dpkg-deb && install_once "$1" slow_step "Fetching $1 with apt" "$3" &&
      use_file "$1" "$unpacked"; } ||
    use_conda "$1" "$4"
}

need_cargo_deny() {
  use_path cargo-deny ||
    use_conda cargo-deny cargo-deny ||
    { have_homebrew && system_install "" cargo-deny && use_path cargo-deny; } ||
    die "Set-up could not find or install cargo-deny. Do one of these, then run make again:" \
      "  - cargo install --locked cargo-deny" \
      "  - $(conda_advice)"
}
