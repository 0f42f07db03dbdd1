//! The seam on the GPU. All assembly and all intrinsics are in this module.

mod arithmetic;

use core::arch::{asm, global_asm, nvptx};
use core::marker::PhantomData;

use super::{Strength, Thread};
use crate::{Entry, Pack};
use arithmetic::compute;
pub use arithmetic::*;

/// Failed polls between two looks at the clock and at the host's memory: a few milliseconds. Every
/// waiting warp looks, and those reads cross PCIe.
pub const POLLS_PER_CLOCK_READ: u32 = 8192;

/// Whether the target has clusters, multicast and programmatic dependent launch.
const IS_HOPPER: bool = cfg!(target_feature = "sm_90");

pub const ALWAYS_HAS_CLUSTERS: bool = IS_HOPPER;

global_asm!(".extern .shared .align 16 .b8 rankfold_shared[];");

// LLVM copies inline assembly into both arms of a branch, which for a barrier or a shuffle can
// hang. It knows these intrinsics to be convergent, and leaves them whole.
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.all"]
    fn barrier(id: u32);
    #[link_name = "llvm.nvvm.barrier.cluster.arrive.aligned"]
    fn cluster_arrive();
    #[link_name = "llvm.nvvm.barrier.cluster.wait.aligned"]
    fn cluster_wait();
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn warp_barrier(lanes: u32);
    #[link_name = "llvm.nvvm.vote.any.sync"]
    fn vote_any(lanes: u32, predicate: bool) -> bool;
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    fn vote_ballot(lanes: u32, predicate: bool) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    fn shuffle_index(lanes: u32, value: u32, source: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.bfly.i32"]
    fn shuffle_butterfly(lanes: u32, value: u32, flip: u32, last_lane: u32) -> u32;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: a trap ends the launch with an error and has no conditions.
    unsafe { nvptx::trap() }
}

/// Keeps `ptxas` from unrolling the loop whose body begins with this.
#[inline(always)]
pub fn no_unroll() {
    // SAFETY: it is no instruction.
    unsafe { asm!(".pragma \"nounroll\";") }
}

/// Has `value` worked out here, where `ptxas` would put that off until its first use. For one value in
/// 2³², it prefetches `address`.
#[inline(always)]
pub fn compute_now(value: u32, address: u64) {
    // SAFETY: a prefetch is not an access.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.eq.u32 p, {}, 0x7F4A7C15; @p prefetch.global.L2 [{}]; }}",
            in(reg32) value, in(reg64) address,
        );
    }
}

/// The address of the arguments of the entry `$name`, for [`Thread::argument`].
#[cfg(feature = "entries")]
macro_rules! arguments_of {
    ($name:expr) => {{
        let address: u64;
        core::arch::asm!(concat!("mov.u64 {}, ", $name, "_param_0;"), out(reg64) address, options(pure, nomem));
        address
    }};
}

#[cfg(feature = "entries")]
pub(crate) use arguments_of;

/// Defines the PTX entry `$name`.
#[doc(hidden)]
#[macro_export]
macro_rules! ptx_entry {
    ($name:expr, $kernel:ty, $arguments:expr) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "ptx-kernel" fn entry(args: <$kernel as $crate::Kernel>::Args) {
                // SAFETY: whoever launches the entry takes on the duties of `run`.
                unsafe {
                    <$kernel as $crate::Kernel>::run($crate::Thread::current($arguments), &args)
                }
            }
        };
    };
}

