//! The kernels with fusions, as one queue launches them.
//!
//! A program must ask for them, because loading them at their first use could wait for a rank that is
//! waiting for this one.

use std::sync::Arc;

use rankfold_kernels::norm::fusions::{
    Alone, AloneArgs, Args, Finalize, OneShot, Sharded, TwoShot,
};
use rankfold_kernels::{Entry, Global, norm, warp};

use super::super::alone;
use crate::collective::kernels::Variant;
use crate::plan::Topology;
use crate::runtime::IndexStatus;
use crate::{Device, Error, Function, Link, Queue, Result};

/// The packs in a column of the fast kernel that has no all-reduce, and of the general one.
pub(super) const FAST_WIDTH: u32 = 4;
pub(super) const GENERAL_WIDTH: u32 = 2;

pub(super) struct Kernels {
    pub finalize: Function<AloneArgs>,
    pub fast_alone: Variant<AloneArgs>,
    pub general_alone: Variant<AloneArgs>,
    pub one_shot: Family,
    pub two_shot: Family,
    pub sharded: Family,
    /// Whether a launch that has no all-reduce may be dependent.
    pub dependent: bool,
    /// The queue's word for bad indices, which outlives every launch on it.
    pub status: Global<u32>,
}

/// The variants of one algorithm.
pub(super) struct Family {
    pub general: Variant<Args>,
    /// For 2, 4 and 8 ranks.
    exact: [Variant<Args>; 3],
}

/// Loads them for `queue`, unless that has been done.
pub(crate) fn load(queue: &Queue) -> Result<()> {
    if queue.norm_fusions_slot().is_some() {
        return Ok(());
    }
    queue.refuse_during_capture("load kernels")?;
    Kernels::install(queue)
}

/// Has kernels that are loaded follow a change in the queue's [settings](alone::settings_of).
pub(in crate::collective::norm) fn follow_settings(queue: &Queue) -> Result<()> {
    let is_loaded = queue.norm_fusions_slot().is_some();
    if is_loaded { Kernels::install(queue) } else { Ok(()) }
}

impl Kernels {
    pub fn of(queue: &Queue) -> Result<Arc<Self>> {
        let loaded = queue.norm_fusions_slot().clone();
        loaded.and_then(|loaded| loaded.downcast().ok()).ok_or(Error::FusionsNotLoaded)
    }

    fn install(queue: &Queue) -> Result<()> {
        let (device, (ranks, dependent)) =
            (queue.device(), alone::settings_of(queue).unwrap_or((1, true)));
        let word = IndexStatus(queue.stream().host_words()?);
        let status = Global::new(queue.state().index_status.get_or_insert(word).0.address());
        macro_rules! family {
            ($kernel:ident, $batch:literal) => {
                Family {
                    general: collective::<$kernel<$batch, false>>(device, ranks)?,
                    exact: [
                        collective::<$kernel<2, true>>(device, ranks)?,
                        collective::<$kernel<4, true>>(device, ranks)?,
                        collective::<$kernel<8, true>>(device, ranks)?,
                    ],
                }
            };
        }
        let local = |function| alone::variant(device, function, ranks);
        let kernels = Self {
            finalize: device.load_embedded::<Finalize>()?,
            fast_alone: local(device.load_embedded::<Alone<{ FAST_WIDTH as usize }, true>>()?)?,
            general_alone: local(
                device.load_embedded::<Alone<{ GENERAL_WIDTH as usize }, false>>()?,
            )?,
            one_shot: family!(OneShot, 4),
            two_shot: family!(TwoShot, 2),
            sharded: family!(Sharded, 2),
            dependent,
            status,
        };
        *queue.norm_fusions_slot() = Some(Arc::new(kernels));
        Ok(())
    }
}

impl Family {
    /// The exact variants lack the fence that host memory needs.
    pub fn exact(&self, topology: Topology) -> Option<&Variant<Args>> {
        let place = [2, 4, 8].iter().position(|&world| world == topology.world)?;
        (topology.link == Link::Peer).then(|| &self.exact[place])
    }
}

fn collective<K: Entry<Args = Args>>(
    device: &Device,
    ranks_per_gpu: usize,
) -> Result<Variant<Args>> {
    Variant::new(
        device,
        device.load_embedded::<K>()?,
        ranks_per_gpu,
        norm::shared_bytes(warp::SIZE, 0),
    )
}
