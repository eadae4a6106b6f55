# shellcheck shell=bash
# The programs that are released, each as a crate, an image and a chart of one name and version.

# programs: prints $PROGRAM if that is set, else every crate that has a main.rs.
programs() {
  local main
  if [ -n "${PROGRAM:-}" ]; then
    [ -f "$ROOT/crates/$PROGRAM/src/main.rs" ] ||
      die "PROGRAM=$PROGRAM is not one of: $(PROGRAM='' programs | tr '\n' ' ')"
    printf '%s\n' "$PROGRAM"
    return
  fi
  for main in "$ROOT"/crates/*/src/main.rs; do
    basename "${main%/src/main.rs}"
  done
}

# crate_field FOLDER KEY: a text from the [package] table of its Cargo.toml.
crate_field() {
  awk -F '"' -v key="$2" '$1 == key " = " { print $2; exit }' "$1/Cargo.toml"
}

# chart_field PROGRAM KEY
chart_field() {
  awk -v key="$2:" '/^[^ ]/ && $1 == key { gsub(/"/, "", $2); print $2 }' "$ROOT/charts/$1/Chart.yaml"
}

# check_versions PROGRAM. The image is tagged with the crate's version, and the chart pulls its appVersion.
check_versions() {
  local version key
  version=$(crate_field "$ROOT/crates/$1" version)
  [ -f "$ROOT/charts/$1/Chart.yaml" ] || die "crates/$1 has no chart in charts/$1."
  grep -q " AS $1\$" "$ROOT/docker/Dockerfile" || die "crates/$1 has no stage in docker/Dockerfile."
  for key in version appVersion; do
    [ "$(chart_field "$1" "$key")" = "$version" ] ||
      die "charts/$1/Chart.yaml: set $key to $version, the version of crates/$1."
  done
}
