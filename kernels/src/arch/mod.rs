//! What lies between kernels and the machine: one method of [`Thread`] for each instruction.

#[cfg(not(target_arch = "nvptx64"))]
#[doc(hidden)]
pub mod emulated;
pub(crate) mod mbarrier;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod nvptx;

#[cfg(not(target_arch = "nvptx64"))]
pub(crate) use emulated as target;
#[cfg(target_arch = "nvptx64")]
pub(crate) use nvptx as target;

use crate::{Bits, Global, Pack, Shared};

pub(crate) const WARP_SIZE: u32 = 32;

/// One GPU thread. Grids and blocks are one-dimensional.
///
/// On the GPU each method is one instruction. On the CPU each method calls the
/// emulator, which reports faults at the caller's source line.
///
/// A function that calls a barrier, a shuffle or a vote must be `#[inline(always)]`.
#[derive(Clone, Copy)]
pub struct Thread<'a>(
    target::Core<'a>,
    /// The numbers of blocks and of clusters, if the grid is to end before the launch does.
    Option<(u32, u32)>,
);

/// How a global access takes part in the memory model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strength {
    /// An ordinary access, which must not race with a store.
    Weak,
    /// The same, for data that will not be used again soon, and so should leave the cache first.
    Streaming,
    /// Atomic word by word, at system scope, and unordered.
    Relaxed,
    /// As `Relaxed`, but a load acquires and a store releases.
    Ordered,
}

