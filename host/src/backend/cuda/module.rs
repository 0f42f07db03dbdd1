//! A PTX module that the driver has compiled and loaded. It is never unloaded.

use std::ffi::CString;
use std::ptr;

use super::bindings::{CU_JIT_SPLIT_COMPILE, CUDA_SUCCESS, CUmod_st};
use super::driver::{Driver, Handle, call};
use super::gpu::failed;
use crate::backend::Symbol;
use crate::{Error, Result};

pub(super) enum Module {
    Serial(cust::module::Module),
    /// Compiled on all cores, which `cust` has no option for.
    Parallel(Handle<CUmod_st>),
}

impl Module {
    /// Loads into the current context.
    pub fn load(driver: &Driver, text: &str) -> Result<Self> {
        // An option's value is a number in the place of a pointer, and 0 means all cores.
        let (mut option, mut all_cores) = (CU_JIT_SPLIT_COMPILE, ptr::null_mut());
        let source = CString::new(text).map_err(|_| Error::invalid("ptx", "binary", "text"))?;
        let mut module = ptr::null_mut();
        let is_loaded = driver.version >= 13_000
            // SAFETY: the text ends in a null, and there is one option with its value.
            && unsafe {
                driver.cuModuleLoadDataEx(&raw mut module, source.as_ptr().cast(), 1, &mut option, &mut all_cores)
            } == CUDA_SUCCESS;
        if is_loaded {
            return Ok(Self::Parallel(Handle(module)));
        }
        let module = cust::module::Module::from_ptx_cstr(&source, &[]);
        module.map(Self::Serial).map_err(failed("cuModuleLoadDataEx"))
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
