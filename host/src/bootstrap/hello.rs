//! What a rank says about itself, and whether two ranks agree.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::fixed_width;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What a rank brings to a join. All but `rank` must be the same on every rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hello {
    #[serde(with = "fixed_width::text")]
    pub version: String,
    #[serde(with = "fixed_width::number")]
    pub rank: usize,
    pub world: usize,
    /// The ranks of the world that this bootstrap connects.
    pub here: Range<usize>,
    pub settings: Vec<(String, String)>,
}

/// The start of a hello, which is the same in every release.
#[derive(Deserialize)]
struct Start(
    #[serde(with = "fixed_width::text")] String,
    #[serde(with = "fixed_width::number")] usize,
);

impl Hello {
    pub fn new(
        rank: usize,
        world: usize,
        here: Range<usize>,
        settings: Vec<(String, String)>,
    ) -> Self {
        Self { version: VERSION.into(), rank, world, here, settings }
    }

    /// The version and rank of the hello that starts `bytes`, if it is from another release.
    pub(super) fn of_another_version(bytes: &[u8]) -> Option<Self> {
        let Start(version, rank) = postcard::from_bytes(bytes).ok()?;
        (version != VERSION).then(|| Self { version, rank, ..Self::default() })
    }

    /// The first reason why `other` cannot be in a group with this rank.
    pub(super) fn objection(&self, other: &Self) -> Option<Fault> {
        let differ = |setting: &str, value: &dyn Fn(&Self) -> Option<String>| {
            // The lower rank comes first, so that the error does not depend on which is the root.
            let (low, high) = if self.rank <= other.rank { (self, other) } else { (other, self) };
            let shown = |hello| value(hello).unwrap_or_else(|| "unset".into());
            (value(low) != value(high)).then(|| Fault::Differ {
                setting: setting.into(),
                rank: low.rank,
                value: shown(low),
                peer: high.rank,
                peer_value: shown(high),
            })
        };
        let mut names = self.settings.iter().chain(&other.settings).map(|(name, _)| name);
        differ("library version", &|hello| Some(hello.version.clone()))
            .or_else(|| differ("world size", &|hello| Some(hello.world.to_string())))
            .or_else(|| differ("ranks on this machine", &|hello| Some(format!("{:?}", hello.here))))
            .or_else(|| names.find_map(|name| differ(name, &|hello| hello.setting(name))))
            .or_else(|| other.out_of_range())
    }

    pub(super) fn out_of_range(&self) -> Option<Fault> {
        let (rank, here) = (self.rank, self.here.clone());
        (!here.contains(&rank)).then_some(Fault::OutOfRange { rank, here })
    }

    fn setting(&self, name: &str) -> Option<String> {
        self.settings.iter().find(|(other, _)| other == name).map(|(_, value)| value.clone())
    }
}
