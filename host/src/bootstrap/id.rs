//! The secret that a group's ranks pass around.

use std::fmt;
use std::ops::Range;

use super::machine::machine;
use crate::{Error, Result};

// Every version must read this layout, or ranks could not connect to find that their versions
// differ.
const MAGIC: &[u8; 8] = b"rankfold";
const FORMAT_AT: usize = 8;
const FORMAT: u8 = 1;
const MACHINE: Range<usize> = 16..32;
const SECRET: Range<usize> = 32..64;
const CHECKSUM_AT: usize = 124;

/// The 128 bytes by which the ranks of one machine find each other.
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

    /// The id with these bytes. They are checked when a rank joins.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// The bytes to send to the ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0
    }

    pub(super) fn of(secret: &[u8; 32], machine: &[u8; 16]) -> Self {
        let mut bytes = [0; 128];
        bytes[..FORMAT_AT].copy_from_slice(MAGIC);
        bytes[FORMAT_AT] = FORMAT;
        bytes[MACHINE].copy_from_slice(machine);
        bytes[SECRET].copy_from_slice(secret);
        let checksum = checksum(&bytes);
        bytes[CHECKSUM_AT..].copy_from_slice(&checksum);
        Self(bytes)
    }

    pub(super) fn secret(&self) -> Result<[u8; 32]> {
        let cause = if self.0 == [0; 128] {
            "is all zeros: it was never filled in"
        } else if !self.0.starts_with(MAGIC) {
            "was not made by rankfold's `Id::new`: an id of NCCL does not work here"
        } else if self.0[CHECKSUM_AT..] != checksum(&self.0) {
            "is damaged: pass on all of its 128 bytes, zeros included"
        } else if self.0[FORMAT_AT] != FORMAT {
            "was made by another version of rankfold"
        } else {
            return Ok(std::array::from_fn(|i| self.0[SECRET][i]));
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
