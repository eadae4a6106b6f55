//! Sockets that belong to a pod's cgroup. Use them only inside the lab, which has a cgroup tree of its own.

use std::fs;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::Path;

use anyhow::Result;

/// The root of the lab's cgroup v2 tree.
pub const CGROUPS: &str = "/sys/fs/cgroup/unified";

/// Makes `cgroup` and a socket of it. A socket stays with the cgroup in which it was opened.
pub fn socket_in(cgroup: &Path) -> Result<UdpSocket> {
    fs::create_dir_all(cgroup)?;
    fs::write(cgroup.join("cgroup.procs"), "0")?;
    let socket = UdpSocket::bind("127.0.0.1:0");
    fs::write(Path::new(CGROUPS).join("cgroup.procs"), "0")?;
    Ok(socket?)
}

/// Whether the kernel refuses a packet to `address`.
pub fn is_blocked(socket: &UdpSocket, address: &str) -> Result<bool> {
    match socket.send_to(b"?", (address, 9)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(true),
        outcome => Ok(outcome.map(|_| false)?),
    }
}
