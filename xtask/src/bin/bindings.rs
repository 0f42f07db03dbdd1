//! Generates the host's declarations of the CUDA driver from `cuda.h`. `cargo xtask bindings` runs
//! it, with the header and the file to write as its arguments.

use anyhow::{Context, Result};

/// The entry points that the host calls. All exist in the oldest driver that it accepts.
const FUNCTIONS: &str = "\
    cuInit cuGetErrorName cuGetErrorString \
    cuCtx(Get|Set)Current cuCtxGetStreamPriorityRange \
    cuDevice(GetUuid_v2|GetAttribute|GetP2PAttribute|CanAccessPeer) \
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuPointerGetAttribute \
    cuModuleLoadDataEx cuModuleGetFunction cuFuncSetAttribute \
    cuMemGetInfo_v2 cuMemHost(Alloc|Register_v2|Unregister|GetDevicePointer_v2) cuMemFreeHost \
    cuMemGetAllocationGranularity cuMem(Create|Release|Map|Unmap|SetAccess) \
    cuMem(ExportTo|ImportFrom)ShareableHandle cuMemAddress(Reserve|Free) \
    cuMulticast(GetGranularity|Create|AddDevice|BindMem|Unbind) \
    cuMemPool(Create|SetAttribute|GetAttribute|SetAccess) cuMemAllocFromPoolAsync cuMemFreeAsync \
    cuMemsetD8Async cuMemcpyAsync cuMemcpy(HtoD|DtoH)Async_v2 cuLaunchKernel(Ex)? \
    cuStream(Create|Destroy_v2|GetCtx|Query|Synchronize|WaitEvent) \
    cuStream(IsCapturing|BeginCapture_v2|EndCapture|GetCaptureInfo_v2|UpdateCaptureDependencies) \
    cuThreadExchangeStreamCaptureMode \
    cuGraph(InstantiateWithFlags|Upload|Launch|Destroy|ExecDestroy) \
    cuGraph(AddEventRecordNode|(Add|Remove)Dependencies|RetainUserObject) \
    cuGraph(NodeGetType|KernelNodeGetAttribute) \
    cuUserObject(Create|Release) \
    cuEvent(Create|Record|Query|Synchronize|ElapsedTime|Destroy_v2)";

/// Those of green contexts, which need CUDA 12.5 and are looked up only when they are used.
const GREEN_FUNCTIONS: &str = "\
    cuDeviceGetDevResource cuDevSmResourceSplitByCount cuDevResourceGenerateDesc \
    cuGreenCtx(Create|StreamCreate)";
const GREEN_TYPES: &str = "CUdevResource(Type|Desc)?|CUgreenCtx|CUgreenCtxCreate_flags";

/// The same for a graph's edges, which need CUDA 12.3.
const EDGE_FUNCTIONS: &str = "cuGraphNodeGetDependencies_v2";
const EDGE_TYPES: &str = "CUgraph(EdgeData|DependencyType)";

/// The flags that those take as plain integers.
const FLAG_TYPES: &str =
    "CU(event|event_wait|stream|userObject|userObjectRetain|graphInstantiate)_flags";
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
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .generate_comments(false)
        .derive_debug(false)
        .derive_default(true)
        .layout_tests(false)
        .disable_header_comment();
    let with = |functions: &str, name: &str| {
        let named = builder.clone().dynamic_library_name(name);
        functions.split_whitespace().fold(named, bindgen::Builder::allowlist_function)
    };
    let all = with(FUNCTIONS, "EntryPoints").allowlist_type(FLAG_TYPES).allowlist_type(GREEN_TYPES);
    let green = with(GREEN_FUNCTIONS, "GreenEntryPoints").allowlist_recursively(false);
    let edges = with(EDGE_FUNCTIONS, "EdgeEntryPoints").allowlist_recursively(false).generate()?;
    let all = all.allowlist_type(EDGE_TYPES).allowlist_var(FLAG_MACROS);
    let (all, green) = (all.generate()?, green.generate()?);
    Ok(std::fs::write(output, format!("{PREAMBLE}{all}{green}{edges}"))?)
}
