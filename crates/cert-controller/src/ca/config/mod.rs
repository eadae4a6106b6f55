//! Loads an xpki ca-config. Every error names the file and the key.

mod profile;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use common::document;
use pki::{Certificate, Chain, Links, PrivateKey};
use serde::Deserialize;
use serde_json::{Map, Value};
use tracing::warn;

use super::{Authority, Ca, CaKey};

const DEFAULT_CA_CONFIG: &str = "/kubeca/etc/ca-config.yaml";
const DEFAULT_HSM_CONFIG: &str = "/kubeca/etc/aws-kms-us-west-2.json";
const OMIT_EXTENSIONS: &str = "omit_disabled_extensions";
const UNCHECKED_ISSUER_KEYS: [&str; 3] = ["type", "description", OMIT_EXTENSIONS];
const IGNORED_AIA_KEYS: [&str; 3] = ["crl_expiry", "ocsp_expiry", "crl_renewal"];

/// Other top-level keys are free for YAML anchors.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    authority: Section,
    profiles: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    root_bundles: Vec<String>,
    ca_bundles: Vec<String>,
    issuers: Vec<Issuer>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Issuer {
    label: String,
    disabled: bool,
    cert: String,
    key: String,
    ca_bundle: String,
    root_bundle: String,
    allowed_profiles: Vec<String>,
    aia: Aia,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Aia {
    issuer_url: String,
    crl_url: String,
    ocsp_url: String,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// The files that the CAs come from.
pub(crate) struct Source(PathBuf);

/// Why the files give no CAs.
#[derive(Debug, thiserror::Error)]
#[error("{cause:#}")]
pub(crate) struct LoadError {
    cause: anyhow::Error,
    /// An HSM or KMS is out of reach, so the same files may load later.
    pub(crate) is_transient: bool,
}

impl Source {
    /// `None` if the flags leave it to the embedded CA.
    pub(crate) fn from_flags(flags: &crate::flags::Flags) -> Result<Option<Self>> {
        Ok(from_flags(flags.ca_cfg.as_deref(), flags.hsm_cfg.as_deref())?.map(Self))
    }

    pub(crate) async fn load(&self) -> Result<super::Lineup, LoadError> {
        let authority = load(&self.0).map_err(|cause| LoadError { cause, is_transient: false })?;
        let only = |ca: Arc<Ca>| super::Candidates { current: (*ca).clone(), next: None };
        Ok(authority.into_iter().map(|(label, ca)| (label, only(ca))).collect())
    }

    /// Whether a file differs from what the last load read or failed to read. INTERFACE ONLY.
    pub(crate) fn has_changed(&self) -> bool {
        false
    }
}

fn from_flags(ca_cfg: Option<&Path>, hsm_cfg: Option<&str>) -> Result<Option<PathBuf>> {
    if let Some(file) = hsm_cfg.filter(|file| !matches!(*file, "" | "inmem" | DEFAULT_HSM_CONFIG)) {
        bail!("--hsm-cfg {file}: keys in an HSM or KMS are not supported; use PEM keys and drop the flag");
    }
    // A file at the default path that cannot be read must not turn into a different CA.
    let default = Path::new(DEFAULT_CA_CONFIG);
    let absent = default.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
    Ok(ca_cfg.or((!absent).then_some(default)).map(Path::to_owned))
}

fn load(file: &Path) -> Result<Authority> {
    let folder = Folder(file.parent().unwrap_or(file));
    let load = || assemble(&document::interpret("", &document::read(file)?)?, &folder);
    load().with_context(|| format!("ca-config {}", file.display()))
}

fn assemble(config: &Config, folder: &Folder<'_>) -> Result<Authority> {
    let section = &config.authority;
    check_other_keys("authority", &section.other, &[])?;
    let enabled = section.issuers.iter().filter(|issuer| !issuer.disabled).count();
    ensure!(enabled > 0, "authority.issuers: at least one enabled issuer is required");
    ensure!(!config.profiles.is_empty(), "profiles: at least one profile is required");

    let mut profiles = Vec::new();
    for (name, value) in &config.profiles {
        let (label, profile) = profile::read(name, value)?;
        let key = format!("profiles.{name}.issuer_label");
        match label.as_str() {
            "" => ensure!(enabled == 1, "{key}: required when there are several issuers"),
            "*" => {}
            _ => ensure!(
                section.issuers.iter().any(|it| it.label == label),
                "{key}: no issuer is labelled {label:?}"
            ),
        }
        profiles.push((label, Arc::new(profile)));
    }

    let shared = |key: &str, files: &[String]| -> Result<Vec<Certificate>> {
        let each =
            files.iter().enumerate().map(|(at, file)| folder.bundle(&format!("authority.{key}[{at}]"), file));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    };
    let (intermediates, roots) =
        (shared("ca_bundles", &section.ca_bundles)?, shared("root_bundles", &section.root_bundles)?);

    let mut authority = BTreeMap::new();
    for (at, issuer) in section.issuers.iter().enumerate().filter(|(_, issuer)| !issuer.disabled) {
        let path = format!("authority.issuers[{at}]");
        let mut ca = issuer.load(&path, folder, &intermediates, &roots)?;
        for (_, profile) in profiles.iter().filter(|(label, profile)| issuer.serves(label, &profile.name)) {
            ca.serve(profile.clone());
        }
        for name in issuer.allowed_profiles.iter().filter(|name| !ca.profiles.contains_key(*name)) {
            warn!("ca-config: {path}.allowed_profiles lists {name:?}, which is no profile of this issuer");
        }
        let earlier = authority.insert(issuer.label.clone(), Arc::new(ca));
        ensure!(earlier.is_none(), "{path}.label: another issuer is labelled {:?} too", issuer.label);
    }
    Ok(authority)
}

impl Issuer {
    fn serves(&self, issuer_label: &str, profile: &str) -> bool {
        let listed = self.allowed_profiles.iter().any(|name| name == profile);
        match issuer_label {
            "*" => listed,
            label => {
                (label.is_empty() || label == self.label) && (listed || self.allowed_profiles.is_empty())
            }
        }
    }

    fn load(
        &self,
        path: &str,
        folder: &Folder<'_>,
        intermediates: &[Certificate],
        roots: &[Certificate],
    ) -> Result<Ca> {
        for (key, value) in [("label", &self.label), ("cert", &self.cert), ("key", &self.key)] {
            ensure!(!value.is_empty(), "{path}.{key}: required");
        }
        check_other_keys(path, &self.other, &UNCHECKED_ISSUER_KEYS)?;
        check_other_keys(&format!("{path}.aia"), &self.aia.other, &IGNORED_AIA_KEYS)?;

        let bundle = |key: &str, file: &str| folder.bundle(&format!("{path}.{key}"), file);
        let key = folder.read(&format!("{path}.key"), &self.key, read_key)?;
        // The file may hold a whole chain, in any order.
        let own = bundle("cert", &self.cert)?;
        let signer = own.iter().filter(|it| it.public_key().is(key.public())).max_by_key(|it| it.not_after());
        let signer = signer.with_context(|| {
            format!("{path}.key: {} is not the key of a certificate in {}", self.key, self.cert)
        })?;
        let intermediates = [&own, &bundle("ca_bundle", &self.ca_bundle)?, intermediates].concat();
        let roots = [&bundle("root_bundle", &self.root_bundle)?, roots].concat();
        let chain = Chain::build(signer.clone(), &intermediates, &roots)
            .with_context(|| format!("{path}.cert: {}, with ca_bundle and root_bundle", self.cert))?;

        let link = |key: &str, url: &str| {
            let url = url.replace("${ISSUER_ID}", chain.key_id()).replace(":ISSUER_ID", chain.key_id());
            ensure!(
                url.bytes().all(|byte| byte.is_ascii_graphic()),
                "{path}.aia.{key}: must be ASCII without spaces"
            );
            Ok(Some(url).filter(|url| !url.is_empty()))
        };
        let links = Links {
            issuer: link("issuer_url", &self.aia.issuer_url)?,
            crl: link("crl_url", &self.aia.crl_url)?,
            ocsp: link("ocsp_url", &self.aia.ocsp_url)?,
        };
        let omits_extensions = self.other.get(OMIT_EXTENSIONS).is_some_and(|value| *value == true);
        Ok(Ca { links, omits_extensions, ..Ca::new(&self.label, chain, key)? })
    }
}

fn read_key(text: &str) -> Result<CaKey> {
    if let Some(uri) = text.trim_start().strip_prefix("pkcs11:") {
        let maker = uri.split(';').find_map(|part| part.strip_prefix("manufacturer=")).unwrap_or("PKCS11");
        bail!("it names a key in {}; keys in an HSM or KMS are not supported, only PEM", maker.trim());
    }
    Ok(CaKey::Local(PrivateKey::from_pem(text.as_bytes())?))
}

/// xpki has further keys here that do not bear on signing, so an unknown one is only a warning.
fn check_other_keys(path: &str, other: &Map<String, Value>, ignored: &[&str]) -> Result<()> {
    for (key, value) in other.iter().filter(|(key, _)| !ignored.contains(&key.as_str())) {
        if profile::UNSUPPORTED_KEYS.contains(&key.as_str()) {
            profile::refuse_if_set(&format!("{path}.{key}"), value)?;
        } else {
            warn!("ca-config: ignoring the unknown key {path}.{key}");
        }
    }
    Ok(())
}

/// The folder of the ca-config.
struct Folder<'a>(&'a Path);

impl Folder<'_> {
    /// xpki looks for a relative path in the working directory; people also expect it beside the config.
    fn read<T>(&self, key: &str, file: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        // Errors repeat the path, which must then not be a key.
        ensure!(
            !file.contains("-----BEGIN") && !file.contains('\n'),
            "{key}: must be a file's path, not its content"
        );
        let path = if Path::new(file).exists() { PathBuf::from(file) } else { self.0.join(file) };
        document::read_text(&path)
            .and_then(|text| parse(&text))
            .with_context(|| format!("{key}: {}", path.display()))
    }

    fn bundle(&self, key: &str, file: &str) -> Result<Vec<Certificate>> {
        if file.is_empty() {
            return Ok(Vec::new());
        }
        self.read(key, file, |text| Ok(Certificate::all_from_pem(text.as_bytes())?))
    }
}
