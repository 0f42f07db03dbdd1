//! A CUDA device: its context, its memory pool and its loaded modules.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, ptr};

use cust::context::Context;
use cust::device::DeviceAttribute;
use cust::error::CudaError;
use rankfold_kernels::{EntryInfo, warp};

use super::bindings::{
    CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED as MULTICAST_SUPPORTED,
    CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED as NATIVE_ATOMICS,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as PREFERRED_CARVEOUT,
    CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as RELEASE_THRESHOLD,
    CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES as ALLOW_INTERNAL_DEPENDENCIES,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL as DEVICE_ORDINAL, CU_STREAM_CAPTURE_MODE_RELAXED,
    CUcontext, CUfunction, CUmemPoolHandle_st, CUmemPoolProps,
};
use super::driver::{Driver, Handle, call, location_of, out_of_memory, read_write_from};
use super::module::Module;
use super::partition::whole_of;
use super::stream::CudaStream;
use crate::backend::{Gpu, Info, Resources, Stream, Symbol, ptx};
use crate::{Error, Ptx, Result, lock};

/// Freed memory beyond this goes back to the system at the next wait.
const POOL_RESERVE_BYTES: u64 = 64 << 20;

pub(crate) struct CudaGpu {
    pub(super) driver: &'static Driver,
    context: Context,
    device: cust::device::Device,
    /// Our own, so that its settings do not touch the application's memory.
    pub(super) private_pool: Handle<CUmemPoolHandle_st>,
    /// For workspaces and registered buffers. Only this one is mapped on the peers, where growing it
    /// can wait for their kernels.
    pub(super) peers_pool: Handle<CUmemPoolHandle_st>,
    /// For freeing memory that no work uses any more.
    pub(super) spare_stream: OnceLock<Result<CudaStream>>,
    pub(super) highest_priority: i32,
    info: Info,
    /// The newest generation of PTX to load.
    target: u32,
    /// By the address of their text.
    modules: Mutex<BTreeMap<usize, Module>>,
}

pub(crate) fn count() -> Result<usize> {
    Driver::get()?;
    cust::init(cust::CudaFlags::empty()).map_err(failed("cuInit"))?;
    Ok(cust::device::Device::num_devices().map_err(failed("cuDeviceGetCount"))? as usize)
}

/// The GPU of this thread's context, which must be its primary one. Without a context it is GPU 0, as for
/// CUDA's runtime.
#[cfg(feature = "c-interface")]
pub(crate) fn current_ordinal() -> Result<usize> {
    let (driver, mut current) = (count().and(Driver::get())?, ptr::null_mut());
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuCtxGetCurrent(&raw mut current))? };
    if current.is_null() {
        return Ok(0);
    }
    let device = cust::context::CurrentContext::get_device().map_err(failed("cuCtxGetDevice"))?;
    let _restore = Binding::of_current(driver);
    // It is never released, since its GPU is about to be opened.
    let primary = std::mem::ManuallyDrop::new(
        Context::new(device).map_err(failed("cuDevicePrimaryCtxRetain"))?,
    );
    if primary.as_raw().cast() != current {
        return Err(Error::invalid(
            "the current context",
            "one of the caller's own",
            "its GPU's primary one",
        ));
    }
    Ok(device.as_raw() as usize)
}

/// Call it once for each ordinal: the GPU's context, pool and modules are never given back.
pub(crate) fn open(ordinal: usize) -> Result<Arc<dyn Gpu>> {
    Ok(Arc::new(CudaGpu::new(ordinal)?))
}

