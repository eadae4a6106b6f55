# shellcheck shell=bash
# PostgreSQL.

test_postgres_is_found_where_debian_keeps_it() {
  setting "POSTGRES_VERSIONS=$BOX/versions"
  programs "$BOX/versions/15/bin" "the system" psql
  fails scripts/setup postgres
  says "could not find or install PostgreSQL"
  programs "$BOX/versions/16/bin" "the system" postgres initdb psql
  succeeds scripts/setup postgres
  says_nothing
  [ .tools/postgres -ef "$BOX/versions/16/bin" ] || fail "should have linked the version that has a server"
}

test_postgres_comes_from_conda_forge_without_root() {
  setting "POSTGRES_VERSIONS=$BOX/versions"
  conda_forge micromamba
  programs "$BOX/channel/bin" conda postgres initdb psql
  succeeds scripts/setup postgres
  [[ $(.tools/postgres/initdb) == *"from conda" ]] || fail "should have linked conda-forge's programs"
  succeeds scripts/setup postgres
  says_nothing
}