// Copying a 16-byte struct compiles to two 8-byte accesses, so every width is spelled out.
macro_rules! load {
    ($op:literal, $class:ident, $address:expr, $bytes:expr) => {{
        let [mut a, mut b, mut c, mut d] = [0u32; 4];
        match $bytes {
            1 => asm!(concat!($op, ".u8 {}, [{}];"), out(reg32) a, in($class) $address),
            2 => asm!(concat!($op, ".u16 {}, [{}];"), out(reg32) a, in($class) $address),
            4 => asm!(concat!($op, ".u32 {}, [{}];"), out(reg32) a, in($class) $address),
            8 => {
                let wide: u64;
                asm!(concat!($op, ".u64 {}, [{}];"), out(reg64) wide, in($class) $address);
                (a, b) = (wide as u32, (wide >> 32) as u32);
            }
            _ => asm!(
                concat!($op, ".v4.u32 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in($class) $address,
            ),
        }
        Pack([a, b, c, d])
    }};
}

macro_rules! store {
    ($op:literal, $class:ident, $address:expr, $bytes:expr, $value:expr) => {{
        let Pack([a, b, c, d]) = $value;
        match $bytes {
            1 => asm!(concat!($op, ".u8 [{}], {};"), in($class) $address, in(reg32) a),
            2 => asm!(concat!($op, ".u16 [{}], {};"), in($class) $address, in(reg32) a),
            4 => asm!(concat!($op, ".u32 [{}], {};"), in($class) $address, in(reg32) a),
            8 => {
                let wide = u64::from(a) | u64::from(b) << 32;
                asm!(concat!($op, ".u64 [{}], {};"), in($class) $address, in(reg64) wide);
            }
            _ => asm!(
                concat!($op, ".v4.u32 [{}], {{{}, {}, {}, {}}};"),
                in($class) $address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            ),
        }
    }};
}

/// Defines methods that change a word of global memory, and give its old value.
macro_rules! atomics {
    ($($name:ident: $operation:literal;)*) => {$(
        #[inline(always)]
        pub unsafe fn $name(self, address: u64, value: u32) -> u32 {
            let old;
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(
                    concat!("atom.relaxed.gpu.global.", $operation, " {}, [{}], {};"),
                    out(reg32) old, in(reg64) address, in(reg32) value,
                );
            }
            old
        }
    )*};
}

/// The instructions behind [`Thread`], whose methods state each one's contract.
#[derive(Clone, Copy)]
pub struct Core<'a> {
    /// The address of shared memory. LLVM would not merge several reads of it.
    shared: u32,
    /// That of the arguments, or 0.
    arguments: u64,
    thread: PhantomData<&'a *const ()>,
}

impl Thread<'_> {
    /// Leaves the kernel's register limit and counts in its PTX, for `rankfold-build`. It gives the address
    /// of the arguments as 0.
    #[doc(hidden)]
    #[inline(always)]
    pub fn declare<K: Entry>() -> u64 {
        // SAFETY: it is no instruction.
        unsafe {
            asm!(
                "// rankfold declares {} {} {} {} {}",
                const K::INFO.max_registers,
                const K::INFO.sync.to_array()[0], const K::INFO.sync.to_array()[1],
                const K::INFO.sync.to_array()[2], const K::INFO.sync.to_array()[3],
                options(nomem),
            );
        }
        0
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn current(arguments: u64) -> Self {
        Self(
            Core {
                shared: compute!("mov.u32 {}, rankfold_shared;"),
                arguments,
                thread: PhantomData,
            },
            None,
        )
    }
}

