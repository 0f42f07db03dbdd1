//! The emulator's multicast object. Where the driver would block for ever, because a step came before
//! all GPUs had taken the one before it, this gives an error.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rankfold_emulator::Machine;

use super::memory_file::{self, MappedFile};
use super::{Creation, Multicast};
use crate::{Error, Result};

/// The object is a file with the numbers of GPUs that were added, and that have bound memory.
const FILE_BYTES: usize = 16;

/// What one emulated GPU knows of multicast.
#[derive(Clone)]
pub(crate) struct Switch {
    pub machine: Arc<Machine>,
    /// The driver call that fails on this GPU.
    pub failing_call: Option<&'static str>,
}

struct Member {
    switch: Switch,
    counts: MappedFile,
    gpus: u64,
}

impl Switch {
    pub fn create(&self) -> Result<OwnedFd> {
        self.call("cuMulticastCreate")?;
        memory_file::create(FILE_BYTES)
    }

    pub fn join(&self, file: BorrowedFd<'_>, gpus: usize) -> Result<Box<dyn Multicast>> {
        self.call("cuMulticastAddDevice")?;
        let member = Member {
            switch: self.clone(),
            counts: MappedFile::new(file, FILE_BYTES)?,
            gpus: gpus as u64,
        };
        member.count(0).fetch_add(1, SeqCst);
        Ok(Box::new(member))
    }

    fn call(&self, call: &'static str) -> Result<()> {
        match self.failing_call == Some(call) {
            true => Err(Error::Driver { call, cause: "the emulator was told to fail".into() }),
            false => Ok(()),
        }
    }
}

impl Member {
    fn count(&self, index: usize) -> &AtomicU64 {
        &self.counts.as_ref()[index]
    }

    fn call_after(&self, index: usize, call: &'static str) -> Result<()> {
        if self.count(index).load(SeqCst) < self.gpus {
            return Err(Error::Driver { call, cause: "it came before every GPU was ready".into() });
        }
        self.switch.call(call)
    }
}

impl Multicast for Member {
    fn bind(&mut self, _: Creation) -> Result<()> {
        self.call_after(0, "cuMulticastBindMem")?;
        self.count(1).fetch_add(1, SeqCst);
        Ok(())
    }

    fn map(&mut self, workspaces: &[u64]) -> Result<u64> {
        self.call_after(1, "cuMemMap")?;
        Ok(self.switch.machine.map_multicast(workspaces.to_vec()))
    }
}
