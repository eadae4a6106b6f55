//! The bytes that are shared with the programs, as `bpf/shared.h` declares them.

/// The folder of the pins. Any change to a pinned map's layout or meaning takes a new one.
pub(crate) const VERSION: &str = "v2";

pub(crate) const KEY_DATA_BYTES: usize = 256;
pub(crate) const KEY_BYTES: usize = 4 + KEY_DATA_BYTES;
pub(crate) const VERDICT_BYTES: usize = 24;
/// A `Behavior`'s number is its tag. These are for the id of a host, for a port, and for a DNS name.
pub(crate) const NAME_TAG: u8 = 6;
pub(crate) const PORT_TAG: u8 = 7;
pub(crate) const HOST_TAG: u8 = 8;
/// Set in the length of each label of a DNS name's key.
pub(crate) const LABEL_MARK: u8 = 0x80;
/// Stands for a path that the kernel cannot read.
pub(crate) const UNREADABLE: u8 = 1;
/// Stand for `/proc/*` and `/proc/self` at the start of a path.
pub(crate) const ANY_PROCESS: u8 = 2;
pub(crate) const OWN_PROCESS: u8 = 3;
pub(crate) const HIDDEN_ALPN: u8 = 255;
/// How many hosts can stand for one address.
pub(crate) const HOSTS: usize = 10;

pub(crate) const ADDRESS_BYTES: usize = 20;
pub(crate) const ANSWER_BYTES: usize = 16 * HOSTS + 8;
pub(crate) const TABLE_ADDRESSES: u32 = 4096;

pub(crate) const DENY: u32 = 1;
pub(crate) const ALLOW: u32 = 2;
pub(crate) const DEFAULT_DENY: u32 = 4;
pub(crate) const WATCH: u32 = 8;
pub(crate) const DEFAULT_WATCH: u32 = 16;
pub(crate) const HAS_HOSTS: u32 = 32;
pub(crate) const QUIET: u32 = 64;
pub(crate) const HAS_PORTS: u32 = 128;
pub(crate) const LEARNS: u32 = 256;
pub(crate) const HAS_PROCESSES: u32 = 512;

pub(crate) const BLOCKED: u32 = 1;
pub(crate) const STARTING: u32 = 2;
pub(crate) const REPLY: u32 = 4;
pub(crate) const PROCESS_FILE: u32 = 8;
pub(crate) const OWN_PROCESS_FILE: u32 = 16;
pub(crate) const HAS_APPLET: u32 = 32;
pub(crate) const AS_WRITTEN: u32 = 64;
pub(crate) const ARGUMENT_BYTES: usize = 128;
/// In the order of their counters.
pub(crate) const LOSSES: [&str; 3] = ["count_map_full", "ringbuf_full", "name_unreadable"];

/// As `struct verdict`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Verdict {
    pub(crate) flags: u32,
    pub(crate) stamp: u32,
    pub(crate) suspects: u32,
    pub(crate) bits: u32,
    pub(crate) id: u64,
}

impl Verdict {
    pub(crate) fn encode(self) -> Vec<u8> {
        let words = [self.flags, self.stamp, self.suspects, self.bits].map(u32::to_ne_bytes);
        [words.as_flattened(), &self.id.to_ne_bytes()].concat()
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut word = || take(&mut bytes).map(u32::from_ne_bytes);
        Some(Self { flags: word()?, stamp: word()?, suspects: word()?, bits: word()?, id: number(bytes) })
    }
}

pub(crate) fn running_container(pod: u64) -> Vec<u8> {
    const RUNNING: u64 = 2;
    [pod, RUNNING].map(u64::to_ne_bytes).concat()
}

pub(crate) fn address(address: std::net::IpAddr) -> Vec<u8> {
    let (family, mut bytes) = crate::key::family_and_bytes(address);
    bytes.resize(16, 0);
    [u32::from(family).to_ne_bytes().to_vec(), bytes].concat()
}

/// Takes the next `N` bytes.
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

/// A cgroup's id, a counter, or 0 for anything shorter.
pub(crate) fn number(mut bytes: &[u8]) -> u64 {
    take(&mut bytes).map_or(0, u64::from_ne_bytes)
}
