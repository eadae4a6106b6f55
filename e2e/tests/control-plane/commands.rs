//! What `make demo`, `make up` and `make down` run.

use std::path::Path;

use anyhow::Result;
use e2e::{binaries, client_from, objects};

async fn cluster(action: &str, dir: &Path) -> Result<String> {
    let mut command = binaries::command(binaries::built("cluster")?);
    command.arg(action).arg("--dir").arg(dir);
    binaries::output(command).await
}

#[tokio::test]
async fn the_demo_walks_through_the_parts_without_nodes_and_says_what_it_cannot_show() -> Result<()> {
    let output = cluster("demo", Path::new("unused")).await?;
    let serials: Vec<_> = output.lines().filter_map(|line| Some(line.split_once(" serial: ")?.1)).collect();
    assert!(output.contains("web        True") && serials.len() == 2 && serials[0] != serials[1], "{output}");
    let parts: Vec<_> =
        output.lines().filter_map(|line| line.strip_prefix("== ")?.split(' ').next()).collect();
    assert_eq!(parts, ["1/5", "2/5", "3/5"], "{output}");
    for text in ["hub does not accept this cluster", "blog gets no Secret", "NOT SHOWN: Azure itself"] {
        assert!(output.contains(text), "no {text:?} in {output}");
    }
    Ok(())
}

#[tokio::test]
async fn a_cluster_stays_from_up_until_down() -> Result<()> {
    // Inside another cluster's folder, whose removal stops it should this test fail halfway.
    let dir = crate::clusters::shared().await?.dir().join("up and down");
    let output = cluster("up", &dir).await?;
    assert!(output.contains(&format!("export KUBECONFIG='{}/kubeconfig'", dir.display())), "{output}");
    let certificates = objects::certificates(&client_from(&dir.join("kubeconfig")).await?, "shop");
    objects::request_renewal(&certificates, "web", "now").await?;
    objects::revision(&certificates, "web", 2).await?;
    assert!(cluster("up", &dir).await?.contains("already running"));

    assert!(cluster("down", &dir).await?.contains("stopped"));
    assert!(!dir.exists() && certificates.get("web").await.is_err());
    assert!(cluster("down", &dir).await?.contains("No cluster"));
    Ok(())
}