impl Thread<'_> {
    /// This thread's index in its block.
    #[inline(always)]
    pub fn index(self) -> u32 {
        self.0.index()
    }

    /// The number of threads in a block.
    #[inline(always)]
    pub fn block_size(self) -> u32 {
        self.0.block_size()
    }

    /// This block's index in the grid.
    #[inline(always)]
    pub fn block(self) -> u32 {
        self.0.block()
    }

    /// The number of blocks in the grid.
    #[inline(always)]
    pub fn grid_size(self) -> u32 {
        self.1.map_or(self.0.grid_size(), |(blocks, _)| blocks)
    }

    /// This thread as part of a grid that has only the launch's first `blocks`, in `clusters`.
    #[inline(always)]
    pub(crate) fn within(self, blocks: u32, clusters: u32) -> Self {
        Self(self.0, Some((blocks, clusters)))
    }

    /// The number of blocks in a cluster: 1 in a launch without clusters, and before sm_90.
    #[inline(always)]
    pub fn cluster_size(self) -> u32 {
        self.0.cluster_size()
    }

    /// This block's index in its cluster.
    #[inline(always)]
    pub fn block_in_cluster(self) -> u32 {
        self.0.block_in_cluster()
    }

    /// This cluster's index in the grid.
    #[inline(always)]
    pub fn cluster(self) -> u32 {
        self.0.cluster()
    }

    /// The number of clusters in the grid.
    #[inline(always)]
    pub fn cluster_count(self) -> u32 {
        self.1.map_or(self.0.cluster_count(), |(_, clusters)| clusters)
    }

    /// This thread's index in its warp.
    #[inline(always)]
    pub fn lane(self) -> u32 {
        self.0.lane()
    }

    /// This warp's index in its block.
    #[inline(always)]
    pub fn warp(self) -> u32 {
        self.index() / WARP_SIZE
    }

    /// Reads a word of an `array` in the kernel's arguments. Indexing that would copy all of them to
    /// local memory.
    ///
    /// # Safety
    /// The kernel is of a [family](crate::family), the array starts `offset_bytes` into its arguments,
    /// and `index` lies in it.
    #[inline(always)]
    pub(crate) unsafe fn argument(self, array: &[u64], offset_bytes: usize, index: u32) -> u64 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.argument(array, offset_bytes, index) }
    }

    /// Loads a value that no other thread is writing.
    ///
    /// # Safety
    /// `from` is live, mapped on this GPU and aligned to the size of `T`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn load<T: Bits>(self, from: Global<T>) -> T {
        // SAFETY: the caller's duties are the instruction's.
        T::from_pack(unsafe { self.0.load(from.address(), size_of::<T>(), Strength::Weak) })
    }

    /// Stores a value that no other thread is reading or writing.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store<T: Bits>(self, to: Global<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.store(to.address(), size_of::<T>(), Strength::Weak, value.into_pack()) }
    }

    /// [`load`](Self::load) for data that is read once, and so should leave the cache first.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn load_streaming<T: Bits>(self, from: Global<T>) -> T {
        // SAFETY: the caller's duties are the instruction's.
        T::from_pack(unsafe { self.0.load(from.address(), size_of::<T>(), Strength::Streaming) })
    }

    /// [`store`](Self::store) for data that should leave the cache first.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_streaming<T: Bits>(self, to: Global<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe {
            self.0.store(to.address(), size_of::<T>(), Strength::Streaming, value.into_pack())
        }
    }

    /// Loads a value that any GPU or the host may be writing. A pack may be seen in part, but each
    /// of its words is whole, and so is any smaller type.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn load_relaxed<T: Bits>(self, from: Global<T>) -> T {
        // SAFETY: the caller's duties are the instruction's.
        T::from_pack(unsafe { self.0.load(from.address(), size_of::<T>(), Strength::Relaxed) })
    }

    /// Stores a value that any GPU or the host may be reading. It can overtake earlier stores to
    /// other addresses, unless a [`fence`](Self::fence) lies between.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_relaxed<T: Bits>(self, to: Global<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.store(to.address(), size_of::<T>(), Strength::Relaxed, value.into_pack()) }
    }

    /// Loads a flag of up to 8 bytes. If it holds what a [`store_release`](Self::store_release) on
    /// any GPU put there, this thread's later accesses come after all that came before that store.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn load_acquire<T: Bits>(self, flag: Global<T>) -> T {
        // SAFETY: the caller's duties are the instruction's.
        T::from_pack(unsafe { self.0.load(flag.address(), size_of::<T>(), Strength::Ordered) })
    }

    /// Stores a flag, after this thread's earlier accesses and those that a barrier has ordered
    /// before them.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_release<T: Bits>(self, flag: Global<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe {
            self.0.store(flag.address(), size_of::<T>(), Strength::Ordered, value.into_pack())
        }
    }

    /// [`store_relaxed`](Self::store_relaxed) to the same place in all the memory behind a
    /// multicast address.
    ///
    /// # Safety
    /// `to` is a live, aligned multicast address, and the PTX is for sm_90 or newer.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_multicast(self, to: Global<Pack>, value: Pack) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.store_multicast(to.address(), value) }
    }

    /// Adds to a word, wrapping, and returns its old value. Relaxed, and atomic on this GPU only.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn fetch_add(self, word: Global<u32>, value: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.fetch_add(word.address(), value) }
    }

    /// [`fetch_add`](Self::fetch_add) with no result to wait for.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn add(self, word: Global<u32>, value: u32) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.add(word.address(), value) }
    }

    /// Sets bits of a word and returns its old value. Relaxed, and atomic on this GPU only.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn fetch_or(self, word: Global<u32>, value: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.fetch_or(word.address(), value) }
    }

    /// [`fetch_add`](Self::fetch_add) for the lesser of both.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn fetch_min(self, word: Global<u32>, value: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.fetch_min(word.address(), value) }
    }

    /// [`fetch_add`](Self::fetch_add) for the greater of both.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn fetch_max(self, word: Global<u32>, value: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.fetch_max(word.address(), value) }
    }

    /// [`fetch_add`](Self::fetch_add) for an `f32`. It takes subnormal operands and sums for zeros, and the bits of a
    /// sum depend on the order of the threads.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn fetch_add_f32(self, place: Global<f32>, value: f32) -> f32 {
        // SAFETY: the caller's duties are the instruction's.
        f32::from_bits(unsafe { self.0.fetch_add_f32(place.address(), value.to_bits()) })
    }

    /// Replaces a word by `new` if it is `expected`, and returns its old value. Relaxed, and atomic on this GPU only.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn compare_and_swap(self, word: Global<u32>, expected: u32, new: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.compare_and_swap(word.address(), expected, new) }
    }

    /// Loads from the block's shared memory.
    ///
    /// # Safety
    /// `from` lies in the launch's shared memory and is aligned to the size of `T`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn load_shared<T: Bits>(self, from: Shared<T>) -> T {
        // SAFETY: the caller's duties are the instruction's.
        T::from_pack(unsafe { self.0.load_shared(from.offset_bytes(), size_of::<T>()) })
    }

    /// Stores to the block's shared memory. Other threads may read it after a barrier.
    ///
    /// # Safety
    /// As for [`load_shared`](Self::load_shared).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_shared<T: Bits>(self, to: Shared<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.store_shared(to.offset_bytes(), size_of::<T>(), value.into_pack()) }
    }

    /// Adds 1 to a word of the block's shared memory, atomically.
    ///
    /// # Safety
    /// As for [`load_shared`](Self::load_shared).
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn increment_shared(self, word: Shared<u32>) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.increment_shared(word.offset_bytes()) }
    }

    /// Asks for some `packs` to be brought into the L2 cache, from sm_90 on. It is not an access.
    ///
    /// # Safety
    /// They are live, aligned, and mapped on this GPU.
    #[inline(always)]
    pub(crate) unsafe fn prefetch(self, start: Global<Pack>, packs: u32) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.prefetch(start.address(), packs * Pack::BYTES as u32) }
    }

    /// [`prefetch`](Self::prefetch) for one pack, on any GPU.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub(crate) unsafe fn prefetch_pack(self, place: Global<Pack>) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.prefetch_pack(place.address()) }
    }

    /// Stores to the shared memory of `block` in this cluster. Its threads may read the value after
    /// a [cluster barrier](Self::cluster_barrier).
    ///
    /// # Safety
    /// As for [`load_shared`](Self::load_shared). Unless `block` is this one, a cluster barrier has
    /// shown that it has started, and a later one keeps it from ending.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn store_cluster<T: Bits>(self, block: u32, to: Shared<T>, value: T) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.store_cluster(block, to.offset_bytes(), size_of::<T>(), value.into_pack()) }
    }

    /// Starts a copy into shared memory, which ends by [`wait_for_copies`](Self::wait_for_copies).
    ///
    /// # Safety
    /// As for [`load`](Self::load) and [`store_shared`](Self::store_shared). Nothing else touches
    /// `to` or writes to `from` until the copy has ended.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn copy_async(self, to: Shared<Pack>, from: Global<Pack>) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.copy_async(to.offset_bytes(), from.address()) }
    }

    /// [`copy_async`](Self::copy_async) through the L1 cache, for data that many blocks read.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    #[track_caller]
    pub(crate) unsafe fn copy_async_cached(self, to: Shared<Pack>, from: Global<Pack>) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.copy_async_cached(to.offset_bytes(), from.address()) }
    }

    /// Waits for this thread's asynchronous copies.
    #[inline(always)]
    pub fn wait_for_copies(self) {
        self.0.wait_for_copies();
    }

    /// Makes a group of this thread's asynchronous copies since the last group.
    #[inline(always)]
    pub(crate) fn end_copy_group(self) {
        self.0.end_copy_group();
    }

    /// Waits for all but this thread's `NEWEST` groups of copies.
    #[inline(always)]
    pub(crate) fn wait_for_older_copies<const NEWEST: u32>(self) {
        self.0.wait_for_older_copies::<NEWEST>();
    }

    /// Orders accesses that reach the same memory through a multicast and an ordinary address.
    #[inline(always)]
    pub fn fence_aliases(self) {
        self.0.fence_aliases();
    }

    /// A sequentially consistent fence at system scope.
    #[inline(always)]
    pub fn fence(self) {
        self.0.fence();
    }

    /// A fence at system scope that makes the next relaxed store a releasing one.
    #[inline(always)]
    pub(crate) fn fence_release(self) {
        self.0.fence_release();
    }

    /// Waits for the whole block, and orders its memory accesses.
    ///
    /// # Safety
    /// Every thread of the block reaches this same call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn barrier(self) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.barrier() }
    }

    /// Waits for the whole cluster, and orders its memory accesses.
    ///
    /// # Safety
    /// Every thread of the cluster reaches this same call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn cluster_barrier(self) {
        // SAFETY: the caller brings the whole cluster, and all take the same branch.
        unsafe {
            if self.cluster_size() == 1 { self.0.barrier() } else { self.0.cluster_barrier() }
        }
    }

    /// Returns the `value` of lane `source`, or an unspecified one if `source` is not in `lanes`.
    ///
    /// # Safety
    /// Exactly the lanes in the bit mask `lanes` make this call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn shuffle(self, lanes: u32, value: u32, source: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.shuffle(lanes, value, source) }
    }

    /// [`shuffle`](Self::shuffle) from the lane whose index differs from this one's in `flip`.
    ///
    /// # Safety
    /// As for [`shuffle`](Self::shuffle).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn shuffle_xor(self, lanes: u32, value: u32, flip: u32) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.shuffle_xor(lanes, value, flip) }
    }

    /// Waits for the whole warp, which then runs together again.
    ///
    /// # Safety
    /// All 32 lanes make this call. A mask of whichever lanes are active would be no substitute:
    /// with one, a kernel hung on an H100.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn warp_barrier(self) {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.warp_barrier() }
    }

    /// Whether `predicate` holds in any lane. Like the warp's barrier, it brings the lanes
    /// together.
    ///
    /// # Safety
    /// All 32 lanes make this call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn any(self, predicate: bool) -> bool {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.any(predicate) }
    }

    /// Whether `predicate` holds in every lane.
    ///
    /// # Safety
    /// All 32 lanes make this call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn all(self, predicate: bool) -> bool {
        // SAFETY: the caller's duties are the instruction's.
        !unsafe { self.0.any(!predicate) }
    }

    /// The lanes in which `predicate` holds, as a bit mask.
    ///
    /// # Safety
    /// All 32 lanes make this call.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn ballot(self, predicate: bool) -> u32 {
        // SAFETY: the caller's duties are the instruction's.
        unsafe { self.0.ballot(predicate) }
    }

    /// Ends the launch with an error, which every later wait in the CUDA context gives too.
    #[inline(always)]
    pub(crate) fn trap(self) {
        self.0.trap();
    }

    /// The GPU's wall clock. The emulator's runs only while no thread can.
    #[inline(always)]
    #[track_caller]
    pub fn clock_ns(self) -> u64 {
        self.0.clock_ns()
    }

    /// Says, in a polling loop, that there is nothing to do until a value that this thread loaded
    /// with [`load_relaxed`](Self::load_relaxed) changes or the clock reaches `until_ns`.
    ///
    /// The GPU goes straight on. The emulator stops running the thread until then.
    #[inline(always)]
    #[track_caller]
    pub fn idle(self, until_ns: u64) {
        self.0.idle(until_ns);
    }

    /// Waits until the queue's previous launch has ended and its stores are visible.
    ///
    /// A kernel launched with programmatic dependent launch may start early, and must call this
    /// before it touches global memory. In any other launch it does nothing.
    #[inline(always)]
    #[track_caller]
    pub fn wait_for_previous_launch(self) {
        self.0.wait_for_previous_launch();
    }

    /// Lets the queue's next launch start early, once every block has ended or has a thread that
    /// called this.
    #[inline(always)]
    pub fn admit_next_launch(self) {
        self.0.admit_next_launch();
    }
}
