//! Declaring a kernel once, for the PTX build, the emulator and the host.

use crate::Thread;

/// The code that every thread of a launch runs.
pub trait Kernel: 'static {
    /// The one parameter: a `repr(C)` struct of fixed-width numbers and device addresses, so that
    /// the host and the GPU agree on its layout.
    type Args: Copy + Send + Sync + 'static;

    /// The most registers that a thread may use. A block has 65,536, so the default allows blocks
    /// of 1024 threads, and 128 allows 512.
    const MAX_REGISTERS: u32 = 64;

    /// Runs one thread.
    ///
    /// # Safety
    /// `args` and the launch's shape meet the conditions that the implementation states.
    unsafe fn run(t: Thread<'_>, args: &Self::Args);
}

/// A kernel that has a row in [`entries!`](crate::entries), and so can be launched.
pub trait Entry: Kernel {
    /// The row's contents.
    const INFO: EntryInfo;
}

/// What a build tool or a loader needs to know about a kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EntryInfo {
    /// The PTX module that holds the entry.
    pub module: &'static str,
    /// The entry's symbol.
    pub name: &'static str,
    /// The size of [`Kernel::Args`].
    pub args_bytes: usize,
    /// [`Kernel::MAX_REGISTERS`].
    pub max_registers: u32,
    #[doc(hidden)]
    pub sync: SyncCounts,
}

/// The barriers, shuffles and votes that a kernel's source holds, with each loop that the compiler unrolls counted
/// in full. The PTX build fails if it finds more: that is a copy, which may lie in a divergent branch and hang.
///
/// ```
/// use rankfold_kernels::SyncCounts;
///
/// const COUNTS: SyncCounts = SyncCounts::of_block_reduction::<f32>().times(2).plus(SyncCounts::NONE.votes(1));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SyncCounts {
    barriers: usize,
    cluster_barriers: usize,
    shuffles: usize,
    votes: usize,
}

impl SyncCounts {
    /// Those of a row that states none.
    pub const NONE: Self = Self { barriers: 0, cluster_barriers: 0, shuffles: 0, votes: 0 };

    /// Those of [`warp::reduce`](crate::warp::reduce).
    pub const fn of_warp_reduce<T>() -> Self {
        Self::NONE.shuffles(5 * size_of::<T>().div_ceil(4))
    }

    /// Those of [`warp::all_reduce`](crate::warp::all_reduce).
    pub const fn of_warp_all_reduce<T>() -> Self {
        Self::NONE.shuffles(6 * size_of::<T>().div_ceil(4))
    }

    /// Those of either reduction in [`block`](crate::block).
    pub const fn of_block_reduction<T>() -> Self {
        Self::of_warp_reduce::<T>().times(2).barriers(2)
    }

    /// Those of either reduction in [`cluster`](crate::cluster).
    pub const fn of_cluster_reduction<T>() -> Self {
        Self::of_block_reduction::<T>().barriers(4).cluster_barriers(2)
    }

    /// With that many barriers of the block. Each of the cluster has one too, for clusters of one block.
    pub const fn barriers(self, barriers: usize) -> Self {
        Self { barriers, ..self }
    }

    /// With that many barriers of the cluster.
    pub const fn cluster_barriers(self, cluster_barriers: usize) -> Self {
        Self { cluster_barriers, ..self }
    }

    /// With that many shuffles.
    pub const fn shuffles(self, shuffles: usize) -> Self {
        Self { shuffles, ..self }
    }

    /// With that many votes.
    pub const fn votes(self, votes: usize) -> Self {
        Self { votes, ..self }
    }

    /// Those of both.
    pub const fn plus(self, other: Self) -> Self {
        let ([a, b, c, d], [e, f, g, h]) = (self.to_array(), other.to_array());
        Self { barriers: a + e, cluster_barriers: b + f, shuffles: c + g, votes: d + h }
    }

    /// Those of that many uses.
    pub const fn times(self, count: usize) -> Self {
        let [a, b, c, d] = self.to_array();
        Self {
            barriers: a * count,
            cluster_barriers: b * count,
            shuffles: c * count,
            votes: d * count,
        }
    }

    #[doc(hidden)]
    pub const fn to_array(self) -> [usize; 4] {
        [self.barriers, self.cluster_barriers, self.shuffles, self.votes]
    }
}

impl EntryInfo {
    #[doc(hidden)]
    pub const fn of<K: Kernel>(module: &'static str, name: &'static str, sync: SyncCounts) -> Self {
        Self {
            module,
            name,
            args_bytes: size_of::<K::Args>(),
            max_registers: K::MAX_REGISTERS,
            sync,
        }
    }
}

/// Makes each listed kernel an [`Entry`] and a PTX entry, and lists them all in `ENTRIES`.
///
/// A kernel that has barriers, shuffles or votes states its [`SyncCounts`] after a `=>`. The rows stand in named
/// groups, which rankfold's own build makes PTX modules of.
///
/// ```
/// use rankfold_kernels::{Global, Kernel, Thread, entries};
///
/// pub struct Count;
///
/// impl Kernel for Count {
///     type Args = Global<u32>;
///
///     unsafe fn run(t: Thread<'_>, counter: &Global<u32>) {
///         // SAFETY: whoever launches this passes the address of a live `u32`.
///         unsafe { t.fetch_add(*counter, 1) };
///     }
/// }
///
/// entries! { counting { count: Count, } }
/// assert_eq!(ENTRIES[0].name, "count");
/// ```
#[macro_export]
macro_rules! entries {
    ($($module:ident { $($name:ident: $kernel:ty $(=> $sync:expr)?,)* })*) => {
        $($(
            impl $crate::Entry for $kernel {
                const INFO: $crate::EntryInfo = $crate::EntryInfo::of::<Self>(
                    stringify!($module),
                    stringify!($name),
                    [$($sync,)? $crate::SyncCounts::NONE][0],
                );
            }

            $crate::ptx_entry!(stringify!($name), $kernel, $crate::Thread::declare::<$kernel>());
        )*)*

        /// Every kernel of this crate.
        pub const ENTRIES: &[$crate::EntryInfo] = &[$($(<$kernel as $crate::Entry>::INFO,)*)*];
    };
}
