//! From what a caller asked for, and the tuning table, to the plan of an all-reduce.

use rankfold_kernels::float::FloatType;

use super::Pattern::{OneShot, Ring, Tree, TwoShot};
use super::tuning::rules::{Rules, Thresholds};
use super::{Plan, Protocol};
use crate::{Algorithm, Reduction, Result};

/// Which of a call's buffers the peers have mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Registered {
    Neither,
    Input,
    Both,
    InPlace,
}

/// All that an all-reduce's plan depends on.
#[derive(Clone, Copy)]
pub(crate) struct AllReduceRequest {
    pub reduction: Reduction,
    pub dtype: FloatType,
    pub world: u32,
    pub bytes: u64,
    pub registered: Registered,
    pub max_blocks: u32,
}

impl AllReduceRequest {
    /// `by_size` is the list in `rules` for this operation. It fails if the reduction's options do
    /// not go together.
    #[inline]
    pub fn plan(self, rules: &Rules, by_size: &Thresholds<Plan>) -> Result<Plan> {
        if let Some(protocol) = self.reduction.protocol(self.dtype)? {
            return Ok(TwoShot.by(protocol));
        }
        let zero_copy = || self.zero_copy(rules.registered.at(self.bytes));
        Ok(match self.reduction.algorithm {
            Algorithm::Auto => {
                zero_copy().unwrap_or_else(|| by_size.within(self.bytes, self.max_blocks))
            }
            Algorithm::OneShot => OneShot.by(Protocol::Lamport),
            Algorithm::TwoShot => TwoShot.by(Protocol::Lamport),
            Algorithm::Pull => zero_copy().unwrap_or(TwoShot.by(Protocol::Pull)),
            Algorithm::Ring | Algorithm::Tree if self.world == 1 => TwoShot.by(Protocol::Push),
            Algorithm::Ring => Ring.by(Protocol::Push),
            Algorithm::Tree => Tree { group_size: self.group_size() }.by(Protocol::Push),
        })
    }

    /// `listed` is the table's plan for registered buffers, if it has one at this size.
    fn zero_copy(self, listed: Option<Plan>) -> Option<Plan> {
        let is_forced = self.reduction.algorithm == Algorithm::Pull;
        let forced = is_forced.then_some(OneShot.by(Protocol::ZeroCopy { staged: false }));
        let listed = listed.or(forced)?;
        // One shot would overwrite what a peer is reading, and two write to the peers' outputs.
        let pattern = match self.registered {
            Registered::Neither => return None,
            Registered::Input if listed.pattern == TwoShot && !is_forced => return None,
            Registered::Input => OneShot,
            Registered::Both => listed.pattern,
            Registered::InPlace => TwoShot,
        };
        Some(pattern.by(listed.protocol))
    }

    fn group_size(self) -> u32 {
        let square_root = (self.world - 1).isqrt() + 1;
        self.reduction.group_size.map_or(square_root, |size| self.world.min(size as u32))
    }
}
