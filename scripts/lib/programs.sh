# shellcheck shell=bash
# Judging programs, and choosing the one that .tools/bin links to.

# usable NAME FILE: whether FILE runs, and is recent enough to serve as NAME.
usable() {
  local name=$1 file=$2 version
  [ -f "$file" ] && [ -x "$file" ] || return 1
  case $name in
    kubectl)
      # The Google Cloud SDK's kubectl is a dispatcher, which asks the cluster for its version
      # before every command, even this one. A kubeconfig that cannot be read gives it nowhere to
      # call, whereas an empty one would mean localhost:8080.
      version=$(KUBECONFIG=/ "$file" version --client) &&
        [[ $version != *-dispatcher* ]] && at_least 1 32 "$version"
      ;;
    kube*) version=$("$file" --version) && at_least 1 32 "$version" ;;
    etcd) version=$("$file" --version) && at_least 3 4 "$version" ;;
    # The first with --take-ownership.
    helm) version=$("$file" version --short) && at_least 3 17 "$version" ;;
    # The openssl of macOS is LibreSSL, which takes other options.
    openssl) version=$("$file" version) && [[ $version == OpenSSL* ]] && at_least 3 0 "$version" ;;
    keytool) "$file" -help ;;
    lua) "$file" -v ;;
    # The first that reads deny.toml's keys and this edition's manifests.
    cargo-deny) version=$("$file" --version) && at_least 0 18 "$version" ;;
    cc) "$file" -x c - -o "$SCRATCH/probe" <<<'int main(void) { return 0; }' ;;
    # Not every build of clang has this target.
    clang) "$file" -target bpfel -mcpu=v3 -x c -c - -o "$SCRATCH/probe" <<<'int probe;' ;;
    *) "$file" --version ;;
  esac </dev/null >/dev/null 2>&1
}

# at_least MAJOR MINOR TEXT: compares with the first version number in TEXT.
at_least() {
  local number='([0-9]+)\.([0-9]+)'
  [[ $3 =~ $number ]] || return 1
  [ "${BASH_REMATCH[1]}" -gt "$1" ] ||
    { [ "${BASH_REMATCH[1]}" -eq "$1" ] && [ "${BASH_REMATCH[2]}" -ge "$2" ]; }
}

# find_on_path NAME: prints the first usable NAME, passing over our own links.
find_on_path() {
  local rest=$PATH: folder
  while [ -n "$rest" ]; do
    folder=${rest%%:*}
    rest=${rest#*:}
    if [[ $folder == /* ]] && ! [ "$folder" -ef "$BIN" ] && usable "$1" "$folder/$1"; then
      printf '%s\n' "$folder/$1"
      return 0
    fi
  done
  return 1
}

# link_program NAME FILE
link_program() {
  # Besides saving work, this avoids a loop when FILE is a user's link to our link.
  [ "$2" -ef "$BIN/$1" ] || ln -sfn "$2" "$BIN/$1"
}

# use_file NAME FILE
use_file() {
  usable "$1" "$2" && link_program "$1" "$2"
}

# use_path NAME
use_path() {
  local file
  file=$(find_on_path "$1") && link_program "$1" "$file"
}
