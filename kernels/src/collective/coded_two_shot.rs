//! The two-shot of encoded tiles over [channels](crate::protocol::channel).
//!
//! It takes the steps of [the exact one](super::raw_two_shot), with a tile for a unit. Tiles pass
//! through shared memory in both directions, so that a link sees only whole cache lines.

use crate::codec::layout::InShared;
use crate::codec::{Coded, Format, TILE_LEN, TILE_VEC8S, Width};
use crate::float::{FloatType, Values};
use crate::protocol::channel::{self, Program, Schedule, Step};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::launch;
use crate::reduce_op::ReduceOp;
use crate::span::{Span, Window};
use crate::unroll::{strided, unroll};
use crate::{Global, Kernel, Pack, Shared, Thread};

const MAX_TILE_PACKS: u32 = Width::HALF.tile_bytes() / 16;
const STAGED_PACKS: u32 = 2 * MAX_TILE_PACKS + 64;

/// The sums of one tile: the first four of every vec8, then the other four.
const SUMS: Shared<Pack> = Shared::new(channel::SHARED_BYTES);
/// Two tiles that take turns, so that one barrier is enough for each.
const OUTGOING: Shared<Pack> = SUMS.at(2 * TILE_VEC8S);
/// Tiles that were copied from the inbox.
const STAGED: Shared<Pack> = OUTGOING.at(2 * MAX_TILE_PACKS);

/// The shared memory of a launch.
pub const SHARED_BYTES: u32 = STAGED.at(STAGED_PACKS).offset_bytes();

/// A launch is sound if it meets the conditions of [`Schedule::run`] and has [`SHARED_BYTES`], the
/// spans are live, equally long and either the same or disjoint, the depth is 2, and an inbox holds two
/// chunks for each peer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub schedule: Schedule,
    pub input: Span,
    pub output: Span,
    /// Its type is the wire's: values are rounded to that on the way in, and on the way out.
    pub format: Format,
    pub dtype: FloatType,
    /// The sum or the average.
    pub op: ReduceOp,
}

pub struct CodedTwoShot;

impl Kernel for CodedTwoShot {
    type Args = Args;
    const MAX_REGISTERS: u32 = 128;

    launch::run_fn!(false, |t, args| args.schedule.run(t, &args.comm, &mut &*args));
}

impl Program for &Args {
    #[inline(always)]
    unsafe fn step(&mut self, t: Thread<'_>, step: Step<'_>) {
        let half = self.schedule.chunk * (self.comm.world - 1);
        let first_slot = if step.chunk(1).is_some() { 0 } else { half };
        let end_slot = if step.chunk(2).is_some() { 2 * half } else { half };
        let mut block = Block { t, args: self, step, turn: 0, staged: (0, 0), end_slot };
        // SAFETY: the conditions of `Args` cover the spans and the inboxes, and the whole block
        // takes every branch. In place, a tile is written out only after the step that read it, or
        // by the thread that read it.
        unsafe {
            block.stage_from(first_slot);
            if let Some(first) = step.chunk(0) {
                block.scatter(first);
            }
            t.wait_for_copies();
            t.barrier();
            if let Some(first) = step.chunk(1) {
                block.reduce(first);
            }
            if let Some(first) = step.chunk(2) {
                block.gather(first, half);
            }
        }
    }
}

/// A block's state during one step. Its unsafe methods are for the whole block, in a sound launch.
///
/// An inbox is a row of *slots* of a tile each, in the order in which they are read.
struct Block<'a> {
    t: Thread<'a>,
    args: &'a Args,
    step: Step<'a>,
    /// Where the next outgoing tile starts.
    turn: u32,
    /// The first slot that is staged, and the first after those.
    staged: (u32, u32),
    /// The first slot that this step has no use for.
    end_slot: u32,
}

