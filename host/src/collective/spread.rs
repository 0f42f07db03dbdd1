//! Launching the kernel of the large all-gather and broadcast.

use rankfold_kernels::collective::spread::Args;
use rankfold_kernels::protocol::channel::SHARED_BYTES;
use rankfold_kernels::protocol::lamport::NOBODY;
use rankfold_kernels::protocol::segment::Shares;
use rankfold_kernels::{Pack, catalog};

use super::Launcher;
use crate::Result;
use crate::plan::channels::{self, Traffic};

/// A call that is not empty. The fields are those of [`Args`].
pub(super) struct Spread {
    pub input: Shares,
    pub output: Shares,
    pub first_owner: u32,
    pub owners: u32,
    pub dealer: Option<u32>,
    pub pulls: bool,
    pub copies_input: bool,
}

impl Spread {
    /// # Safety
    /// The buffers are on the rank's queue, and are what [`Args`] says.
    pub unsafe fn launch(self, on: &Launcher<'_>) -> Result<()> {
        let Self { input, output, first_owner, owners, dealer, pulls, copies_input } = self;
        let units = output.span.bytes.div_ceil(Pack::BYTES * u64::from(output.dealt_to));
        let (slots, depth) =
            (if pulls { 1 } else { owners }, 1 + u32::from(dealer.is_some() && owners > 1));
        let (schedule, block) = on.schedule(Traffic::of_packs(units, slots, depth));
        let variant = on.rank.kernels.get::<catalog::Spread>().general();
        let shape = channels::shape(on.budget(variant), schedule.channels, block, |_| SHARED_BYTES);
        let (dealer, pulls, copies_input) =
            (dealer.unwrap_or(NOBODY), pulls.into(), copies_input.into());
        let args = |comm| Args {
            comm,
            schedule,
            input,
            output,
            first_owner,
            owners,
            dealer,
            pulls,
            copies_input,
        };
        // SAFETY: the caller vouches for the buffers, and the plan for the rest.
        unsafe { on.launch(variant, shape, schedule.exchanges.into(), args) }
    }
}
