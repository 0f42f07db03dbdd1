//! A row's sum of squares, in an order that depends on the row's length alone.
//!
//! A pack's squares are added in turn. Eight neighbouring packs, a *group*, are added as a tree.
//! Lane `l` of a warp adds groups `4l..4l + 4` of every 128 in turn, and the lanes are added as a
//! tree. Every plan gives a group to eight neighbouring lanes, so none changes this order. The
//! groups that a plan covers past the row's end are +0, which changes no sum of squares.
//!
//! With `MAX`, the same steps find the largest of values that are not negative. Each such reduction
//! counts as a row below.
//!
//! # Why two tables are enough
//!
//! Every block of the cluster gets a full table of the groups' sums, and rows alternate between two
//! tables, each with an mbarrier. Every warp brings groups, so a block's wait in row `n + 1` ends
//! only when all warps of the cluster have left row `n`. Until then it stores nothing of row
//! `n + 2`, and so neither overwrites a table that is being read nor counts in a phase that is
//! still awaited. A block waits for all that is stored to it, so nothing is stored to one that has
//! ended. In a block with teams, each has two tables, and all pass one barrier together.
//!
//! No fence parts a warp's reads of a table from its next stores. Its shuffles have used the values
//! by then, and we rely on that.

use super::place::Place;
use crate::arch::mbarrier::Mbarrier;
use crate::arch::target::{max, no_unroll};
use crate::protocol::channel;
use crate::protocol::lamport::SLOT_STRIDE;
use crate::unroll::unroll;
use crate::{Pack, Shared, Thread, warp};

const GROUP_PACKS: u32 = SLOT_STRIDE;
const MBARRIERS: Shared<Mbarrier> = Shared::new(channel::SHARED_BYTES);
const TABLES: Shared<f32> = Shared::new(MBARRIERS.at(2).offset_bytes());

/// Adds `$value` to `$result`, or with `MAX` keeps the larger.
macro_rules! combine {
    ($result:expr, $value:expr) => {
        if MAX { $result = max($result, $value) } else { $result += $value }
    };
}

/// Opens the mbarriers, and makes sure that the cluster's other blocks have, before anything is
/// stored to them.
///
/// # Safety
/// Every thread of the cluster makes this call.
#[inline(always)]
pub(super) unsafe fn init_mbarriers(t: Thread<'_>) {
    if t.cluster_size() > 1 {
        // SAFETY: the caller brings the whole cluster.
        unsafe {
            if t.index() == 0 {
                t.mbarrier_init(MBARRIERS.at(0));
                t.mbarrier_init(MBARRIERS.at(1));
            }
            t.publish_mbarriers();
        }
    }
}

/// One thread's view of the tables.
pub(super) struct RowSum {
    tables: Shared<f32>,
    groups: u32,
    /// The blocks that share a row.
    blocks: u32,
    /// The rows that this thread has ended. It may wrap around.
    ended: u32,
}

impl RowSum {
    #[inline(always)]
    pub fn new<const N: usize, const FAST: bool>(at: Place<'_, N, FAST>) -> Self {
        let groups = at.rows.covered_packs / GROUP_PACKS;
        let blocks = if at.team.is_some() { 1 } else { at.t.cluster_size() };
        Self { tables: TABLES.at(2 * at.among_teams().0 * groups), groups, blocks, ended: 0 }
    }

    /// Where the shared memory that it uses ends, if a cluster or all teams together cover that many packs.
    #[inline(always)]
    pub const fn end_bytes(covered_packs: u32) -> u32 {
        TABLES.at(2 * (covered_packs / GROUP_PACKS)).offset_bytes()
    }

