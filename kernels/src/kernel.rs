//! Declaring a kernel once, for the PTX build, the emulator and the host.

use crate::Thread;

/// The code that every thread of a launch runs.
pub trait Kernel: 'static {
    /// The one parameter: a `repr(C)` struct of fixed-width numbers and device addresses, so that
    /// the host and the GPU agree on its layout.
    type Args: Copy + Send + Sync + 'static;

    /// The most registers that a thread may use. A block has 65,536, so the default allows blocks
    /// of 1024 threads, and 128 allows 512. Only rankfold's own PTX build applies it.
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

/// The block barriers, cluster barriers and shuffles that a kernel's source holds once unrolled.
/// One more in its PTX is a copy, which may lie in a divergent branch and hang.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct SyncCounts(pub [usize; 3]);

impl SyncCounts {
    pub const NONE: Self = Self([0; 3]);

    pub const fn barriers(self, count: usize) -> Self {
        Self([count, self.0[1], self.0[2]])
    }

    pub const fn cluster_barriers(self, count: usize) -> Self {
        Self([self.0[0], count, self.0[2]])
    }

    pub const fn shuffles(self, count: usize) -> Self {
        Self([self.0[0], self.0[1], count])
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
/// Rows are grouped by the PTX module that they go into, because the driver compiles a whole
/// module at a time.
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

            $crate::ptx_entry!(stringify!($name), $kernel);
        )*)*

        /// Every kernel of this crate.
        pub const ENTRIES: &[$crate::EntryInfo] = &[$($(<$kernel as $crate::Entry>::INFO,)*)*];
    };
}
