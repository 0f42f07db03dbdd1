//! A multicast object of an NVSwitch. None of this has run on hardware.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::bindings::{
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as POSIX_DESCRIPTOR,
    CU_MULTICAST_GRANULARITY_MINIMUM as MINIMUM, CUmulticastObjectProp,
};
use super::driver::call;
use super::exported::{DeviceRange, Memory};
use super::gpu::CudaGpu;
use crate::backend::{Creation, Imported, Multicast};
use crate::{Error, Result};

/// Its fields end in the order that the driver asks for, after the unbinding.
struct Member {
    range: Option<DeviceRange>,
    /// The workspace, once it is bound.
    bound: Option<Memory>,
    object: Memory,
    bytes: usize,
    granularity: usize,
}

pub(super) fn granularity(gpu: &CudaGpu, gpus: usize, bytes: usize) -> Result<usize> {
    let (mut granularity, properties, _bound) = (1, properties(gpus, bytes), gpu.bind());
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(gpu.driver, cuMulticastGetGranularity(&raw mut granularity, &properties, MINIMUM))
    }
    .map_err(explain)?;
    Ok(granularity)
}

pub(super) fn create(gpu: &Arc<CudaGpu>, gpus: usize, bytes: usize) -> Result<(OwnedFd, Creation)> {
    let (mut handle, properties, _bound) = (0, properties(gpus, bytes), gpu.bind());
    // SAFETY: the pointers are to locals.
    unsafe { call!(gpu.driver, cuMulticastCreate(&raw mut handle, &properties)) }
        .map_err(explain)?;
    Memory { gpu: Arc::clone(gpu), handle }.export()
}

pub(super) fn join(
    gpu: &Arc<CudaGpu>,
    file: BorrowedFd<'_>,
    gpus: usize,
    bytes: usize,
) -> Result<Box<dyn Multicast>> {
    let _bound = gpu.bind();
    let (object, granularity) = (Memory::import(gpu, file)?, granularity(gpu, gpus, bytes)?);
    // SAFETY: the handle is live.
    unsafe { call!(gpu.driver, cuMulticastAddDevice(object.handle, gpu.id())) }.map_err(explain)?;
    Ok(Box::new(Member { range: None, bound: None, object, bytes, granularity }))
}

impl Multicast for Member {
    fn bind(&mut self, workspace: Creation) -> Result<()> {
        let Memory { gpu, handle } = &self.object;
        let _bound = gpu.bind();
        let memory = *workspace.downcast::<Memory>().expect("it was exported for the peer link");
        // SAFETY: both handles are live, and the driver checks the size.
        unsafe {
            call!(gpu.driver, cuMulticastBindMem(*handle, 0, memory.handle, 0, self.bytes, 0))
        }
        .map_err(explain)?;
        self.bound = Some(memory);
        Ok(())
    }

    fn map(&mut self, _: &[u64]) -> Result<u64> {
        let _bound = self.object.gpu.bind();
        Ok(self.range.insert(self.object.map(self.bytes, self.granularity)?).address())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let Memory { gpu, handle } = &self.object;
        if self.bound.is_some() {
            // SAFETY: we bound this range, and no kernel of ours uses it any more.
            gpu.beside_any_capture(|| unsafe {
                gpu.driver.cuMulticastUnbind(*handle, gpu.id(), 0, self.bytes)
            });
        }
    }
}

fn properties(gpus: usize, bytes: usize) -> CUmulticastObjectProp {
    let (devices, handle_types) = (gpus as u32, POSIX_DESCRIPTOR.into());
    CUmulticastObjectProp { numDevices: devices, size: bytes, handleTypes: handle_types, flags: 0 }
}

/// The driver's codes have meanings of their own here.
fn explain(error: Error) -> Error {
    let text = error.to_string();
    let meaning = match error {
        Error::OutOfMemory { .. } => "the switch's multicast slots are used up",
        _ if text.contains("CUDA_ERROR_ILLEGAL_STATE") => "no Fabric Manager is running",
        _ if text.contains("CUDA_ERROR_SYSTEM_NOT_READY") => "the fabric is not ready",
        _ if text.contains("CUDA_ERROR_INVALID_VALUE") => "the Fabric Manager may have restarted",
        other => return other,
    };
    Error::NoMulticast { reason: format!("{meaning}: {text}") }
}
