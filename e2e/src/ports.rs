//! Loopback ports for programs that cannot report a port which the kernel chose.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Result, bail};

use crate::sandbox::{lock, random};

/// Another process can take a port between our check and the program's bind, so starts are repeated.
pub(crate) const START_ATTEMPTS: usize = 5;

/// Below the ports that Linux and macOS give to outgoing connections, which would race with us.
const RANGE: Range<u16> = 15_000..32_000;

/// An address that is free now, and that this process has not handed out before.
pub(crate) fn free() -> Result<SocketAddr> {
    static HANDED_OUT: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    for _ in RANGE {
        let port = RANGE.start + random()? as u16 % (RANGE.end - RANGE.start);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        if lock(&HANDED_OUT).insert(port) && TcpListener::bind(address).is_ok() {
            return Ok(address);
        }
    }
    bail!("no loopback port in {RANGE:?} is free")
}
