//! The seam on the CPU: each instruction becomes a call to the emulator.

use core::panic::Location;

pub(crate) use core::convert::identity as opaque;
use half::{bf16, f16};
pub(crate) use libm::{fmaf as fma, sqrt as sqrt_f64, sqrtf as sqrt};

pub use super::Strength;
use super::Thread;
use crate::Pack;

/// The emulator runs a waiting thread only when something has changed, so every poll counts.
pub(crate) const POLLS_PER_CLOCK_READ: u32 = 1;

pub(crate) fn compute_now(_: u32, _: u64) {}

/// An emulated GPU may be of either generation.
pub(crate) const ALWAYS_HAS_CLUSTERS: bool = false;

pub const ALL_LANES: u32 = super::WARP_SIZE;

/// The line of kernel source that issued an instruction.
pub type Site = &'static Location<'static>;

/// Where a thread stands in its launch.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub index: u32,
    pub block_size: u32,
    pub block: u32,
    pub grid_size: u32,
    pub cluster_size: u32,
}

/// One emulated thread. [`Thread`] states what each instruction does. Values narrower than a pack
/// lie in its low bytes.
pub trait Processor {
    fn position(&self) -> Position;
    fn load(&self, address: u64, bytes: usize, strength: Strength, site: Site) -> Pack;
    fn store(&self, address: u64, bytes: usize, strength: Strength, value: Pack, site: Site);
    fn store_multicast(&self, address: u64, value: Pack, site: Site);
    fn update(&self, address: u64, change: &dyn Fn(u32) -> u32, site: Site) -> u32;
    fn load_shared(&self, offset: u32, bytes: usize, site: Site) -> Pack;
    /// `block` counts within the cluster.
    fn store_shared(&self, block: u32, offset: u32, bytes: usize, value: Pack, site: Site);
    fn increment_shared(&self, offset: u32, site: Site);
    fn mbarrier_init(&self, mbarrier: u32, site: Site);
    /// Counts bytes that are expected or, if negative, that have been stored.
    fn count(&self, block: u32, mbarrier: u32, bytes: i32, site: Site);
    fn mbarrier_wait(&self, mbarrier: u32, is_odd: bool, site: Site);
    fn copy_async(&self, offset: u32, address: u64, site: Site);
    fn end_copy_group(&self);
    /// Spares the `newest` groups, and any copies after them.
    fn wait_for_groups(&self, newest: u32);
    /// The half of a fence that makes earlier stores arrive.
    fn release(&self);
    /// The half that lets later loads see what has arrived.
    fn acquire(&self);
    fn barrier(&self, site: Site);
    fn cluster_barrier(&self, site: Site);
    /// The source [`ALL_LANES`] gives the bitwise or of every lane's value.
    fn shuffle(&self, lanes: u32, value: u32, source: u32, site: Site) -> u32;
    fn clock_ns(&self, site: Site) -> u64;
    fn idle(&self, until_ns: u64, site: Site);
    fn wait_for_previous_launch(&self, site: Site);
    fn admit_next_launch(&self);
}

/// The [`Thread`] that runs on `processor`.
pub fn thread(processor: &dyn Processor) -> Thread<'_> {
    Thread(Core(processor), None)
}

pub(crate) fn no_unroll() {}

/// The CPU needs no entry: the emulator calls `Kernel::run`.
#[doc(hidden)]
#[macro_export]
macro_rules! ptx_entry {
    ($name:expr, $kernel:ty, $arguments:expr) => {};
}

#[derive(Clone, Copy)]
pub(crate) struct Core<'a>(&'a dyn Processor);

