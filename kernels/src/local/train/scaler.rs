//! The loss scaler: the factor that unscales and clips gradients, and the scale's next value.

use super::map::norm_and_factor;
use super::{Scalar, Skips, Statuses, begin};
use crate::arch::target::max;
use crate::{Global, Kernel, Thread};

/// The bits of an outcome, which has one for all gradients that were unscaled since the last update.
const FINITE: u32 = 1;
const OVERFLOWED: u32 = 2;

/// A launch of one thread is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UnscaleArgs {
    /// Of the scaled gradients.
    pub squares: Global<f64>,
    pub scale: Scalar,
    /// May be 0.
    pub outcome: Global<u32>,
    pub norm: Global<f32>,
    pub factor: Global<f32>,
    pub statuses: Statuses,
    pub skips: Skips,
    pub limit: f32,
}

/// A launch of one thread is sound if all that it names is live.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct UpdateArgs {
    pub scale: Global<f32>,
    pub outcome: Global<u32>,
    /// The steps without an overflow since the scale last changed.
    pub streak: Global<u64>,
    pub growth_factor: f64,
    pub backoff_factor: f64,
    pub growth_interval: u64,
}

/// Gives the norm of the unscaled gradients, and the factor that unscales and clips them.
pub struct Unscale;

/// Lowers the scale after an overflow, and raises it after a streak without one.
pub struct Update;

impl Kernel for Unscale {
    type Args = UnscaleArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &UnscaleArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `UnscaleArgs`.
        unsafe {
            let inverse = 1.0 / f64::from(args.scale.read(t));
            let (norm, clip) =
                norm_and_factor(t.load(args.squares) * inverse * inverse, args.limit);
            t.store(args.norm, norm);
            t.store(args.factor, (f64::from(clip) * inverse) as f32);
            // The NaN of a step that did not take place is no overflow.
            if !args.outcome.is_null()
                && !args.statuses.have_failed(t)
                && !args.skips.is_abandoned(t)
            {
                let found = if norm.is_finite() { FINITE } else { OVERFLOWED };
                t.store(args.outcome, t.load(args.outcome) | found);
            }
        }
    }
}

impl Kernel for Update {
    type Args = UpdateArgs;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &UpdateArgs) {
        begin(t);
        // SAFETY: the launch meets the conditions of `UpdateArgs`.
        unsafe {
            let (outcome, mut scale) = (t.load(args.outcome), t.load(args.scale));
            let mut streak = t.load(args.streak).saturating_add((outcome & FINITE).into());
            if outcome & OVERFLOWED != 0 {
                // A scale of 0 would never recover.
                (scale, streak) =
                    (max((f64::from(scale) * args.backoff_factor) as f32, f32::MIN_POSITIVE), 0);
            } else if streak >= args.growth_interval {
                let grown = (f64::from(scale) * args.growth_factor) as f32;
                (scale, streak) = (if grown.is_finite() { grown } else { scale }, 0);
            }
            t.store(args.scale, scale);
            t.store(args.streak, streak);
            t.store(args.outcome, 0);
        }
    }
}
