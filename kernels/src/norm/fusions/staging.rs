//! A thread's residual and weights, which a `FAST` kernel prefetches into shared memory.
//!
//! There, a *plane* has one slot for each of the block's packs of a row, and no thread touches
//! another's. The residual has the first plane. The weights follow, with two planes if they are wide.
//! Teams stage no residual, and share the weights that the first of them has fetched.

use super::{Fusions, Norm};
use crate::float::{FloatType, Values};
use crate::norm::Rows;
use crate::norm::place::Place;
use crate::norm::row_sum::RowSum;
use crate::protocol::lamport::{SLOT_STRIDE, first_slot};
use crate::span::Window;
use crate::unroll::unroll;
use crate::{Pack, Shared};

/// The planes that a staged launch needs.
#[inline(always)]
pub fn planes(fusions: &Fusions) -> u32 {
    let first = &fusions.first_norm;
    let of_first = if first.weight.is_null() { 0 } else { planes_of(first.has_wide_weight) };
    1 + planes_of(fusions.has_wide_weight) + of_first
}

/// The shared memory of a block whose planes have `staged_packs` in all.
pub const fn shared_bytes(covered_packs: u32, staged_packs: u32) -> u32 {
    RowSum::end_bytes(covered_packs) + staged_packs * Pack::BYTES as u32
}

/// A norm, with the plane of its weights.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    pub norm: Norm,
    plane: u32,
}

impl Staged {
    /// The norm after the residual.
    #[inline(always)]
    pub fn last(rows: &Rows, fusions: &Fusions) -> Self {
        let Rows { weight, epsilon, weight_offset, .. } = *rows;
        let has_wide_weight = fusions.has_wide_weight;
        Self { norm: Norm { weight, has_wide_weight, epsilon, weight_offset }, plane: 1 }
    }

    /// The one before it.
    #[inline(always)]
    pub fn first(fusions: &Fusions) -> Self {
        Self { norm: fusions.first_norm, plane: 1 + planes_of(fusions.has_wide_weight) }
    }
}

/// These need a launch that meets the conditions of `Rows` and `Fusions`. A `FAST` kernel waits for its
/// copies between a fetch and the reads. Those for the residual are not for a team.
impl<const N: usize, const FAST: bool> Place<'_, N, FAST> {
    #[inline(always)]
    pub(super) unsafe fn fetch_residual(self, row: u64) {
        let column = self.rows.window(self.rows.residual, row, self.fresh_index(0));
        unroll!(k < N => {
            let offset = k as u32 * SLOT_STRIDE;
            if FAST && column.reaches(offset) {
                // SAFETY: the row is whole packs, and the slot is this thread's.
                unsafe { self.t.copy_async(self.slot(0, k), column.start.at(offset.into())) };
            }
        });
    }

    /// Pack `k` of the batch that starts at pack `index` of a row. Past the end it is unspecified.
    #[inline(always)]
    pub(super) unsafe fn residual(self, row: u64, index: u32, k: usize) -> Pack {
        let window = self.rows.window(self.rows.residual, row, index);
        // SAFETY: the launch's conditions cover both.
        unsafe {
            match FAST {
                true => self.t.load_shared(self.slot(0, k)),
                false => window.load_rolled::<false>(self.t, k as u32 * SLOT_STRIDE),
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn fetch_weights(self, Staged { norm, plane }: Staged) {
        if !FAST || norm.weight.is_null() || self.among_teams().0 != 0 {
            return;
        }
        unroll!(k < N => {
            let weights = self.weights_at(norm, self.first_pack(0) + k as u32 * SLOT_STRIDE);
            unroll!(part < 2 => {
                if weights.reaches(0) & ((part as u32) < planes_of(norm.has_wide_weight)) {
                    let (to, from) = (self.slot(plane + part as u32, k), weights.start.at(part as u64));
                    // SAFETY: the weights are whole packs, and the slot is this thread's.
                    unsafe { self.t.copy_async_cached(to, from) };
                }
            });
        });
    }

    /// Those for a pack, which is given as for the [`residual`](Self::residual). `is_wide` is the
    /// norm's.
    #[inline(always)]
    pub(super) unsafe fn weights(
        self,
        Staged { norm, plane }: Staged,
        is_wide: bool,
        index: u32,
        k: usize,
    ) -> Values {
        let window = self.weights_at(norm, index + k as u32 * SLOT_STRIDE);
        // SAFETY: the launch's conditions cover both.
        unsafe {
            let first = match FAST {
                true => self.t.load_shared(self.slot(plane, k)),
                false => window.load_rolled::<false>(self.t, 0),
            };
            match (is_wide, FAST) {
                (false, _) => self.rows.dtype.widen(first),
                (true, true) => {
                    FloatType::join([first, self.t.load_shared(self.slot(plane + 1, k))])
                }
                (true, false) => FloatType::join([first, window.load_rolled::<false>(self.t, 1)]),
            }
        }
    }

    /// The weights from those for pack `index` on.
    #[inline(always)]
    fn weights_at(self, norm: Norm, index: u32) -> Window {
        let planes = planes_of(norm.has_wide_weight);
        let left = self.rows.row_bytes as i32 - (index * Pack::BYTES as u32) as i32;
        Window::new(norm.weight.at((index * planes).into()), left * planes as i32).kept_if(true)
    }

    /// A plane is laid out as a row is, which keeps the slots free of bank conflicts.
    #[inline(always)]
    fn slot(self, plane: u32, k: usize) -> Shared<Pack> {
        let ((index, threads), (_, teams)) = (self.among_threads(), self.among_teams());
        let column = (plane - u32::from(self.team.is_some())) * threads + index;
        Shared::new(RowSum::end_bytes(teams * self.rows.covered_packs))
            .at(first_slot(column.into(), N as u32) as u32)
            .at(k as u32 * SLOT_STRIDE)
    }
}

#[inline(always)]
fn planes_of(has_wide_weight: u32) -> u32 {
    if has_wide_weight == 0 { 1 } else { 2 }
}
