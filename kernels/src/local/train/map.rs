//! Copying, converting and scaling, and the factor that clips a norm.

use super::fragment::for_elements;
use super::tiles::{BATCH, Flat, Tiles, owner};
use super::{Scalar, begin};
use crate::arch::target::sqrt_f64;
use crate::{Global, Kernel, Thread};

/// A launch is sound if it has a [`BLOCK`](super::tiles::BLOCK) for each tile, all that it names is
/// live, and what it writes overlaps nothing that it reads but the same elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub tiles: Tiles,
    pub flat: Flat,
    pub factor: Scalar,
    /// If not 0, the factor's address is that of one for each tensor.
    pub owners: Global<u32>,
    /// Each is non-zero for the flat buffer, and 0 for the tiles themselves.
    pub reads_flat: u32,
    pub writes_flat: u32,
    /// 0 to leave the factor out, which copies bits between equal types.
    pub scales: u32,
}

pub struct Map;

impl Kernel for Map {
    type Args = Args;
    const MAX_REGISTERS: u32 = 40;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        begin(t);
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            let tile = args.tiles.get(t, t.block());
            let side = |is_flat| if is_flat != 0 { tile.place_in(args.flat) } else { tile.own };
            let address = args.factor.address.at(owner(t, args.owners, t.block()));
            let factor = Scalar { address, ..args.factor }.read(t);
            let (from, to) = (side(args.reads_flat), side(args.writes_flat));
            let mut packs = from.load::<BATCH>(t);
            if (args.scales != 0) | (from.dtype != to.dtype) {
                let mut quads = from.widen(packs);
                for_elements!(k < BATCH, j => { quads[k][j] *= factor });
                packs = to.narrow(quads);
            }
            to.store(t, packs);
        }
    }
}

/// A launch is sound if the arrays are disjoint and have `len` values each. It is complete if it
/// has a thread for each.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ClipArgs {
    pub squares: Global<f64>,
    /// May be 0.
    pub norms: Global<f32>,
    pub factors: Global<f32>,
    pub len: u64,
    pub limit: f32,
}

/// From sums of squares to norms, and to the factors that bring those within a limit.
pub struct Clip;

impl Kernel for Clip {
    type Args = ClipArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &ClipArgs) {
        begin(t);
        let at = u64::from(t.block()) * u64::from(t.block_size()) + u64::from(t.index());
        if at < args.len {
            // SAFETY: the arrays are that long.
            unsafe {
                let (norm, factor) = norm_and_factor(t.load(args.squares.at(at)), args.limit);
                t.store(args.factors.at(at), factor);
                if !args.norms.is_null() {
                    t.store(args.norms.at(at), norm);
                }
            }
        }
    }
}

/// The factor is NaN unless the norm is finite.
#[inline(always)]
pub(super) fn norm_and_factor(squares: f64, limit: f32) -> (f32, f32) {
    let norm = sqrt_f64(squares + 1e-12) as f32;
    let factor = if norm > limit { limit / norm } else { 1.0 };
    (norm, if norm.is_finite() { factor } else { f32::NAN })
}
