//! Who sends what to whom. A sender and its receiver cut the same range into the same units.

use super::{Args, Hop, Targets};
use crate::Pack;
use crate::protocol::lamport::NOBODY;

/// An algorithm. It is not an enum for the reason that [`Width`](crate::codec::Width) is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Route(u32);

impl Route {
    /// An all-reduce among two ranks or more, whose buffers are the same or disjoint. Of `n`
    /// elements, share `c` starts at `⌊c·n/W⌋`: `share_bytes` is the size of `⌊n/W⌋` elements, and
    /// the parameter is `n mod W`. The units cover two packs more than `share_bytes`.
    pub const RING: Self = Self(0);
    /// An all-reduce in the same way. The parameter is the size of a group, from 1 to `W`.
    pub const TREE: Self = Self(1);

    /// The steps after the one that takes a chunk up. A rank has one hop more.
    #[inline(always)]
    pub fn depth(self, world: u32) -> u32 {
        if self == Self::RING { 2 * (world - 1) } else { 4 }
    }
}

impl Args {
    #[inline(always)]
    pub(super) fn hop(&self, index: u32) -> Hop {
        if self.route == Route::RING { self.ring(index) } else { self.tree(index) }
    }

    /// Share `c` starts at rank `c`. It is combined with each rank's input on its first round, and
    /// written out on its second.
    #[inline(always)]
    fn ring(&self, lag: u32) -> Hop {
        let (rank, world) = (self.comm.rank, self.comm.world.max(1));
        let element_bytes = Pack::BYTES as u32 / self.dtype.per_pack() as u32;
        let start = |share: u32| {
            let extra = share * self.parameter / world * element_bytes;
            u64::from(share) * self.share_bytes + u64::from(extra)
        };
        let share = (rank + 2 * world - lag) % world;
        let next = Targets::one(if rank + 1 == world { 0 } else { rank + 1 }, lag);
        let folds = (0 < lag) & (lag < world);
        Hop {
            lag,
            bytes: start(share + 1) - start(share),
            skew: (start(share) % Pack::BYTES) as u32,
            input_offset: start(share),
            output_offset: (lag >= world - 1).then_some(start(share)),
            sources: 1 + u32::from(folds),
            first_slot: lag.saturating_sub(1),
            own: if lag < world { 0 } else { NOBODY },
            covers: if folds { lag + 1 } else { 0 },
            slot_covers: lag,
            to: if lag < 2 * (world - 1) { next } else { Targets::NONE },
        }
    }

    /// Up from the members to their group's first rank and on to rank 0, and down the same way.
    ///
    /// The first slots hold a group's members. The rest hold each group's result at rank 0, and the
    /// final result at any other.
    #[inline(always)]
    fn tree(&self, lag: u32) -> Hop {
        let (rank, world, size) = (self.comm.rank, self.comm.world, self.parameter.max(1));
        let (group, place) = (rank / size, rank % size);
        let (leader, results) = (rank - place, size - 1);
        let group_end = (leader + size).min(world);
        let members = Targets { first: leader + 1, end: group_end, slot: results, ..Targets::NONE };
        let hop = Hop { lag, bytes: self.bytes, ..Hop::NONE };
        let down = Hop { first_slot: results, output_offset: Some(0), ..hop };
        match (lag, place) {
            (0, 1..) => Hop { own: 0, to: Targets::one(leader, place - 1), ..hop },
            (1, 0) => {
                let to = Targets::one(0, results + group);
                Hop { sources: group_end - leader, own: 0, covers: group_end - leader, to, ..hop }
            }
            // Rank 0 serves its own members along with the other leaders.
            (2 | 3, 0) if group == 0 => {
                let leaders = Targets { first: size, end: world, stride: size, ..members };
                let to = if lag == 2 { leaders } else { members };
                Hop {
                    lag: 2,
                    sources: world.div_ceil(size),
                    covers: world,
                    slot_covers: size,
                    to,
                    ..down
                }
            }
            (3, 0) => Hop { to: members, ..down },
            (4, 1..) => Hop { lag: 3 + u32::from(group > 0), ..down },
            _ => Hop::NONE,
        }
    }
}
