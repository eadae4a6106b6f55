# shellcheck shell=bash
# Images, packages and versions, with stand-ins for the engines and for Helm.

# released NAME VERSION
released() {
  mkdir -p "crates/$1/src" "charts/$1" docker
  : >"crates/$1/src/main.rs"
  printf '[package]\nname = "%s"\nversion = "%s"\n' "$1" "$2" >"crates/$1/Cargo.toml"
  printf 'version: %s\nappVersion: "%s"\ndependencies:\n  - version: 9.9.9\n' "$2" "$2" >"charts/$1/Chart.yaml"
  echo "FROM base AS $1" >>docker/Dockerfile
}

two_programs() {
  released one 1.2.3
  released two 0.4.0
  spy helm 'echo v4.2.0'
}

test_each_image_gets_its_own_version_with_any_engine() {
  local name
  two_programs
  fails make images
  says "buildah, podman or a running docker"
  for name in buildah podman docker; do
    spy "$name"
    succeeds make images REGISTRY=registry.test/team/ PLATFORM=linux/arm64
    called "$name build --file $REPO/docker/Dockerfile --target one --tag registry.test/team/one:1.2.3"
    called "--target two --tag registry.test/team/two:0.4.0"
    called "--platform linux/arm64"
  done
}

test_a_docker_without_a_daemon_is_passed_over() {
  two_programs
  stub docker 'exit 1'
  spy buildah
  succeeds make images
  called "buildah build"
}

test_one_program_is_built_pushed_and_packaged_alone() {
  two_programs
  spy podman
  succeeds make push PROGRAM=two REGISTRY=registry.test
  called "podman push registry.test/two:0.4.0"
  succeeds make package PROGRAM=two
  called "podman save --output $REPO/dist/two-0.4.0.image.tar localhost/kubetrust/two:0.4.0"
  called "helm package $REPO/charts/two"
  never_called "/one"
  fails make images PROGRAM=three
  says "not one of: one two"
  fails make push
  says "make push REGISTRY="
}

test_a_failed_build_is_not_pushed_or_loaded() {
  ready_machine
  released cert-controller 1.2.3
  spy buildah "[ \$1 != build ]"
  spy kubectl "case \$* in *version*) echo v1.34.3 ;; esac"
  : >"$BOX/config"
  fails make push REGISTRY=registry.test
  fails make test-nodes "TEST_KUBECONFIG=$BOX/config" REGISTRY=registry.test PLATFORM=linux/arm64
  says failed
  called "--tag registry.test/cert-controller:test-"
  never_called "buildah push"
}

test_versions_out_of_step_fail_the_lint() {
  two_programs
  succeeds scripts/release lint
  called "helm lint --strict"
  printf 'version: 0.4.0\nappVersion: 0.3.0\n' >charts/two/Chart.yaml
  fails scripts/release lint
  says "charts/two/Chart.yaml: set appVersion to 0.4.0"
  printf 'version: 0.5.0\nappVersion: 0.4.0\n' >charts/two/Chart.yaml
  fails scripts/release lint
  says "set version to 0.4.0"
}

test_the_node_tier_leaves_a_cluster_with_an_installation_alone() {
  ready_machine
  spy kubectl "case \$* in *version*) echo v1.34.3 ;; *) echo namespace/kubetrust-cert-controller ;; esac"
  : >"$BOX/config"
  fails "KUBECONFIG=$BOX/config" make test-nodes
  never_called "kubectl --kubeconfig"
  fails make test-nodes "TEST_KUBECONFIG=$BOX/config"
  says "use a cluster without them"
  never_called delete
}
