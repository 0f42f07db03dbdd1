//! What comes before and after an exchange of gradients, on their own queue.
//!
//! All that a step remembers lies on the device, so graphs of its parts can be replayed in any number.
//! A step works on a copy of the residual, and takes that on only if no call has failed.

use super::fragment::for_elements;
use super::tiles::{BATCH, Flat, Tile, Tiles, owner};
use super::{Scalar, Skips, Statuses, begin};
use crate::unroll::strided;
use crate::{Global, Kernel, Pack, Thread};

/// The words of a step's state. Each is 0 for no.
pub const STATE_WORDS: usize = 4;
/// Whether the sums hold earlier micro-batches once the current one has been packed.
const HAS_SUMS: u64 = 0;
/// Whether they did before it.
const ADDS_SUMS: u64 = 1;
/// Whether a call has failed, or a rank has abandoned the step.
const IS_VOID: u64 = 2;
const HAS_OVERFLOWED: u64 = 3;

/// What becomes of a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Stage {
    Accumulate,
    Exchange,
    Abandon,
}

/// A launch of one thread is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BeginArgs {
    pub state: Global<u32>,
    /// Becomes 1 if the step is abandoned, and 0 otherwise.
    pub abandons: Global<f32>,
    pub stage: Stage,
}

/// A launch of one block is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SettleArgs {
    pub state: Global<u32>,
    pub statuses: Statuses,
    /// The ranks that used each tensor, and then those that abandon. If 0, `skips` is not written.
    pub totals: Global<f32>,
    pub skips: Skips,
    /// As in `BeginArgs`, which may have come too late for the totals.
    pub abandons: Global<f32>,
}

/// A launch is sound if it has a [`BLOCK`](super::tiles::BLOCK) for each tile, and all that it names is
/// live and disjoint. Only `packed` may be the sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub tiles: Tiles,
    pub owners: Global<u32>,
    pub packed: Flat,
    pub state: Global<u32>,
    /// 0, or a flat buffer. So are the two of the residual.
    pub sums: Global<f32>,
    pub residual: Global<f32>,
    /// The step's copy, which is multiplied by the scale.
    pub working_residual: Global<f32>,
    /// Without an address, the scale is not known.
    pub scale: Scalar,
    /// For each tensor, 1 if it has had a gradient in this step and 0 otherwise.
    pub uses: Global<f32>,
    pub skips: Skips,
    /// Non-zero to pack zeros in place of the tiles, or to leave those alone in a step that is void.
    pub spares_tiles: u32,
}

/// Comes before the first [`PackTiles`] of a micro-batch.
pub struct Begin;

/// Writes the tiles, plus any sums of earlier micro-batches, to the packed buffer.
pub struct PackTiles;

/// Comes after the exchange, and decides for all later blocks whether it counts.
pub struct Settle;

/// Finds whether an average is not finite in the type of its tile.
pub struct CheckFinite;

/// Writes the averages to the tiles, and takes on the new residual.
pub struct UnpackTiles;

impl Kernel for Begin {
    type Args = BeginArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, &BeginArgs { state, abandons, stage }: &BeginArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `BeginArgs`.
        unsafe {
            t.store(state.at(ADDS_SUMS), t.load(state.at(HAS_SUMS)));
            t.store(state.at(HAS_SUMS), u32::from(stage == Stage::Accumulate));
            t.store(abandons, if stage == Stage::Abandon { 1.0 } else { 0.0 });
        }
    }
}

impl Kernel for PackTiles {
    type Args = Args;
    const MAX_REGISTERS: u32 = 56;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let (tile, is_used) = (args.tiles.get(t, t.block()), args.spares_tiles == 0);
            let adds_sums = !args.sums.is_null() && t.load(args.state.at(ADDS_SUMS)) != 0;
            let (to, mut packs) = (tile.place_in(args.packed), [Pack::ZERO; BATCH]);
            if is_used {
                packs = tile.own.load(t);
            }
            if adds_sums {
                let (mut quads, sums) =
                    (tile.own.widen(packs), tile.floats_in(args.sums).read::<BATCH>(t));
                for_elements!(k < BATCH, j => { quads[k][j] += sums[k][j] });
                packs = to.narrow(quads);
            } else {
                packs = tile.own.convert(packs, to);
            }
            to.store(t, packs);
            if (t.index() == 0) & (is_used | !adds_sums) {
                t.store(
                    args.uses.at(owner(t, args.owners, t.block())),
                    if is_used { 1.0 } else { 0.0 },
                );
            }
            if !args.residual.is_null() {
                let (mut quads, scale) =
                    (tile.floats_in(args.residual).read::<BATCH>(t), args.scale.read(t));
                for_elements!(k < BATCH, j => { quads[k][j] *= scale });
                tile.floats_in(args.working_residual).write(t, quads);
            }
        }
    }
}

