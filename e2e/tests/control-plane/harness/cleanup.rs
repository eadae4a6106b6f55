//! Each test runs itself again in a child process, which starts a cluster and is then killed.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::{env, fs, io, thread};

use anyhow::{Context, Result, ensure};
use e2e::{ControlPlane, Options, eventually, signal};
use tokio::signal::unix::{self, SignalKind};

/// Set in the child.
const OWNER: &str = "KUBETRUST_TEST_CLUSTER_OWNER";
/// Precedes the child's report of its folder and processes.
const REPORT: &str = "cluster: ";

#[tokio::test]
async fn nothing_is_left_after_ctrl_c() -> Result<()> {
    nothing_is_left_after("INT").await
}

#[tokio::test]
async fn nothing_is_left_after_sigkill() -> Result<()> {
    nothing_is_left_after("KILL").await
}

async fn nothing_is_left_after(signal_name: &str) -> Result<()> {
    if env::var_os(OWNER).is_some() {
        return own_a_cluster().await;
    }
    let mut owner = Command::new(env::current_exe()?)
        .args(["--exact", "--nocapture", thread::current().name().context("the test has no name")?])
        .env(OWNER, "1")
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let report = BufReader::new(owner.stdout.as_mut().context("no pipe")?)
        .lines()
        .find_map(|line| Some(line.ok()?.split_once(REPORT)?.1.to_owned()))
        .context("the owner started no cluster")?;
    let (dir, pids): (PathBuf, Vec<u32>) = serde_json::from_str(&report)?;
    assert!(dir.is_dir());
    assert_eq!(pids.iter().filter(|&&pid| is_running(pid)).count(), 3);

    // To the whole group, as a terminal or a CI runner sends it.
    signal(signal_name, -i64::from(owner.id()))?;

    eventually("the cluster is gone", || async {
        ensure!(!dir.exists(), "{} exists", dir.display());
        ensure!(!pids.iter().any(|&pid| is_running(pid)), "one of {pids:?} runs");
        Ok(())
    })
    .await?;
    assert!(!owner.wait()?.success());
    Ok(())
}

async fn own_a_cluster() -> Result<()> {
    // A test run in the background inherits SIGINT as ignored, so it needs a handler to die of it.
    let mut interrupt = unix::signal(SignalKind::interrupt())?;
    let plane = ControlPlane::start(Options::default()).await?;
    println!("{REPORT}{}", serde_json::to_string(&(plane.dir(), plane.pids()))?);
    let parent_gone = tokio::task::spawn_blocking(|| io::stdin().read(&mut [0]));
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = parent_gone => {}
    }
    // Runs no destructor, just as the signal's default action would not.
    process::exit(130)
}

/// A zombie does not count: in a container, nothing may ever reap it.
fn is_running(pid: u32) -> bool {
    let zombie = fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    !zombie && signal("0", pid.into()).is_ok()
}
