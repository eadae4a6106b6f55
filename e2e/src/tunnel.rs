//! An HTTP CONNECT proxy whose connections can go silent, as they do when a NAT forgets them.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Result, ensure};

use crate::ControlPlane;
use crate::sandbox::lock;

const LONGEST_HEAD: usize = 8192;

#[derive(Default)]
struct Shared {
    /// Both ends of each connection, in order. Holding them keeps a silent one open.
    connections: Mutex<Vec<[TcpStream; 2]>>,
    /// How many of the first connections are silent.
    silent: AtomicUsize,
    is_closed: AtomicBool,
    /// The `Proxy-Authorization` of each request, or else an empty string.
    logins: Mutex<Vec<String>>,
}

/// Serves on loopback until it is dropped. It leads to one API server, and refuses any other address.
pub struct Tunnel {
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl Tunnel {
    /// Starts one that leads to the API server of `plane`.
    pub fn start(plane: &ControlPlane) -> Result<Self> {
        let target: SocketAddr = plane.url().trim_start_matches("https://").parse()?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (address, shared) = (listener.local_addr()?, Arc::<Shared>::default());
        let state = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if state.is_closed.load(Ordering::SeqCst) {
                    break;
                }
                let state = state.clone();
                thread::spawn(move || serve(client, target, &state));
            }
        });
        Ok(Self { address, shared })
    }

    /// The value for a kubeconfig's `proxy-url`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// How many connections it has made so far.
    pub fn connections(&self) -> usize {
        lock(&self.shared.connections).len()
    }

    /// The credentials of each request since the last call, which are empty if it had none.
    pub fn take_logins(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.shared.logins))
    }

    /// Discards all that the connections made so far carry, closes none, and counts them. New ones work.
    pub fn silence(&self) -> usize {
        let count = self.connections();
        self.shared.silent.store(count, Ordering::SeqCst);
        count
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
        // This wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
        for end in lock(&self.shared.connections).iter().flatten() {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}

fn serve(mut client: TcpStream, target: SocketAddr, shared: &Shared) -> Result<()> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(head.len() < LONGEST_HEAD, "the request is too long");
        client.read_exact(&mut byte)?;
        head.push(byte[0]);
    }
    let head = String::from_utf8(head)?;
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    let login = headers.find(|(name, _)| name.eq_ignore_ascii_case("proxy-authorization"));
    lock(&shared.logins).push(login.unwrap_or_default().1.to_owned());
    // The unspecified address leads to loopback too, but is not exempt from HTTPS_PROXY.
    let names = [target, SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), target.port())];
    if !names.iter().any(|name| head.starts_with(&format!("CONNECT {name} "))) {
        return Ok(client.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")?);
    }
    let server = TcpStream::connect(target)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let place = {
        let mut connections = lock(&shared.connections);
        connections.push([client.try_clone()?, server.try_clone()?]);
        connections.len() - 1
    };
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let is_silent = || place < shared.silent.load(Ordering::SeqCst);
    thread::scope(|scope| {
        scope.spawn(|| relay(&client, &server, &is_silent));
        relay(&server, &client, &is_silent);
    });
    Ok(())
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, is_silent: &impl Fn() -> bool) {
    let mut buffer = [0; 16 * 1024];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if !is_silent() && to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    if !is_silent() {
        let _ = to.shutdown(Shutdown::Both);
    }
}
