//! cuBLAS, loaded at run time, for the GEMMs around a collective.

use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use rankfold::internal::multiprocessors;
use rankfold::internal::timing::with_stream;
use rankfold::{Buffer, Queue, bf16};

/// What NVIDIA advises for Hopper. With its own, cuBLAS would allocate during a capture.
const WORKSPACE_BYTES: usize = 32 << 20;

type Handle = *mut c_void;

/// `cublasGemmEx`.
type Gemm = unsafe extern "C" fn(
    Handle,
    i32,
    i32,
    i32,
    i32,
    i32,
    *const f32,
    u64,
    i32,
    i32,
    u64,
    i32,
    i32,
    *const f32,
    u64,
    i32,
    i32,
    i32,
    i32,
) -> i32;

/// A handle on one queue. Like the library, it is never given back.
pub(super) struct Blas {
    queue: Queue,
    handle: Handle,
    gemm: Gemm,
    _workspace: Buffer<u8>,
}

pub(super) fn load() -> Result<&'static Library> {
    // SAFETY: cuBLAS's initialisers have no conditions.
    let found = ["libcublas.so.13", "libcublas.so.12"]
        .into_iter()
        .find_map(|name| unsafe { Library::new(name) }.ok());
    Ok(Box::leak(Box::new(found.context("cuBLAS 12 or 13 is not on the loader's path")?)))
}

impl Blas {
    pub fn new(library: &'static Library, queue: &Queue) -> Result<Self> {
        let (workspace, mut handle) = (queue.zeros::<u8>(WORKSPACE_BYTES)?, ptr::null_mut());
        // SAFETY: each signature is the one in `cublas_api.h`, and the workspace lives with the
        // handle.
        unsafe {
            let create =
                library.get::<unsafe extern "C" fn(*mut Handle) -> i32>("cublasCreate_v2")?;
            let set_stream = library
                .get::<unsafe extern "C" fn(Handle, *mut c_void) -> i32>("cublasSetStream_v2")?;
            let set_workspace = library
                .get::<unsafe extern "C" fn(Handle, u64, usize) -> i32>("cublasSetWorkspace_v2")?;
            let set_size = library
                .get::<unsafe extern "C" fn(Handle, u32) -> i32>("cublasSetSmCountTarget")?;
            let codes = with_stream(queue, |stream| {
                [
                    create(&raw mut handle),
                    set_stream(handle, stream),
                    set_workspace(handle, workspace.address(), WORKSPACE_BYTES),
                    // It would take a partition for the whole GPU.
                    set_size(handle, multiprocessors(queue.device())),
                ]
            })?;
            ensure!(codes == [0; 4], "cuBLAS did not start: its calls gave {codes:?}");
            Ok(Self {
                queue: queue.clone(),
                handle,
                gemm: *library.get("cublasGemmEx")?,
                _workspace: workspace,
            })
        }
    }

    /// A linear layer: `output` is `input` times the transpose of `weight`, scaled to keep values
    /// near 1. All are row-major, and the input has `rows` of `inner` values.
    ///
    /// # Safety
    /// The buffers are on this queue, and are live whenever the GEMM runs.
    pub unsafe fn linear(
        &self,
        (input, weight, output): (&Buffer<bf16>, &Buffer<bf16>, &Buffer<bf16>),
        [rows, inner, columns]: [usize; 3],
    ) -> rankfold::Result<()> {
        /// `CUBLAS_OP_T`, `CUBLAS_OP_N`, `CUDA_R_16BF`, `CUBLAS_COMPUTE_32F`, `CUBLAS_GEMM_DEFAULT`.
        const CODES: [i32; 5] = [1, 0, 14, 68, -1];
        let [transposed, plain, dtype, compute, algorithm] = CODES;
        assert!(
            input.len() >= rows * inner
                && weight.len() >= columns * inner
                && output.len() >= rows * columns
        );
        let ([m, n, k], alpha) = ([columns, rows, inner].map(|size| size as i32), scale(inner));
        let [a, b, c] = [weight, input, output].map(Buffer::address);
        // SAFETY: the sizes fit the buffers, and the caller vouches for those.
        let code = with_stream(&self.queue, |_| unsafe {
            (self.gemm)(
                self.handle,
                transposed,
                plain,
                m,
                n,
                k,
                &alpha,
                a,
                dtype,
                k,
                b,
                dtype,
                k,
                &0.0,
                c,
                dtype,
                m,
                compute,
                algorithm,
            )
        })?;
        assert_eq!(code, 0, "cublasGemmEx failed");
        Ok(())
    }
}

/// What [`Blas::linear`] scales by.
pub(super) fn scale(inner: usize) -> f32 {
    (3.0 / inner as f32).sqrt()
}