// The emulator checks every access, so none of these is unsafe here. They keep the GPU's
// signatures.
impl Core<'_> {
    pub unsafe fn argument(self, array: &[u64], _: usize, index: u32) -> u64 {
        array[index as usize]
    }

    pub fn index(self) -> u32 {
        self.0.position().index
    }

    pub fn lane(self) -> u32 {
        self.index() % super::WARP_SIZE
    }

    pub fn block_size(self) -> u32 {
        self.0.position().block_size
    }

    pub fn block(self) -> u32 {
        self.0.position().block
    }

    pub fn grid_size(self) -> u32 {
        self.0.position().grid_size
    }

    pub fn cluster_size(self) -> u32 {
        self.0.position().cluster_size
    }

    pub fn block_in_cluster(self) -> u32 {
        self.block() % self.cluster_size()
    }

    pub fn cluster(self) -> u32 {
        self.block() / self.cluster_size()
    }

    pub fn cluster_count(self) -> u32 {
        self.grid_size() / self.cluster_size()
    }

    #[track_caller]
    pub unsafe fn load(self, address: u64, bytes: usize, strength: Strength) -> Pack {
        self.0.load(address, bytes, strength, Location::caller())
    }

    #[track_caller]
    pub unsafe fn store(self, address: u64, bytes: usize, strength: Strength, value: Pack) {
        if strength == Strength::Ordered {
            self.0.release();
        }
        self.0.store(address, bytes, strength, value, Location::caller());
    }

    #[track_caller]
    pub unsafe fn store_multicast(self, address: u64, value: Pack) {
        self.0.store_multicast(address, value, Location::caller());
    }

    #[track_caller]
    pub unsafe fn fetch_add(self, address: u64, value: u32) -> u32 {
        self.0.update(address, &|old| old.wrapping_add(value), Location::caller())
    }

    #[track_caller]
    pub unsafe fn add(self, address: u64, value: u32) {
        // SAFETY: the emulator checks the access.
        unsafe { self.fetch_add(address, value) };
    }

    #[track_caller]
    pub unsafe fn fetch_or(self, address: u64, value: u32) -> u32 {
        self.0.update(address, &|old| old | value, Location::caller())
    }

    #[track_caller]
    pub unsafe fn fetch_min(self, address: u64, value: u32) -> u32 {
        self.0.update(address, &|old| old.min(value), Location::caller())
    }

    #[track_caller]
    pub unsafe fn fetch_max(self, address: u64, value: u32) -> u32 {
        self.0.update(address, &|old| old.max(value), Location::caller())
    }

    #[track_caller]
    pub unsafe fn fetch_add_f32(self, address: u64, value: u32) -> u32 {
        let flushed = |value: f32| if value.is_subnormal() { 0.0 * value } else { value };
        let add = |old| {
            result_bits(flushed(flushed(f32::from_bits(old)) + flushed(f32::from_bits(value))))
        };
        self.0.update(address, &add, Location::caller())
    }

    #[track_caller]
    pub unsafe fn compare_and_swap(self, address: u64, expected: u32, new: u32) -> u32 {
        self.0.update(address, &|old| if old == expected { new } else { old }, Location::caller())
    }

    #[track_caller]
    pub unsafe fn load_shared(self, offset: u32, bytes: usize) -> Pack {
        self.0.load_shared(offset, bytes, Location::caller())
    }

    #[track_caller]
    pub unsafe fn store_shared(self, offset: u32, bytes: usize, value: Pack) {
        self.0.store_shared(self.block_in_cluster(), offset, bytes, value, Location::caller());
    }

    #[track_caller]
    pub unsafe fn increment_shared(self, offset: u32) {
        self.0.increment_shared(offset, Location::caller());
    }

    pub unsafe fn prefetch(self, _address: u64, _bytes: u32) {}

    pub unsafe fn prefetch_pack(self, _address: u64) {}

    #[track_caller]
    pub unsafe fn store_cluster(self, block: u32, offset: u32, bytes: usize, value: Pack) {
        self.0.store_shared(block, offset, bytes, value, Location::caller());
    }

    #[track_caller]
    pub unsafe fn mbarrier_init(self, mbarrier: u32) {
        assert!(self.cluster_size() > 1, "an mbarrier needs a cluster of several blocks");
        assert!(self.index() == 0, "only a block's thread 0 opens mbarriers");
        self.0.mbarrier_init(mbarrier, Location::caller());
    }

    #[track_caller]
    pub unsafe fn st_async(self, block: u32, offset: u32, value: u32, mbarrier: u32) {
        self.0.store_shared(block, offset, 4, Pack([value, 0, 0, 0]), Location::caller());
        self.0.count(block, mbarrier, -4, Location::caller());
    }

    #[track_caller]
    pub unsafe fn mbarrier_expect(self, mbarrier: u32, bytes: u32) {
        self.0.count(self.block_in_cluster(), mbarrier, bytes as i32, Location::caller());
    }

    #[track_caller]
    pub unsafe fn mbarrier_wait(self, mbarrier: u32, parity: u32) {
        self.0.mbarrier_wait(mbarrier, parity != 0, Location::caller());
    }

    #[track_caller]
    pub unsafe fn copy_async(self, offset: u32, address: u64) {
        self.0.copy_async(offset, address, Location::caller());
    }

    #[track_caller]
    pub unsafe fn copy_async_cached(self, offset: u32, address: u64) {
        self.0.copy_async(offset, address, Location::caller());
    }

    pub fn wait_for_copies(self) {
        self.0.end_copy_group();
        self.0.wait_for_groups(0);
    }

    pub fn end_copy_group(self) {
        self.0.end_copy_group();
    }

    pub fn wait_for_older_copies<const NEWEST: u32>(self) {
        self.0.wait_for_groups(NEWEST);
    }

    pub fn fence_aliases(self) {}

    pub fn fence_release(self) {
        self.fence();
    }

    pub fn fence(self) {
        self.0.release();
        self.0.acquire();
    }

    #[track_caller]
    pub unsafe fn barrier(self) {
        self.0.barrier(Location::caller());
    }

    #[track_caller]
    pub unsafe fn cluster_barrier(self) {
        self.0.cluster_barrier(Location::caller());
    }

    #[track_caller]
    pub unsafe fn publish_mbarriers(self) {
        self.0.cluster_barrier(Location::caller());
    }

    #[track_caller]
    pub unsafe fn shuffle(self, lanes: u32, value: u32, source: u32) -> u32 {
        self.0.shuffle(lanes, value, source % 32, Location::caller())
    }

    #[track_caller]
    pub unsafe fn shuffle_xor(self, lanes: u32, value: u32, flip: u32) -> u32 {
        self.0.shuffle(lanes, value, (self.lane() ^ flip) % 32, Location::caller())
    }

    #[track_caller]
    pub unsafe fn warp_barrier(self) {
        self.0.shuffle(u32::MAX, 0, 0, Location::caller());
    }

    #[track_caller]
    pub unsafe fn any(self, predicate: bool) -> bool {
        self.0.shuffle(u32::MAX, predicate.into(), ALL_LANES, Location::caller()) != 0
    }

    #[track_caller]
    pub unsafe fn ballot(self, predicate: bool) -> u32 {
        self.0.shuffle(u32::MAX, u32::from(predicate) << self.lane(), ALL_LANES, Location::caller())
    }

    pub fn trap(self) {
        panic!("it trapped");
    }

    #[track_caller]
    pub fn clock_ns(self) -> u64 {
        self.0.clock_ns(Location::caller())
    }

    #[track_caller]
    pub fn idle(self, until_ns: u64) {
        self.0.idle(until_ns, Location::caller());
    }

    #[track_caller]
    pub fn wait_for_previous_launch(self) {
        self.0.wait_for_previous_launch(Location::caller());
    }

    pub fn admit_next_launch(self) {
        self.0.admit_next_launch();
    }
}

