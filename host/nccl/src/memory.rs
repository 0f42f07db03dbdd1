//! NCCL's allocator, and the registration that rankfold's kernels have no use for.

use std::collections::BTreeMap;
use std::sync::Mutex;

use rankfold::c_interface::Memory;

use crate::communicator::Handle;
use crate::result::{Code, Failure, Out, run};
use crate::{lock, platform};

static ALLOCATED: Mutex<BTreeMap<u64, Memory>> = Mutex::new(BTreeMap::new());

export! {
    fn ncclMemAlloc(address: Out<u64>, bytes: usize) -> Code {
        run("ncclMemAlloc", || {
            address.write("ptr", 0)?;
            if bytes > 0 {
                let memory = Memory::new(&platform::device(platform::current_ordinal()?)?, bytes)?;
                address.write("ptr", memory.address())?;
                lock(&ALLOCATED).insert(memory.address(), memory);
            }
            Ok(())
        })
    }

    fn ncclMemFree(address: u64) -> Code {
        run("ncclMemFree", || {
            let removed = lock(&ALLOCATED).remove(&address);
            if removed.is_none() && address != 0 {
                return Err(Failure::argument("ptr", format_args!("{address:#x}"), "from ncclMemAlloc, and not yet freed"));
            }
            Ok(())
        })
    }

    // Registering is only a hint, and every call takes any buffer. The handle is the buffer's address.
    fn ncclCommRegister(comm: Handle, address: u64, _bytes: usize, handle: Out<u64>) -> Code {
        run("ncclCommRegister", || comm.get().and_then(|_| handle.write("handle", address)))
    }

    fn ncclCommDeregister(comm: Handle, _handle: u64) -> Code {
        run("ncclCommDeregister", || comm.get().map(drop))
    }
}
