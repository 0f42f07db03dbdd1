//! The fused norm of a decoding step: `bf16` rows with no bias, and a cluster for each.
//!
//! As in the [small all-reduce](crate::collective::small_all_reduce), its time is that of its
//! instructions, so it is built without the loop and the branches that other calls need.

use super::place::Place;
use super::{Args, ONE_SHOT_REGISTERS, Rows, normalise, source};
use crate::family::registers;
use crate::float::FloatType;
use crate::protocol::lamport::Lamport;
use crate::protocol::launch;
use crate::protocol::phase::Phase;
use crate::{Global, Kernel, Thread};

/// Beside the conditions of an exact kernel with [`Args`], a launch needs such rows in a single
/// chunk, one load, and no multicast.
pub struct Small<const N: usize, const TWO_SHOT: bool>;

impl<const N: usize, const TWO_SHOT: bool> Kernel for Small<N, TWO_SHOT> {
    type Args = Args;
    const MAX_REGISTERS: u32 =
        registers(N, true, if TWO_SHOT { [48, 72, 112] } else { ONE_SHOT_REGISTERS });

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, Args { comm, rows }: &Args) {
        let rows = &Rows { dtype: FloatType::Bf16, bias: Global::new(0), loads: 1, ..*rows };
        // SAFETY: the launch meets the conditions above, and every thread makes these calls.
        unsafe {
            launch::run::<true>(
                t,
                comm,
                #[inline(always)]
                |t| {
                    let wait = || Phase::read(t, comm, rows.needed());
                    let open = |phase| Lamport::<N, true>::open(t, comm, phase).without_multicast();
                    if TWO_SHOT {
                        let at = Place::<N, true>::new(t, rows, N as u32);
                        let open = |phase| source::TwoShot::<N, true, true>::new(open(phase));
                        normalise::<_, _, true, _, _>(at, Some(comm.rank), wait, open)
                    } else {
                        let at = Place::<1, true>::new(t, rows, 1);
                        let open = |phase| source::OneShot::new(open(phase));
                        normalise::<_, _, true, _, _>(at, None, wait, open)
                    }
                },
            );
        }
    }
}
