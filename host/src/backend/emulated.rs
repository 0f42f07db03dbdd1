//! The emulator as a back end.

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rankfold_emulator::{Command, Launch, Machine, QueueId};
use rankfold_kernels::EntryInfo;

use super::emulated_multicast::Switch;
use super::emulated_order::EmulatedOrder;
use super::memory_file::{self, MappedFile};
use super::{
    CallOrder, Creation, Gpu, HostMemory, HostWords, Imported, Info, KernelCall, Multicast,
    Recording, Sharing, Stream, Symbol,
};
use crate::{Error, Link, Ptx, Result, Shape, lock};

pub(crate) struct EmulatedGpu {
    pub machine: Arc<Machine>,
    pub info: Info,
    pub warps_each: u32,
    pub has_peer_access: bool,
    pub is_pcie: bool,
    pub switch: Switch,
}

impl EmulatedGpu {
    fn stream(&self, can_be_redirected: bool) -> EmulatedStream {
        let id = self.machine.create_queue(self.info.ordinal);
        EmulatedStream {
            queue: Port { machine: Arc::clone(&self.machine), id },
            current: can_be_redirected.then(|| id.into()),
            gpu: self.info.ordinal,
            has_peer_access: self.has_peer_access,
            switch: self.switch.clone(),
            capture: Mutex::default(),
        }
    }
}

impl Gpu for EmulatedGpu {
    fn info(&self) -> &Info {
        &self.info
    }

    fn create_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.stream(false)))
    }

    fn create_redirectable_stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.stream(true)))
    }

    fn load(&self, _: Ptx, _: &EntryInfo) -> Result<Symbol> {
        Ok(Symbol(0))
    }

    fn resident_warps(&self, _: Symbol) -> Result<u32> {
        Ok(self.warps_each)
    }

    fn can_reach(&self, _: &dyn Gpu) -> Result<bool> {
        Ok(self.has_peer_access)
    }

    fn reach(&self, peer: &dyn Gpu) -> bool {
        self.machine.enable_peer_access(self.info.ordinal, peer.info().ordinal)
    }

    fn reaches_over_pcie(&self, uuid: [u8; 16]) -> bool {
        self.is_pcie && uuid != self.info.uuid
    }

    fn locate(&self, address: u64) -> Option<usize> {
        self.machine.gpu_of(address)
    }
}

/// One queue of a machine.
#[derive(Clone)]
struct Port {
    machine: Arc<Machine>,
    id: QueueId,
}

pub(super) struct EmulatedStream {
    queue: Port,
    /// Present if it can be redirected: where its work goes now.
    current: Option<AtomicUsize>,
    gpu: usize,
    has_peer_access: bool,
    switch: Switch,
    capture: Mutex<Capture>,
}

/// The launches of all streams that take part, in the order of the calls. `None` once it has ended.
type Capture = Arc<Mutex<Option<Vec<Command>>>>;

impl EmulatedStream {
    pub fn current(&self) -> QueueId {
        self.current.as_ref().map_or(self.queue.id, |current| current.load(Relaxed))
    }

    fn capture(&self) -> Capture {
        Arc::clone(&lock(&self.capture))
    }

    fn on_host(&self, bytes: usize) -> Result<OnHost> {
        let address = self.allocate(bytes, Sharing::Host)?.ok_or_else(|| Error::OutOfMemory {
            device: "the emulator".into(),
            request: format!("{bytes} bytes"),
        })?;
        Ok(OnHost { queue: self.queue.clone(), address })
    }
}

// The emulator checks every access, so none of these is unsafe here.
impl Stream for EmulatedStream {
    fn allocate(&self, bytes: usize, sharing: Sharing) -> Result<Option<u64>> {
        Ok(self.queue.machine.allocate(self.queue.id, bytes as u64, sharing))
    }

    unsafe fn free(&self, address: u64) {
        self.queue.machine.enqueue(self.current(), [Command::Free(address)]);
    }

    fn host_words(&self) -> Result<Box<dyn HostWords>> {
        let words = self.on_host(16)?;
        words.access(16, |bytes| bytes.fill(0));
        Ok(Box::new(words))
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn HostMemory>> {
        Ok(Box::new(self.on_host(bytes)?))
    }

    fn export(&self, _: Link, bytes: usize) -> Result<(OwnedFd, Creation)> {
        Ok((memory_file::create(bytes)?, Box::new(())))
    }

    fn import(&self, link: Link, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Imported>> {
        if link == Link::Peer && !self.has_peer_access {
            return Err(Error::NoPeerAccess {
                from: "an emulated GPU".into(),
                to: "another".into(),
            });
        }
        let address =
            self.queue.machine.import(self.queue.id, Box::new(MappedFile::new(file, bytes)?));
        Ok(Box::new(OnHost { queue: self.queue.clone(), address }))
    }

    fn multicast_granularity(&self, _: usize, _: usize) -> Result<usize> {
        Ok(64 << 10)
    }

    fn create_multicast(&self, _: usize, _: usize) -> Result<(OwnedFd, Creation)> {
        Ok((self.switch.create()?, Box::new(())))
    }

    fn join_multicast(
        &self,
        file: BorrowedFd<'_>,
        gpus: usize,
        _: usize,
    ) -> Result<Box<dyn Multicast>> {
        self.switch.join(file, gpus)
    }

    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        Ok(self.queue.machine.access(address, bytes, |memory| memory.fill(value))?)
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.queue.machine.access(address, bytes.len(), |to| to.copy_from_slice(bytes))?)
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        Ok(self.queue.machine.access(address, bytes.len(), |from| bytes.copy_from_slice(from))?)
    }