/// The CPU passes on the payload of whichever NaN the compiler put first, which could differ from
/// rank to rank. The GPU's arithmetic has one NaN, and so do these.
pub(crate) fn result_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits() }
}

/// The built-in `min` and `max` drop a NaN and may pick either zero.
pub(crate) fn min(a: f32, b: f32) -> f32 {
    if a.is_nan() | (a < b) | ((a == b) & a.is_sign_negative()) { a } else { b }
}

pub(crate) fn max(a: f32, b: f32) -> f32 {
    -min(-a, -b)
}

pub(crate) fn widen_f16_pair(word: u32) -> [f32; 2] {
    [word as u16, (word >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32())
}

pub(crate) fn narrow_f16_pair(low: f32, high: f32) -> u32 {
    narrow_pair(low, high, |value| f16::from_f32(value).to_bits())
}

pub(crate) fn narrow_bf16_pair(low: f32, high: f32) -> u32 {
    narrow_pair(low, high, |value| bf16::from_f32(value).to_bits())
}

pub(crate) fn add_f16_pair(a: u32, b: u32) -> u32 {
    let ([a_low, a_high], [b_low, b_high]) = (widen_f16_pair(a), widen_f16_pair(b));
    narrow_f16_pair(a_low + b_low, a_high + b_high)
}

pub(crate) fn add_bf16_pair(a: u32, b: u32) -> u32 {
    let sum = |shift: u32| f32::from_bits(a >> shift << 16) + f32::from_bits(b >> shift << 16);
    narrow_bf16_pair(sum(0), sum(16))
}

/// The emulator converts as sm_80 does.
pub(crate) fn narrow_e4m3_quad(_: [f32; 4]) -> Option<u32> {
    None
}

fn narrow_pair(low: f32, high: f32, narrow: impl Fn(f32) -> u16) -> u32 {
    let bits = |value| u32::from(narrow(f32::from_bits(result_bits(value))));
    bits(low) | bits(high) << 16
}
