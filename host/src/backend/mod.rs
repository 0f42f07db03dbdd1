//! What the runtime needs from CUDA or from the emulator.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod emulated;
pub(crate) mod emulated_multicast;
pub(crate) mod emulated_network;
mod emulated_order;
mod link;
mod memory_file;
pub(crate) mod network;
pub(crate) mod ptx;
mod shape;

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub(crate) use rankfold_emulator::Sharing;
use rankfold_kernels::{EntryInfo, Thread};

pub use link::Link;
pub use ptx::Ptx;
pub use shape::Shape;

use crate::Result;

/// Something that enqueued work uses, held only so that it is not dropped.
pub(crate) type KeepAlive = Arc<dyn Any + Send + Sync>;

/// Whether [`free_spare_host_memory`] has anything to do.
#[inline]
pub(crate) fn has_spare_host_memory() -> bool {
    #[cfg(feature = "cuda")]
    return cuda::pinned::has_spare();
    #[cfg(not(feature = "cuda"))]
    false
}

/// Frees each [`HostMemory`] that has been dropped. It waits for every kernel on every GPU.
pub(crate) fn free_spare_host_memory() {
    #[cfg(feature = "cuda")]
    cuda::pinned::free_spare();
}

/// The fixed facts about a GPU.
pub(crate) struct Info {
    /// For messages.
    pub name: String,
    /// 0 for CUDA, and different for each emulator.
    pub machine: usize,
    pub ordinal: usize,
    /// The same in every process.
    pub uuid: [u8; 16],
    /// Which of how many, if it has only some of that GPU's multiprocessors.
    pub partition: Option<(usize, usize)>,
    /// Whether it says that it can join a multicast object.
    pub has_multicast: bool,
    pub resources: Resources,
    /// The streams that are sure to run side by side.
    pub hardware_queues: usize,
}

/// A GPU's multiprocessors, and what each of them holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resources {
    pub multiprocessors: u32,
    /// The fewest blocks that can leave no multiprocessor empty. On a real GPU, one for each.
    pub blocks_to_cover: u32,
    pub blocks: u32,
    pub shared_bytes: u32,
    /// Whether it runs sm_90 PTX, which also has the multicast store.
    pub has_clusters: bool,
}

/// A loaded kernel.
#[derive(Clone, Copy)]
pub(crate) struct Symbol(
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the emulator loads nothing"))]
    pub usize,
);

/// A kernel with its arguments, in both of the forms that the back ends need.
pub(crate) trait KernelCall {
    fn name(&self) -> &'static str;
    #[cfg(feature = "cuda")]
    fn for_driver(&self) -> (Symbol, *const std::ffi::c_void);
    /// # Safety
    /// Running the result has the duties of [`Stream::launch`].
    unsafe fn for_emulator(&self) -> Arc<dyn Fn(Thread<'_>) + Send + Sync>;
}

pub(crate) trait Gpu: Any + Send + Sync {
    fn info(&self) -> &Info;
    fn create_stream(self: Arc<Self>) -> Result<Box<dyn Stream>>;
    /// One that counts as lent, and can be [redirected](Stream::redirect).
    #[cfg_attr(
        not(feature = "c-interface"),
        expect(dead_code, reason = "only the C interface needs it")
    )]
    fn create_redirectable_stream(self: Arc<Self>) -> Result<Box<dyn Stream>>;
    fn load(&self, ptx: Ptx, entry: &EntryInfo) -> Result<Symbol>;
    /// The kernel's warps that one multiprocessor has registers for.
    fn resident_warps(&self, symbol: Symbol) -> Result<u32>;
    /// Has the kernel give a multiprocessor that it finds empty the most shared memory, and the least L1 cache.
    fn prefer_shared_memory(&self, _: Symbol) -> Result<()> {
        Ok(())
    }
    /// Whether this GPU could use the memory of another GPU of its machine.
    fn can_reach(&self, peer: &dyn Gpu) -> Result<bool>;
    /// Lets it do so from now on. That can fail all the same: without NVSwitch, a GPU has at most
    /// eight peers, in all processes together.
    fn reach(&self, peer: &dyn Gpu) -> bool;
    /// Whether the GPU with that UUID is another one, and is not known to be on NVLink.
    fn reaches_over_pcie(&self, uuid: [u8; 16]) -> bool;
    /// The ordinal of the GPU that holds an address.
    fn locate(&self, address: u64) -> Option<usize>;
}

