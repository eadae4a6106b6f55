# shellcheck shell=bash
# The makers' release archives, as pinned in scripts/downloads.txt.

platform() {
  local system machine
  system=$(uname -s | tr '[:upper:]' '[:lower:]')
  machine=$(uname -m)
  case $machine in
    x86_64) machine=amd64 ;;
    aarch64) machine=arm64 ;;
  esac
  printf '%s\n' "$system-$machine"
}

# pinned NAME: prints "PROGRAMS FOLDER URL CHECKSUM" for the archive that holds NAME, or fails.
pinned() {
  awk -v name="$1" -v platform="$(platform)" -v version="$K8S_VERSION" '
    $1 == platform && ($2 == version || $2 == "any") && index("," $3 ",", "," name ",") {
      print $3, $4, $5, $6; found = 1; exit
    }
    END { exit !found }' "$ROOT/scripts/downloads.txt"
}

# download_prefix NAME: where use_download puts NAME.
download_prefix() {
  local pin checksum
  pin=$(pinned "$1") || return 1
  # The checksum in the name makes a changed pin a new installation.
  checksum=${pin##*:}
  printf '%s\n' "$STORE/download-${checksum:0:16}"
}

# use_download NAME
use_download() {
  local prefix
  prefix=$(download_prefix "$1") || return 1
  install_once "$(basename "$prefix")" fetch_archive_of "$1" && use_file "$1" "$prefix/$1"
}

# fetch_archive_of NAME DESTINATION: unpacks every pinned program of the archive that holds NAME.
fetch_archive_of() {
  local archive=$SCRATCH/archive.tar.gz programs folder url checksum actual program members=()
  read -r programs folder url checksum <<<"$(pinned "$1")"
  for program in ${programs//,/ }; do
    members+=("$folder/$program")
  done
  url=$(mirrored "$url")

  need_curl
  slow_step "Downloading $url" "$BIN/curl" --fail --silent --show-error --location --retry 2 \
    --connect-timeout 20 --speed-limit 1000 --speed-time 60 --output "$archive" "$url" || return 1
  actual=$(digest "${checksum%%:*}" "$archive") || return 1
  if [ "$actual" != "$checksum" ]; then
    say "The download does not match its pinned checksum, and was discarded." \
      "    expected $checksum" "    got      $actual"
    return 1
  fi
  slow_step Unpacking tar -xzf "$archive" -C "$SCRATCH" --no-same-owner "${members[@]}" &&
    mv "$SCRATCH/$folder" "$2"
}

# mirrored URL
mirrored() {
  local kubernetes=${K8S_DOWNLOAD_URL:-https://dl.k8s.io}
  local github=${GITHUB_DOWNLOAD_URL:-https://github.com}
  local helm=${HELM_DOWNLOAD_URL:-https://get.helm.sh}
  case $1 in
    https://get.helm.sh/*) printf '%s\n' "${helm%/}/${1#https://*/}" ;;
    https://dl.k8s.io/*) printf '%s\n' "${kubernetes%/}/${1#https://*/}" ;;
    https://github.com/*) printf '%s\n' "${github%/}/${1#https://*/}" ;;
    *) printf '%s\n' "$1" ;;
  esac
}

# digest sha256|sha512 FILE: prints ALGORITHM:HEX.
digest() {
  local line
  if have "$1sum"; then
    line=$("$1sum" <"$2") || return 1
  else
    line=$(shasum -a "${1#sha}" <"$2") || return 1
  fi
  printf '%s\n' "$1:${line%% *}"
}
