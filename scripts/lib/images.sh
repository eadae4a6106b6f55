# shellcheck shell=bash
# Building, saving and pushing images with whichever engine is there.

REGISTRY=${REGISTRY:-localhost/kubetrust}
REGISTRY=${REGISTRY%/}

# Sets the array `engine` to the command, and ENGINE to its kind.
choose_engine() {
  if [ -z "${ENGINE:-}" ]; then
    # A docker client without a daemon is common.
    if have docker && docker info >/dev/null 2>&1; then
      ENGINE=docker
    elif have podman; then
      ENGINE=podman
    elif have buildah; then
      ENGINE=buildah
    else
      die "Images need buildah, podman or a running docker. Install or start one of them."
    fi
  fi
  case $ENGINE in
    docker | podman | buildah) engine=("$ENGINE") ;;
    *) die "ENGINE=$ENGINE is not docker, podman or buildah." ;;
  esac
  if [ -n "${IMAGE_STORE:-}" ]; then
    [ "$ENGINE" != docker ] || die "IMAGE_STORE needs ENGINE=buildah or podman."
    engine+=(--root "$IMAGE_STORE/root" --runroot "$IMAGE_STORE/run" --storage-driver vfs)
  fi
}

# crate_of PROGRAM: the folder of its package. Programs that only tests run are in e2e.
crate_of() {
  if [ -d "$ROOT/crates/$1" ]; then echo "$ROOT/crates/$1"; else echo "$ROOT/e2e"; fi
}

# image_name PROGRAM
image_name() {
  printf '%s\n' "$REGISTRY/$1:${TEST_TAG:-$(crate_field "$(crate_of "$1")" version)}"
}

# build_image PROGRAM. $PREBUILT names a folder of programs built here, which replace the builder stage.
# Callers may test its status, which turns `set -e` off, and need a subshell to survive its `die`.
build_image() (
  local crate revision label=org.opencontainers.image
  crate=$(crate_of "$1")
  local options=(
    --file "$ROOT/docker/Dockerfile" --target "$1" --tag "$(image_name "$1")"
    --build-arg "PACKAGE=$(basename "$crate")" --build-arg "PROGRAM=$1"
    --label "$label.title=$1" --label "$label.vendor=kubetrust"
    --label "$label.version=$(crate_field "$crate" version)"
    --label "$label.description=$(crate_field "$crate" description)"
  )
  if revision=$(git -C "$ROOT" describe --always --dirty --abbrev=40 --exclude '*' 2>/dev/null); then
    options+=(--label "$label.revision=$revision")
  fi
  [ -z "${PLATFORM:-}" ] || options+=(--platform "$PLATFORM")
  [ -z "${RUST_IMAGE:-}" ] || options+=(--build-arg "RUST_IMAGE=$RUST_IMAGE")
  if [ -n "${PREBUILT:-}" ]; then
    [ -z "${PLATFORM:-}" ] || die "PREBUILT programs are for this machine; unset PLATFORM or PREBUILT."
    [ -x "$PREBUILT/$1" ] || die "PREBUILT=$PREBUILT holds no program $1."
    "$ROOT/docker/assemble" "$PREBUILT/$1" "$SCRATCH/$1/rootfs" || return
    options+=(--build-context "builder=$SCRATCH/$1")
    # Nothing is left to pull, and nothing may be.
    [ "$ENGINE" = docker ] || options+=(--pull-never)
  fi
  "${engine[@]}" build "${options[@]}" "$ROOT" >&2 || return
  say "Built $(image_name "$1")"
)

need_registry() {
  [[ $REGISTRY != localhost/* ]] || die "Name where to publish: make push REGISTRY=registry.example/team"
}

push_image() {
  "${engine[@]}" push "$(image_name "$1")"
}

# save_image PROGRAM FILE: an archive that `docker load`, `kind load image-archive` and `ctr` all read.
save_image() {
  rm -f "$2"
  if [ "$ENGINE" = buildah ]; then
    # The transport's syntax cannot hold a path with a colon.
    (cd "$(dirname "$2")" &&
      "${engine[@]}" push --quiet "$(image_name "$1")" "docker-archive:$(basename "$2"):$(image_name "$1")")
  else
    "${engine[@]}" save --output "$2" "$(image_name "$1")"
  fi
}
