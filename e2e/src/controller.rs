//! Runs cert-controller as it runs in a cluster: a process with a ServiceAccount's rights and no more.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;

use crate::ports::{self, START_ATTEMPTS};
use crate::sandbox::Process;
use crate::{ControlPlane, Proxy, binaries, eventually, manifests, metrics, objects};

const PROGRAM: &str = "cert-controller";
const RBAC: &str = include_str!("../manifests/cert-controller-rbac.yaml");

/// A running cert-controller. It is killed when it or its control plane is dropped.
pub struct Controller {
    process: Process,
    started: Instant,
    metrics: SocketAddr,
    probes: SocketAddr,
}

impl Controller {
    /// The namespace of its ServiceAccount, lease and embedded CA.
    pub const NAMESPACE: &str = "kubetrust-cert-controller";
    /// The name of its ServiceAccount.
    pub const ACCOUNT: &str = "cert-controller";

    /// The output of `cert-controller crds`.
    pub async fn crds() -> Result<String> {
        let mut command = binaries::command(binaries::built(PROGRAM)?);
        command.arg("crds");
        binaries::output(command).await
    }

    /// Installs its namespace, ServiceAccount and RBAC, and returns a token once they are in force.
    pub async fn install(plane: &ControlPlane) -> Result<String> {
        let client = plane.client()?;
        manifests::apply(&client, RBAC).await?;
        let user = format!("system:serviceaccount:{}:{}", Self::NAMESPACE, Self::ACCOUNT);
        // The authorizer learns of bindings through a watch. These are a right from each of the two.
        for right in [
            json!({ "verb": "list", "resource": "namespaces" }),
            json!({
                "verb": "create",
                "group": "coordination.k8s.io",
                "resource": "leases",
                "namespace": Self::NAMESPACE,
            }),
        ] {
            let review = json!({ "spec": { "user": user, "resourceAttributes": right } });
            eventually("the controller's RBAC is in force", || async {
                let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
                let reply = objects::post(&client, path, &review).await?;
                ensure!(reply["status"]["allowed"] == true, "{right} is not allowed");
                Ok(())
            })
            .await?;
        }
        plane.token(Self::NAMESPACE, Self::ACCOUNT).await
    }

    /// Prepares to run a controller against `plane`.
    pub fn on(plane: &ControlPlane) -> Launch<'_> {
        Launch {
            plane,
            executable: PROGRAM.to_owned(),
            url: plane.url().to_owned(),
            kubeconfig: None,
            args: Vec::new(),
            env: Vec::new(),
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// When its process was started.
    pub fn started(&self) -> Instant {
        self.started
    }

    /// All that it has printed so far.
    pub fn logs(&self) -> String {
        self.process.logs()
    }

    /// The status and body of `/readyz`.
    pub async fn readyz(&self) -> Result<(u16, String)> {
        get(self.probes, "/readyz").await
    }

    /// The status and body of `/healthz`.
    pub async fn healthz(&self) -> Result<(u16, String)> {
        get(self.probes, "/healthz").await
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> Result<String> {
        let (status, body) = get(self.metrics, "/metrics").await?;
        ensure!(status == 200, "/metrics answers {status}: {body}");
        Ok(body)
    }

    /// Scrapes `/metrics` and reads one [`metrics::sample`].
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<Option<f64>> {
        Ok(metrics::sample(&self.metrics().await?, name, labels))
    }

    /// Waits until `/readyz` answers 200. A failure carries the end of the log.
    pub async fn wait_until_ready(&self) -> Result<()> {
        let ready = || async {
            let (status, body) = self.readyz().await?;
            ensure!(status == 200, "/readyz answers {status}: {body}");
            Ok(())
        };
        self.process.wait_until("ready", ready).await
    }

    /// How it ended, or `None` while it runs.
    pub fn exit_status(&self) -> Result<Option<ExitStatus>> {
        self.process.exit_status()
    }

    /// Waits until it ends by itself.
    pub async fn wait_for_exit(&self) -> Result<ExitStatus> {
        eventually("the controller exits", || async { self.exit_status()?.context("it still runs") })
            .await
            .with_context(|| self.process.log_tail())
    }

    /// Sends a signal such as `STOP`, unless it has ended.
    pub fn signal(&self, name: &str) -> Result<()> {
        self.process.signal(name)
    }

    /// Sends SIGTERM and waits until it ends.
    pub async fn terminate(&self) -> Result<ExitStatus> {
        self.signal("TERM")?;
        self.wait_for_exit().await
    }

    /// Sends SIGKILL and waits until it ends.
    pub fn kill(&self) -> Result<ExitStatus> {
        self.process.kill()
    }
}

/// How to start a [`Controller`]. One value can start several, as replicas or restarts.
#[derive(Clone)]
#[must_use]
pub struct Launch<'a> {
    plane: &'a ControlPlane,
    executable: String,
    url: String,
    kubeconfig: Option<PathBuf>,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
}

impl Launch<'_> {
    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Runs another executable of the same build, which takes the same flags.
    pub fn executable(mut self, name: &str) -> Self {
        name.clone_into(&mut self.executable);
        self
    }

    /// Sends its requests through `proxy`.
    pub fn through(mut self, proxy: &Proxy) -> Self {
        proxy.url().clone_into(&mut self.url);
        self
    }

    /// Uses this kubeconfig as it is, and installs no namespace, ServiceAccount or RBAC.
    pub fn kubeconfig(mut self, file: impl Into<PathBuf>) -> Self {
        self.kubeconfig = Some(file.into());
        self
    }

    /// Starts it and waits until it is ready.
    pub async fn start(&self) -> Result<Controller> {
        let controller = self.spawn().await?;
        controller.wait_until_ready().await?;
        Ok(controller)
    }

    /// Starts it and waits only until it listens or has exited, for tests of a start that goes wrong.
    pub async fn spawn(&self) -> Result<Controller> {
        let kubeconfig = match &self.kubeconfig {
            Some(file) => file.clone(),
            None => self.plane.token_kubeconfig(&self.url, &Controller::install(self.plane).await?)?,
        };
        let mut attempts = 1..START_ATTEMPTS;
        loop {
            let (metrics, probes) = (ports::free()?, ports::free()?);
            let command = self.command(&kubeconfig, metrics, probes)?;
            let started = Instant::now();
            let process = self.plane.sandbox.spawn(PROGRAM, command)?;
            let listening = process.wait_until("listening", || async {
                TcpStream::connect(metrics).await?;
                get(probes, "/healthz").await.map(drop)
            });
            match listening.await {
                Err(_) if process.lost_port() && attempts.next().is_some() => {}
                Err(error) if process.exit_status()?.is_none() => return Err(error),
                _ => return Ok(Controller { process, started, metrics, probes }),
            }
        }
    }

    fn command(&self, kubeconfig: &Path, metrics: SocketAddr, probes: SocketAddr) -> Result<Command> {
        let mut command = binaries::command(binaries::built(&self.executable)?);
        command.arg("--kubeconfig").arg(kubeconfig);
        if !self.args.iter().any(|arg| arg == "--namespace") {
            command.args(["--namespace", Controller::NAMESPACE]);
        }
        command.args(["--metrics-addr", &metrics.to_string(), "--health-probe-addr", &probes.to_string()]);
        command.args(&self.args).envs(self.env.iter().cloned());
        Ok(command)
    }
}

async fn get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    let stream = TcpStream::connect(address).await.with_context(|| format!("cannot reach {path}"))?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::get(path).header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok((head.status.as_u16(), String::from_utf8(body.collect().await?.to_bytes().into())?))
}
