//! Lamport all-reduce: who sends what in one-shot and in two-shot.
//!
//! The variants of one algorithm are the same on the wire, so each rank picks its own. An `EXACT`
//! one serves sums of whole spans among `N` ranks; the other serves everything.
//!
//! A thread's first column is loaded without streaming, which would cost a call of one token up to
//! 7% in `rankfold bench` on an H100. Choosing by the message's size at run time costs as much.

use super::registers;
use crate::comm::mailbox::{Mailbox, Payload, SLOT_STRIDE, first_slot};
use crate::comm::pieces::{Cursor, Pieces};
use crate::comm::round::Ticket;
use crate::comm::team::Team;
use crate::comm::two_shot::load_batch;
use crate::element::Dtype;
use crate::fold::Fold;
use crate::span::Span;
use crate::unroll::unroll;
use crate::{Kernel, Pack, Thread};

/// With fewer, `ptxas` works values out again between a load and its send, and small calls take 3%
/// longer in `rankfold bench` on an H100.
const REGISTERS: [u32; 3] = [48, 64, 96];

/// The arguments of both algorithms.
///
/// A launch is sound if `team` describes a live communicator, the spans are live, equally long and
/// either the same or disjoint, a piece fits the mailbox, every block is whole warps and has a column, and the launch
/// has the ticket's shared memory. An `EXACT` kernel also needs `N` ranks and whole spans, and always sums.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    pub team: Team,
    pub input: Span,
    pub output: Span,
    pub pieces: Pieces,
    pub dtype: Dtype,
    pub fold: Fold,
}

/// Every rank sends everything to every peer, and sums it all. A column is one pack.
pub struct OneShot<const N: usize, const EXACT: bool>;

/// Each rank sums a share and sends it back: see [`two_shot`](crate::comm::two_shot).
pub struct TwoShot<const N: usize, const EXACT: bool>;

impl<const N: usize, const EXACT: bool> Kernel for OneShot<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, REGISTERS);

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe { one_shot::<N, EXACT>(t, args) }
    }
}

impl<const N: usize, const EXACT: bool> Kernel for TwoShot<N, EXACT> {
    type Args = Args;
    const MAX_REGISTERS: u32 = registers(N, EXACT, REGISTERS);

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe { two_shot::<N, EXACT>(t, args) }
    }
}

impl Args {
    #[inline(always)]
    fn fold<const EXACT: bool>(&self) -> Fold {
        if EXACT { Fold::Sum } else { self.fold }
    }

    /// # Safety
    /// As for [`Ticket::draw`].
    #[inline(always)]
    unsafe fn draw_ticket(&self, t: Thread<'_>) -> Ticket {
        let arguments = self.input.bytes as u32 ^ self.dtype as u32;
        // SAFETY: the caller has the same duties.
        unsafe { Ticket::draw(t, &self.team, self.pieces.parity != 0, arguments) }
    }
}

#[inline(always)]
unsafe fn one_shot<const N: usize, const EXACT: bool>(t: Thread<'_>, args: &Args) {
    let Args { ref team, input, output, pieces, dtype, .. } = *args;
    // SAFETY: the conditions of `Args` cover the spans and the slots. Each column of a piece is
    // one thread's on every rank, and a block's threads take the same steps.
    unsafe {
        let load = |at: Cursor, is_first| {
            let column = input.window(at.in_message()).kept_if(is_first);
            column.only_if(at.has_unit(pieces)).load::<EXACT>(t, 0)
        };
        let ticket = args.draw_ticket(t);
        let mut at = Cursor::by_thread(t);
        let mut pack = load(at, true);
        let mut mailbox = Mailbox::<N, EXACT>::open(t, team, ticket);
        loop {
            let own = Payload::new(pack);
            mailbox.has_column = at.has_unit(pieces);
            mailbox.broadcast(mailbox.slot(at.in_piece(), team.rank), own, mailbox.spared());
            let next = at.next(pieces);
            pack = load(next, false);
            let sum =
                mailbox.fold(at.in_piece(), own, mailbox.spared(), dtype, args.fold::<EXACT>());
            if next.is_past_end(pieces) {
                mailbox.admit_next_launch();
            }
            output.window(at.in_message()).only_if(mailbox.takes_part()).store::<EXACT>(t, 0, sum);
            if next.is_past_end(pieces) {
                break;
            }
            if next.starts_piece(at) {
                mailbox.turn();
            }
            at = next;
        }
    }
}

#[inline(always)]
unsafe fn two_shot<const N: usize, const EXACT: bool>(t: Thread<'_>, args: &Args) {
    let Args { ref team, input, pieces, .. } = *args;
    // SAFETY: as in `one_shot`.
    unsafe {
        // With a single batch, the loads are in flight while the mailbox opens or turns.
        let load_ahead = |at: Cursor, is_first| {
            let column = input.window(first_slot(at.in_message(), N as u32)).kept_if(is_first);
            load_batch::<N, EXACT>(t, column.only_if(EXACT && at.has_unit(pieces)), 0, N as u32)
        };
        let ticket = args.draw_ticket(t);
        let mut at = Cursor::by_thread(t);
        let mut packs = load_ahead(at, true);
        let mut mailbox = Mailbox::<N, EXACT>::open(t, team, ticket);
        loop {
            mailbox.has_column = at.has_unit(pieces);
            two_shot_column(t, args, &mut mailbox, at, packs);
            let next = at.next(pieces);
            if next.is_past_end(pieces) {
                break;
            }
            packs = load_ahead(next, false);
            if next.starts_piece(at) {
                mailbox.turn();
            }
            at = next;
        }
    }
}

/// If `EXACT`, `packs` is the column's input.
///
/// # Safety
/// The launch meets the conditions of `Args`, and the whole warp makes this call.
#[inline(always)]
unsafe fn two_shot_column<const N: usize, const EXACT: bool>(
    t: Thread<'_>,
    args: &Args,
    mailbox: &mut Mailbox<'_, N, EXACT>,
    at: Cursor,
    mut packs: [Pack; N],
) {
    let (ranks, column) = (mailbox.ranks, at.in_piece());
    let first_pack = first_slot(at.in_message(), ranks.world());
    let mut own = Pack::ZERO;
    // SAFETY: the conditions of `Args` cover the spans and the slots.
    unsafe {
        for first in ranks.batches() {
            if !EXACT {
                packs = load_batch::<N, false>(
                    t,
                    args.input.window(first_pack).only_if(mailbox.has_column),
                    first,
                    ranks.world(),
                );
            }
            mailbox.scatter(column, first, packs, &mut own);
        }
        let sum = mailbox.reduce(column, own, mailbox.spared(), args.dtype, args.fold::<EXACT>());
        if at.next(args.pieces).is_past_end(args.pieces) {
            mailbox.admit_next_launch();
        }
        for first in ranks.batches() {
            let sums = mailbox.gather(column, first, sum, mailbox.spared());
            let output = args.output.window(first_pack).only_if(mailbox.takes_part());
            unroll!(k < N => {
                let owner = first + k as u32;
                if owner < ranks.world() {
                    output.store::<EXACT>(t, owner * SLOT_STRIDE, sums[k]);
                }
            });
        }
    }
}
