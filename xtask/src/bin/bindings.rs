//! Generates the host's declarations of the CUDA driver from `cuda.h`. `cargo xtask bindings` runs
//! it, with the header and the file to write as its arguments.

use anyhow::{Context, Result};

/// The entry points that the host calls. All exist in the oldest driver that it accepts.
const FUNCTIONS: &str = "\
    cuInit cuGetErrorName cuGetErrorString \
    cuCtx(Get|Set)Current cuCtx(Get|Set)CacheConfig cuDeviceGetUuid_v2 cuDeviceCanAccessPeer \
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuFuncSetAttribute cuPointerGetAttribute \
    cuModuleLoadDataEx cuModuleGetFunction \
    cuMemGetInfo_v2 cuMemHost(Alloc|Register_v2|Unregister|GetDevicePointer_v2) cuMemFreeHost \
    cuMemGetAllocationGranularity cuMem(Create|Release|Map|Unmap|SetAccess) \
    cuMem(ExportTo|ImportFrom)ShareableHandle cuMemAddress(Reserve|Free) \
    cuMemPool(Create|SetAttribute|GetAttribute|SetAccess) cuMemAllocFromPoolAsync cuMemFreeAsync \
    cuMemsetD8Async cuMemcpyAsync cuMemcpy(HtoD|DtoH)Async_v2 cuLaunchKernel(Ex)? \
    cuStream(Create|Destroy_v2|GetCtx|Query|Synchronize|WaitEvent) \
    cuStream(IsCapturing|BeginCapture_v2|EndCapture|GetCaptureInfo_v2) cuThreadExchangeStreamCaptureMode \
    cuGraph(InstantiateWithFlags|Upload|Launch|Destroy|ExecDestroy) \
    cuGraph(AddEventRecordNode|(Add|Remove)Dependencies|RetainUserObject) \
    cuUserObject(Create|Release) \
    cuEvent(Create|Record|Query|Synchronize|ElapsedTime|Destroy_v2)";

/// The flags that those take as plain integers.
const FLAG_TYPES: &str = "CU(event|event_wait|stream|userObject|userObjectRetain)_flags";
const FLAG_MACROS: &str = "CU_MEMHOST(ALLOC|REGISTER)_(PORTABLE|DEVICEMAP)";

const PREAMBLE: &str = "\
//! The CUDA driver's declarations. Generated from `cuda.h` by `cargo xtask bindings`.
#![allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, reason = \"generated\")]
";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (header, output) =
        arguments.next().zip(arguments.next()).context("two paths are needed")?;
    // libclang comes without `stddef.h`, and the linker's C compiler has one.
    let built_in =
        std::process::Command::new("cc").arg("-print-file-name=include").output()?.stdout;
    let builder = bindgen::builder()
        .clang_args(["-isystem", str::from_utf8(&built_in)?.trim()])
        .header(header)
        // Declares every version of an entry point under its own name, and not just the newest.
        .clang_arg("-D__CUDA_API_VERSION_INTERNAL")
        .allowlist_type(FLAG_TYPES)
        .allowlist_var(FLAG_MACROS)
        .dynamic_library_name("EntryPoints")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_debug(false)
        .derive_default(true)
        .layout_tests(false)
        .disable_header_comment();
    let builder = FUNCTIONS.split_whitespace().fold(builder, bindgen::Builder::allowlist_function);
    Ok(std::fs::write(output, format!("{PREAMBLE}{}", builder.generate()?))?)
}
