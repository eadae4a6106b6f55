# shellcheck shell=bash
# Where the control plane's programs come from.

test_each_program_comes_from_the_first_source_that_has_it() {
  programs "$REPO/assets" assets etcd
  programs "$BOX/path" path etcd kubectl
  conda_forge micromamba
  succeeds KUBEBUILDER_ASSETS=assets scripts/setup cluster
  comes_from assets etcd
  comes_from path kubectl
  comes_from conda kube-apiserver kube-controller-manager
  called "--override-channels --channel conda-forge"
  never_called kubernetes-client
}

test_conda_outranks_downloads_and_runs_once() {
  publish_releases linux-amd64
  conda_forge micromamba
  succeeds scripts/setup cluster
  comes_from conda etcd kube-apiserver kube-controller-manager kubectl
  requests 0
  : >"$BOX/calls"
  succeeds scripts/setup cluster
  says_nothing
  never_called micromamba
}

test_conda_managers_are_tried_in_order() {
  local manager
  for manager in conda mamba micromamba; do
    conda_forge "$manager"
    rm -rf .tools
    succeeds scripts/setup cluster
    tail -n 1 "$BOX/calls" | grep -q "^$manager " || fail "should have used $manager"
  done
}

test_conda_interrupted_leaves_nothing() {
  conda_forge micromamba "kill -TERM \$PPID"
  fails scripts/setup cluster
  store_is_empty
}

test_conda_killed_does_not_count_as_installed() {
  conda_forge micromamba "kill -KILL \$PPID"
  fails scripts/setup cluster
  conda_forge micromamba
  succeeds scripts/setup cluster
  says "Installing kubernetes-server=1.34.3"
}

test_another_version_is_installed_even_with_our_links_on_path() {
  conda_forge micromamba
  setting "PATH=$REPO/.tools/bin:$BOX/path:$WORK/utilities"
  succeeds scripts/setup cluster
  programs "$BOX/channel/bin" older
  succeeds K8S_VERSION=v1.33.4 scripts/setup cluster
  called kubernetes-server=1.33.4
  comes_from older kube-apiserver kubectl
  succeeds scripts/setup cluster
  comes_from conda kube-apiserver kubectl
}

test_a_users_link_to_our_link_makes_no_loop() {
  conda_forge micromamba
  succeeds scripts/setup cluster
  ln -s "$REPO/.tools/bin/kubectl" "$BOX/path/kubectl"
  succeeds scripts/setup cluster
  comes_from conda kubectl
}

test_broken_old_and_dispatching_programs_are_passed_over() {
  programs "$BOX/later" later
  stub etcd 'exit 1'
  stub kube-apiserver 'echo Kubernetes v1.31.9'
  stub kubectl "echo \"KUBECONFIG=\$KUBECONFIG.\" >>\"\$BOX/calls\"; echo v1.34.3-dispatcher"
  succeeds "PATH=$BOX/path:$BOX/later:$WORK/utilities" KUBECONFIG=mine scripts/setup cluster
  comes_from later etcd kube-apiserver kubectl
  called KUBECONFIG=/.
}

test_a_program_that_vanished_is_replaced() {
  programs "$BOX/path" path
  conda_forge micromamba
  succeeds scripts/setup cluster
  rm "$BOX/path/etcd"
  succeeds scripts/setup cluster
  comes_from conda etcd
}

test_wrong_settings_are_named() {
  programs "$BOX/path" path
  fails K8S_VERSION=latest scripts/setup cluster
  says "K8S_VERSION=latest is not a Kubernetes release"
  fails KUBEBUILDER_ASSETS=assets scripts/setup cluster
  says "KUBEBUILDER_ASSETS=assets is not a folder"
  script assets/etcd 'exit 1'
  fails KUBEBUILDER_ASSETS=assets scripts/setup cluster
  says "assets/etcd does not run"
}

test_with_no_source_the_message_says_what_to_install() {
  machine Linux riscv64
  fails scripts/setup cluster
  says "could not find or install kube-apiserver"
  says "install micromamba, mamba or conda"
  says "put kube-apiserver on PATH"
}
