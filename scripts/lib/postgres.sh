# shellcheck shell=bash
# PostgreSQL, for the tests of logging in by common name. .tools/postgres links to the directory of its programs.
# Needs output.sh, store.sh, programs.sh and packages.sh.

need_postgres() {
  # PostgreSQL refuses to run as root, so the tests then start it as another user.
  [ "$(id -u)" -ne 0 ] || need_program setpriv util-linux util-linux util-linux
  # conda-forge comes before Debian, whose package starts a service.
  use_system_postgres ||
    use_postgres "$(conda_prefix postgresql)/bin" ||
    { conda_install postgresql && use_postgres "$(conda_prefix postgresql)/bin"; } ||
    { system_install postgresql postgresql && use_system_postgres; } ||
    cannot_install PostgreSQL postgresql postgresql
}

# Debian and Homebrew keep the server's programs off PATH.
use_system_postgres() {
  local server directory
  server=$(find_on_path postgres) && use_postgres "${server%/*}" && return 0
  for directory in "${POSTGRES_VERSIONS:-/usr/lib/postgresql}"/*/bin; do
    use_postgres "$directory" && return 0
  done
  have_homebrew && directory=$(brew --prefix postgresql) && use_postgres "$directory/bin"
}

# use_postgres DIRECTORY
use_postgres() {
  local name
  for name in postgres initdb psql; do
    usable "$name" "$1/$name" || return 1
  done
  [ "$1" -ef "$TOOLS/postgres" ] || ln -sfn "$1" "$TOOLS/postgres"
}
