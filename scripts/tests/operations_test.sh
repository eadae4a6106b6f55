# shellcheck shell=bash
# promtool, Lua and cargo-deny.

test_promtool_is_unpacked_so_that_no_server_starts() {
  stub id 'echo 0'
  spy apt-get "case \"\$*\" in *'download promtool') exit 1 ;; *download*) : >prometheus.deb ;; esac"
  script "$BOX/package/usr/bin/promtool" 'echo 2.42.0 from debian'
  stub dpkg-deb "cp -R \"\$BOX/package\" \"\$3\""
  succeeds scripts/setup promtool
  comes_from debian promtool
  never_called " install "
  succeeds scripts/setup promtool
  says_nothing
}

test_operations_tools_come_from_conda_without_apt() {
  fails scripts/setup cargo-deny
  says "cargo install --locked cargo-deny"
  conda_forge micromamba
  programs "$BOX/channel/bin" conda promtool lua cargo-deny
  succeeds scripts/setup promtool lua cargo-deny
  comes_from conda promtool lua cargo-deny
}
