//! rankfold behind NCCL's C interface. `include/nccl.h` declares it, and `docs/libnccl.md` says what differs.
//!
//! Every function has the duties that NCCL's has: a pointer that is not null points to what its type says,
//! and a buffer and a stream are valid for the work that is enqueued on them. Handles are only looked up.
#![expect(clippy::too_many_arguments, reason = "NCCL's own signatures")]

/// Exports functions under NCCL's names, and under those of its profiling interface.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($parameter: $type),*) $(-> $result)? {
                shared($($parameter),*)
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled($($parameter: $type),*) $(-> $result)? {
                shared($($parameter),*)
            }

            // Only the two above call it, so it may rest on their callers' duties.
            fn shared($($parameter: $type),*) $(-> $result)? $body
        };
    )*};
}

mod calls;
mod communicator;
mod group;
mod lifetime;
mod memory;
#[cfg_attr(feature = "cuda", path = "platform/cuda.rs")]
#[cfg_attr(not(feature = "cuda"), path = "platform/emulated.rs")]
mod platform;
mod result;
mod settings;
mod unsupported;

use std::ffi::{c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

use result::{Code, Out, run};

/// Callers choose their calls by it: 2.28.9.
const NCCL_VERSION: c_int = 22_809;

export! {
    fn ncclGetVersion(version: Out<c_int>) -> Code {
        run("ncclGetVersion", || version.write("version", NCCL_VERSION))
    }
}

/// rankfold's release. That it exists tells this library from NVIDIA's.
#[unsafe(export_name = "rankfoldVersion")]
extern "C" fn version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Locks a mutex whose contents stay consistent even if a holder panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