impl<'a> Block<'a> {
    #[inline(always)]
    unsafe fn scatter(&mut self, first: u64) {
        let Args { ref comm, schedule, input, format, .. } = *self.args;
        for k in 0..schedule.chunk {
            for peer_index in 0..comm.world - 1 {
                let owner = comm.peer_at(peer_index);
                let Some(tile) = self.tile(input, owner, first + u64::from(k)) else { continue };
                // SAFETY: the owner is a rank, and the slot is in the first half.
                unsafe {
                    for vec8 in self.vec8s() {
                        self.put(vec8, format.encode(self.t, self.load(tile, vec8)));
                    }
                    self.send(k * (comm.world - 1), peer_index, peer_index + 1);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn reduce(&mut self, first: u64) {
        let Args { ref comm, schedule, input, output, format, op, .. } = *self.args;
        let (t, peers) = (self.t, comm.world - 1);
        for k in 0..schedule.chunk {
            let tile = |span| self.tile(span, comm.rank, first + u64::from(k));
            let (Some(own), Some(result)) = (tile(input), tile(output)) else { break };
            // SAFETY: the slots are those of peers, and each vec8's sums are one thread's.
            unsafe {
                for sender in 0..comm.world {
                    let is_own = sender == comm.rank;
                    let staged = self.receive(k * peers + comm.index_of(sender), !is_own);
                    for vec8 in self.vec8s() {
                        let mut sums = format.decode(if is_own {
                            format.encode(t, self.load(own, vec8))
                        } else {
                            format.width.read(staged, vec8)
                        });
                        // Decoded values have the range of a 16-bit type.
                        unroll!(j < 8 => { sums[j] *= op.scale_of_halves() });
                        if sender > 0 {
                            let earlier = load_sums(t, vec8);
                            unroll!(j < 8 => { sums[j] += earlier[j] });
                        }
                        if sender < peers {
                            store_sums(t, vec8, sums);
                        } else {
                            let coded =
                                format.encode(t, op.finish(sums, FloatType::Bf16, comm.world));
                            self.put(vec8, coded);
                            self.store(result, vec8, coded);
                        }
                    }
                }
                self.send((schedule.chunk + k) * peers, 0, peers);
            }
        }
    }

    #[inline(always)]
    unsafe fn gather(&mut self, first: u64, first_slot: u32) {
        let Args { ref comm, schedule, output, format, .. } = *self.args;
        for k in 0..schedule.chunk {
            for peer_index in 0..comm.world - 1 {
                let owner = comm.peer_at(peer_index);
                let Some(tile) = self.tile(output, owner, first + u64::from(k)) else { continue };
                // SAFETY: the slot is in the second half.
                unsafe {
                    let staged = self.receive(first_slot + k * (comm.world - 1) + peer_index, true);
                    for vec8 in self.vec8s() {
                        self.store(tile, vec8, format.width.read(staged, vec8));
                    }
                }
            }
        }
    }

    /// The tile `unit` of a share, if the message has it.
    #[inline(always)]
    fn tile(&self, span: Span, owner: u32, unit: u64) -> Option<Window> {
        let (share, packs) =
            (self.args.schedule.units, TILE_LEN / self.args.dtype.per_pack() as u32);
        let window = span.window((u64::from(owner) * share + unit) * u64::from(packs));
        ((unit < share) & window.reaches(0)).then_some(window)
    }

    #[inline(always)]
    fn vec8s(&self) -> impl Iterator<Item = u32> + use<> {
        strided(self.t.index(), TILE_VEC8S, self.t.block_size())
    }

    #[inline(always)]
    fn tile_packs(&self) -> u32 {
        self.args.format.width.tile_bytes() / 16
    }

    #[inline(always)]
    unsafe fn load(&self, tile: Window, vec8: u32) -> Values {
        // SAFETY: the span is live.
        self.through_wire(unsafe { tile.load_vec8::<false>(self.t, self.args.dtype, vec8) })
    }

    #[inline(always)]
    unsafe fn store(&self, tile: Window, vec8: u32, coded: Coded) {
        let values = self.through_wire(self.args.format.decode(coded));
        // SAFETY: the span is live.
        unsafe { tile.store_vec8::<false>(self.t, self.args.dtype, vec8, values) }
    }

    #[inline(always)]
    fn through_wire(&self, values: Values) -> Values {
        match self.args.format.dtype {
            wire if wire == self.args.dtype => values,
            FloatType::F16 => FloatType::F16.widen(FloatType::F16.narrow(values)),
            _ => FloatType::Bf16.widen(FloatType::Bf16.narrow(values)),
        }
    }

    /// Writes a vec8 of the outgoing tile.
    #[inline(always)]
    unsafe fn put(&self, vec8: u32, coded: Coded) {
        // SAFETY: there is room for the widest tile. It was last read before the latest barrier.
        unsafe {
            self.args.format.width.write(InShared(self.t, OUTGOING.at(self.turn)), vec8, coded)
        }
    }

    /// Stores the outgoing tile to the peers with the indices `first_peer..end_peer`, each time
    /// into this rank's slot after `first_slot`.
    #[inline(always)]
    unsafe fn send(&mut self, first_slot: u32, first_peer: u32, end_peer: u32) {
        let (t, comm, packs) = (self.t, &self.args.comm, self.tile_packs());
        // SAFETY: the caller vouches for the peers and the slots.
        unsafe {
            t.barrier();
            for pack in strided(t.index(), packs, t.block_size()) {
                let bytes = t.load_shared(OUTGOING.at(self.turn + pack));
                for peer_index in first_peer..end_peer {
                    let peer = comm.peer_at(peer_index);
                    let place = (first_slot + comm.own_index_at(peer)) * packs + pack;
                    t.store::<Pack>(self.step.outbox(peer).at(place.into()), bytes);
                }
            }
        }
        self.turn ^= MAX_TILE_PACKS;
    }

    /// The tile in `slot`, if it `is_needed`. Slots are asked for in rising order.
    #[inline(always)]
    unsafe fn receive(&mut self, slot: u32, is_needed: bool) -> InShared<'a> {
        if is_needed & (slot >= self.staged.1) {
            // SAFETY: the barriers keep the copies apart from the reads before and after them.
            unsafe {
                self.t.barrier();
                self.stage_from(slot);
                self.t.wait_for_copies();
                self.t.barrier();
            }
        }
        InShared(
            self.t,
            STAGED.at(slot.wrapping_sub(self.staged.0).wrapping_mul(self.tile_packs())),
        )
    }

    /// Starts to copy as many slots as there is room for.
    #[inline(always)]
    unsafe fn stage_from(&mut self, slot: u32) {
        let (t, packs) = (self.t, self.tile_packs());
        let count = (STAGED_PACKS / packs.max(1)).min(self.end_slot - slot);
        let from: Global<Pack> = self.step.inbox().at((slot * packs).into());
        for pack in strided(t.index(), count * packs, t.block_size()) {
            // SAFETY: the slots lie in the inbox, which no peer stores to in this step.
            unsafe { t.copy_async(STAGED.at(pack), from.at(pack.into())) };
        }
        self.staged = (slot, slot + count);
    }
}

#[inline(always)]
unsafe fn load_sums(t: Thread<'_>, vec8: u32) -> Values {
    // SAFETY: the launch has the shared memory.
    FloatType::join(unsafe {
        [t.load_shared(SUMS.at(vec8)), t.load_shared(SUMS.at(TILE_VEC8S + vec8))]
    })
}

#[inline(always)]
unsafe fn store_sums(t: Thread<'_>, vec8: u32, sums: Values) {
    let [low, high] = FloatType::halve(sums);
    // SAFETY: the launch has the shared memory.
    unsafe {
        t.store_shared(SUMS.at(vec8), low);
        t.store_shared(SUMS.at(TILE_VEC8S + vec8), high);
    }
}