impl CudaGpu {
    fn new(ordinal: usize) -> Result<Self> {
        let (driver, count) = (Driver::get()?, count()?);
        if ordinal >= count {
            let expected = format!("below {count}, the number of visible GPUs");
            return Err(Error::invalid("ordinal", ordinal, expected));
        }
        let device =
            cust::device::Device::get_device(ordinal as u32).map_err(failed("cuDeviceGet"))?;
        let attribute = |which| {
            device
                .get_attribute(which)
                .map(i32::unsigned_abs)
                .map_err(failed("cuDeviceGetAttribute"))
        };
        let model = device.name().map_err(failed("cuDeviceGetName"))?;
        let capability = 10 * attribute(DeviceAttribute::ComputeCapabilityMajor)?
            + attribute(DeviceAttribute::ComputeCapabilityMinor)?;
        let (target, _) =
            ptx::embedded("any_world").pick(ptx_limit(capability)?).map_err(|oldest| {
                let needed = oldest.expect("our own PTX has targets");
                Error::GpuTooOld { device: format!("GPU {ordinal} ({model})"), capability, needed }
            })?;
        let (mut multicast, multiprocessors) =
            (0, attribute(DeviceAttribute::MultiprocessorCount)?);
        // SAFETY: the pointer is to a local. If this fails, there is no multicast.
        unsafe {
            driver.cuDeviceGetAttribute(&raw mut multicast, MULTICAST_SUPPORTED, device.as_raw())
        };
        let info = Info {
            name: format!("GPU {ordinal} ({model}, sm_{target} PTX)"),
            machine: 0,
            ordinal,
            uuid: uuid_of(driver, device.as_raw())?,
            partition: None,
            has_multicast: multicast != 0 && target >= 90,
            resources: Resources {
                multiprocessors,
                blocks_to_cover: multiprocessors,
                // The least of any generation.
                blocks: 16,
                shared_bytes: attribute(DeviceAttribute::MaxSharedMemoryPerMultiprocessor)?,
                has_clusters: target >= 90,
            },
            hardware_queues: hardware_queues(),
        };

        // `Context::new` makes the context current.
        let _restore = Binding::of_current(driver);
        let context = Context::new(device).map_err(failed("cuDevicePrimaryCtxRetain"))?;
        let mut highest_priority = 0;
        // SAFETY: the pointer is to a local, and the other may be null.
        unsafe {
            call!(driver, cuCtxGetStreamPriorityRange(ptr::null_mut(), &raw mut highest_priority))?
        };
        Ok(Self {
            highest_priority,
            driver,
            context,
            device,
            private_pool: create_pool(driver, device.as_raw())?,
            peers_pool: create_pool(driver, device.as_raw())?,
            spare_stream: OnceLock::new(),
            info,
            target,
            modules: Mutex::default(),
        })
    }

    /// Graphs can hold such launches from CUDA 12.3 on.
    pub(super) fn has_dependent_launch(&self) -> bool {
        self.target >= 90 && self.driver.version >= 12_030
    }

    pub(super) fn has_sync_domains(&self) -> bool {
        self.target >= 90
    }

    /// The driver's name for the device.
    pub(super) fn id(&self) -> i32 {
        self.device.as_raw()
    }

    pub(super) fn context(&self) -> CUcontext {
        self.context.as_raw().cast()
    }

    /// Makes this GPU's context current until the result is dropped.
    #[inline]
    pub(super) fn bind(&self) -> Binding {
        let mut binding = Binding::of_current(self.driver);
        if binding.previous == Some(self.context()) {
            binding.previous = None;
        } else {
            // SAFETY: the context is never released. If this fails, so does the call it is for.
            unsafe { self.driver.cuCtxSetCurrent(self.context()) };
        }
        binding
    }

    /// Runs calls that a drop can make at any time. In the default mode they would fail during the
    /// caller's capture of another stream, and spoil it.
    pub(super) fn beside_any_capture<R>(&self, calls: impl FnOnce() -> R) -> R {
        let (mut mode, _bound) = (CU_STREAM_CAPTURE_MODE_RELAXED, self.bind());
        // SAFETY: the pointer is to a local.
        let mut swap = || unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&raw mut mode) };
        swap();
        let result = calls();
        swap();
        result
    }
}

impl Gpu for CudaGpu {
    fn info(&self) -> &Info {
        &self.info
    }

