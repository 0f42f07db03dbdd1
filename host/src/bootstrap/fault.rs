//! The failures that ranks tell each other of, and the errors that they become.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fixed_width;
use crate::Error;

const MAX_SHOWN_CHARS: usize = 200;

/// What is wrong with a group, in the same terms for all of its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fault {
    Lost {
        rank: usize,
    },
    /// Every release reads this one, at this position.
    Differ {
        #[serde(with = "fixed_width::text")]
        setting: String,
        #[serde(with = "fixed_width::number")]
        rank: usize,
        #[serde(with = "fixed_width::text")]
        value: String,
        #[serde(with = "fixed_width::number")]
        peer: usize,
        #[serde(with = "fixed_width::text")]
        peer_value: String,
    },
    Duplicate {
        rank: usize,
    },
    OutOfRange {
        rank: usize,
        here: Range<usize>,
    },
    Absent {
        ranks: Vec<usize>,
        timeout: Duration,
    },
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Differ { setting, rank, value, peer, peer_value } => Self::RanksDiffer {
                setting: shown(&setting),
                rank,
                value: shown(&value),
                peer,
                peer_value: shown(&peer_value),
            },
            Fault::Duplicate { rank } => Self::DuplicateRank { rank },
            Fault::OutOfRange { rank, here } => Self::RankOutOfRange { rank, expected: here },
            Fault::Absent { ranks, timeout } => Self::RanksAbsent { ranks, timeout, advice: "" },
            Fault::Lost { rank } => Self::RankLost { rank },
        }
    }
}

/// Text from a peer, made safe for a terminal or a log.
fn shown(text: &str) -> String {
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(MAX_SHOWN_CHARS).collect();
    format!("{}{}", start.escape_debug(), if chars.next().is_some() { "..." } else { "" })
}
