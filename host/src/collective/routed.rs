//! Launching the kernel of ring and tree.

use rankfold_kernels::collective::routed::{Args, Route};
use rankfold_kernels::protocol::channel::SHARED_BYTES;
use rankfold_kernels::{Global, Pack, catalog};

use super::Launcher;
use super::operands::Operands;
use crate::Result;
use crate::plan::channels::{self, Traffic};

/// A [`Route`], and how it cuts a message of at least one byte. The fields are those of [`Args`].
#[derive(Clone, Copy)]
pub(super) struct Routing {
    route: Route,
    bytes: u64,
    share_bytes: u64,
    /// The packs that the channels go through.
    units: u64,
    parameter: u32,
}

impl Routing {
    pub fn ring(Operands { input, dtype, .. }: Operands<'_>, world: u32) -> Self {
        let (bytes, element_bytes) = (input.bytes as u64, dtype.bytes() as u64);
        let (len, world) = (bytes / element_bytes, u64::from(world));
        let share_bytes = len / world * element_bytes;
        let (units, parameter) = (share_bytes / Pack::BYTES + 2, (len % world) as u32);
        Self { route: Route::RING, bytes, share_bytes, units, parameter }
    }

    pub fn tree(bytes: u64, group_size: u32) -> Self {
        let (route, units) = (Route::TREE, bytes.div_ceil(Pack::BYTES));
        Self { route, bytes, share_bytes: bytes, units, parameter: group_size }
    }

    /// # Safety
    /// The regions are on the rank's queue, and are what the route says.
    pub unsafe fn launch(self, on: &Launcher<'_>, operands: Operands<'_>) -> Result<()> {
        let (Self { route, bytes, share_bytes, units, parameter }, rank) = (self, on.rank);
        let Operands { input, output, dtype, op, .. } = operands;
        let [input, output] = [input, output].map(|region| Global::new(region.address));
        let world = on.topology.world;
        let traffic = Traffic::of_packs(units, 2 * (world - 1), route.depth(world));
        let (schedule, block) = on.schedule(Traffic { suits_large_blocks: false, ..traffic });
        let variant = rank.kernels.get::<catalog::Routed>().general();
        let shape = channels::shape(on.budget(variant), schedule.channels, block, |_| SHARED_BYTES);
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
        unsafe { on.launch(variant, shape, schedule.exchanges.into(), args) }
    }
}