    /// Takes the sums of squares of up to `count` packs, from pack `index` on in steps of a group.
    ///
    /// # Safety
    /// The whole warp makes this call, after [`init_mbarriers`] and before [`total`](Self::total).
    /// Eight neighbouring lanes bring the packs of the same groups, and each covered group comes
    /// once in a row.
    #[inline(always)]
    pub unsafe fn add<const N: usize, const MAX: bool>(
        &self,
        t: Thread<'_>,
        index: u32,
        count: u32,
        mut squares: [f32; N],
    ) {
        let (sums, block) = (self.table().at(index / GROUP_PACKS), t.index() % GROUP_PACKS);
        // SAFETY: the caller brings the warp, the table holds `groups`, and the module's argument
        // covers the rest.
        unsafe {
            unroll!(step < 3 => {
                unroll!(k < N => { combine!(squares[k], exchange(t, squares[k], 1 << step)) });
            });
            // All eight lanes hold the same sums, and a cluster has at most eight blocks.
            if block < self.blocks {
                unroll!(k < N => {
                    if (k as u32) < count {
                        if self.blocks > 1 {
                            t.st_async(block, sums.at(k as u32), squares[k], self.mbarrier());
                        } else {
                            t.store_shared(sums.at(k as u32), squares[k]);
                        }
                    }
                });
            }
        }
    }

    /// Ends the row, and gives every thread its sum. `ROLLED` keeps `ptxas` from unrolling the loop
    /// for long rows.
    ///
    /// # Safety
    /// Every thread of the cluster makes this call, once all of the row's packs are added.
    #[inline(always)]
    pub unsafe fn total<const MAX: bool, const ROLLED: bool>(&mut self, t: Thread<'_>) -> f32 {
        let mut sum = 0.0;
        // SAFETY: the caller brings the cluster, and the module's argument covers the phases.
        unsafe {
            if self.blocks > 1 {
                if t.index() == 0 {
                    t.mbarrier_expect(self.mbarrier(), self.groups * size_of::<f32>() as u32);
                }
                t.mbarrier_wait(self.mbarrier(), self.ended / 2 % 2);
            } else {
                t.barrier();
            }
            // The first turn, which is all that most rows need, is kept clear of the loop.
            self.add_quad::<MAX>(t, t.lane(), &mut sum);
            for turn in 1..self.groups.div_ceil(4 * warp::SIZE) {
                if ROLLED {
                    no_unroll();
                }
                self.add_quad::<MAX>(t, turn * warp::SIZE + t.lane(), &mut sum);
            }
            unroll!(step < 5 => { combine!(sum, exchange(t, sum, 1 << step)) });
        }
        self.ended = self.ended.wrapping_add(1);
        sum
    }

    /// The results of the groups `4 * quad..4 * quad + 4` in the row that has just ended.
    ///
    /// # Safety
    /// They are covered, and this thread has added nothing since.
    #[inline(always)]
    pub unsafe fn ended_quad(&self, t: Thread<'_>, quad: u32) -> [f32; 4] {
        let table = self.tables.at(!self.ended % 2 * self.groups);
        // SAFETY: as in `add_quad`. No block writes this table before this warp's next `add`.
        let Pack([a, b, c, d]) =
            unsafe { t.load_shared(Shared::new(table.offset_bytes()).at(quad)) };
        [f32::from_bits(a), f32::from_bits(b), f32::from_bits(c), f32::from_bits(d)]
    }

    /// Adds the groups `4 * quad..4 * quad + 4`, if they are covered.
    #[inline(always)]
    unsafe fn add_quad<const MAX: bool>(&self, t: Thread<'_>, quad: u32, sum: &mut f32) {
        if 4 * quad < self.groups {
            // SAFETY: the table is whole packs, because a warp brings four groups at a time.
            let Pack(words) =
                unsafe { t.load_shared(Shared::new(self.table().offset_bytes()).at(quad)) };
            unroll!(i < 4 => { combine!(*sum, f32::from_bits(words[i % 4])) });
        }
    }

    #[inline(always)]
    fn table(&self) -> Shared<f32> {
        self.tables.at(self.ended % 2 * self.groups)
    }

    #[inline(always)]
    fn mbarrier(&self) -> Shared<Mbarrier> {
        MBARRIERS.at(self.ended % 2)
    }
}

/// # Safety
/// All 32 lanes make this call.
#[inline(always)]
pub(super) unsafe fn exchange(t: Thread<'_>, value: f32, flip: u32) -> f32 {
    // SAFETY: the caller brings the lanes.
    f32::from_bits(unsafe { t.shuffle_xor(u32::MAX, value.to_bits(), flip) })
}
