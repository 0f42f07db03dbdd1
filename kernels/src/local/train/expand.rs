//! From values and their indices back to a dense buffer.

use super::begin;
use super::sources::Sources;
use super::tiles::{BATCH, BLOCK, TILE_LEN, Tiles};
use crate::protocol::device_comm::MAX_WORLD;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Shared, Thread};

/// One source's part of the tile.
const DENSE: Shared<u32> = Shared::new(0);
/// For each source, its first entry that is not before the tile.
const FIRSTS: Shared<u32> = DENSE.at(TILE_LEN);

pub const SHARED_BYTES: u32 = FIRSTS.at(MAX_WORLD as u32).offset_bytes();

/// What the status word is set to.
pub const NOT_ASCENDING: u32 = 1;
pub const OUT_OF_RANGE: u32 = 2;
pub const TOO_MANY: u32 = 3;

/// A launch is sound, whatever the indices are, if the output is one buffer of under 2^32 `f32`,
/// all that it names is live and disjoint, and it has [`SHARED_BYTES`], 64 sources at most and a
/// [`BLOCK`] for each tile, or one if there is none.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub output: Tiles,
    /// Both hold `capacity`.
    pub values: Global<u32>,
    pub indices: Global<u32>,
    /// How many of them count. If 0, all do and none is checked.
    pub kept: Global<u32>,
    pub status: Global<u32>,
    pub sources: Sources,
    pub capacity: u32,
}

pub struct Expand;

impl Kernel for Expand {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        let Args { sources, capacity, .. } = *args;
        let own = |k: usize| Shared::<Pack>::new(0).at(t.index() + k as u32 * BLOCK);
        // SAFETY: the launch meets the conditions of `Args`. Only entries below `kept` are read,
        // and only places in the tile are written. Between sources, a thread touches its own quads
        // alone.
        unsafe {
            let kept = if args.kept.is_null() { capacity } else { args.check(t) };
            let tile = args.output.get(t, t.block());
            let start = tile.offset as u32;
            if t.index() < sources.count {
                let first = first_from(t, sources.of(args.indices, t.index()), kept, start);
                t.store_shared(FIRSTS.at(t.index()), first);
            }
            let average = sources.average(
                #[inline(always)]
                |source| {
                    unroll!(k < BATCH => { t.store_shared(own(k), Pack::ZERO) });
                    t.barrier();
                    let first = t.load_shared(FIRSTS.at(source));
                    let [values, indices] = [args.values, args.indices]
                        .map(|all| sources.of(all, source).at(first.into()));
                    for entry in strided(t.index(), (kept - first).min(TILE_LEN), BLOCK) {
                        let place = t.load(indices.at(entry.into())).wrapping_sub(start);
                        if place >= TILE_LEN {
                            break;
                        }
                        t.store_shared(DENSE.at(place), t.load(values.at(entry.into())));
                    }
                    t.barrier();
                    let mut packs = [Pack::ZERO; BATCH];
                    unroll!(k < BATCH => { packs[k] = t.load_shared(own(k)) });
                    tile.own.of_floats().widen(packs)
                },
            );
            // Rounding would not keep a NaN's payload.
            let mut packs = [Pack::ZERO; BATCH];
            unroll!(k < BATCH => { packs[k] = Pack(average[k].map(f32::to_bits)) });
            tile.own.of_floats().store(t, packs);
        }
    }
}

impl Args {
    /// Reports any fault in this thread's share of the indices. Returns how many may be read.
    #[inline(always)]
    unsafe fn check(&self, t: Thread<'_>) -> u32 {
        let mut at = u64::from(t.block() * BLOCK + t.index());
        // SAFETY: the caller's launch meets the conditions.
        unsafe {
            let claimed = t.load(self.kept);
            let kept = claimed.min(self.capacity);
            let mut fault = if (at == 0) & (claimed > kept) { TOO_MANY } else { 0 };
            while (at < kept.into()) & (claimed == kept) {
                let index = t.load(self.indices.at(at));
                if u64::from(index) >= self.output.len {
                    fault = OUT_OF_RANGE;
                } else if at > 0 && t.load(self.indices.at(at - 1)) >= index {
                    fault = NOT_ASCENDING;
                }
                at += u64::from(t.grid_size() * BLOCK);
            }
            if fault != 0 {
                t.store_relaxed(self.status, fault);
            }
            kept
        }
    }
}

/// The first of `count` ascending `indices` that is at least `bound`, or else `count`.
#[inline(always)]
unsafe fn first_from(t: Thread<'_>, indices: Global<u32>, count: u32, bound: u32) -> u32 {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        // SAFETY: the caller vouches for that many.
        if unsafe { t.load(indices.at(middle.into())) } < bound {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}