pub(crate) trait Stream: Any + Send + Sync {
    /// Allocates in stream order, if there is room. `bytes` is not 0.
    fn allocate(&self, bytes: usize, sharing: Sharing) -> Result<Option<u64>>;
    /// Frees in stream order, without waiting.
    ///
    /// # Safety
    /// `address` came from `allocate`, and only work already on this stream still uses it.
    unsafe fn free(&self, address: u64);
    /// As `free`, without touching a lent stream.
    ///
    /// # Safety
    /// `address` came from `allocate`, and all work on it has ended, that allocation included.
    unsafe fn free_unused(&self, address: u64) {
        // SAFETY: the caller's duties include those of `free`.
        unsafe { self.free(address) }
    }
    /// Four words of host memory that kernels can reach. They hold 0.
    fn host_words(&self) -> Result<Box<dyn HostWords>>;
    /// Host memory that the kernels of every GPU can reach, aligned to 256 bytes.
    fn host_memory(&self, bytes: usize) -> Result<Box<dyn HostMemory>>;
    /// Makes memory for a link that any process can import. It lives while a descriptor or an
    /// import does.
    fn export(&self, link: Link, bytes: usize) -> Result<(OwnedFd, Creation)>;
    /// Lets this stream's kernels use what a rank exported with the same link and size.
    fn import(&self, link: Link, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Imported>>;
    /// What the size of a multicast object for that many GPUs must be a multiple of.
    fn multicast_granularity(&self, gpus: usize, bytes: usize) -> Result<usize>;
    /// Makes one, which lives like exported memory.
    fn create_multicast(&self, gpus: usize, bytes: usize) -> Result<(OwnedFd, Creation)>;
    /// Adds this stream's GPU to one that was made with the same numbers.
    fn join_multicast(
        &self,
        file: BorrowedFd<'_>,
        gpus: usize,
        bytes: usize,
    ) -> Result<Box<dyn Multicast>>;

    /// Sets every byte, before any later work on this stream.
    ///
    /// # Safety
    /// The range is live, no pending work uses it, and the stream is not being captured.
    unsafe fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()>;
    /// Copies to the device, and waits.
    ///
    /// # Safety
    /// As for `fill`.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    /// Copies from the device, and waits.
    ///
    /// # Safety
    /// As for `fill`.
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// # Safety
    /// The call was loaded on this stream's GPU, and meets its kernel's conditions until it ends.
    unsafe fn launch(&self, call: &dyn KernelCall, shape: Shape) -> Result<()>;
    /// Holds back later work until that enqueued on `leader` so far has ended. `leader` is on the
    /// same GPU. If it is being captured, this stream is part of that capture from here to its end,
    /// before which `leader` must follow this one. Otherwise this one must not be being captured.
    fn follow(&self, leader: &dyn Stream) -> Result<()>;
    /// Must not be called during a capture.
    fn synchronize(&self) -> Result<()>;
    /// Never waits, and is false when unsure. Must not be called during a capture.
    fn is_idle(&self) -> bool;

    /// Whether it is the caller's, who waits for it and captures it without our knowledge.
    fn is_lent(&self) -> bool;
    /// Sends its work to the stream with that handle from now on, or else to its own again.
    ///
    /// # Safety
    /// It was made to be redirected. Until the next call of this, `handle` is a stream of its GPU, and no
    /// other thread uses this one.
    #[cfg_attr(
        not(any(test, feature = "cudarc", feature = "c-interface")),
        expect(dead_code, reason = "only the layers with NCCL's groups need it")
    )]
    unsafe fn redirect(&self, handle: Option<usize>);
    /// What redirects another stream to it.
    #[cfg_attr(
        not(feature = "c-interface"),
        expect(dead_code, reason = "only the C interface needs it")
    )]
    fn raw_handle(&self) -> usize;
    /// What orders one rank's calls, if the stream is lent.
    fn call_order(&self) -> Result<Option<Box<dyn CallOrder>>>;
    /// Whether it is another stream on each thread, which no other thread can capture.
    fn is_per_thread(&self) -> bool {
        false
    }
    fn is_capturing(&self) -> bool;
    /// The driver's number for a capture that is under way and has not failed. Only a caller's own need one.
    fn capture_id(&self) -> Option<u64> {
        None
    }
    /// Whether the next launch of a capture follows a kernel that shows no sign of letting it start early.
    fn follows_ordinary_kernel(&self) -> bool {
        false
    }
    /// If the caller is capturing the stream, has that graph hold what `kept` gives.
    fn keep_in_capture(&self, _kept: &mut dyn FnMut() -> KeepAlive) -> Result<()> {
        Ok(())
    }
    fn begin_capture(&self) -> Result<()>;
    fn end_capture(&self) -> Result<Box<dyn Recording>>;
}

