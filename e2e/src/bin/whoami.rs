//! `kubectl auth whoami` on the programs' own client, so that tests can compare the two.

use anyhow::{Result, anyhow};
use common::client::{build_client, find_cluster};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::Api;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let reviews = Api::all(build_client("whoami", find_cluster(None)?, |_, _| {})?);
    let review = reviews.create(&Default::default(), &SelfSubjectReview::default()).await;
    let review = review.map_err(|error| anyhow!(common::cause(&error)))?;
    print!("{}", review.status.and_then(|status| status.user_info?.username).unwrap_or_default());
    Ok(())
}
