//! The secret that a group's ranks pass around.

use std::fmt;
use std::ops::Range;

use super::machine::machine;
use crate::backend::emulated_network::EmulatedNetwork;
use crate::backend::network::{Network, UniqueId};
use crate::{Error, Result};

// Every version must read this layout, or ranks could not connect to find that their versions
// differ.
const MAGIC: &[u8; 8] = b"rankfold";
const FORMAT_AT: usize = 8;
const FORMAT: u8 = 1;
const MACHINE: Range<usize> = 16..32;
const SECRET: Range<usize> = 32..64;
const CHECKSUM_AT: usize = 124;

/// The formats of an id for several machines, real or emulated. It holds the start of NCCL's own id,
/// whose rest is zeros.
const FOR_NCCL: u8 = 2;
const FOR_EMULATOR: u8 = 3;
const NETWORK_ID: Range<usize> = 12..CHECKSUM_AT;

/// The 128 bytes by which ranks find each other: those of one machine, unless it was made
/// [for several](Self::for_machines).
///
/// One process makes it, and sends its bytes to every rank. That process need not be a rank. Any
/// process on the machine that holds the bytes can join, so keep them as you would a password.
///
/// ```
/// let id = rankfold::Id::new()?;
/// assert_eq!(rankfold::Id::from_bytes(id.to_bytes()), id);
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Id([u8; 128]);

impl Id {
    /// Makes an id from 256 random bits of the operating system. It opens no socket.
    pub fn new() -> Result<Self> {
        Ok(Self::of(&random()?, &machine()?))
    }

    /// [`for_machines`](Self::for_machines) for ranks on the [emulator](crate::Emulator), whose processes
    /// pose as machines by `RANKFOLD_HOSTID`. It needs no NCCL, and opens no socket.
    pub fn for_emulated_machines() -> Result<Self> {
        Self::of_network(EmulatedNetwork.unique_id()?, true)
    }

    /// The id with these bytes. They are checked when a rank joins.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// The bytes to send to the ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0
    }

    pub(super) fn of(secret: &[u8; 32], machine: &[u8; 16]) -> Self {
        Self::with(FORMAT, &[(MACHINE, machine), (SECRET, secret)])
    }

    pub(crate) fn of_network(UniqueId(id): UniqueId, is_emulated: bool) -> Result<Self> {
        let (start, rest) = id.split_at(NETWORK_ID.len());
        if rest.iter().any(|&byte| byte != 0) {
            return Err(Error::NoNccl {
                reason: "this release's ids do not fit into rankfold's".into(),
            });
        }
        Ok(Self::with(if is_emulated { FOR_EMULATOR } else { FOR_NCCL }, &[(NETWORK_ID, start)]))
    }

    /// Checks it for a rank on such a device, and gives the network's id if it is for several machines.
    pub(crate) fn network_id(&self, is_emulated: bool) -> Result<Option<UniqueId>> {
        let cause = match (self.format()?, is_emulated) {
            (FORMAT, _) => return Ok(None),
            (FOR_NCCL, true) => "is for real GPUs: emulated ones need `Id::for_emulated_machines`",
            (FOR_EMULATOR, false) => "is for emulated GPUs: real ones need `Id::for_machines`",
            _ => {
                let mut id = [0; 128];
                id[..NETWORK_ID.len()].copy_from_slice(&self.0[NETWORK_ID]);
                return Ok(Some(UniqueId(id)));
            }
        };
        Err(Error::BadId { cause })
    }

    /// Of an id for one machine.
    pub(super) fn secret(&self) -> Result<[u8; 32]> {
        self.format().map(|_| std::array::from_fn(|i| self.0[SECRET][i]))
    }

    fn with(format: u8, fields: &[(Range<usize>, &[u8])]) -> Self {
        let mut bytes = [0; 128];
        bytes[..FORMAT_AT].copy_from_slice(MAGIC);
        bytes[FORMAT_AT] = format;
        fields.iter().for_each(|(place, field)| bytes[place.clone()].copy_from_slice(field));
        let checksum = checksum(&bytes);
        bytes[CHECKSUM_AT..].copy_from_slice(&checksum);
        Self(bytes)
    }

    fn format(&self) -> Result<u8> {
        let cause = if self.0 == [0; 128] {
            "is all zeros: it was never filled in"
        } else if !self.0.starts_with(MAGIC) {
            "was not made by rankfold's `Id::new`: an id of NCCL does not work here"
        } else if self.0[CHECKSUM_AT..] != checksum(&self.0) {
            "is damaged: pass on all of its 128 bytes, zeros included"
        } else if ![FORMAT, FOR_NCCL, FOR_EMULATOR].contains(&self.0[FORMAT_AT]) {
            "was made by another version of rankfold"
        } else {
            return Ok(self.0[FORMAT_AT]);
        };
        Err(Error::BadId { cause })
    }

    pub(super) fn is_from_elsewhere(&self) -> bool {
        machine().is_ok_and(|ours| self.0[MACHINE] != ours)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").finish_non_exhaustive()
    }
}

pub(super) fn random() -> Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::Join { cause: format!("getrandom failed: {error}") })?;
    Ok(bytes)
}

fn checksum(bytes: &[u8; 128]) -> [u8; 4] {
    crc32fast::hash(&bytes[..CHECKSUM_AT]).to_le_bytes()
}
