//! Both ends of a mutual-TLS connection, run in pods by the node tests.
//!
//! It reads its files anew for each connection: the Secret at `/tls`, and the bundle ConfigMap at `/trust`.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use e2e::tls::Identity;
use openssl::ssl::{SslAcceptor, SslConnector, SslMethod, SslStream};

const PORT: u16 = 8443;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Parser)]
enum Action {
    /// Tell each client the serial number of its own certificate
    Serve,
    /// Print the server's serial number, and ours as the server saw it
    Call { host: String },
}

fn main() -> Result<()> {
    match Action::parse() {
        Action::Serve => {
            for stream in TcpListener::bind(("0.0.0.0", PORT))?.incoming() {
                if let Err(error) = answer(stream?) {
                    eprintln!("{error:#}");
                }
            }
        }
        Action::Call { host } => println!("{}", call(&host)?),
    }
    Ok(())
}

fn answer(stream: TcpStream) -> Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    identity()?.configure_openssl(&mut acceptor)?;
    let mut stream = acceptor.build().accept(stream)?;
    let serial = peer_serial(&stream)?;
    stream.write_all(serial.as_bytes())?;
    Ok(stream.shutdown().map(drop)?)
}

fn call(host: &str) -> Result<String> {
    let stream = TcpStream::connect((host, PORT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut connector = SslConnector::builder(SslMethod::tls_client())?;
    identity()?.configure_openssl(&mut connector)?;
    let (mut stream, mut ours) = (connector.build().connect(host, stream)?, String::new());
    stream.read_to_string(&mut ours)?;
    Ok(format!("{} {ours}", peer_serial(&stream)?))
}

fn identity() -> Result<Identity> {
    Ok(Identity {
        chain: fs::read("/tls/tls.crt")?,
        key: fs::read("/tls/tls.key")?,
        roots: fs::read("/trust/ca.crt")?,
    })
}

fn peer_serial(stream: &SslStream<TcpStream>) -> Result<String> {
    let certificate = stream.ssl().peer_certificate().context("the peer sent no certificate")?;
    Ok(certificate.serial_number().to_bn()?.to_hex_str()?.to_string())
}
