//! Kernel families: the variants of one collective kernel, which are the same on the wire.
//!
//! The *general* variant serves any number of ranks, operator and alignment. An *exact* one serves
//! sums of aligned buffers among 2, 4 or 8 ranks, and is faster. Each rank picks its own.

use crate::{EntryInfo, Thread};

/// A row of the [catalog](crate::catalog)'s collectives.
pub trait Family: 'static {
    type Args: Copy + Send + Sync + 'static;
    /// Its position among the rows.
    const INDEX: usize;
    /// The shared memory of its smallest launch, which is one warp.
    const MIN_SHARED_BYTES: u32;
    const VARIANTS: &'static [Variant<Self::Args>];
}

pub struct Variant<A> {
    /// Absent for the general variant.
    pub exact_world: Option<u32>,
    pub entry: EntryInfo,
    pub run: unsafe fn(Thread<'_>, &A),
}

/// Something to do with every family, whatever its arguments' type.
pub trait Visitor {
    fn visit<F: Family>(&mut self);
}

/// The register limit of a variant, given those of the exact ones for 2, 4 and 8 ranks. Left alone,
/// `ptxas` takes many more than it needs, and fewer blocks are resident.
pub(crate) const fn registers(world: usize, exact: bool, [two, four, eight]: [u32; 3]) -> u32 {
    match (exact, world) {
        (false, _) => 96,
        (true, 2) => two,
        (true, 4) => four,
        (true, _) => eight,
    }
}

/// Declares a [`Family`] and its PTX entries for each row, and `visit_families`.
///
/// A row's kernel type and its counts may use the constants `N` and `EXACT`. `general(n)` adds the
/// variant that visits `n` ranks at a time, and `exact(..)` one for each of those worlds. They go into the
/// module of their world, unless the row names one with `in`.
#[cfg(any(feature = "entries", not(target_arch = "nvptx64")))]
macro_rules! families {
    ($(
        $family:ident($name:literal, $args:ty): $kernel:ty,
        $(general($batch:literal),)? $(exact($($world:literal),+),)?
        shared($shared_bytes:expr) $(in $module:literal)? => $sync:expr;
    )*) => {
        enum Index { $($family,)* }

        $(
            pub struct $family;

            impl $crate::family::Family for $family {
                type Args = $args;
                const INDEX: usize = Index::$family as usize;
                const MIN_SHARED_BYTES: u32 = $shared_bytes;
                const VARIANTS: &'static [$crate::family::Variant<$args>] = $crate::family::families!(
                    @variants $name, $kernel, $sync, [$($module)?],
                    $(["any_world", "any", $batch, false])?
                    $($([concat!("world_", $world), $world, $world, true])+)?
                );
            }
        )*

        /// Visits the families in the order of their indices.
        pub fn visit_families(visitor: &mut impl $crate::family::Visitor) {
            $(visitor.visit::<$family>();)*
        }
    };
    (
        @variants $name:literal, $kernel:ty, $sync:expr, $named:tt,
        $([$module:expr, $suffix:literal, $n:literal, $exact:literal])*
    ) => {
        &[$({
            const N: usize = $n;
            const EXACT: bool = $exact;
            $crate::ptx_entry!(concat!($name, "_", $suffix), $kernel, $crate::arch::nvptx::arguments_of!(concat!($name, "_", $suffix)));
            $crate::family::Variant {
                exact_world: if EXACT { Some(N as u32) } else { None },
                entry: $crate::EntryInfo::of::<$kernel>($crate::family::families!(@module $named, $module), concat!($name, "_", $suffix), $sync.plus($crate::protocol::launch::SYNC_COUNTS)),
                run: <$kernel as $crate::Kernel>::run,
            }
        },)*]
    };
    (@module [], $of_world:expr) => { $of_world };
    (@module [$named:literal], $of_world:expr) => { $named };
}

#[cfg(any(feature = "entries", not(target_arch = "nvptx64")))]
pub(crate) use families;
