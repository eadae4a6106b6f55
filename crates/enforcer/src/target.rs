//! What a pod did.

use std::net::IpAddr;

use crate::layout::{HIDDEN_ALPN, HOSTS, KEY_DATA_BYTES, LABEL_MARK, UNREADABLE, number, take};
use crate::{Behavior, Protocol};

/// Stands in the kernel for a host that some policy names. It is the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(pub(crate) u64);

impl HostId {
    /// That of a name in lower case, or of `*.NAME`.
    pub fn of(host: &str) -> Self {
        Self(number(&pki::sha256(host.as_bytes())).max(1))
    }
}

/// The first ALPN entry of a TLS ClientHello.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Alpn {
    /// It has none of at most 16 bytes, or the protocol is another.
    None,
    /// It would be in a later segment.
    Hidden,
    /// It is this.
    First(Vec<u8>),
}

/// Who opened a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// The pod did.
    Egress,
    /// The peer did, so the pod's packets are replies.
    Ingress,
}

/// What a connection's packets carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// Anything else, such as ICMP.
    Other,
}

/// A flow between a pod and a peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    /// The peer's.
    pub address: IpAddr,
    /// Who opened it.
    pub direction: Direction,
    /// The server's port: the peer's for egress, and the pod's own for ingress. Only TCP and UDP have one.
    pub port: Option<u16>,
    /// Its transport protocol.
    pub transport: Transport,
    /// The listed hosts for which the pod was given the address.
    pub hosts: Vec<HostId>,
    /// The name that the pod last asked for and was given the address for, whether a policy lists it or not.
    pub looked_up: Option<String>,
    /// A port that the same values match as match the peer's, or 0. For ingress that stands in for the client's port.
    pub port_class: u16,
}

impl Connection {
    /// One that a pod opened to a TCP port, without a lookup.
    pub fn to(address: IpAddr, port: u16) -> Self {
        Self {
            address,
            direction: Direction::Egress,
            port: Some(port),
            transport: Transport::Tcp,
            hosts: Vec::new(),
            looked_up: None,
            port_class: 0,
        }
    }

    /// The peer's port, as far as the rules can tell ports apart.
    pub(crate) fn peer_port(&self) -> u16 {
        match self.direction {
            Direction::Egress => self.port.unwrap_or(0),
            Direction::Ingress => self.port_class,
        }
    }

    /// From a `struct network_hit`, after its tag.
    fn decode(mut bytes: &[u8], direction: Direction) -> Option<Self> {
        let bytes = &mut bytes;
        let ([family], address) = (take(bytes)?, take::<16>(bytes)?);
        let address = match family {
            4 => IpAddr::from(*address.first_chunk::<4>()?),
            6 => IpAddr::from(address),
            _ => return None,
        };
        let transport = match take(bytes)? {
            [6, _] => Transport::Tcp,
            [17, _] => Transport::Udp,
            _ => Transport::Other,
        };
        let port = u16::from_ne_bytes(take(bytes)?);
        let port_class = u16::from_ne_bytes(take(bytes)?);
        let hosts = bytes.chunks(8).take(HOSTS).map(number).filter(|id| *id != 0).map(HostId).collect();
        let port = (transport != Transport::Other).then_some(port);
        Some(Self { address, direction, port, transport, hosts, looked_up: None, port_class })
    }
}

/// The object of one operation. A path is cut at 255 bytes, and is `None` if the kernel could not read it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the fields are described with their variants")]
pub enum Target {
    /// A flow's peer.
    Net(Connection),
    /// A flow's protocol.
    Protocol(Protocol, Alpn),
    /// A program, with up to 8 arguments of up to 127 bytes.
    Exec { path: Option<Vec<u8>>, argv: Vec<String> },
    /// A file.
    Open { path: Option<Vec<u8>> },
    /// A question's name, in lower case, with odd bytes written `\DDD`.
    Dns(String),
}

impl Target {
    /// The behaviour whose lists judge it.
    pub fn behavior(&self) -> Behavior {
        match self {
            Self::Net(_) => Behavior::Network,
            Self::Protocol(..) => Behavior::Protocol,
            Self::Exec { .. } => Behavior::Exec,
            Self::Open { .. } => Behavior::Open,
            Self::Dns(_) => Behavior::Dns,
        }
    }

    /// From the key that the kernel looked up.
    pub(crate) fn decode(
        key: &[u8; KEY_DATA_BYTES],
        direction: Direction,
        argv: Vec<String>,
    ) -> Option<Self> {
        let [tag, first, ref rest @ ..] = *key;
        let path = || match first {
            UNREADABLE => None,
            0 => Some(b"/".to_vec()),
            _ => Some(until_nul(&key[1..]).to_vec()),
        };
        Some(match Behavior::ALL.into_iter().find(|it| *it as u8 == tag)? {
            Behavior::Network => Self::Net(Connection::decode(&key[1..], direction)?),
            Behavior::Protocol => {
                let alpn = match rest[0] {
                    0 => Alpn::None,
                    HIDDEN_ALPN => Alpn::Hidden,
                    length => Alpn::First(rest.get(1..=length.into())?.to_vec()),
                };
                Self::Protocol(Protocol::ALL.into_iter().find(|it| *it as u8 == first)?, alpn)
            }
            Behavior::Exec => Self::Exec { path: path(), argv },
            Behavior::Open => Self::Open { path: path() },
            Behavior::Dns => Self::Dns(join_labels(&labels(&key[1..])?)),
        })
    }
}

pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// The labels of a DNS name, in their order in `wire`. A length may have the mark that it has in a key.
pub(crate) fn labels(mut wire: &[u8]) -> Option<Vec<&[u8]>> {
    let mut labels = Vec::new();
    loop {
        let [length] = take(&mut wire)?;
        if length == 0 {
            return Some(labels);
        }
        labels.push(wire.split_off(..(length & !LABEL_MARK).into())?);
    }
}

/// A dot within a label is escaped too, or one label could pass for an allowed domain.
pub(crate) fn join_labels(labels: &[&[u8]]) -> String {
    let show = |&byte: &u8| match byte {
        b'!'..=b'~' if !b".\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03}"),
    };
    let labels: Vec<String> = labels.iter().map(|label| label.iter().map(show).collect()).collect();
    if labels.is_empty() { ".".to_owned() } else { labels.join(".") }
}
