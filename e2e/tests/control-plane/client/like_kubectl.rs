//! One table of kubeconfigs and environments, through the real kubectl and through our client.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use e2e::authority::Credential;
use e2e::{Proxy, Tunnel, binaries};
use openssl::base64::{decode_block, encode_block};
use serde_json::{Value, json};

use super::Front;

/// A row's edits turn this into its kubeconfig. Each `$WORD` is then filled in.
const KUBECONFIG: &str = "\
apiVersion: v1
kind: Config
current-context: c
clusters:
- name: k
  cluster:
    server: https://127.0.0.1:$PORT
    certificate-authority: ca.crt
contexts:
- name: c
  context: {cluster: k, user: u}
users:
- name: u
  user:
    token: $TOKEN
";

const CA: &str = "certificate-authority: ca.crt";
const SERVER: &str = "https://127.0.0.1:$PORT";
const USER: &str = "token: $TOKEN";
/// Loopback is exempt from the proxy variables, and this address leads there without being so.
const REMOTE: Edit = (SERVER, "https://0.0.0.0:$PORT\n    tls-server-name: localhost");
const PROXY_URL: Edit = (CA, "certificate-authority: ca.crt\n    proxy-url: http://$TUNNEL");
const LOGIN_API: &str = "client.authentication.k8s.io/v1";

type Edit = (&'static str, &'static str);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Direct,
    Proxied,
    /// With a part of our message.
    Refused(&'static str),
}
use Outcome::{Direct, Proxied, Refused};

