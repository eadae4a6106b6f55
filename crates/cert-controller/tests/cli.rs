//! The program as a user starts it, without a cluster.

use std::process::Command;

/// The exit code, standard output and standard error.
fn run(args: &[&str]) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cert-controller"));
    for name in ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "POD_NAMESPACE"] {
        command.env_remove(name);
    }
    let output =
        command.args(["-metrics-addr=0", "-health-probe-addr", "0"]).args(args).output().expect("it runs");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code(), text(&output.stdout), text(&output.stderr))
}

#[test]
fn a_bad_flag_or_file_ends_start_up_with_one_line_naming_it() {
    let not_yaml = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (args, code, named) in [
        (&["-ca-cgf", "x"][..], 2, "--ca-cgf"),
        (&["-debug=perhaps"], 2, "--debug"),
        (&["-ca-cfg"], 2, "--ca-cfg"),
        (&["-max-concurrent-reconciles", "0"], 2, "--max-concurrent-reconciles"),
        (&["-cluster-domain", "Cluster.Local."], 2, "--cluster-domain"),
        (&["--log-format=xml"], 2, "--log-format"),
        (&["-ca-cfg", "/absent/ca.yaml"], 1, "ca-config /absent/ca.yaml: No such file"),
        (&["-ca-cfg", not_yaml], 1, "Cargo.toml"),
        (&["-hsm-cfg", "/absent/hsm.json"], 1, "--hsm-cfg /absent/hsm.json"),
        (&["-ca-cfg", not_yaml, "-hsm-cfg", "/absent/hsm.json"], 1, "/absent/hsm.json: No such file"),
        (&["-ca-dir", "/absent"], 1, "--ca-dir /absent: tls.crt: No such file"),
        (&["-ca-dir", "/absent", "-ca-cfg", not_yaml], 2, "--ca-dir"),
        (&["-default-issuer", "/absent/issuer.yaml"], 1, "--default-issuer /absent/issuer.yaml"),
        (&["-enable-operator=false"], 1, "--enable-operator"),
        (&["-csr-signers=kubeca.svc/*", "-approve=off"], 1, "--enable-pod-signer=false"),
        (&["-csr-signers=kubeca.svc/peer", "-approve=audit"], 1, "--approve=enforce"),
        (&["-csr-signers=a.b/c", "-approve=off", "-enable-pod-signer=false"], 1, "give --kubeconfig"),
        (&["-csr-signers=a.b/c", "-approve=off", "-disable-csr-signer"], 1, "give --kubeconfig"),
        (&["-csr-signers=kubeca.svc"], 2, "--csr-signers"),
        (&["-pod-signer-domains=kubeca"], 2, "--pod-signer-domains"),
        (&["-approve-allowed-names=a b"], 2, "--approve-allowed-names"),
        (&["-kubeconfig", "/absent/config"], 1, "--kubeconfig /absent/config"),
        (&["-kubeconfig", not_yaml], 1, "Cargo.toml"),
        (&["-hsm-cfg=inmem", "-disable-csr-signer", "-enable-leader-election=false"], 1, "give --kubeconfig"),
    ] {
        let (status, _, error) = run(args);
        assert!(
            status == Some(code) && error.contains(named) && error.lines().count() == 1,
            "{args:?}: {error}"
        );
    }
}

#[test]
fn the_charts_crds_are_those_of_the_types() {
    let in_chart = include_str!("../../../charts/cert-controller/files/crds.yaml");
    assert!(run(&["crds"]).1 == in_chart, "the chart's CRDs are out of date; run `make crds`");
}

#[test]
fn version_help_and_crds_need_no_cluster() {
    assert_eq!(run(&["-version"]).1, format!("cert-controller {}\n", env!("CARGO_PKG_VERSION")));
    let (status, help, _) = run(&["-help"]);
    assert!(
        status == Some(0) && help.starts_with("A private CA") && help.contains("--ca-cfg <FILE>"),
        "{help}"
    );

    let crds: Vec<serde_json::Value> = serde_saphyr::from_multiple(&run(&["crds"]).1).unwrap();
    let names: Vec<_> = crds.iter().map(|crd| &crd["metadata"]["name"]).collect();
    assert_eq!(names, ["certificates.kubeca.effectivesecurity", "clusterissuers.kubeca.effectivesecurity"]);
}
