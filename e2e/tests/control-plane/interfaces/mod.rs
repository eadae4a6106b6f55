//! What users' manifests, values and command lines rely on, against the snapshots in `e2e/snapshots`.

mod facts;
mod flags;
mod schema;

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use e2e::{binaries, manifests};

use self::facts::Facts;

/// Set by `make snapshots`.
const UPDATE: &str = "UPDATE_SNAPSHOTS";

#[tokio::test]
async fn no_flag_field_or_value_has_changed_since_its_snapshot() -> Result<()> {
    let (root, mut complaints, mut count) = (binaries::repository(), Vec::new(), 0);
    let folder = root.join("e2e/snapshots");
    for entry in fs::read_dir(root.join("charts"))? {
        let (chart, name) = entry.map(|it| (it.path(), it.file_name().display().to_string()))?;
        if name == "library" {
            continue;
        }
        // That daemon builds only on Linux.
        let program =
            (cfg!(target_os = "linux") || name != e2e::runtime::PROGRAM).then(|| binaries::built(&name));
        for (part, facts) in interface(program.transpose()?.as_deref(), &chart).await? {
            complaints.extend(compare(&folder.join(format!("{name}.{part}.txt")), &facts)?);
            count += 1;
        }
    }
    ensure!(count >= 15, "only {count} interfaces were found");
    ensure!(complaints.is_empty(), "{}", complaints.join("\n\n"));
    Ok(())
}

/// Other tests hold a chart's CRDs to what its program prints.
async fn interface(program: Option<&Path>, chart: &Path) -> Result<Vec<(&'static str, Facts)>> {
    let read = |name: &str| fs::read_to_string(chart.join(name)).context(name.to_owned());
    let crds = if chart.join("files/crds.yaml").exists() { read("files/crds.yaml")? } else { String::new() };
    let defaults = manifests::parse(&read("values.yaml")?)?.pop().context("values.yaml is empty")?;
    let mut parts = vec![
        ("crds", schema::of_crds(&manifests::parse(&crds)?)),
        ("values", schema::of_values(&serde_json::from_str(&read("values.schema.json")?)?, &defaults)),
    ];
    if let Some(program) = program {
        parts.push(("flags", flags::of(program).await?));
    }
    Ok(parts)
}

/// An update never takes in a breaking change.
fn compare(file: &Path, new: &Facts) -> Result<Option<String>> {
    let old = if file.exists() { Facts::parse(&fs::read_to_string(file)?)? } else { Facts::default() };
    let (breaks, name) = (old.broken_by(new), file.display());
    if !breaks.is_empty() {
        let remedy = "If that is meant, edit those lines by hand; see docs/releasing.md";
        return Ok(Some(format!("This breaks what {name} promises:\n{}\n{remedy}.", breaks.join("\n"))));
    }
    if old != *new {
        if env::var_os(UPDATE).is_none() {
            return Ok(Some(format!("{name} lacks a compatible change; run `make snapshots`.")));
        }
        fs::write(file, new.to_string())?;
    }
    Ok(None)
}
