//! The kernels with fusions, as one queue launches them.
//!
//! They are loaded on request or at their first use, so that other programs do not pay for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rankfold_kernels::catalog::with_fusions;
use rankfold_kernels::norm::fusions::{Alone, AloneArgs, Args, Finalize, over_channels};
use rankfold_kernels::{Global, family};

use super::super::alone;
use crate::collective::kernels::{Variant, load_variant};
use crate::plan::Topology;
use crate::runtime::IndexStatus;
use crate::{Device, Error, Function, Link, Queue, Result};

/// The packs in a column of the fast kernel that has no all-reduce, and of the general one.
pub(super) const FAST_WIDTH: u32 = 4;
pub(super) const GENERAL_WIDTH: u32 = 2;

/// How long a first use waits for the other ranks of the process to catch up.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Kernels {
    pub fast_finalize: Function<AloneArgs>,
    pub general_finalize: Function<AloneArgs>,
    pub fast_alone: Variant<AloneArgs>,
    pub general_alone: Variant<AloneArgs>,
    pub one_shot: Family,
    /// It has only exact variants.
    pub small: Family,
    pub two_shot: Family,
    pub sharded: Family,
    pub over_channels: Variant<over_channels::Args>,
    /// Whether a launch that has no all-reduce may be dependent.
    pub dependent: bool,
    /// The queue's word for bad indices, which outlives every launch on it.
    pub status: Global<u32>,
}

/// The variants of one algorithm, each after its exact world if it has one.
pub(super) struct Family(Vec<(Option<u32>, Variant<Args>)>);

/// Loads them for `queue`, unless that has been done.
pub(crate) fn load(queue: &Queue) -> Result<()> {
    if !has_them(queue.device()) {
        queue.refuse_during_capture("load kernels")?;
    }
    Kernels::of(queue).map(drop)
}

/// Linked GPUs have them all or none, since a rank that has them launches at once. A new group links its own.
pub(crate) fn load_if_linked(queue: &Queue) -> Result<()> {
    match queue.device().with_linked().iter().any(has_them) {
        true => load_on_linked_gpus(queue),
        false => Ok(()),
    }
}

/// Readies a queue for them, and has those that are loaded follow a change in its [settings](alone::settings_of).
pub(in crate::collective::norm) fn follow_settings(queue: &Queue) -> Result<()> {
    // By their first use, a new page of pinned memory could wait for a peer's call.
    index_status(queue)?;
    Kernels::loaded(queue).map_or(Ok(()), |_| Kernels::install(queue))
}

fn index_status(queue: &Queue) -> Result<Global<u32>> {
    let known = queue.state().index_status.as_ref().map(|status| status.0.address());
    let new = || {
        let word = IndexStatus(queue.stream().host_words()?);
        Ok(queue.state().index_status.get_or_insert(word).0.address())
    };
    known.map_or_else(new, Ok).map(Global::new)
}

impl Kernels {
    /// Loads them, unless that has been done.
    pub fn of(queue: &Queue) -> Result<Arc<Self>> {
        loop {
            match Self::loaded(queue) {
                Some(loaded) => return Ok(loaded),
                None => load_on_linked_gpus(queue).and_then(|()| Self::install(queue))?,
            }
        }
    }

    fn loaded(queue: &Queue) -> Option<Arc<Self>> {
        queue.norm_fusions_slot().clone()?.downcast().ok()
    }

    fn install(queue: &Queue) -> Result<()> {
        let (ranks, dependent) = alone::settings_of(queue).unwrap_or((1, true));
        let kernels = Self::load(queue.device(), ranks, dependent, index_status(queue)?)?;
        *queue.norm_fusions_slot() = Some(Arc::new(kernels));
        Ok(())
    }

    fn load(device: &Device, ranks: usize, dependent: bool, status: Global<u32>) -> Result<Self> {
        let local = |function| alone::variant(device, function, ranks);
        let kernels = Self {
            fast_finalize: device.load_embedded::<Finalize<true>>()?,
            general_finalize: device.load_embedded::<Finalize<false>>()?,
            fast_alone: local(device.load_embedded::<Alone<{ FAST_WIDTH as usize }, true>>()?)?,
            general_alone: local(
                device.load_embedded::<Alone<{ GENERAL_WIDTH as usize }, false>>()?,
            )?,
            one_shot: Family::load::<with_fusions::OneShot>(device, ranks)?,
            small: Family::load::<with_fusions::Small>(device, ranks)?,
            two_shot: Family::load::<with_fusions::TwoShot>(device, ranks)?,
            sharded: Family::load::<with_fusions::Sharded>(device, ranks)?,
            over_channels: load_only_variant::<with_fusions::OverChannels>(device, ranks)?,
            dependent,
            status,
        };
        device.has_fusions().store(true, Release);
        Ok(kernels)
    }
}

impl Family {
    fn load<F: family::Family<Args = Args>>(device: &Device, ranks: usize) -> Result<Self> {
        let load = |listed: &family::Variant<Args>| {
            Ok((listed.exact_world, load_variant::<F>(device, listed, ranks)?))
        };
        F::VARIANTS.iter().map(load).collect::<Result<_>>().map(Self)
    }

    pub fn general(&self) -> &Variant<Args> {
        self.find(None).expect("its row in the catalog has a general variant")
    }

    /// The exact variants lack the fence that host memory needs.
    pub fn exact(&self, topology: Topology) -> Option<&Variant<Args>> {
        self.find(Some(topology.world)).filter(|_| topology.link == Link::Peer)
    }

    fn find(&self, exact_world: Option<u32>) -> Option<&Variant<Args>> {
        self.0.iter().find(|(world, _)| *world == exact_world).map(|(_, variant)| variant)
    }
}

fn load_only_variant<F: family::Family>(device: &Device, ranks: usize) -> Result<Variant<F::Args>> {
    load_variant::<F>(device, &F::VARIANTS[0], ranks)
}

/// Once this rank has launched, a load for one of its peers in the process could wait for that launch.
/// So their GPUs get the kernels now, at a time when no pending call needs this thread.
fn load_on_linked_gpus(queue: &Queue) -> Result<()> {
    let (devices, start) = (queue.device().with_linked(), Instant::now());
    while !devices.iter().all(has_them) {
        if queue.stream().is_capturing() {
            return Err(Error::FusionsNotLoaded { cause: "during a capture" });
        }
        if !devices.iter().any(Device::awaits_local_rank) {
            let load = |device| Kernels::load(device, 1, true, Global::new(0)).map(drop);
            return devices.iter().try_for_each(load);
        }
        if start.elapsed() > PATIENCE {
            let cause = "while an earlier call waits for a rank of this process";
            return Err(Error::FusionsNotLoaded { cause });
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn has_them(device: &Device) -> bool {
    device.has_fusions().load(Acquire)
}
