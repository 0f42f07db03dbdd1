//! Encoding a buffer into tiles, and decoding it.

use crate::codec::layout::{InGlobal, Unaligned, with_width};
use crate::codec::{Coded, Format, RUN_VEC8S, TILE_LEN, TILE_VEC8S};
use crate::float::with_dtype;
use crate::span::{Span, Window};
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread, warp};

/// The vec8s that a thread has in flight.
const BATCH: usize = 4;

/// The warps that share a tile.
pub const WARPS_PER_TILE: u32 = TILE_VEC8S / (BATCH as u32 * warp::SIZE);

/// The arguments of both kernels.
///
/// A launch is sound if `values` is live and holds elements of the format's type, `encoded` is live
/// and holds `tiles` of a width that has scales, the two are disjoint, and blocks are whole warps.
/// It is complete if it has [`WARPS_PER_TILE`] for each tile, and under 2^32 warps.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub values: Span,
    pub encoded: Global<u8>,
    pub tiles: u32,
    pub format: Format,
}

pub struct Encode;

pub struct Decode;

/// What one warp works on.
struct Part {
    values: Window,
    tile: Global<u8>,
    /// This thread's first vec8. The others follow a warp apart.
    vec8: u32,
    /// Whether the tile is full, and both buffers are aligned.
    is_whole: bool,
}

impl Kernel for Encode {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let Format { width, dtype } = args.format;
        if let Some(part) = args.part(t) {
            // SAFETY: the conditions of `Args` cover both buffers, and a warp shares its part.
            unsafe {
                if part.is_whole {
                    let (codes, scale) = with_dtype!(dtype, |dtype| {
                        let mut values = [[0.0; 8]; BATCH];
                        unroll!(k < BATCH => {
                            values[k] = part.values.load_vec8::<true>(t, dtype, part.vec8(k));
                        });
                        Format { width, dtype }.encode_four(t, values)
                    });
                    let (tile, group) = (InGlobal(t, part.tile), t.index() % RUN_VEC8S);
                    with_width!(width, |width| unroll!(k < BATCH => {
                        width.write_codes(tile, part.vec8(k), codes[k]);
                    }));
                    width.write_scale(tile, part.vec8(group as usize / 2), group % 2, scale);
                } else {
                    for vec8 in part.vec8s() {
                        let values = part.values.load_vec8::<false>(t, dtype, vec8);
                        let coded = args.format.encode(t, values);
                        with_width!(width, |w| w.write(Unaligned(t, part.tile), vec8, coded));
                    }
                }
            }
        }
    }
}

impl Kernel for Decode {
    type Args = Args;
    const MAX_REGISTERS: u32 = 48;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        let Format { width, dtype } = args.format;
        if let Some(part) = args.part(t) {
            // SAFETY: the conditions of `Args` cover both buffers.
            unsafe {
                if part.is_whole {
                    let mut coded = [Coded::default(); BATCH];
                    with_width!(width, |width| unroll!(k < BATCH => {
                        coded[k] = width.read(InGlobal(t, part.tile), part.vec8(k));
                    }));
                    with_dtype!(dtype, |dtype| unroll!(k < BATCH => {
                        let values = Format { width, dtype }.dequantize(coded[k]);
                        part.values.store_vec8::<true>(t, dtype, part.vec8(k), values);
                    }));
                } else {
                    for vec8 in part.vec8s() {
                        let coded = with_width!(width, |w| w.read(Unaligned(t, part.tile), vec8));
                        let values = args.format.dequantize(coded);
                        part.values.store_vec8::<false>(t, dtype, vec8, values);
                    }
                }
            }
        }
    }
}

impl Args {
    #[inline(always)]
    fn part(&self, t: Thread<'_>) -> Option<Part> {
        let Self { values, encoded, tiles, format } = *self;
        let warp = t.block() * (t.block_size() / warp::SIZE) + t.warp();
        let (tile, packs) = (warp / WARPS_PER_TILE, TILE_LEN / format.dtype.per_pack() as u32);
        let is_aligned = (values.start.address() | encoded.address()).is_multiple_of(Pack::BYTES);
        let values = values.window(u64::from(tile) * u64::from(packs));
        (tile < tiles).then_some(Part {
            values,
            tile: encoded.at(u64::from(tile) * u64::from(format.width.tile_bytes())),
            vec8: warp % WARPS_PER_TILE * (TILE_VEC8S / WARPS_PER_TILE) + t.lane(),
            is_whole: is_aligned & values.holds(packs),
        })
    }
}

impl Part {
    #[inline(always)]
    fn vec8(&self, k: usize) -> u32 {
        self.vec8 + k as u32 * warp::SIZE
    }

    /// The same vec8s, in a loop that is not unrolled.
    #[inline(always)]
    fn vec8s(&self) -> impl Iterator<Item = u32> {
        let end = (self.vec8 | (TILE_VEC8S / WARPS_PER_TILE - 1)) + 1;
        crate::unroll::strided(self.vec8, end, warp::SIZE)
    }
}
