//! What earlier releases stored. Each program's unit tests include this by path.

use std::fs;
use std::path::Path;

use serde_json::Value;

/// The file `NAME.json` of each version in `tests/stored` that has one, with that version. There must be some.
pub(crate) fn stored(name: &str) -> Vec<(String, Value)> {
    let versions = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored")).unwrap();
    let mut found = Vec::new();
    for version in versions.map(Result::unwrap) {
        let file = version.path().join(format!("{name}.json"));
        if file.exists() {
            let content = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
            found.push((version.file_name().display().to_string(), content));
        }
    }
    assert!(!found.is_empty(), "no version has {name}.json");
    found
}
