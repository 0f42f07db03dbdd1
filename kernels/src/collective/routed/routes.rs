//! Who sends what to whom. A sender and its receiver cut the same range into the same units.

use super::{Args, Hop, Targets};
use crate::Pack;
use crate::protocol::lamport::NOBODY;

/// A collective. It is not an enum for the reason that [`Width`](crate::codec::Width) is not.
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
    /// The output has a part for each rank. The input is this rank's part of it, or is disjoint.
    pub const ALL_GATHER: Self = Self(2);
    /// The input has a part for each rank, each a share after the last. The output is this rank's
    /// part of it, or is disjoint.
    pub const REDUCE_SCATTER: Self = Self(3);
    /// Among two ranks or more, whose buffers are the same or disjoint. The parameter is the root,
    /// and each other rank has a share.
    pub const BROADCAST: Self = Self(4);
}

impl Args {
    /// The route's [depth](crate::protocol::channel::Program::depth), and its number of hops.
    #[inline(always)]
    pub(super) fn extent(&self) -> (u32, u32) {
        let world = self.comm.world;
        match self.route {
            Route::RING => (2 * (world - 1), 2 * world - 1),
            Route::TREE => (4, 5),
            Route::BROADCAST => (1 + u32::from(world > 2), world - 1),
            _ => (1, world),
        }
    }

    #[inline(always)]
    pub(super) fn hop(&self, index: u32) -> Hop {
        match self.route {
            Route::RING => self.ring(index),
            Route::TREE => self.tree(index),
            Route::ALL_GATHER => self.all_gather(index),
            Route::REDUCE_SCATTER => self.reduce_scatter(index),
            _ => self.broadcast(index),
        }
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
        let next = Targets::one(if rank + 1 == world { 0 } else { rank + 1 }, Some(lag));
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
        let members =
            Targets { first: leader + 1, end: group_end, slot: Some(results), ..Targets::NONE };
        let hop = Hop { lag, bytes: self.bytes, ..Hop::NONE };
        let down = Hop { first_slot: results, output_offset: Some(0), ..hop };
        match (lag, place) {
            (0, 1..) => Hop { own: 0, to: Targets::one(leader, Some(place - 1)), ..hop },
            (1, 0) => {
                let to = Targets::one(0, Some(results + group));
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

    /// One hop for each rank's part.
    #[inline(always)]
    fn all_gather(&self, part: u32) -> Hop {
        let output_offset = Some(u64::from(part) * self.bytes);
        let hop = Hop { bytes: self.bytes, output_offset, ..Hop::NONE };
        if part == self.comm.rank {
            Hop { own: 0, to: self.peers_but(NOBODY), ..hop }
        } else {
            Hop { lag: 1, first_slot: self.comm.index_of(part), ..hop }
        }
    }

    /// One hop for each rank's part.
    #[inline(always)]
    fn reduce_scatter(&self, part: u32) -> Hop {
        let hop = Hop {
            bytes: self.bytes,
            input_offset: u64::from(part) * self.share_bytes,
            ..Hop::NONE
        };
        if part == self.comm.rank {
            let (sources, output_offset) = (self.comm.world, Some(0));
            Hop { lag: 1, sources, own: part, covers: sources, output_offset, ..hop }
        } else {
            Hop { own: 0, to: Targets::one(part, None), ..hop }
        }
    }

    /// One hop for each share. The root sends it to its owner, who passes it on, so that no rank
    /// sends more than the message's size.
    #[inline(always)]
    fn broadcast(&self, share: u32) -> Hop {
        let (comm, root) = (&self.comm, self.parameter);
        let (owner, start) =
            (share + u32::from(share >= root), u64::from(share) * self.share_bytes);
        let bytes = self.bytes.saturating_sub(start).min(self.share_bytes);
        let hop = Hop { bytes, input_offset: start, output_offset: Some(start), ..Hop::NONE };
        if comm.rank == root {
            let output_offset = hop.output_offset.filter(|_| self.input != self.output);
            Hop { own: 0, to: Targets::one(owner, None), output_offset, ..hop }
        } else if comm.rank == owner {
            Hop { lag: 1, first_slot: comm.index_of(root), to: self.peers_but(root), ..hop }
        } else {
            Hop { lag: 2, first_slot: comm.index_of(owner), ..hop }
        }
    }

    #[inline(always)]
    fn peers_but(&self, rank: u32) -> Targets {
        Targets { end: self.comm.world, except: [self.comm.rank, rank], ..Targets::NONE }
    }
}