impl Kernel for Settle {
    type Args = SettleArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &SettleArgs) {
        begin(t);
        let (Skips { words, tensors }, has_totals) = (args.skips, !args.totals.is_null());
        // SAFETY: the launch meets the conditions of `SettleArgs`.
        unsafe {
            // A failed call leaves NaN, which counts as used and not as abandoned.
            for tensor in strided(t.index(), if has_totals { tensors } else { 0 }, t.block_size()) {
                t.store(
                    words.at(tensor.into()),
                    u32::from(t.load(args.totals.at(tensor.into())) == 0.0),
                );
            }
            if t.index() == 0 {
                let mut is_abandoned = false;
                if has_totals {
                    is_abandoned = (t.load(args.totals.at(tensors.into())) > 0.0)
                        | (t.load(args.abandons) > 0.0);
                    t.store(words.at(tensors.into()), is_abandoned.into());
                }
                t.store(
                    args.state.at(IS_VOID),
                    u32::from(is_abandoned | args.statuses.have_failed(t)),
                );
                t.store(args.state.at(HAS_OVERFLOWED), 0);
            }
        }
    }
}

impl Kernel for CheckFinite {
    type Args = Args;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.tiles.get(t, t.block());
            let (quads, mut is_finite) = (tile.own.widen(args.average(t, tile)), true);
            for_elements!(k < BATCH, j => { is_finite &= quads[k][j].is_finite() });
            if !is_finite && !args.skips.has(t, owner(t, args.owners, t.block())) {
                t.store(args.state.at(HAS_OVERFLOWED), 1);
            }
        }
    }
}

impl Kernel for UnpackTiles {
    type Args = Args;
    const MAX_REGISTERS: u32 = 48;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let (tile, is_void) =
                (args.tiles.get(t, t.block()), t.load(args.state.at(IS_VOID)) != 0);
            let is_unused = args.skips.has(t, owner(t, args.owners, t.block()));
            let mut packs = args.average(t, tile);
            if is_void | is_unused {
                packs = [Pack([if is_void { u32::MAX } else { 0 }; 4]); BATCH];
            }
            if !is_void | (args.spares_tiles == 0) {
                tile.own.store(t, packs);
            }
            if !is_void & !args.residual.is_null() {
                args.keep_residual(t, tile, is_unused);
            }
        }
    }
}

impl Args {
    /// In the tile's own type.
    #[inline(always)]
    unsafe fn average(&self, t: Thread<'_>, tile: Tile) -> [Pack; BATCH] {
        let from = tile.place_in(self.packed);
        // SAFETY: the caller's launch meets the conditions.
        from.convert(unsafe { from.load(t) }, tile.own)
    }

    /// The optimizer skips a step that overflows, so its residual does not count. A caller who scales by
    /// hand then changes the scale, which the old residual no longer fits either.
    #[inline(always)]
    unsafe fn keep_residual(&self, t: Thread<'_>, tile: Tile, is_unused: bool) {
        let mut quads = [[0.0; 4]; BATCH];
        // SAFETY: the caller's launch meets the conditions.
        unsafe {
            let has_overflowed = t.load(self.state.at(HAS_OVERFLOWED)) != 0;
            let keeps_old = if has_overflowed { !self.scale.address.is_null() } else { is_unused };
            if keeps_old {
                return;
            }
            if !has_overflowed {
                let inverse = 1.0 / self.scale.read(t);
                quads = tile.floats_in(self.working_residual).read(t);
                for_elements!(k < BATCH, j => {
                    let unscaled = quads[k][j] * inverse;
                    quads[k][j] = if unscaled.is_finite() { unscaled } else { 0.0 };
                });
            }
            tile.floats_in(self.residual).write(t, quads);
        }
    }
}
