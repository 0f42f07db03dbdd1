//! What a table says about one kind of group. These types are the file format.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Link;
use crate::plan::Pattern::{OneShot, TwoShot};
use crate::plan::Protocol::{Lamport, Pull, Push, ZeroCopy};
use crate::plan::{Plan, Topology};

/// Past this, a block is slower through the Lamport buffers than over a channel.
const LAMPORT_BYTES_PER_BLOCK: u64 = 64 << 10;

/// A plan, after its name in the file.
pub type Choice<P> = (&'static str, P);

/// The choices for an all-reduce through the workspace.
pub const ALL_REDUCE: &[Choice<Plan>] = &[
    ("one-shot", OneShot.by(Lamport)),
    ("two-shot", TwoShot.by(Lamport)),
    ("raw", TwoShot.by(Push)),
    ("pull", TwoShot.by(Pull)),
];

/// Those for registered buffers. Without a plan, they go as any others do.
pub const REGISTERED: &[Choice<Option<Plan>>] = &[
    ("workspace", None),
    ("one-shot", Some(OneShot.by(ZeroCopy { staged: false }))),
    ("two-shot", Some(TwoShot.by(ZeroCopy { staged: false }))),
    ("one-shot-staged", Some(OneShot.by(ZeroCopy { staged: true }))),
    ("two-shot-staged", Some(TwoShot.by(ZeroCopy { staged: true }))),
];

/// Those for all-gather, reduce-scatter and broadcast.
pub const ALL_GATHER: &[Choice<Plan>] =
    &[("mailbox", OneShot.by(Lamport)), ("channels", OneShot.by(Push)), ("pull", OneShot.by(Pull))];

/// The groups that some [`Rules`] are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    #[serde(with = "LinkName")]
    pub link: Link,
    /// Whether the peers are on PCIe. If absent, the rules hold either way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pcie: Option<bool>,
    pub ranks_share_a_gpu: bool,
    /// The fewest and the most.
    pub ranks: [usize; 2],
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Link", rename_all = "lowercase")]
enum LinkName {
    Peer,
    Host,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    #[serde(rename = "for")]
    pub scope: Scope,
    #[serde(deserialize_with = "all_reduce")]
    pub all_reduce: Thresholds<Plan>,
    #[serde(deserialize_with = "all_reduce")]
    pub all_reduce_rms_norm: Thresholds<Plan>,
    #[serde(deserialize_with = "registered")]
    pub registered: Thresholds<Option<Plan>>,
    /// By the size of one rank's part. Reduce-scatter follows it too.
    #[serde(deserialize_with = "all_gather")]
    pub all_gather: Thresholds<Plan>,
    /// If absent, it follows `all_gather`.
    #[serde(default, deserialize_with = "broadcast", skip_serializing_if = "Option::is_none")]
    pub broadcast: Option<Thresholds<Plan>>,
}

/// Each choice with the size in bytes from which it is taken. The sizes rise from 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thresholds<P>(Vec<(u64, Choice<P>)>);

impl Scope {
    pub(crate) fn covers(self, topology: Topology) -> bool {
        (self.link, self.ranks_share_a_gpu) == (topology.link, topology.max_ranks_per_gpu > 1)
            && self.pcie.is_none_or(|pcie| pcie == topology.is_pcie)
            && (self.ranks[0]..=self.ranks[1]).contains(&(topology.world as usize))
    }
}

impl Thresholds<Plan> {
    /// [`at`](Self::at) for a call that may take only that many blocks.
    #[inline]
    pub(crate) fn within(&self, bytes: u64, max_blocks: u32) -> Plan {
        let plan = self.at(bytes);
        if plan.protocol != Lamport || bytes <= LAMPORT_BYTES_PER_BLOCK * u64::from(max_blocks) {
            return plan;
        }
        self.at(u64::MAX)
    }
}

impl<P: Copy> Thresholds<P> {
    pub fn new(entries: Vec<(u64, Choice<P>)>) -> Result<Self, &'static str> {
        let starts_at_zero = entries.first().is_some_and(|(from, _)| *from == 0);
        if starts_at_zero && entries.is_sorted_by(|a, b| a.0 < b.0) {
            Ok(Self(entries))
        } else {
            Err("the sizes in a list must start at 0 and rise")
        }
    }

    #[inline]
    pub fn at(&self, bytes: u64) -> P {
        let reached = self.0.iter().take_while(|(from, _)| *from <= bytes);
        let (_, (_, plan)) = reached.last().expect("the first entry is at 0");
        *plan
    }

    fn read<'de, D: Deserializer<'de>>(from: D, choices: &[Choice<P>]) -> Result<Self, D::Error> {
        let entry = |(bytes, name): (u64, String)| {
            let found = choices.iter().find(|choice| choice.0 == name);
            found.map(|&choice| (bytes, choice)).ok_or_else(|| {
                let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
                let names = names.join("`, `");
                Error::custom(format!("unknown variant `{name}`, expected one of `{names}`"))
            })
        };
        let entries = Vec::deserialize(from)?.into_iter().map(entry).collect::<Result<_, _>>()?;
        Self::new(entries).map_err(Error::custom)
    }
}

impl<P> Serialize for Thresholds<P> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.iter().map(|(bytes, (name, _))| (bytes, name)))
    }
}

fn all_reduce<'de, D: Deserializer<'de>>(from: D) -> Result<Thresholds<Plan>, D::Error> {
    Thresholds::read(from, ALL_REDUCE)
}

fn registered<'de, D: Deserializer<'de>>(from: D) -> Result<Thresholds<Option<Plan>>, D::Error> {
    Thresholds::read(from, REGISTERED)
}

fn broadcast<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Thresholds<Plan>>, D::Error> {
    all_gather(from).map(Some)
}

fn all_gather<'de, D: Deserializer<'de>>(from: D) -> Result<Thresholds<Plan>, D::Error> {
    Thresholds::read(from, ALL_GATHER)
}
