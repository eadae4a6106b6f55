# shellcheck shell=bash
# The makers' download hosts, on loopback. `openssl s_server -HTTP` sends each file as the whole
# response, headers included, so a test can also serve an error or a body that stops short.

start_server() {
  mkdir "$BOX/www"
  printf '[req]\ndistinguished_name = name\n[name]\n' >"$BOX/openssl.cnf"
  openssl req -config "$BOX/openssl.cnf" -x509 -nodes -days 1 -subj /CN=127.0.0.1 \
    -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1 \
    -keyout "$BOX/tls.key" -out "$BOX/tls.crt" 2>/dev/null
  (cd "$BOX/www" &&
    exec openssl s_server -HTTP -accept 127.0.0.1:0 -key "$BOX/tls.key" -cert "$BOX/tls.crt") \
    >"$BOX/server.log" 2>&1 &
  server_pid=$!
  trap 'kill "$server_pid"' EXIT
  trap 'exit 1' INT TERM
  eventually grep -qs '^ACCEPT 127' "$BOX/server.log"

  local url
  url=https://$(awk '/^ACCEPT/ { print $2; exit }' "$BOX/server.log")
  setting "K8S_DOWNLOAD_URL=$url/k8s" "GITHUB_DOWNLOAD_URL=$url/github/" \
    "HELM_DOWNLOAD_URL=$url/helm" "CURL_CA_BUNDLE=$BOX/tls.crt"
}

# publish_releases PLATFORM: the project's own pins, but with the checksums of stand-in archives.
publish_releases() {
  local platform version names folder url checksum list path
  start_server
  while read -r platform version names folder url checksum; do
    IFS=, read -r -a list <<<"$names"
    path=${url/#https:\/\/dl.k8s.io/k8s}
    path=${path/#https:\/\/github.com/github}
    path=${path/#https:\/\/get.helm.sh/helm}
    [ "$path" != "$url" ] || fail "no stand-in for the host of $url"
    rm -rf "$BOX/tree"
    programs "$BOX/tree/$folder" "$platform" "${list[@]}"
    mkdir -p "$(dirname "$BOX/archives/$path")" "$(dirname "$BOX/www/$path")"
    tar -czf "$BOX/archives/$path" -C "$BOX/tree" "${folder%%/*}"
    serve "$path"
    checksum=${checksum%%:*}:$(openssl dgst "-${checksum%%:*}" -r <"$BOX/archives/$path")
    echo "$platform $version $names $folder $url ${checksum%% *}"
  done < <(grep "^$1 " "$HERE/../downloads.txt") >scripts/downloads.txt
}

# serve PATH [BYTES]: announces the whole archive, and sends all of it or its first BYTES.
serve() {
  local size
  size=$(($(wc -c <"$BOX/archives/$1")))
  {
    printf 'HTTP/1.0 200 OK\r\nContent-Length: %s\r\n\r\n' "$size"
    head -c "${2:-$size}" "$BOX/archives/$1"
  } >"$BOX/www/$1"
}

# requests COUNT
requests() {
  [ "$(grep -c '^FILE:' "$BOX/server.log")" -eq "$1" ] || fail "should have made $1 requests"
}