/// Keeps one rank's calls in the order of issue, on any streams of its GPU and wherever the caller
/// launches their graphs.
pub(crate) trait CallOrder: Send + Sync {
    /// Puts the stream's next work behind the earlier calls, the latest of which was on another stream
    /// if it `has_moved`. A graph that is being captured holds on to `group` until it is destroyed.
    fn begin(
        &self,
        stream: &dyn Stream,
        has_moved: bool,
        group: &dyn Fn() -> KeepAlive,
    ) -> Result<()>;
    /// Makes the stream's work so far the latest call.
    fn end(&self, stream: &dyn Stream, group: &dyn Fn() -> KeepAlive) -> Result<()>;
    fn wait(&self) -> Result<()>;
    /// Never waits, and is false when unsure.
    fn is_idle(&self) -> bool;
    /// Whether the calls that have been enqueued in full have ended. It never waits, and fails if the
    /// context has.
    #[cfg(feature = "c-interface")]
    fn query(&self) -> Result<bool>;
    fn has_graphs(&self) -> bool;
}

/// Captured launches.
pub(crate) trait Recording: Send {
    /// Enqueues them on the stream that captured them.
    ///
    /// # Safety
    /// That stream is alive, and each launch meets its kernel's conditions again.
    unsafe fn replay(&self) -> Result<()>;
}

/// Its memory is reused when it is dropped, so it must outlive every kernel that uses it.
pub(crate) trait HostWords: Send + Sync {
    fn address(&self) -> u64;
    fn get(&self, index: usize) -> u32;
    fn set(&self, index: usize, value: u32);
    /// Sets the first two words or the last two, at once.
    fn set_pair(&mut self, pair: usize, value: u64);
}

/// It must outlive every kernel of this process that uses it.
pub(crate) trait Imported: Send + Sync {
    fn address(&self) -> u64;
}

/// The driver's handle from making what a descriptor stands for. Only multicast needs it kept.
pub(crate) type Creation = Box<dyn Any + Send + Sync>;

/// One GPU's part in a multicast object. It must outlive every kernel that uses it.
pub(crate) trait Multicast: Send + Sync {
    /// Binds the memory that this GPU exported. Every GPU must have joined.
    fn bind(&mut self, workspace: Creation) -> Result<()>;
    /// Gives the multicast address. Every GPU must have bound its memory, which this one has at
    /// `workspaces`.
    fn map(&mut self, workspaces: &[u64]) -> Result<u64>;
}

/// Like [`HostWords`], it must outlive every kernel that uses it.
pub(crate) trait HostMemory: Send + Sync {
    fn address(&self) -> u64;
    /// Sets the first `bytes`, at once.
    ///
    /// # Safety
    /// Nothing else is using the memory.
    unsafe fn fill(&self, bytes: usize, value: u8);
}
