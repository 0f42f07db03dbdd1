//! Some of a GPU's multiprocessors, as a green context. It shares the memory and the kernels of the
//! primary context.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use rankfold_kernels::EntryInfo;

use super::bindings::{
    CU_DEV_RESOURCE_TYPE_SM, CU_GREEN_CTX_DEFAULT_STREAM, CU_STREAM_NON_BLOCKING, CUdevResource,
    CUgreenCtx_st, GreenEntryPoints,
};
use super::driver::Handle;
use super::gpu::CudaGpu;
use super::stream::CudaStream;
use crate::backend::{Gpu, Info, Resources, Stream, Symbol};
use crate::{Error, Ptx, Result};

/// Partitions keep their clusters whole if they have a multiple of this.
const MULTIPROCESSOR_STEP: u32 = 8;

/// It is never destroyed.
struct Partition {
    whole: Arc<CudaGpu>,
    api: Arc<GreenEntryPoints>,
    context: Handle<CUgreenCtx_st>,
    info: Info,
}

/// Makes a call of those that only newer drivers have.
macro_rules! green {
    ($gpu:expr, $api:expr, $name:ident($($argument:expr),*)) => {
        $gpu.driver.check(stringify!($name), $api.$name($($argument),*))
    };
}

/// Splits a whole GPU into `count` equal partitions, as large as they can be.
pub(crate) fn split(gpu: &Arc<dyn Gpu>, count: usize) -> Result<Vec<Arc<dyn Gpu>>> {
    let any: Arc<dyn Any + Send + Sync> = gpu.clone();
    let whole = any
        .downcast::<CudaGpu>()
        .map_err(|_| Error::invalid("self", &gpu.info().name, "a whole, real GPU"))?;
    // SAFETY: the library is loaded already, and the bindings were generated from its header.
    let api = unsafe { GreenEntryPoints::new("libcuda.so.1") }.map_err(|_| Error::Driver {
        call: "cuGreenCtxCreate",
        cause: "partitions need the driver of CUDA 12.5 or newer".into(),
    })?;
    let (api, _bound) = (Arc::new(api), whole.bind());
    let partition = |(number, mut part): (usize, CUdevResource)| {
        let (mut description, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and the resource is one of multiprocessors.
        let multiprocessors = unsafe {
            green!(whole, api, cuDevResourceGenerateDesc(&raw mut description, &raw mut part, 1))?;
            let (device, flags) = (whole.id(), CU_GREEN_CTX_DEFAULT_STREAM);
            green!(whole, api, cuGreenCtxCreate(&raw mut context, description, device, flags))?;
            part.__bindgen_anon_1.sm.smCount
        };
        let of_whole = whole.info();
        let info = Info {
            name: format!("{multiprocessors} multiprocessors of {}", of_whole.name),
            partition: Some((number, count)),
            resources: Resources {
                multiprocessors,
                blocks_to_cover: multiprocessors,
                ..of_whole.resources
            },
            ..*of_whole
        };
        let (whole, api) = (Arc::clone(&whole), Arc::clone(&api));
        Ok(Arc::new(Partition { whole, api, context: Handle(context), info }) as _)
    };
    equal_parts(&whole, &api, count)?.into_iter().enumerate().map(partition).collect()
}

fn equal_parts(gpu: &CudaGpu, api: &GreenEntryPoints, count: usize) -> Result<Vec<CUdevResource>> {
    let most = gpu.info().resources.multiprocessors / MULTIPROCESSOR_STEP;
    let mut all = CUdevResource::default();
    // SAFETY: the pointer is to a local.
    unsafe {
        green!(gpu, api, cuDeviceGetDevResource(gpu.id(), &raw mut all, CU_DEV_RESOURCE_TYPE_SM))?
    };
    for steps in (1..=(most as usize).checked_div(count).unwrap_or(0) as u32).rev() {
        let (mut parts, mut made) = (vec![CUdevResource::default(); count], count as u32);
        let (to, no_rest, each) =
            (parts.as_mut_ptr(), ptr::null_mut(), steps * MULTIPROCESSOR_STEP);
        // SAFETY: there is room for `made` parts, and the other pointers are to locals.
        unsafe {
            green!(
                gpu,
                api,
                cuDevSmResourceSplitByCount(to, &raw mut made, &all, no_rest, 0, each)
            )?
        };
        if made as usize == count {
            return Ok(parts);
        }
    }
    let expected =
        format!("1 or more, with {MULTIPROCESSOR_STEP} of the GPU's multiprocessors for each");
    Err(Error::invalid("count", count, expected))
}

/// The GPU that `gpu` is, or is a part of.
pub(super) fn whole_of(gpu: &dyn Gpu) -> Option<&CudaGpu> {
    let any = gpu as &dyn Any;
    any.downcast_ref().or_else(|| Some(&*any.downcast_ref::<Partition>()?.whole))
}

impl Gpu for Partition {
    fn info(&self) -> &Info {
        &self.info
    }

    fn create_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        let (Self { whole, api, context, .. }, mut stream) = (&*self, ptr::null_mut());
        let _bound = whole.bind();
        // SAFETY: the context is live, and the pointer is to a local.
        unsafe {
            green!(
                whole,
                api,
                cuGreenCtxStreamCreate(&raw mut stream, context.0, CU_STREAM_NON_BLOCKING, 0)
            )?
        };
        Ok(Box::new(CudaStream::owning(Arc::clone(whole), stream)))
    }

    fn create_redirectable_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Err(Error::invalid("device", "a partition", "a whole GPU"))
    }

    fn load(&self, ptx: Ptx, entry: &EntryInfo) -> Result<Symbol> {
        self.whole.load(ptx, entry)
    }

    fn prefer_shared_memory(&self, symbol: Symbol) -> Result<()> {
        self.whole.prefer_shared_memory(symbol)
    }

    fn resident_warps(&self, symbol: Symbol) -> Result<u32> {
        self.whole.resident_warps(symbol)
    }

    fn can_reach(&self, peer: &dyn Gpu) -> Result<bool> {
        self.whole.can_reach(peer)
    }

    fn reach(&self, peer: &dyn Gpu) -> bool {
        self.whole.reach(peer)
    }

    fn reaches_over_pcie(&self, uuid: [u8; 16]) -> bool {
        self.whole.reaches_over_pcie(uuid)
    }

    fn locate(&self, address: u64) -> Option<usize> {
        self.whole.locate(address)
    }
}
