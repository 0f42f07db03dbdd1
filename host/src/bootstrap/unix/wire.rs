//! Messages as bytes.
//!
//! A frame is its body's length as a little-endian `u32`, then the message in `postcard`'s format.
//!
//! So that any two releases can report that they differ, these never change: the framing, the
//! messages from `Challenge` to `Failed` with their positions and fields, and `Fault::Differ`. A
//! `Hello` may change after its version and rank.

use std::time::Duration;

use rankfold_kernels::protocol::device_comm::MAX_WORLD;
use serde::{Deserialize, Serialize};

use crate::bootstrap::fault::Fault;
use crate::bootstrap::{Hello, MAX_PART_BYTES, fixed_width};

pub(super) const HEADER_BYTES: usize = 4;
pub(super) const MAX_HELLO_BYTES: usize = 7 << 10;
/// Enough for a fault that quotes two hellos.
pub(super) const MAX_BODY_BYTES: usize = 16 << 10;

/// The position of [`Message::Hello`].
const HELLO: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    Welcome,
    Challenge {
        nonce: [u8; 32],
    },
    Answer {
        nonce: [u8; 32],
        mac: [u8; 32],
    },
    Proof {
        mac: [u8; 32],
    },
    Hello(Hello),
    Admitted {
        #[serde(with = "fixed_width::number")]
        root: usize,
    },
    Overdue {
        #[serde(with = "fixed_width::nanoseconds")]
        timeout: Duration,
    },
    Failed(Fault),
    Part {
        bytes: Vec<u8>,
        has_fd: bool,
    },
}

/// Bytes that are no frame, nor the start of one.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Malformed;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Parsed {
    Whole(Message),
    /// This many more bytes belong to the same frame.
    Needs(usize),
}

/// Reads one frame, or as much of it as has come.
pub(super) fn parse(frame: &[u8]) -> Result<Parsed, Malformed> {
    let Some((header, body)) = frame.split_first_chunk::<HEADER_BYTES>() else {
        return Ok(Parsed::Needs(HEADER_BYTES - frame.len()));
    };
    let body_bytes = u32::from_le_bytes(*header) as usize;
    match body_bytes.checked_sub(body.len()) {
        _ if body_bytes > MAX_BODY_BYTES => Err(Malformed),
        None => Err(Malformed),
        Some(0) => Message::decode(frame, body).map(Parsed::Whole).ok_or(Malformed),
        Some(more) => Ok(Parsed::Needs(more)),
    }
}

impl Message {
    /// The whole frame.
    pub fn encode(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(self).expect("a message is plain data");
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    fn decode(frame: &[u8], body: &[u8]) -> Option<Self> {
        if let Some(hello) = body.strip_prefix(&[HELLO]).and_then(Hello::of_another_version) {
            return (hello.version.len() <= MAX_HELLO_BYTES).then_some(Self::Hello(hello));
        }
        let message: Self = postcard::from_bytes(body).ok()?;
        let is_bounded = match &message {
            Self::Hello(hello) => frame.len() <= MAX_HELLO_BYTES && hello.here.len() <= MAX_WORLD,
            Self::Failed(Fault::Absent { ranks, .. }) => ranks.len() <= MAX_WORLD,
            Self::Part { bytes, .. } => bytes.len() <= MAX_PART_BYTES,
            _ => true,
        };
        // This also refuses bytes after the message.
        (is_bounded && message.encode() == frame).then_some(message)
    }
}