    fn create_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::create(self)?))
    }

    fn create_redirectable_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::redirectable(self)?))
    }

    fn load(&self, ptx: Ptx, entry: &EntryInfo) -> Result<Symbol> {
        let (_, text) = ptx.pick(self.target).map_err(|oldest| match oldest {
            Some(needed) => {
                Error::GpuTooOld { device: self.info.name.clone(), capability: self.target, needed }
            }
            None => Error::invalid("ptx", "built for no target", "built for a GPU"),
        })?;
        let _bound = self.bind();
        let mut modules = lock(&self.modules);
        let module = match modules.entry(text.as_ptr().addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Module::load(self.driver, text)?),
        };
        module.function(self.driver, entry.name)
    }

    fn prefer_shared_memory(&self, symbol: Symbol) -> Result<()> {
        const PERCENT: i32 = 100;
        let _bound = self.bind();
        // SAFETY: functions are never unloaded.
        unsafe {
            call!(self.driver, cuFuncSetAttribute(symbol.into(), PREFERRED_CARVEOUT, PERCENT))
        }
    }

    fn resident_warps(&self, symbol: Symbol) -> Result<u32> {
        // Registers are dealt out to four warps at a time.
        const WARPS: u32 = 4;
        let _bound = self.bind();
        let (mut blocks, threads) = (0, (WARPS * warp::SIZE) as i32);
        // SAFETY: functions are never unloaded, and the pointer is to a local.
        unsafe {
            call!(
                self.driver,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &raw mut blocks,
                    symbol.into(),
                    threads,
                    0
                )
            )?;
        }
        Ok(WARPS * blocks.unsigned_abs())
    }

    fn can_reach(&self, peer: &dyn Gpu) -> Result<bool> {
        let Some(peer) = whole_of(peer) else { return Ok(false) };
        if peer.id() == self.id() {
            return Ok(true);
        }
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuDeviceCanAccessPeer(&raw mut can, self.id(), peer.id()))? };
        Ok(can != 0)
    }

    fn reach(&self, peer: &dyn Gpu) -> bool {
        let Some(peer) = whole_of(peer) else { return false };
        let (access, _bound) = (read_write_from(self.id()), peer.bind());
        // SAFETY: the pool is never destroyed, and the pointer is to a local.
        peer.id() == self.id()
            || unsafe { self.driver.cuMemPoolSetAccess(peer.peers_pool.0, &access, 1) == 0 }
    }

    /// Native atomics are a cheap sign of NVLink. For a peer that this process cannot see, only the
    /// GPU's own kind tells.
    fn reaches_over_pcie(&self, uuid: [u8; 16]) -> bool {
        let is_peer = |&gpu: &i32| uuid_of(self.driver, gpu).is_ok_and(|found| found == uuid);
        let Some(peer) = (0..count().unwrap_or(0) as i32).find(is_peer) else {
            return !self.info.has_multicast && !self.info.name.contains("SXM");
        };
        let mut has_atomics = i32::from(uuid == self.info.uuid);
        if has_atomics == 0 {
            // SAFETY: the pointer is to a local, which stays 0 if this fails.
            unsafe {
                self.driver.cuDeviceGetP2PAttribute(
                    &raw mut has_atomics,
                    NATIVE_ATOMICS,
                    self.id(),
                    peer,
                )
            };
        }
        has_atomics == 0
    }

    fn locate(&self, address: u64) -> Option<usize> {
        let _bound = self.bind();
        let mut ordinal = -1i32;
        // SAFETY: this attribute is an `int`, and any address may be asked about.
        unsafe {
            self.driver.cuPointerGetAttribute((&raw mut ordinal).cast(), DEVICE_ORDINAL, address);
        }
        usize::try_from(ordinal).ok()
    }
}

impl From<Symbol> for CUfunction {
    fn from(Symbol(address): Symbol) -> Self {
        ptr::with_exposed_provenance_mut(address)
    }
}

/// Restores the calling thread's context when dropped.
pub(super) struct Binding {
    driver: &'static Driver,
    previous: Option<CUcontext>,
}

impl Binding {
    #[inline]
    fn of_current(driver: &'static Driver) -> Self {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuCtxGetCurrent(&raw mut current) };
        Self { driver, previous: Some(current) }
    }
}

impl Drop for Binding {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: this context, or none, was current a moment ago.
            unsafe { self.driver.cuCtxSetCurrent(previous) };
        }
    }
}

fn uuid_of(driver: &Driver, device: i32) -> Result<[u8; 16]> {
    let mut uuid = Default::default();
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGetUuid_v2(&raw mut uuid, device))? };
    Ok(bytemuck::cast(uuid.bytes))
}

/// Freeing from a pool never waits for the GPU, where `cuMemFree` would wait for a spinning rank.
fn create_pool(driver: &Driver, device: i32) -> Result<Handle<CUmemPoolHandle_st>> {
    let (mut pool, mut off, mut reserve) = (ptr::null_mut(), 0i32, POOL_RESERVE_BYTES);
    let properties = CUmemPoolProps {
        allocType: CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location_of(device),
        ..Default::default()
    };
    // SAFETY: the pointers are to locals of the types that the attributes have.
    unsafe {
        call!(driver, cuMemPoolCreate(&raw mut pool, &properties))?;
        // Reusing memory by making one rank's stream wait for another's could deadlock them.
        let off = (&raw mut off).cast();
        call!(driver, cuMemPoolSetAttribute(pool, ALLOW_INTERNAL_DEPENDENCIES, off))?;
        call!(driver, cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, (&raw mut reserve).cast()))?;
    }
    Ok(Handle(pool))
}

/// `RANKFOLD_PTX=sm_80` makes a newer GPU run the older PTX.
fn ptx_limit(capability: u32) -> Result<u32> {
    match env::var_os("RANKFOLD_PTX") {
        None => Ok(capability),
        Some(name) if name == "sm_80" => Ok(capability.min(80)),
        Some(name) if name == "sm_90" => Ok(capability.min(90)),
        Some(name) => Err(Error::invalid("RANKFOLD_PTX", name.display(), "sm_80 or sm_90")),
    }
}

/// The driver has no query for this, so the setting is read as the driver reads it.
fn hardware_queues() -> usize {
    let setting = env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
    setting.and_then(|count| count.parse().ok()).map_or(8, |count: usize| count.clamp(1, 32))
}

/// `CudaError`'s `Display` can panic, so its name is used.
pub(super) fn failed(call: &'static str) -> impl Fn(CudaError) -> Error {
    move |error| match error {
        CudaError::OutOfMemory => out_of_memory(call),
        _ => Error::Driver { call, cause: format!("{error:?}") },
    }
}