/// The edits, the variables, and what both clients do.
const TABLE: &[(&[Edit], &str, Outcome)] = &[
    (&[], "", Direct),
    // As tools and editors leave a file.
    (&[("\n", "\r\n"), ("apiVersion", "\u{feff}---\napiVersion")], "", Direct),
    (&[(CA, "certificate-authority-data: |\n      $FOLDED_CA")], "", Direct),
    (
        &[(CA, "certificate-authority: ca.crt\n    certificate-authority-data: ''\n    proxy-url: ''")],
        "",
        Direct,
    ),
    (&[("ca.crt", "with-comments.crt")], "", Direct),
    (&[("$PORT", "$PORT/")], "", Direct),
    (&[("name: k", "name: ''"), ("cluster: k, ", "")], "", Direct),
    (&[("contexts:\n", "contexts:\n- name: half\n  context: {namespace: shop}\n- name: bare\n")], "", Direct),
    (
        &[("users:\n", "users:\n- name: old\n  user: {auth-provider: {name: gcp, config: null}}\n")],
        "",
        Direct,
    ),
    (&[("kind: Config", "kind: Config\npreferences: null\nextensions: [{name: tool}]")], "", Direct),
    (&[("current-context: c", "current-context: gone\ncurrent-context: c")], "", Direct),
    (&[], "KUBECONFIG=$FOLDER/absent::$FOLDER/kubeconfig", Direct),
    // Credentials.
    (&[(USER, "tokenFile: token")], "", Direct),
    (&[(USER, "token: stale\n    tokenFile: token")], "", Direct),
    (&[(USER, "token: ''\n    client-certificate: admin.crt\n    client-key: admin.key")], "", Direct),
    (
        &[(USER, "exec: {apiVersion: $LOGIN_API, command: ./login, args: null, interactiveMode: Never}")],
        "",
        Direct,
    ),
    (&[(USER, "token: |\n      $TOKEN")], "", Refused("line break")),
    (&[(USER, "token: $TOKEN\n    tokenFile: absent")], "", Direct),
    (
        &[(
            USER,
            "exec: {apiVersion: $LOGIN_API, command: cat, args: [$FOLDER/token], interactiveMode: Never}",
        )],
        "",
        Refused("did not print"),
    ),
    (
        &[(
            USER,
            "exec: {apiVersion: $LOGIN_API, command: cat, args: [$FOLDER/token, /absent], interactiveMode: Never}",
        )],
        "",
        Refused("ended with"),
    ),
    (&[(USER, "tokenFile: absent")], "", Refused("the token file")),
    (&[(USER, "client-certificate: admin.crt\n    client-key: stranger.key")], "", Refused("key")),
    (&[(SERVER, "0.0.0.0:$PLAIN_PORT")], "", Refused("system:anonymous")),
    (&[("$TOKEN", "wrong")], "", Refused("HTTP 401")),
    // TLS. The fronts' certificates are from an intermediate.
    (&[(SERVER, "$IPV6_FRONT"), ("ca.crt", "intermediate.crt")], "", Direct),
    (&[(SERVER, "$IPV6_FRONT"), ("ca.crt", "leaf.crt")], "", Direct),
    (
        &[(SERVER, "$IPV6_FRONT")],
        "",
        Refused(r#"leads to "CN=Issuing CA", and the trusted CAs are "CN=kubetrust"#),
    ),
    (&[(SERVER, "https://localhost:$PORT")], "", Direct),
    (
        &[(SERVER, "https://0.0.0.0:$PORT")],
        "",
        Refused("is not for 0.0.0.0, but for localhost, 127.0.0.1, ::1"),
    ),
    (&[("$PORT", "$PORT\n    tls-server-name: other.test")], "", Refused("is not for other.test")),
    (&[(CA, "insecure-skip-tls-verify: true")], "", Direct),
    (&[("ca.crt", "ca.crt\n    insecure-skip-tls-verify: true")], "", Refused("remove one")),
    (&[(CA, "")], "", Refused("the trusted CAs are the system's")),
    (&[("ca.crt", "token")], "", Refused("no certificate")),
    // Proxies.
    (&[PROXY_URL], "NO_PROXY=127.0.0.0/8,", Proxied),
    (&[PROXY_URL, ("//$TUNNEL", "//CORP%5Csvc:p%40ss%3Aw@$TUNNEL")], "", Proxied),
    (&[PROXY_URL, ("//$TUNNEL", "//user:p@ss@$TUNNEL")], "", Proxied),
    (&[PROXY_URL, ("http://$TUNNEL", "$TUNNEL_FRONT"), ("ca.crt", "both.crt")], "", Proxied),
    (
        &[PROXY_URL, ("http://$TUNNEL", "$TUNNEL_FRONT")],
        "",
        Refused("the proxy 127.0.0.1: the server's certificate"),
    ),
    (&[PROXY_URL, ("http://$TUNNEL", "$TUNNEL")], "", Refused("its proxy-url")),
    (&[], "HTTPS_PROXY=http://$TUNNEL", Direct),
    (&[REMOTE], "HTTP_PROXY=http://$TUNNEL ALL_PROXY=http://$TUNNEL", Direct),
    (&[REMOTE], "HTTPS_PROXY= https_proxy=$TUNNEL", Proxied),
    (&[REMOTE], "HTTPS_PROXY=http://user@$TUNNEL NO_PROXY=,.svc,10.0.0.0/8,10.*,0.0.0.0:1,", Proxied),
    (&[REMOTE], "HTTPS_PROXY=http://$TUNNEL NO_PROXY=,.svc,0.0.0.0/8", Direct),
    (&[REMOTE], "HTTPS_PROXY=http://$TUNNEL no_proxy=0.0.0.0:$PORT", Direct),
    (&[REMOTE], "HTTPS_PROXY=http://$TUNNEL NO_PROXY=*", Direct),
    // Broken files.
    (&[("    server", "\tserver")], "", Refused("line 7")),
    (&[("cluster: k", "cluster: gone")], "", Refused(r#"lacks the cluster "gone""#)),
    (&[("context: c\n", "context: gone\n")], "", Refused(r#"lacks its current-context "gone""#)),
    (&[(CA, "certificate-authority-data: '?'")], "", Refused("not base64")),
];

/// Writes the files that the rows name, and gives the cluster's CA as PEM.
fn write_files(
    folder: &Path,
    admin_kubeconfig: &Path,
    token: &str,
    fronts: [&Credential; 2],
) -> Result<Vec<u8>> {
    let admin: Value = serde_json::from_slice(&fs::read(admin_kubeconfig)?)?;
    let decoded = |field: &Value| decode_block(field.as_str().unwrap()).unwrap();
    let ca = decoded(&admin["clusters"][0]["cluster"]["certificate-authority-data"]);
    let (user, [intermediate, leaf]) = (&admin["users"][0]["user"], fronts);
    let answer = json!({ "apiVersion": LOGIN_API, "kind": "ExecCredential", "status": { "token": token } });
    for (name, content) in [
        ("ca.crt", ca.clone()),
        ("with-comments.crt", [b"# The cluster's\n", &leaf.key_pem()?[..], &ca].concat()),
        ("both.crt", [ca.clone(), intermediate.certificate_pem()?].concat()),
        ("intermediate.crt", intermediate.certificate_pem()?),
        ("leaf.crt", leaf.certificate_pem()?),
        ("stranger.key", leaf.key_pem()?),
        ("admin.crt", decoded(&user["client-certificate-data"])),
        ("admin.key", decoded(&user["client-key-data"])),
        ("token", format!("{token}\n").into()),
        ("login", format!("#!/bin/sh\necho '{answer}'\n").into()),
    ] {
        fs::write(folder.join(name), content)?;
    }
    fs::set_permissions(folder.join("login"), fs::Permissions::from_mode(0o755))?;
    Ok(ca)
}

#[tokio::test]
async fn each_kubeconfig_and_environment_has_the_same_outcome_as_with_kubectl() -> Result<()> {
    let (plane, folder) = (crate::clusters::shared().await?, tempfile::tempdir()?);
    let token = plane.administrator_token(&plane.namespace("client").await?).await?;
    let (tunnel, plain) = (Tunnel::start(plane)?, Proxy::start(plane)?);
    let intermediate = Credential::root("Root CA")?.intermediate("Issuing CA")?;
    let leaf = intermediate.leaf(&[("CN", "front")])?;
    let ca = write_files(folder.path(), plane.kubeconfig(), &token, [&intermediate, &leaf])?;
    let mut folded_ca = encode_block(&ca);
    folded_ca.insert_str(76, "\n      ");
    let words = [
        ("PORT", plane.url().rsplit(':').next().unwrap().to_owned()),
        ("PLAIN_PORT", plain.url().rsplit(':').next().unwrap().to_owned()),
        ("FOLDER", folder.path().display().to_string()),
        ("LOGIN_API", LOGIN_API.to_owned()),
        ("IPV6_FRONT", Front::start("::1", leaf.clone(), plain.url()).await?.url),
        ("TUNNEL_FRONT", Front::start("127.0.0.1", leaf, &tunnel.url()).await?.url),
        ("FOLDED_CA", folded_ca),
        ("TOKEN", token.clone()),
        ("TUNNEL", tunnel.url().replace("http://", "")),
    ];
    let fill = |text: &str| {
        words.iter().fold(text.to_owned(), |text, (word, value)| text.replace(&format!("${word}"), value))
    };

    let mut differences = Vec::new();
    for (edits, variables, want) in TABLE {
        let text = edits.iter().fold(KUBECONFIG.to_owned(), |text, (old, new)| {
            assert!(text.contains(old), "{edits:?}");
            text.replace(old, new)
        });
        fs::write(folder.path().join("kubeconfig"), fill(&text))?;
        let run = async |mut command: Command| {
            command.env("KUBECONFIG", folder.path().join("kubeconfig")).env("HOME", folder.path());
            command.envs(fill(variables).split(' ').filter_map(|it| it.split_once('=')));
            let user = binaries::output(command).await.map_err(|error| error.to_string());
            (user, tunnel.take_logins().pop())
        };
        let mut kubectl = binaries::command(binaries::tool("kubectl")?);
        kubectl.args(["auth", "whoami", "--output=jsonpath={.status.userInfo.username}"]);
        let (theirs, ours) = (run(kubectl).await, run(binaries::command(binaries::built("whoami")?)).await);
        let agree = match (want, &ours) {
            (Refused(part), (Err(why), _)) => {
                theirs.0.is_err() && why.contains(part) && !why.contains(&token)
            }
            (Direct, (Ok(_), None)) | (Proxied, (Ok(_), Some(_))) => theirs == ours,
            _ => false,
        };
        if !agree {
            differences
                .push(format!("{edits:?} {variables}: {want:?}\n  kubectl: {theirs:?}\n  ours: {ours:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
