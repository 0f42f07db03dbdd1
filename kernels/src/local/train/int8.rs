//! The 8-bit codecs that have one step for each tensor.

use super::begin;
use super::fragment::for_elements;
use super::sources::Sources;
use super::tiles::{BATCH, TILE_LEN, Tiles, owner};
use crate::arch::target::{fma, max, min};
use crate::{Global, Kernel, Pack, Thread};

/// Adding this leaves a small value's nearest integer in the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

/// How far ahead a decoder of one buffer prefetches codes: a little more than an H100 works on at
/// once. Loads otherwise wait behind the stores, which costs 1.5% in `rankfold bench`.
const AHEAD: u64 = 1500 * TILE_LEN as u64;

/// A launch is sound if it has a [`BLOCK`](super::tiles::BLOCK) for each tile, and all that it
/// names is live and disjoint.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub tiles: Tiles,
    pub owners: Global<u32>,
    /// A flat buffer.
    pub codes: Global<u8>,
    /// Each tensor's largest magnitude, or one step and one lowest value.
    pub parameters: Global<f32>,
    /// 0, or a flat buffer for what symmetric encoding drops. A wild tensor's part is not written.
    pub residual: Global<f32>,
    pub sources: Sources,
    pub is_affine: u32,
}

pub struct Encode;

pub struct Decode;

impl Kernel for Encode {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // The launch that found the range has left the last tiles in the cache.
        let index = args.tiles.count - 1 - t.block();
        let (least, most, flip) =
            if args.is_affine != 0 { (0.0, 255.0, 0x8080_8080) } else { (-127.0, 127.0, 0) };
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.tiles.get(t, index);
            let packs = tile.own.load::<BATCH>(t);
            let (step, low) = args.grid(t, args.parameters.at(owner(t, args.owners, index)));
            let (mut quads, mut codes) = (tile.own.widen(packs), [Pack::ZERO; BATCH]);
            if !step.is_nan() {
                for_elements!(k < BATCH, j => {
                    let rounded = min(max((quads[k][j] - low) / step, least), most) + ROUNDER;
                    codes[k].0[0] |= ((rounded.to_bits() ^ flip) & 0xFF) << (8 * j);
                    quads[k][j] -= (rounded - ROUNDER) * step;
                });
                if !args.residual.is_null() {
                    tile.floats_in(args.residual).write(t, quads);
                }
            }
            tile.bytes_in(args.codes).store_sized::<1, BATCH>(t, codes);
        }
    }
}

impl Kernel for Decode {
    type Args = Args;
    const MAX_REGISTERS: u32 = 48;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let zero = ROUNDER + if args.is_affine != 0 { 0.0 } else { 128.0 };
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.tiles.get(t, t.block());
            let later = args.codes.at(tile.offset + AHEAD);
            let has_later = tile.offset + AHEAD + u64::from(TILE_LEN) <= args.tiles.len;
            if has_later & (t.index() == 0) & later.address().is_multiple_of(Pack::BYTES) {
                t.prefetch(later.cast(), TILE_LEN / 16);
            }
            let parameters = args.parameters.at(owner(t, args.owners, t.block()));
            let average = args.sources.average(
                #[inline(always)]
                |source| {
                    let codes = tile.bytes_in(args.sources.of(args.codes, source));
                    let codes = codes.load_sized::<1, BATCH>(t);
                    let (step, low) = args.grid(t, args.sources.of(parameters, source));
                    let mut quads = [[0.0; 4]; BATCH];
                    for_elements!(k < BATCH, j => {
                        let raised = (codes[k].0[0] ^ 0x8080_8080) >> (8 * j) & 0xFF;
                        quads[k][j] = fma(f32::from_bits(ROUNDER.to_bits() | raised) - zero, step, low);
                    });
                    quads
                },
            );
            tile.own.write(t, average);
        }
    }
}

impl Args {
    /// The step, and the value that the count of steps starts from.
    #[inline(always)]
    unsafe fn grid(&self, t: Thread<'_>, parameters: Global<f32>) -> (f32, f32) {
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            let first = t.load(parameters);
            if self.is_affine != 0 {
                (first, t.load(parameters.at(1)))
            } else {
                (max(first / 127.0, f32::MIN_POSITIVE), 0.0)
            }
        }
    }
}
