//! The three steps of a two-shot exchange, for one column.
//!
//! Each pack has an owner, who sums it and sends the result back. A column is one pack of each
//! owner, laid out in the message as its slots are in a Lamport buffer. Inputs use the first half
//! of a buffer, and results the second.

use super::lamport::{Lamport, Payload, SLOT_STRIDE};
use crate::float::FloatType;
use crate::reduce_op::ReduceOp;
use crate::span::Window;
use crate::unroll::unroll;
use crate::{Pack, Thread};

/// Loads `N` packs of a column of `width`, whose first pack starts `column`. They are those from
/// `first` places after pack `origin` on, wrapping around.
///
/// # Safety
/// The window's span is live, and whole if `WHOLE`. Then `width` is `N`.
#[inline(always)]
pub unsafe fn load_batch<const N: usize, const WHOLE: bool>(
    t: Thread<'_>,
    column: Window,
    (origin, first): (u32, u32),
    width: u32,
) -> [Pack; N] {
    let mut packs = [Pack::ZERO; N];
    unroll!(k < N => {
        if first + (k as u32) < width {
            let pack = origin + first + k as u32;
            let pack = if WHOLE { pack % N as u32 } else { pack.min(pack.wrapping_sub(width)) };
            // SAFETY: the caller vouches for the span.
            packs[k] = unsafe { column.load::<WHOLE>(t, pack * SLOT_STRIDE) };
        }
    });
    packs
}

impl<const N: usize, const EXACT: bool> Lamport<'_, N, EXACT> {
    /// Sends `packs` to the owners from `first` places after this rank on, and puts this rank's own into `own`.
    ///
    /// # Safety
    /// The column's slots lie in the buffer, and it is this thread's alone in this round. The
    /// whole warp makes this call.
    #[inline(always)]
    pub unsafe fn scatter(&self, column: u32, first: u32, packs: [Pack; N], own: &mut Pack) {
        let slot = self.slot(column, self.ranks.0.rank);
        unroll!(k < N => {
            if first + k as u32 == 0 {
                *own = packs[k];
            } else if first + (k as u32) < self.ranks.world() {
                // SAFETY: the rank exists, and the caller vouches for the column.
                unsafe { self.send((first, k), slot, Payload::new(packs[k])) };
            }
        });
    }

    /// Folds this rank's pack of the column, and [broadcasts](Self::broadcast) the result.
    ///
    /// # Safety
    /// As for [`scatter`](Self::scatter), with the slots in the buffer's first half.
    #[inline(always)]
    pub unsafe fn reduce(
        &mut self,
        column: u32,
        own: Pack,
        to_self: bool,
        dtype: FloatType,
        op: ReduceOp,
    ) -> Payload {
        let rank = self.ranks.0.rank;
        // SAFETY: the caller vouches for the column.
        unsafe {
            let sum = Payload::new(self.take_and_fold(column, Payload::new(own), rank, dtype, op));
            self.broadcast(self.second_half() + self.slot(column, rank), sum, to_self);
            sum
        }
    }

    /// Takes the results of the owners `first..first + N`, with `sum` for that of `except`.
    ///
    /// # Safety
    /// As for [`scatter`](Self::scatter), with the slots in the buffer's first half.
    #[inline(always)]
    pub unsafe fn gather(
        &mut self,
        column: u32,
        first: u32,
        sum: Payload,
        except: u32,
    ) -> [Pack; N] {
        // SAFETY: the caller vouches for the column.
        unsafe { self.take_batch(self.second_half() + self.slot(column, 0), first, sum, except) }
    }
}
