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

/// Loads the packs `first..first + N` of a column of `width`, whose first pack starts `column`.
///
/// # Safety
/// The window's span is live, and whole if `WHOLE`.
#[inline(always)]
pub unsafe fn load_batch<const N: usize, const WHOLE: bool>(
    t: Thread<'_>,
    column: Window,
    first: u32,
    width: u32,
) -> [Pack; N] {
    let mut packs = [Pack::ZERO; N];
    unroll!(k < N => {
        if first + (k as u32) < width {
            // SAFETY: the caller vouches for the span.
            packs[k] = unsafe { column.load::<WHOLE>(t, (first + k as u32) * SLOT_STRIDE) };
        }
    });
    packs
}

impl<const N: usize, const EXACT: bool> Lamport<'_, N, EXACT> {
    /// Sends `packs` to the owners `first..first + N`, and puts this rank's own into `own`.
    ///
    /// # Safety
    /// The column's slots lie in the buffer, and it is this thread's alone in this round. The
    /// whole warp makes this call.
    #[inline(always)]
    pub unsafe fn scatter(&self, column: u32, first: u32, packs: [Pack; N], own: &mut Pack) {
        let rank = self.ranks.0.rank;
        unroll!(k < N => {
            let owner = first + k as u32;
            if self.ranks.includes(owner, rank) {
                // SAFETY: the rank exists, and the caller vouches for the column.
                unsafe { self.send(owner, self.slot(column, rank), Payload::new(packs[k])) };
            } else if owner == rank {
                *own = packs[k];
            }
        });
    }

    /// Folds this rank's pack of the column, and broadcasts the result to all but `except`.
    ///
    /// # Safety
    /// As for [`scatter`](Self::scatter), with the slots in the buffer's first half.
    #[inline(always)]
    pub unsafe fn reduce(
        &mut self,
        column: u32,
        own: Pack,
        except: u32,
        dtype: FloatType,
        op: ReduceOp,
    ) -> Payload {
        let rank = self.ranks.0.rank;
        // SAFETY: the caller vouches for the column.
        unsafe {
            let sum = Payload::new(self.take_and_fold(column, Payload::new(own), rank, dtype, op));
            self.broadcast(self.results() + self.slot(column, rank), sum, except);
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
        unsafe { self.take_batch(self.results() + self.slot(column, 0), first, sum, except) }
    }

    #[inline(always)]
    fn results(&self) -> u32 {
        self.ranks.0.buffer_packs / 2
    }
}
