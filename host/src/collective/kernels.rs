//! One rank's kernels: those of each family in the catalog that suit its group.

use std::any::Any;

use rankfold_kernels::catalog;
use rankfold_kernels::family::{self, Family, Visitor};

use crate::backend::ptx;
use crate::plan::{Budget, Placement, Topology, shared_gpu};
use crate::{Device, Function, Link, Result};

/// All are loaded before the first call: loading could wait for a peer that is already waiting for
/// this rank.
pub(crate) struct Kernels(Vec<Box<dyn Any + Send + Sync>>);

/// The loaded variants of one family.
pub(super) struct Variants<A> {
    general: Option<Variant<A>>,
    /// For the usual calls, if there is one for this world size and link.
    pub exact: Option<Variant<A>>,
}

/// A loaded kernel, with what it may take of its GPU.
pub(super) struct Variant<A> {
    pub function: Function<A>,
    /// Holds at least one warp.
    pub budget: Budget,
}

struct Loader<'a> {
    device: &'a Device,
    ranks_per_gpu: usize,
    max_blocks: u32,
    exact_world: Option<u32>,
    loaded: Vec<Result<Box<dyn Any + Send + Sync>>>,
}

impl Kernels {
    pub fn load(device: &Device, topology: Topology, placement: Placement) -> Result<Self> {
        // The exact variants lack the fence that host memory needs.
        let exact_world = (topology.link == Link::Peer).then_some(topology.world);
        let (ranks_per_gpu, max_blocks) = (placement.ranks_per_gpu, topology.max_blocks);
        let mut loader =
            Loader { device, ranks_per_gpu, max_blocks, exact_world, loaded: Vec::new() };
        catalog::visit_families(&mut loader);
        loader.loaded.into_iter().collect::<Result<_>>().map(Self)
    }

    #[inline]
    pub(super) fn get<F: Family>(&self) -> &Variants<F::Args> {
        self.0[F::INDEX].downcast_ref().expect("the families were loaded in this order")
    }
}

impl<A> Variants<A> {
    /// The family must have one.
    pub fn general(&self) -> &Variant<A> {
        self.general.as_ref().expect("its row in the catalog has a general variant")
    }

    pub fn pick(&self, suits_exact: bool) -> &Variant<A> {
        self.exact.as_ref().filter(|_| suits_exact).unwrap_or_else(|| self.general())
    }
}

impl<A> Variant<A> {
    /// `function` needs `shared_bytes` at least, and is for one of that many ranks on `device`.
    pub fn new(
        device: &Device,
        function: Function<A>,
        ranks_per_gpu: usize,
        shared_bytes: u32,
    ) -> Result<Self> {
        let (gpu, warps) = (device.info().resources, function.resident_warps()?);
        let budget =
            Budget { gpu, warps, ranks_per_gpu: ranks_per_gpu as u32, max_blocks: u32::MAX };
        shared_gpu::check_budget(device.info(), budget, shared_bytes)?;
        Ok(Self { function, budget })
    }
}

/// Loads one of `F`'s variants, for one of that many ranks on `device`.
pub(super) fn load_variant<F: Family>(
    device: &Device,
    listed: &family::Variant<F::Args>,
    ranks_per_gpu: usize,
) -> Result<Variant<F::Args>> {
    let function =
        device.load_entry(ptx::embedded(listed.entry.module), &listed.entry, listed.run)?;
    if shared_gpu::prefers_shared_memory(ranks_per_gpu) {
        function.prefer_shared_memory()?;
    }
    Variant::new(device, function, ranks_per_gpu, F::MIN_SHARED_BYTES)
}

impl Loader<'_> {
    fn variant<F: Family>(&self, exact_world: Option<u32>) -> Result<Option<Variant<F::Args>>> {
        let Some(found) = F::VARIANTS.iter().find(|each| each.exact_world == exact_world) else {
            return Ok(None);
        };
        let mut variant = load_variant::<F>(self.device, found, self.ranks_per_gpu)?;
        variant.budget.max_blocks = self.max_blocks;
        Ok(Some(variant))
    }
}

impl Visitor for Loader<'_> {
    fn visit<F: Family>(&mut self) {
        let variants = self.variant::<F>(None).and_then(|general| {
            let exact =
                self.exact_world.map_or(Ok(None), |world| self.variant::<F>(Some(world)))?;
            Ok(Box::new(Variants { general, exact }) as _)
        });
        self.loaded.push(variants);
    }
}
