//! The all-reduces that are a list of hops over [channels](crate::protocol::channel): ring and tree.
//!
//! A *hop* takes a chunk from the input or from slots of the inbox, folds or copies it, and gives
//! it to the output and to some peers. `routes` says which hops a rank makes, and this file makes
//! them. A unit is one pack.

mod routes;

use crate::float::FloatType;
use crate::protocol::channel::{Program, Schedule, Step};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::NOBODY;
use crate::protocol::launch;
use crate::reduce_op::ReduceOp;
use crate::span::Window;
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Thread};
pub use routes::Route;

/// The packs that a thread has in flight.
const BATCH: usize = 2;

/// A launch is sound if it meets the conditions of [`Schedule::run`], an inbox holds two chunks for
/// each peer, and the buffers are live and are what the [`Route`] says.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Global<u8>,
    pub output: Global<u8>,
    pub bytes: u64,
    /// Of a ring's share.
    pub share_bytes: u64,
    pub route: Route,
    /// The group size for a tree, or the number of elements modulo the world size for a ring.
    pub parameter: u32,
    pub dtype: FloatType,
    pub op: ReduceOp,
}

pub struct Routed;

#[derive(Clone, Copy)]
struct Hop {
    /// The steps since its chunk was taken up.
    lag: u32,
    /// The size of the range that its chunks are cut from. 0 for a hop that this rank does not
    /// make.
    bytes: u64,
    /// How far the first unit falls short of a pack, which lets the others be aligned.
    skew: u32,
    input_offset: u64,
    /// Absent if it does not write the output.
    output_offset: Option<u64>,
    /// The number of sources. All but `own` are consecutive slots.
    sources: u32,
    first_slot: u32,
    /// The source that is the input, or [`NOBODY`].
    own: u32,
    /// The ranks whose inputs its fold covers, or 0 if it copies the bits of its one source. Of an
    /// average it gives their mean, since their sum could overflow the element type.
    covers: u32,
    /// The ranks that each slot covers. The last may cover fewer.
    slot_covers: u32,
    to: Targets,
}

/// The ranks `first`, `first + stride`, … below `end`.
#[derive(Clone, Copy)]
struct Targets {
    first: u32,
    end: u32,
    stride: u32,
    slot: u32,
}

impl Kernel for Routed {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    launch::run_fn!(false, |t, args| args.schedule.run(t, &args.comm, &mut &*args));
}

impl Program for &Args {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let chunk = self.schedule.chunk;
        // A ring's hops are numbered by their lag, and are slow to work out for nothing.
        let is_idle = |index| self.route == Route::RING && step.chunk(index).is_none();
        for hop in (0..=self.route.depth(self.comm.world))
            .filter(|&index| !is_idle(index))
            .map(|index| self.hop(index))
        {
            let Some(first) = step.chunk(hop.lag) else { continue };
            for start in strided(t.index(), chunk, BATCH as u32 * t.block_size()) {
                // SAFETY: the routes keep to the buffers and the slots.
                unsafe { self.make(t, step, &hop, first, start) };
            }
        }
    }
}

impl Args {
    /// Makes a hop for the chunk from unit `first` on, for this thread's packs from `start` on.
    #[inline(always)]
    unsafe fn make(&self, t: Thread<'_>, step: Step<'_>, hop: &Hop, first: u64, start: u32) {
        let Self { schedule: Schedule { chunk, .. }, dtype, op, .. } = *self;
        let pack = |k: usize| start + k as u32 * t.block_size();
        let mut units = [hop.unit(0); BATCH];
        unroll!(k < BATCH => {
            units[k] = hop.unit(first + u64::from(pack(k))).only_if(pack(k) < chunk);
        });
        if !units[0].reaches(0) {
            return;
        }
        let within = |buffer: Global<u8>, offset: u64, unit: Window| Window {
            start: buffer.at(offset + unit.start.address()).cast(),
            ..unit
        };
        let place = |inbox: Global<Pack>, slot: u32, k| inbox.at((slot * chunk + pack(k)).into());
        let (mut packs, mut folded) = ([Pack::ZERO; BATCH], [op.start(); BATCH]);
        let mut uncovered = hop.covers;
        // SAFETY: the caller vouches for the hop.
        unsafe {
            for source in 0..hop.sources {
                let slot = hop.first_slot + source - u32::from(source > hop.own);
                unroll!(k < BATCH => {
                    if source == hop.own {
                        packs[k] = within(self.input, hop.input_offset, units[k]).load::<false>(t, 0);
                    } else if units[k].reaches(0) {
                        packs[k] = t.load(place(step.inbox(), slot, k));
                    }
                });
                if hop.covers > 0 {
                    let weight = if source == hop.own { 1 } else { hop.slot_covers.min(uncovered) };
                    uncovered -= weight;
                    unroll!(k < BATCH => { op.take_weighted(&mut folded[k], dtype, packs[k], weight as f32) });
                }
            }
            unroll!(k < BATCH => {
                if hop.covers > 0 {
                    packs[k] = dtype.narrow(op.finish(folded[k], dtype, hop.covers));
                }
            });
            let Targets { first, end, stride, slot } = hop.to;
            for rank in strided(first, end, stride) {
                unroll!(k < BATCH => {
                    if units[k].reaches(0) {
                        t.store(place(step.outbox(rank), slot, k), packs[k]);
                    }
                });
            }
            if let Some(offset) = hop.output_offset {
                unroll!(k < BATCH => { within(self.output, offset, units[k]).store::<false>(t, 0, packs[k]) });
            }
        }
    }
}

impl Hop {
    /// Copies its one source to nowhere.
    const NONE: Self = Self {
        lag: 0,
        bytes: 0,
        skew: 0,
        input_offset: 0,
        output_offset: None,
        sources: 1,
        first_slot: 0,
        own: NOBODY,
        covers: 0,
        slot_covers: 1,
        to: Targets::NONE,
    };

    /// A unit's bytes, as a window whose address counts from the start of the range.
    #[inline(always)]
    fn unit(&self, unit: u64) -> Window {
        let (edge, skew) = (unit * Pack::BYTES, u64::from(self.skew));
        let (start, end) = (edge.saturating_sub(skew), (edge + Pack::BYTES - skew).min(self.bytes));
        Window::new(Global::new(start), end.saturating_sub(start) as i32)
    }
}

impl Targets {
    const NONE: Self = Self { first: 0, end: 0, stride: 1, slot: 0 };

    #[inline(always)]
    fn one(rank: u32, slot: u32) -> Self {
        Self { first: rank, end: rank + 1, slot, ..Self::NONE }
    }
}
