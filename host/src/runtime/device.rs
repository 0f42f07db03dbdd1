//! A GPU, real or emulated.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::retired::Retired;
use crate::backend::{Gpu, Info};
use crate::{Emulator, Error, Result};

/// A GPU, real or emulated. Clones are the same GPU. It prints as its name.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    gpu: Arc<dyn Gpu>,
    retired: Retired,
    has_fusions: AtomicBool,
    #[cfg(feature = "cuda")]
    partitions: std::sync::Mutex<Vec<Vec<Device>>>,
}

impl Device {
    /// The CUDA device with this ordinal, in its primary context.
    ///
    /// The context, and every kernel loaded into it, then stay for the life of the process:
    /// unloading would wait for every rank on the GPU. No method changes the calling thread's
    /// current context.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        {
            use std::collections::btree_map::{BTreeMap, Entry};
            static OPEN: std::sync::Mutex<BTreeMap<usize, Device>> =
                std::sync::Mutex::new(BTreeMap::new());
            Ok(match crate::lock(&OPEN).entry(ordinal) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(place) => {
                    place.insert(Self::over(crate::backend::cuda::open(ordinal)?)).clone()
                }
            })
        }
        #[cfg(not(feature = "cuda"))]
        {
            let _ = ordinal;
            Err(Error::BuiltWithoutCuda)
        }
    }

    /// The number of visible CUDA devices. If there is none, the error says why.
    pub fn cuda_count() -> Result<usize> {
        #[cfg(feature = "cuda")]
        return crate::backend::cuda::count();
        #[cfg(not(feature = "cuda"))]
        Err(Error::BuiltWithoutCuda)
    }

    /// Splits a real GPU's multiprocessors into `count` equal parts, a multiple of 8 each. Each is a
    /// device whose kernels keep to its part, so ranks on them run as on separate GPUs. They share
    /// the memory, the L2 cache and the hardware queues.
    ///
    /// It needs the driver of CUDA 12.5. The same `count` gives the same devices, which stay for the
    /// life of the process. Use one `count` at a time, since the parts of two overlap.
    #[cfg(feature = "cuda")]
    pub fn partitions(&self, count: usize) -> Result<Vec<Self>> {
        let mut known = crate::lock(&self.0.partitions);
        if let Some(parts) = known.iter().find(|parts| parts.len() == count) {
            return Ok(parts.clone());
        }
        let parts = crate::backend::cuda::partition::split(self.gpu(), count)?;
        Ok(known.push_mut(parts.into_iter().map(Self::over).collect()).clone())
    }

    /// The one GPU of a new [`Emulator`] with the default settings.
    pub fn emulator() -> Self {
        Emulator::builder().build().devices()[0].clone()
    }

    /// CUDA device 0, or a new emulator if this build has no GPU support or no GPU is visible. A
    /// GPU that is there but cannot be used is an error.
    pub fn auto() -> Result<Self> {
        match Self::cuda(0) {
            Err(Error::BuiltWithoutCuda | Error::NoGpu { .. }) => Ok(Self::emulator()),
            found => found,
        }
    }

    /// Whether this is an [`Emulator`]'s GPU.
    pub fn is_emulated(&self) -> bool {
        self.info().machine != 0
    }

    /// Whether it runs thread-block clusters and multicast stores, which come with sm_90.
    pub fn has_clusters(&self) -> bool {
        self.info().resources.has_clusters
    }

    pub(super) fn over(gpu: Arc<dyn Gpu>) -> Self {
        Self(Arc::new(Inner {
            gpu,
            retired: Retired::default(),
            has_fusions: false.into(),
            #[cfg(feature = "cuda")]
            partitions: Default::default(),
        }))
    }

    pub(crate) fn gpu(&self) -> &Arc<dyn Gpu> {
        &self.0.gpu
    }

    pub(crate) fn retired(&self) -> &Retired {
        &self.0.retired
    }

    /// What tells it from every other that lives.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Whether the kernels of the norm's fusions are on it, so that a queue gets them without a wait.
    pub(crate) fn has_fusions(&self) -> &AtomicBool {
        &self.0.has_fusions
    }

    pub(crate) fn info(&self) -> &Info {
        self.0.gpu.info()
    }

    /// Checks that `argument`, which is on `other`, can be used here.
    pub(crate) fn expect_same(&self, argument: &'static str, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let foreign = self.is_emulated() && self.info().machine != other.info().machine;
        let suffix = if foreign && other.is_emulated() { " of another emulator" } else { "" };
        let (expected, actual) = (self.to_string(), format!("{other}{suffix}"));
        Err(Error::WrongDevice { argument, expected, actual })
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.info().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
