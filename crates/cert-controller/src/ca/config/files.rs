//! Reads the CAs' files, and remembers what each held.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use common::{document, lock};
use pki::Certificate;
use zeroize::Zeroizing;

/// The files that one load read, or failed to read.
#[derive(Default)]
pub(super) struct Files(Mutex<Vec<(PathBuf, Option<[u8; 32]>)>>);

impl Files {
    /// Call this before reading `file`, so that a change in between shows.
    pub(super) fn note(&self, file: &Path) {
        lock(&self.0).push((file.to_owned(), fingerprint(file)));
    }

    pub(super) fn have_changed(&self) -> bool {
        lock(&self.0).iter().any(|(file, then)| fingerprint(file) != *then)
    }

    pub(super) fn read(&self, file: &Path) -> Result<Zeroizing<String>> {
        self.note(file);
        document::read_text(file).map(Zeroizing::new)
    }

    /// For the paths that `config` holds.
    pub(super) fn beside<'a>(&'a self, config: &'a Path) -> Folder<'a> {
        Folder { files: self, path: config.parent().unwrap_or(config) }
    }
}

/// `None` if it cannot be read, or is a pipe, which can be read only once.
fn fingerprint(file: &Path) -> Option<[u8; 32]> {
    let text = Zeroizing::new(file.is_file().then(|| document::read_text(file).ok())??);
    Some(pki::sha256(text.as_bytes()))
}

/// The folder of a config.
pub(super) struct Folder<'a> {
    files: &'a Files,
    path: &'a Path,
}

impl Folder<'_> {
    /// xpki looks for a relative path in the working directory; people also expect it beside the config.
    pub(super) fn read<T>(&self, key: &str, file: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        // Errors repeat the path, which must then not be a key.
        ensure!(
            !file.contains("-----BEGIN") && !file.contains('\n') && !file.starts_with("pkcs11:"),
            "{key}: must be a file's path, not its content"
        );
        let mut path = PathBuf::from(file);
        if path.is_relative() && !path.exists() {
            self.files.note(&path);
            path = self.path.join(file);
        }
        self.files
            .read(&path)
            .and_then(|text| parse(&text))
            .with_context(|| format!("{key}: {}", path.display()))
    }

    pub(super) fn bundle(&self, key: &str, file: &str) -> Result<Vec<Certificate>> {
        if file.is_empty() {
            return Ok(Vec::new());
        }
        self.read(key, file, certificates)
    }
}

pub(super) fn certificates(text: &str) -> Result<Vec<Certificate>> {
    Ok(Certificate::all_from_pem(text.as_bytes())?)
}
