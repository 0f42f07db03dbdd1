//! Launching the kernel that ring, tree and the large gathers, scatters and broadcasts share.

use rankfold_kernels::collective::routed::{Args, Route};
use rankfold_kernels::protocol::channel::SHARED_BYTES;
use rankfold_kernels::{Global, Pack, catalog};

use super::Launcher;
use super::operands::Operands;
use crate::Result;
use crate::plan::channels::{self, BLOCK};
use crate::plan::shared_gpu::GPU_CHANNELS;

/// A [`Route`], and how it cuts a message of at least one byte. The fields are those of [`Args`].
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub route: Route,
    pub bytes: u64,
    pub share_bytes: u64,
    /// The packs that the channels go through.
    pub units: u64,
    pub parameter: u32,
}

impl Routing {
    /// For a route that does not cut `bytes` into shares.
    pub fn whole(route: Route, bytes: u64) -> Self {
        Self { route, bytes, share_bytes: bytes, units: bytes.div_ceil(Pack::BYTES), parameter: 0 }
    }

    /// # Safety
    /// The regions are on the rank's queue, and are what the route says.
    pub unsafe fn launch(self, on: &Launcher<'_>, operands: Operands<'_>) -> Result<()> {
        let (Self { route, bytes, share_bytes, units, parameter }, rank) = (self, on.rank);
        let Operands { input, output, dtype, op } = operands;
        let [input, output] = [input, output].map(|region| Global::new(region.address));
        let counts = rank.member.workspace().step_counts();
        let schedule = rank.topology.schedule(counts, units, 1, GPU_CHANNELS);
        let variant = rank.kernels.get::<catalog::Routed>().general();
        let shape = channels::shape(variant.budget, schedule.channels, BLOCK, |_| SHARED_BYTES);
        let args = |comm| Args {
            comm,
            schedule,
            input,
            output,
            bytes,
            share_bytes,
            route,
            parameter,
            dtype,
            op,
        };
        // SAFETY: the caller vouches for the regions, and the plan for the rest.
        unsafe { on.launch(variant, shape, args) }
    }
}
