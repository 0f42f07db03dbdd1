//! A row-parallel matrix-vector product, as a decoder has for one token: each rank holds a part of the vector and of
//! every row, and the ranks' products are summed.
//!
//! A warp takes eight rows at a time. A launch has any number of blocks, of whole warps, and [`SHARED_BYTES`].

use rankfold_kernels::all_reduce::{self, AllReduce};
use rankfold_kernels::math::fma;
use rankfold_kernels::op::Sum;
use rankfold_kernels::{
    Bf16, Float, Kernel, Pack, Shared, Slice, SliceMut, SyncCounts, Thread, warp,
};

/// Eight sums for each warp of the largest block.
pub const SHARED_BYTES: u32 = 32 * size_of::<Pack>() as u32;

/// Those of [`Product`].
pub const PRODUCT_SYNC_COUNTS: SyncCounts =
    SyncCounts::of_warp_reduce::<f32>().times(8).barriers(2);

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
        // SAFETY: every thread comes here, and the launch has the shared memory.
        unsafe { operands.multiply(t, |_, sums| sums) }
    }
}

impl<const N: usize, const EXACT: bool> Kernel for ProductAllReduce<N, EXACT> {
    type Args = Args<N, EXACT>;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, Args { all_reduce, operands }: &Self::Args) {
        // SAFETY: as for the product. Each vec8 of the output is one lane's, and a block's ascend.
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
    /// Stores what `finish` makes of each eight sums. The block's first warp calls that, with a lane for each warp's
    /// sums and their number. For eight warps it sends a whole cache line, which is quicker than 16 bytes from each.
    ///
    /// # Safety
    /// Every thread of the block makes this call, and the launch has the shared memory.
    #[inline(always)]
    unsafe fn multiply(
        &self,
        t: Thread<'_>,
        mut finish: impl FnMut(Option<u32>, [f32; 8]) -> [f32; 8],
    ) {
        let (warps, of_warps) = (t.block_size() / warp::SIZE, Shared::<Pack>::new(0));
        let mut first_vec8 = t.block() * warps;
        while 8 * u64::from(first_vec8) < self.output.len() {
            let mut sums = self.sums_of_lane(t, 8 * u64::from(first_vec8 + t.warp()));
            // SAFETY: the loop's condition is the same in the whole block, and each warp has a place of its own.
            let gathered = unsafe {
                for_eight!(row => sums[row] = warp::reduce(t, sums[row], Sum));
                if t.lane() == 0 {
                    t.store_shared(of_warps.at(t.warp()), Bf16::narrow_eight(sums)[0]);
                }
                t.barrier();
                let gathered = t.load_shared(of_warps.at(t.lane().min(warps - 1)));
                t.barrier();
                gathered
            };
            if t.warp() == 0 {
                let vec8 = (t.lane() < warps).then_some(first_vec8 + t.lane());
                let sums = finish(vec8, Bf16::widen_pack(gathered));
                if let Some(vec8) = vec8 {
                    self.output.set_eight(t, 8 * u64::from(vec8), sums);
                }
            }
            first_vec8 += t.grid_size() * warps;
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