impl Core<'_> {
    #[inline(always)]
    pub unsafe fn argument(self, _: &[u64], offset_bytes: usize, index: u32) -> u64 {
        let address = self.arguments + offset_bytes as u64 + 8 * u64::from(index);
        let word;
        // SAFETY: the caller vouches for the place, and arguments never change.
        unsafe {
            asm!("ld.param.u64 {}, [{}];", out(reg64) word, in(reg64) address, options(pure, nomem))
        };
        word
    }

    #[inline(always)]
    pub fn index(self) -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_thread_idx_x() }
    }

    #[inline(always)]
    pub fn lane(self) -> u32 {
        compute!("mov.u32 {}, %laneid;")
    }

    #[inline(always)]
    pub fn block_size(self) -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_block_dim_x() }
    }

    #[inline(always)]
    pub fn block(self) -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_block_idx_x() }
    }

    #[inline(always)]
    pub fn grid_size(self) -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_grid_dim_x() }
    }

    #[inline(always)]
    pub fn cluster_size(self) -> u32 {
        if IS_HOPPER { compute!("mov.u32 {}, %cluster_nctarank;") } else { 1 }
    }

    #[inline(always)]
    pub fn block_in_cluster(self) -> u32 {
        if IS_HOPPER { compute!("mov.u32 {}, %cluster_ctarank;") } else { 0 }
    }

    #[inline(always)]
    pub fn cluster(self) -> u32 {
        if IS_HOPPER { compute!("mov.u32 {}, %clusterid.x;") } else { self.block() }
    }

    #[inline(always)]
    pub fn cluster_count(self) -> u32 {
        if IS_HOPPER { compute!("mov.u32 {}, %nclusterid.x;") } else { self.grid_size() }
    }

    #[inline(always)]
    pub unsafe fn load(self, address: u64, bytes: usize, strength: Strength) -> Pack {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match strength {
                Strength::Weak => load!("ld.global", reg64, address, bytes),
                Strength::Streaming => load!("ld.global.cs", reg64, address, bytes),
                Strength::Relaxed => load!("ld.relaxed.sys.global", reg64, address, bytes),
                Strength::Ordered => load!("ld.acquire.sys.global", reg64, address, bytes),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store(self, address: u64, bytes: usize, strength: Strength, value: Pack) {
        // SAFETY: the caller vouches for the address.
        unsafe {
            match strength {
                Strength::Weak => store!("st.global", reg64, address, bytes, value),
                Strength::Streaming => store!("st.global.cs", reg64, address, bytes, value),
                Strength::Relaxed => store!("st.relaxed.sys.global", reg64, address, bytes, value),
                Strength::Ordered => store!("st.release.sys.global", reg64, address, bytes, value),
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store_multicast(self, address: u64, Pack([a, b, c, d]): Pack) {
        if IS_HOPPER {
            // SAFETY: the caller vouches for the address. Only the float form has four words, and
            // it stores their bits as they are.
            unsafe {
                asm!(
                    "multimem.st.relaxed.sys.global.v4.f32 [{}], {{{}, {}, {}, {}}};",
                    in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                );
            }
        }
    }

    atomics! {
        fetch_add: "add.u32";
        fetch_or: "or.b32";
        fetch_min: "min.u32";
        fetch_max: "max.u32";
        fetch_add_f32: "add.f32";
    }

    #[inline(always)]
    pub unsafe fn add(self, address: u64, value: u32) {
        // SAFETY: the caller vouches for the address.
        unsafe {
            asm!("red.relaxed.gpu.global.add.u32 [{}], {};", in(reg64) address, in(reg32) value)
        }
    }

    #[inline(always)]
    pub unsafe fn compare_and_swap(self, address: u64, expected: u32, new: u32) -> u32 {
        let old;
        // SAFETY: the caller vouches for the address.
        unsafe {
            asm!(
                "atom.relaxed.gpu.global.cas.b32 {}, [{}], {}, {};",
                out(reg32) old, in(reg64) address, in(reg32) expected, in(reg32) new,
            );
        }
        old
    }

    #[inline(always)]
    pub unsafe fn load_shared(self, offset: u32, bytes: usize) -> Pack {
        let address = self.shared.wrapping_add(offset);
        // SAFETY: the caller vouches for the offset.
        unsafe { load!("ld.shared", reg32, address, bytes) }
    }

    #[inline(always)]
    pub unsafe fn store_shared(self, offset: u32, bytes: usize, value: Pack) {
        let address = self.shared.wrapping_add(offset);
        // SAFETY: the caller vouches for the offset.
        unsafe { store!("st.shared", reg32, address, bytes, value) }
    }

    #[inline(always)]
    pub unsafe fn increment_shared(self, offset: u32) {
        // SAFETY: the caller vouches for the offset.
        unsafe { asm!("red.shared.add.u32 [{}], 1;", in(reg32) self.shared.wrapping_add(offset)) }
    }

    #[inline(always)]
    pub unsafe fn prefetch(self, address: u64, bytes: u32) {
        if IS_HOPPER {
            // SAFETY: the caller vouches for the range.
            unsafe {
                asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes)
            }
        }
    }

    #[inline(always)]
    pub unsafe fn prefetch_pack(self, address: u64) {
        // SAFETY: the caller vouches for the address.
        unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address) }
    }

    #[inline(always)]
    pub unsafe fn store_cluster(self, block: u32, offset: u32, bytes: usize, value: Pack) {
        // SAFETY: the caller vouches for the block and the offset.
        unsafe {
            if IS_HOPPER {
                let address = cluster_address(block, self.shared.wrapping_add(offset));
                store!("st.shared::cluster", reg32, address, bytes, value);
            } else {
                self.store_shared(offset, bytes, value);
            }
        }
    }

    #[inline(always)]
    pub unsafe fn mbarrier_init(self, mbarrier: u32) {
        if IS_HOPPER {
            let mbarrier = self.shared.wrapping_add(mbarrier);
            // SAFETY: the caller vouches for the place.
            unsafe { asm!("mbarrier.init.shared.b64 [{}], 1;", in(reg32) mbarrier) }
        }
    }

    #[inline(always)]
    pub unsafe fn st_async(self, block: u32, offset: u32, value: u32, mbarrier: u32) {
        if IS_HOPPER {
            let remote = |offset| cluster_address(block, self.shared.wrapping_add(offset));
            // SAFETY: the caller vouches for the block and both places.
            unsafe {
                asm!(
                    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [{}], {}, [{}];",
                    in(reg32) remote(offset), in(reg32) value, in(reg32) remote(mbarrier),
                );
            }
        }
    }

    #[inline(always)]
    pub unsafe fn mbarrier_expect(self, mbarrier: u32, bytes: u32) {
        if IS_HOPPER {
            // SAFETY: the caller vouches for the mbarrier.
            unsafe {
                asm!(
                    "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
                    in(reg32) self.shared.wrapping_add(mbarrier), in(reg32) bytes,
                );
            }
        }
    }

    #[inline(always)]
    pub unsafe fn mbarrier_wait(self, mbarrier: u32, parity: u32) {
        let mut has_ended = u32::from(!IS_HOPPER);
        while IS_HOPPER && has_ended == 0 {
            // SAFETY: the caller vouches for the mbarrier.
            unsafe {
                asm!(
                    "{{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [{1}], {2}; \
                     selp.u32 {0}, 1, 0, p; }}",
                    out(reg32) has_ended, in(reg32) self.shared.wrapping_add(mbarrier), in(reg32) parity,
                );
            }
        }
    }

    #[inline(always)]
    pub unsafe fn copy_async(self, offset: u32, address: u64) {
        // No cache hint: with one, `ptxas` 13.0 can emit an illegal instruction.
        // SAFETY: the caller vouches for both places.
        unsafe {
            asm!(
                "cp.async.cg.shared.global [{}], [{}], 16;",
                in(reg32) self.shared.wrapping_add(offset), in(reg64) address,
            );
        }
    }

    #[inline(always)]
    pub unsafe fn copy_async_cached(self, offset: u32, address: u64) {
        // SAFETY: the caller vouches for both places.
        unsafe {
            asm!(
                "cp.async.ca.shared.global [{}], [{}], 16;",
                in(reg32) self.shared.wrapping_add(offset), in(reg64) address,
            );
        }
    }

    #[inline(always)]
    pub fn wait_for_copies(self) {
        // SAFETY: the instruction has no conditions.
        unsafe { asm!("cp.async.wait_all;") }
    }

    #[inline(always)]
    pub fn end_copy_group(self) {
        // SAFETY: the instruction has no conditions.
        unsafe { asm!("cp.async.commit_group;") }
    }

    #[inline(always)]
    pub fn wait_for_older_copies<const NEWEST: u32>(self) {
        // SAFETY: the instruction has no conditions.
        unsafe { asm!("cp.async.wait_group {};", const NEWEST) }
    }

    #[inline(always)]
    pub fn fence_aliases(self) {
        // SAFETY: a fence has no conditions.
        unsafe { asm!("fence.proxy.alias;") }
    }

    #[inline(always)]
    pub fn fence(self) {
        // SAFETY: a fence has no conditions.
        unsafe { asm!("fence.sc.sys;") }
    }

    #[inline(always)]
    pub fn fence_release(self) {
        // SAFETY: a fence has no conditions.
        unsafe { asm!("fence.acq_rel.sys;") }
    }

    #[inline(always)]
    pub unsafe fn barrier(self) {
        // SAFETY: the caller brings the whole block.
        unsafe { barrier(0) }
    }

    #[inline(always)]
    pub unsafe fn cluster_barrier(self) {
        if IS_HOPPER {
            // SAFETY: the caller brings the whole cluster.
            unsafe {
                cluster_arrive();
                cluster_wait();
            }
        }
    }

    #[inline(always)]
    pub unsafe fn publish_mbarriers(self) {
        if IS_HOPPER {
            // SAFETY: the caller brings the whole cluster.
            unsafe {
                asm!("fence.mbarrier_init.release.cluster;", "barrier.cluster.arrive.relaxed;");
                cluster_wait();
            }
        }
    }

    #[inline(always)]
    pub unsafe fn shuffle(self, lanes: u32, value: u32, source: u32) -> u32 {
        // SAFETY: the caller brings the named lanes.
        unsafe { shuffle_index(lanes, value, source, 31) }
    }

    #[inline(always)]
    pub unsafe fn shuffle_xor(self, lanes: u32, value: u32, flip: u32) -> u32 {
        // SAFETY: the caller brings the named lanes.
        unsafe { shuffle_butterfly(lanes, value, flip, 31) }
    }

    #[inline(always)]
    pub unsafe fn warp_barrier(self) {
        // SAFETY: the caller brings the whole warp.
        unsafe { warp_barrier(u32::MAX) }
    }

    #[inline(always)]
    pub unsafe fn any(self, predicate: bool) -> bool {
        // SAFETY: the caller brings the whole warp.
        unsafe { vote_any(u32::MAX, predicate) }
    }

    #[inline(always)]
    pub unsafe fn ballot(self, predicate: bool) -> u32 {
        // SAFETY: the caller brings the whole warp.
        unsafe { vote_ballot(u32::MAX, predicate) }
    }

    #[inline(always)]
    pub fn trap(self) {
        // SAFETY: a trap has no conditions. By the braces, the audit tells it from a panic's.
        unsafe { asm!("{{ trap; }}") }
    }

    #[inline(always)]
    pub fn clock_ns(self) -> u64 {
        let now;
        // SAFETY: reads a special register.
        unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
        now
    }

    #[inline(always)]
    pub fn idle(self, _until_ns: u64) {}

    #[inline(always)]
    pub fn wait_for_previous_launch(self) {
        if IS_HOPPER {
            // SAFETY: the instruction has no conditions.
            unsafe { asm!("griddepcontrol.wait;") }
        }
    }

    #[inline(always)]
    pub fn admit_next_launch(self) {
        if IS_HOPPER {
            // SAFETY: the instruction has no conditions.
            unsafe { asm!("griddepcontrol.launch_dependents;") }
        }
    }
}

#[inline(always)]
fn cluster_address(block: u32, local: u32) -> u32 {
    compute!("mapa.shared::cluster.u32 {}, {}, {};", local, block)
}
