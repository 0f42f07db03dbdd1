//! A PTX module that the driver has compiled and loaded. It is never unloaded.

use std::ffi::{CStr, CString};
use std::ptr;

use super::bindings::{
    CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_SPLIT_COMPILE,
    CUDA_SUCCESS, CUmod_st,
};
use super::driver::{Driver, Handle, call};
use super::gpu::failed;
use crate::backend::Symbol;
use crate::{Error, Result};

const LOG_BYTES: usize = 2048;

pub(super) enum Module {
    Serial(cust::module::Module),
    /// Compiled on all cores, which `cust` has no option for.
    Parallel(Handle<CUmod_st>),
}

impl Module {
    /// Loads into the current context.
    pub fn load(driver: &Driver, text: &str) -> Result<Self> {
        let source = CString::new(text).map_err(|_| Error::invalid("ptx", "binary", "text"))?;
        if driver.version >= 13_000
            && let Ok(module) = Self::load_with_log(driver, &source, true)
        {
            return Ok(module);
        }
        // `cust` gives neither the compiler's log nor the driver's newer codes.
        let module = cust::module::Module::from_ptx_cstr(&source, &[]).map(Self::Serial);
        module.or_else(|_| Self::load_with_log(driver, &source, false))
    }

    fn load_with_log(driver: &Driver, source: &CStr, on_all_cores: bool) -> Result<Self> {
        let (mut module, mut log) = (ptr::null_mut(), [0u8; LOG_BYTES]);
        let mut options =
            [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_SPLIT_COMPILE];
        // A number stands in the place of a pointer, and 0 cores means all.
        let size = ptr::without_provenance_mut(LOG_BYTES - 1);
        let mut values = [log.as_mut_ptr().cast(), size, ptr::null_mut()];
        let (count, text) = (2 + u32::from(on_all_cores), source.as_ptr().cast());
        // SAFETY: the text ends in a null, each option has its value, and the log has that size.
        let code = unsafe {
            driver.cuModuleLoadDataEx(
                &raw mut module,
                text,
                count,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        if code == CUDA_SUCCESS {
            return Ok(Self::Parallel(Handle(module)));
        }
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Err(match driver.error("cuModuleLoadDataEx", code) {
            Error::Driver { call, cause } if !log.is_empty() => Error::Driver {
                call,
                cause: format!("{cause}: {}", log.trim().replace('\n', "; ")),
            },
            other => other,
        })
    }

    pub fn function(&self, driver: &Driver, name: &str) -> Result<Symbol> {
        match self {
            Self::Serial(module) => {
                let function = module.get_function(name).map_err(failed("cuModuleGetFunction"))?;
                Ok(Symbol(function.to_raw().expose_provenance()))
            }
            Self::Parallel(module) => {
                let (name, mut function) =
                    (CString::new(name).unwrap_or_default(), ptr::null_mut());
                // SAFETY: the module is loaded, and the name ends in a null.
                unsafe {
                    call!(driver, cuModuleGetFunction(&raw mut function, module.0, name.as_ptr()))?
                };
                Ok(Symbol(function.expose_provenance()))
            }
        }
    }
}
