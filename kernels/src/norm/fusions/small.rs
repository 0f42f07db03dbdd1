//! The one-shot of a decoding step whose only fusion is FP8 output.
//!
//! Like the [plain one](crate::norm::small), it is built without the loop and the branches that other
//! calls need.

use super::epilogue::Epilogue;
use super::source::{OneShot, Row, Source};
use super::{Args, Experts, Fusions, Norm, specialised};
use crate::family::registers;
use crate::norm::place::Place;
use crate::norm::{Rows, row_sum};
use crate::protocol::chunks::Cursor;
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::{Global, Kernel, Thread};

/// Beside the conditions of an exact kernel with [`Args`], a launch needs rows in a single chunk, a cluster for
/// each, and no bias, experts, first norm, `f32` weights or multicast.
pub struct Small<const N: usize>;

impl<const N: usize> Kernel for Small<N> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, true, [56, 64, 80]);

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, Args { comm, rows, fusions }: &Args) {
        let rows = &Rows { bias: Global::new(0), ..specialised::<true>(rows) };
        let fusions = &Fusions {
            experts: Experts { top_k: 0, ..fusions.experts },
            first_norm: Norm { weight: Global::new(0), ..fusions.first_norm },
            has_wide_weight: 0,
            ..*fusions
        };
        // SAFETY: the launch meets the conditions above, and every thread makes these calls.
        unsafe {
            launch::run_or::<true>(
                t,
                comm,
                #[inline(always)]
                |t| {
                    let at = Place::<1, true>::new(t, rows, 1);
                    let row = Row::new(at, fusions, Cursor::by_cluster(t), (comm.rank, N as u32));
                    row_sum::init_mbarriers(t);
                    at.prefetch(rows.input, row.number);
                    at.prefetch(rows.residual, row.number);
                    let phase = Phase::read(t, comm, rows.needed());
                    let input = OneShot::<N, true>::read(&row, 0, 0);
                    let mut epilogue = Epilogue::new(at, fusions);
                    epilogue.fetch_residual(row.number);
                    let mut source =
                        OneShot::new(Lamport::<N, true>::open(t, comm, phase).without_multicast());
                    source.send(&row, input);
                    epilogue.run(&mut source, &row);
                    source.lamport.has_expired()
                },
                #[inline(always)]
                || fusions.codes.poison_call(t, comm),
            );
        }
    }
}