    unsafe fn launch(&self, call: &dyn KernelCall, shape: Shape) -> Result<()> {
        let Shape { grid, block, cluster, shared_bytes, dependent, .. } = shape;
        // SAFETY: our caller has the same duties.
        let (name, body) = (call.name(), unsafe { call.for_emulator() });
        let launch =
            Command::Launch(Launch { name, grid, block, cluster, shared_bytes, dependent, body });
        match &mut *lock(&self.capture()) {
            Some(captured) => captured.push(launch),
            None => self.queue.machine.enqueue(self.current(), [launch]),
        }
        Ok(())
    }

    fn follow(&self, leader: &dyn Stream) -> Result<()> {
        let leader: &Self = (leader as &dyn Any).downcast_ref().expect("it is on the same GPU");
        if leader.is_capturing() {
            *lock(&self.capture) = leader.capture();
        } else {
            let (machine, event) = (&self.queue.machine, Arc::default());
            machine.enqueue(leader.current(), [Command::Record(Arc::clone(&event))]);
            machine.enqueue(self.current(), [Command::Await(event)]);
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.queue.machine.synchronize(self.queue.id)?)
    }

    fn is_idle(&self) -> bool {
        self.queue.machine.is_idle(self.queue.id)
    }

    fn is_lent(&self) -> bool {
        self.current.is_some()
    }

    unsafe fn redirect(&self, handle: Option<usize>) {
        let current = self.current.as_ref().expect("it was made for that");
        current.store(handle.map_or(self.queue.id, |handle| handle - 1), Relaxed);
    }

    fn raw_handle(&self) -> usize {
        1 + self.queue.id
    }

    fn call_order(&self) -> Result<Option<Box<dyn CallOrder>>> {
        Ok(self.is_lent().then(|| Box::new(EmulatedOrder::new(&self.queue.machine, self.gpu)) as _))
    }

    fn is_capturing(&self) -> bool {
        lock(&self.capture()).is_some()
    }

    fn begin_capture(&self) -> Result<()> {
        *lock(&self.capture) = Arc::new(Mutex::new(Some(Vec::new())));
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Recording>> {
        let commands = lock(&self.capture()).take().unwrap_or_default();
        Ok(Box::new(Commands { queue: self.queue.clone(), commands }))
    }
}

struct Commands {
    queue: Port,
    commands: Vec<Command>,
}

impl Recording for Commands {
    unsafe fn replay(&self) -> Result<()> {
        self.queue.machine.enqueue(self.queue.id, self.commands.iter().cloned());
        Ok(())
    }
}

struct OnHost {
    queue: Port,
    address: u64,
}

impl OnHost {
    fn access<R>(&self, bytes: usize, action: impl FnOnce(&mut [u8]) -> R) -> R {
        self.queue.machine.access(self.address, bytes, action).expect("it lives until its drop")
    }
}

impl Imported for OnHost {
    fn address(&self) -> u64 {
        self.address
    }
}

impl HostMemory for OnHost {
    fn address(&self) -> u64 {
        self.address
    }

    unsafe fn fill(&self, bytes: usize, value: u8) {
        self.access(bytes, |memory| memory.fill(value));
    }
}

impl HostWords for OnHost {
    fn address(&self) -> u64 {
        self.address
    }

    fn get(&self, index: usize) -> u32 {
        self.access(16, |bytes| u32::from_le_bytes(bytes.as_chunks().0[index]))
    }

    fn set_pair(&mut self, pair: usize, value: u64) {
        self.access(16, |bytes| bytes.as_chunks_mut().0[pair] = value.to_le_bytes());
    }

    fn set(&self, index: usize, value: u32) {
        self.access(16, |bytes| bytes.as_chunks_mut().0[index] = value.to_le_bytes());
        self.queue.machine.wake(self.address);
    }
}

impl Drop for OnHost {
    fn drop(&mut self) {
        self.queue.machine.enqueue(self.queue.id, [Command::Free(self.address)]);
    }
}
