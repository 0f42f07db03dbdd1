//! The all-gather of small parts through the [Lamport buffers](crate::protocol::lamport). With only
//! one rank's part kept it is a broadcast.
//!
//! It is a one-shot, so every column hears from every rank. A copy must carry the sentinel's bits
//! too, so a column is 8 bytes, spread over a pack in which every word has a clear bit.

use crate::protocol::chunks::{Chunks, Cursor};
use crate::protocol::device_comm::DeviceComm;
use crate::protocol::lamport::{Lamport, NOBODY, Payload};
use crate::protocol::launch;
use crate::protocol::phase::PhaseRead;
use crate::span::{load_bytes, store_bytes};
use crate::unroll::unroll;
use crate::{Global, Kernel, Pack, Thread};

/// The bytes of a part in one column.
pub const COLUMN_BYTES: u64 = 8;

const BATCH: usize = 8;

/// A launch is sound if `comm` describes a live communicator, the input is live and has `bytes`,
/// the output has that many for each rank, the input is this rank's part of it or is disjoint, a
/// chunk fits a Lamport buffer, every block is whole warps and has a column, and the launch has the
/// phase's shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub comm: DeviceComm,
    pub input: Global<u8>,
    pub output: Global<u8>,
    pub bytes: u64,
    pub chunks: Chunks,
    /// [`NOBODY`], or the root of a broadcast. The output is then one part, and the input is that
    /// or is disjoint.
    pub root: u32,
}

pub struct AllGather;

impl Kernel for AllGather {
    type Args = Args;
    const MAX_REGISTERS: u32 = 96;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run::<false>(
                t,
                &args.comm,
                #[inline(always)]
                |t| Self::data(t, args),
            )
        }
    }
}

impl AllGather {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(t: Thread<'_>, args: &Args) -> bool {
        let Args { ref comm, input, output, bytes, chunks, root } = *args;
        let is_kept = |part: u32| (root == NOBODY) | (root == part);
        let extent = |at: Cursor| {
            let offset = at.in_message() * COLUMN_BYTES;
            let count = bytes.saturating_sub(offset).min(COLUMN_BYTES) as u32;
            (offset, if at.has_unit(chunks) { count } else { 0 })
        };
        let own_extent = |at: Cursor| if is_kept(comm.rank) { extent(at) } else { (0, 0) };
        let part_bytes = if root == NOBODY { bytes } else { 0 };
        // SAFETY: the conditions of `Args` cover the buffers and the slots. Each column of a chunk
        // is one thread's on every rank, and a block's threads take the same steps.
        unsafe {
            let phase = PhaseRead::start(t, comm, chunks.parity != 0, bytes as u32);
            let mut at = Cursor::by_thread(t);
            let mut own = load(t, input, own_extent(at));
            let mut lamport = Lamport::<BATCH, false>::open(t, comm, phase);
            loop {
                let (column, next, (offset, count)) = (at.in_chunk(), at.next(chunks), extent(at));
                lamport.has_column = at.has_unit(chunks);
                lamport.broadcast(lamport.slot(column, comm.rank), own, lamport.skipped_rank());
                for first in lamport.ranks.batches() {
                    let packs = lamport.take_batch(
                        lamport.slot(column, 0),
                        first,
                        own,
                        lamport.skipped_rank(),
                    );
                    unroll!(k < BATCH => {
                        let part = first + k as u32;
                        if (part < comm.world) & is_kept(part) & lamport.takes_part() {
                            store(t, output.at(u64::from(part) * part_bytes + offset), count, packs[k]);
                        }
                    });
                }
                if next.is_past_end(chunks) {
                    lamport.admit_next_launch();
                    return lamport.has_expired();
                }
                own = load(t, input, own_extent(next));
                if next.starts_chunk(at) {
                    lamport.next_round();
                }
                at = next;
            }
        }
    }
}

#[inline(always)]
unsafe fn load(t: Thread<'_>, input: Global<u8>, (offset, count): (u64, u32)) -> Payload {
    let start = input.at(offset);
    // SAFETY: the caller vouches for the bytes.
    let (low, high) = unsafe {
        if is_one_access(start, count) {
            let bits: u64 = t.load(start.cast());
            (bits as u32, (bits >> 32) as u32)
        } else {
            let Pack([low, high, ..]) = load_bytes(t, start, count);
            (low, high)
        }
    };
    Payload::new(Pack([low & !1, high & !1, low & 1, high & 1]))
}

#[inline(always)]
unsafe fn store(t: Thread<'_>, start: Global<u8>, count: u32, Pack([a, b, c, d]): Pack) {
    let (low, high) = (a | c, b | d);
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        if is_one_access(start, count) {
            t.store(start.cast(), u64::from(low) | u64::from(high) << 32);
        } else {
            store_bytes(t, start, count, Pack([low, high, 0, 0]));
        }
    }
}

#[inline(always)]
fn is_one_access(start: Global<u8>, count: u32) -> bool {
    (u64::from(count) == COLUMN_BYTES) & start.address().is_multiple_of(COLUMN_BYTES)
}
