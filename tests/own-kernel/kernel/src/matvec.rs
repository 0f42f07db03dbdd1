//! A row-parallel matrix-vector product, as a decoder has for one token: each rank holds a part of the vector and of
//! every row, and the ranks' products are summed.
//!
//! A warp takes eight rows at a time. A launch has any number of blocks, of whole warps.

use rankfold_kernels::all_reduce::{self, AllReduce};
use rankfold_kernels::math::fma;
use rankfold_kernels::op::Sum;
use rankfold_kernels::{Bf16, Float, Kernel, Pack, Slice, SliceMut, SyncCounts, Thread, warp};

/// Those of [`Product`].
pub const PRODUCT_SYNC_COUNTS: SyncCounts = SyncCounts::of_warp_reduce::<f32>().times(8);

/// Those of [`ProductAllReduce`].
pub const SYNC_COUNTS: SyncCounts = PRODUCT_SYNC_COUNTS.plus(all_reduce::SYNC_COUNTS);

/// Those of an exact one.
pub const EXACT_SYNC_COUNTS: SyncCounts = PRODUCT_SYNC_COUNTS.plus(all_reduce::EXACT_SYNC_COUNTS);

/// This rank's own product.
pub struct Product;

/// The sum of all ranks' products, in one launch. With `EXACT`, it is for `N` ranks alone.
pub struct ProductAllReduce<const N: usize = 4, const EXACT: bool = false>;

/// The arguments of [`Product`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operands {
    /// A row as long as the vector for each output.
    pub matrix: Slice<Bf16>,
    /// This rank's part.
    pub vector: Slice<Bf16>,
    /// Under 2^32 values.
    pub output: SliceMut<Bf16>,
}

/// The arguments of [`ProductAllReduce`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args<const N: usize = 4, const EXACT: bool = false> {
    /// As long as the output.
    pub all_reduce: AllReduce<Bf16, N, EXACT>,
    /// This rank's.
    pub operands: Operands,
}

/// Runs `$body` for each of eight constant indices. A loop that stayed one would put the arrays into local memory.
macro_rules! for_eight {
    ($i:ident => $body:expr) => {
        for_eight!($i => $body, 0 1 2 3 4 5 6 7)
    };
    ($i:ident => $body:expr, $($index:literal)*) => {{
        $({
            let $i: usize = $index;
            $body;
        })*
    }};
}

impl Kernel for Product {
    type Args = Operands;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, operands: &Operands) {
        t.wait_for_previous_launch();
        // SAFETY: every thread comes here.
        unsafe { operands.multiply(t, |_, sums| sums) }
    }
}

impl<const N: usize, const EXACT: bool> Kernel for ProductAllReduce<N, EXACT> {
    type Args = Args<N, EXACT>;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, Args { all_reduce, operands }: &Self::Args) {
        // SAFETY: every thread comes here. Each vec8 of the output is one lane's, and a warp's ascend.
        unsafe {
            all_reduce.run(
                t,
                #[inline(always)]
                |t, exchange| {
                    operands.multiply(
                        t,
                        #[inline(always)]
                        |vec8, sums| exchange.sum(vec8, sums),
                    )
                },
            )
        }
    }
}

impl Operands {
    /// Stores what `finish` makes of each eight sums. The whole warp calls that, and its first lane has the sums
    /// and their number.
    ///
    /// # Safety
    /// Every thread of the warp makes this call.
    #[inline(always)]
    unsafe fn multiply(
        &self,
        t: Thread<'_>,
        mut finish: impl FnMut(Option<u32>, [f32; 8]) -> [f32; 8],
    ) {
        let warps = t.block_size() / warp::SIZE;
        let mut first_row = 8 * u64::from(t.block() * warps + t.warp());
        while first_row < self.output.len() {
            let mut sums = self.sums_of_lane(t, first_row);
            // SAFETY: the warp's lanes all have the same rows.
            for_eight!(row => sums[row] = unsafe { warp::reduce(t, sums[row], Sum) });
            let sums = finish((t.lane() == 0).then_some((first_row / 8) as u32), sums);
            if t.lane() == 0 {
                self.output.set_eight(t, first_row, sums);
            }
            first_row += 8 * u64::from(t.grid_size() * warps);
        }
    }

    /// This lane's part of eight rows' products. Rows past the end give 0.
    #[inline(always)]
    fn sums_of_lane(&self, t: Thread<'_>, first_row: u64) -> [f32; 8] {
        let (mut sums, mut column) = ([0.0; 8], u64::from(t.lane()));
        let rows = self.matrix.part(first_row * self.vector.len(), 8 * self.vector.len());
        if let (Some(rows), Some(vector)) = (rows.as_packs(), self.vector.as_packs()) {
            while let Some(factors) = vector.get(t, column) {
                // All loads go out before the first is used.
                let mut packs = [Pack::ZERO; 8];
                for_eight!(row => packs[row] = rows.get(t, row as u64 * vector.len() + column).unwrap_or(Pack::ZERO));
                let factors = Bf16::widen_pack(factors);
                for_eight!(row => for_eight!(i => sums[row] = fma(Bf16::widen_pack(packs[row])[i], factors[i], sums[row])));
                column += u64::from(warp::SIZE);
            }
        } else {
            while let Some(factor) = self.vector.get(t, column) {
                let value =
                    |row| rows.get(t, row * self.vector.len() + column).map_or(0.0, Bf16::widen);
                for_eight!(row => sums[row] = fma(value(row as u64), factor.widen(), sums[row]));
                column += u64::from(warp::SIZE);
            }
        }
        sums
    }
}
