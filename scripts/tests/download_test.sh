# shellcheck shell=bash
# The makers' downloads.

SERVER_ARCHIVE=k8s/v1.34.3/kubernetes-server-linux-amd64.tar.gz

test_download_installs_each_archive_once() {
  publish_releases linux-amd64
  succeeds scripts/setup cluster
  comes_from linux-amd64 etcd kube-apiserver kube-controller-manager kubectl
  requests 3
  succeeds scripts/setup cluster
  says_nothing
  requests 3
}

test_download_follows_a_failure_of_conda() {
  machine Linux aarch64
  publish_releases linux-arm64
  conda_forge micromamba 'echo nothing provides it; exit 1'
  succeeds scripts/setup cluster
  says "nothing provides it"
  comes_from linux-arm64 etcd kube-apiserver kube-controller-manager kubectl
  succeeds scripts/setup cluster
  says_nothing
}

test_download_with_a_wrong_checksum_is_discarded() {
  publish_releases linux-amd64
  echo more >>"$BOX/archives/$SERVER_ARCHIVE"
  serve "$SERVER_ARCHIVE"
  fails scripts/setup cluster
  says "does not match its pinned checksum"
  store_is_empty
}

test_download_reports_an_http_error() {
  publish_releases linux-amd64
  printf 'HTTP/1.0 404 Not Found\r\nContent-Length: 0\r\n\r\n' >"$BOX/www/$SERVER_ARCHIVE"
  fails scripts/setup cluster
  says "error: 404"
  says "could not find or install kube-apiserver"
  store_is_empty
}

test_download_that_stops_short_is_repeated() {
  publish_releases linux-amd64
  serve "$SERVER_ARCHIVE" 100
  fails scripts/setup cluster
  store_is_empty
  serve "$SERVER_ARCHIVE"
  succeeds scripts/setup cluster
  comes_from linux-amd64 kube-apiserver
}

test_download_killed_while_unpacking_is_repeated() {
  publish_releases linux-amd64
  stub tar "\"$WORK/utilities/tar\" \"\$@\"; kill -KILL \$PPID"
  fails scripts/setup cluster
  rm "$BOX/path/tar"
  succeeds scripts/setup cluster
  comes_from linux-amd64 kube-apiserver
  requests 4
}

test_download_on_macos_needs_a_controller_manager_from_elsewhere() {
  machine Darwin arm64
  publish_releases darwin-arm64
  fails scripts/setup cluster
  says "kube-controller-manager: Kubernetes publishes no macOS build of it"
  says "make WHAT=cmd/kube-controller-manager"
  requests 0

  programs "$BOX/path" path kube-controller-manager
  succeeds scripts/setup cluster
  comes_from darwin-arm64 etcd kube-apiserver kubectl
  requests 1
}

test_download_refuses_a_version_without_a_pin() {
  publish_releases linux-amd64
  fails K8S_VERSION=1.33.4 scripts/setup cluster
  says "pins none for Kubernetes 1.33.4 on linux-amd64"
  requests 0
}

test_download_pins_are_well_formed() {
  local pin='^(linux|darwin)-(amd64|arm64)( [^ ]+){3} https://[^ ]+\.tar\.gz '
  ! grep -vE -e '^(#|$)' -e "$pin(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\$" \
    "$HERE/../downloads.txt" || fail "malformed pin"
}

test_download_brings_helm_too() {
  publish_releases linux-arm64
  machine Linux aarch64
  succeeds scripts/setup helm
  comes_from linux-arm64 helm
  requests 1
}
