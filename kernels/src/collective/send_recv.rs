//! Any sends and receives of one rank, over [FIFOs](crate::protocol::fifo), in one launch.
//!
//! A *list* holds the messages to one peer, or those from it, in order. A *task* is one FIFO of a
//! list, and the blocks take the tasks in turn. A block's first thread looks for one of its tasks whose
//! next chunk can move, and then the whole block moves that chunk.
//!
//! # Why no wait lasts for ever
//!
//! A block never waits in one task while another of its own could go on. So all messages progress
//! together, whatever each rank's grid is, as long as all blocks are resident.

use core::cell::Cell;
use core::mem::offset_of;

use super::raw_two_shot::SEGMENT;
use crate::arch::target::POLLS_PER_CLOCK_READ;
use crate::protocol::device_comm::{DeviceComm, MAX_WORLD};
use crate::protocol::fifo::{End, Fifos, MAX_FIFOS};
use crate::protocol::notice::{self, NO_NOTICE};
use crate::protocol::phase::Phase;
use crate::protocol::segment::{arrived, relay, segments};
use crate::protocol::signature::Field;
use crate::protocol::wait::{self, Awaited, give_up};
use crate::protocol::{channel, launch};
use crate::span::{Span, Window};
use crate::unroll::{rolled, strided};
use crate::{Global, Kernel, Pack, Shared, Thread};

/// The arguments of the usual launch, and of the largest that a kernel's 32 KiB of them allow.
pub type Few = Args<FEW, FEW>;
pub type Many = Args<{ 2 * MAX_WORLD }, MAX_MESSAGES>;

pub const FEW: usize = 16;
pub const MAX_MESSAGES: usize = 1920;

/// A message has fewer.
pub const MAX_BYTES: u64 = 1 << 40;

/// The task whose chunk the block moves next, or one of the two that follow.
const CURRENT: Shared<u32> = Shared::new(0);
const FINISHED: u32 = u32::MAX;
const GAVE_UP: u32 = u32::MAX - 1;
/// Two packs for each of the block's tasks.
const TASKS: Shared<Pack> = Shared::new(16);

/// The shared memory of a block with that many tasks.
pub const fn shared_bytes(tasks: u32) -> u32 {
    TASKS.at(2 * tasks).offset_bytes()
}

/// A launch is sound if `comm` describes a live communicator and `fifos` its FIFOs, the blocks are
/// whole warps with [`shared_bytes`], and the messages are live. No two lists have the same peer and
/// direction, and each has a message. What is received overlaps no other message, but for the source of
/// a copy, which it may be. Addresses and sizes may be odd.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args<const LISTS: usize, const MESSAGES: usize> {
    pub comm: DeviceComm,
    pub fifos: Fifos,
    pub list_count: u32,
    /// The count of each FIFO that this rank sends into, and from [`MAX_FIFOS`] on of each that it
    /// receives from, in its device memory. They start at 0.
    pub counts: Global<u32>,
    /// Two words of host memory, with a bit for each rank that has left the group.
    pub departed: Global<u32>,
    /// The kind of call, which a send shares with its receive.
    pub kind: u32,
    /// What a timeout's [cause](wait::MISMATCH) has beside the peer.
    pub cause: u32,
    /// Each is a [`List`].
    pub lists: [u64; LISTS],
    /// Each is a [`Message`].
    pub messages: [[u64; 2]; MESSAGES],
}

/// The lists' messages follow each other, and so do their tasks. A list for this rank itself holds
/// copies: each has a source, and then a destination of the same size.
#[derive(Clone, Copy, Default)]
pub struct List {
    pub peer: u16,
    /// True for copies too.
    pub sends: bool,
    pub messages_end: u16,
    /// It has a task for each FIFO that any of its messages uses.
    pub tasks_end: u16,
}

#[derive(Clone, Copy)]
pub struct Message {
    address: u64,
    /// Its bytes, below the code of its element type.
    header: u64,
}

impl List {
    pub fn to_word(self) -> u64 {
        let fields = [self.peer, self.sends.into(), self.messages_end, self.tasks_end];
        fields.into_iter().rfold(0, |word, field| word << 16 | u64::from(field))
    }
}

impl Message {
    /// `span` has under [`MAX_BYTES`].
    pub fn words(span: Span, element_code: u32) -> [u64; 2] {
        [span.start.address(), span.bytes | u64::from(element_code) << MAX_BYTES.ilog2()]
    }

    #[inline(always)]
    fn span(self) -> Span {
        Span { start: Global::new(self.address), bytes: self.header % MAX_BYTES }
    }
}

pub struct SendRecv<const LISTS: usize, const MESSAGES: usize>;

impl<const LISTS: usize, const MESSAGES: usize> Kernel for SendRecv<LISTS, MESSAGES> {
    type Args = Args<LISTS, MESSAGES>;
    const MAX_REGISTERS: u32 = 128;

    #[inline(always)]
    unsafe fn run(t: Thread<'_>, args: &Self::Args) {
        // SAFETY: the launch meets the conditions of `Args`.
        unsafe {
            launch::run_or::<false>(
                t,
                &args.comm,
                #[inline(always)]
                |t| args.data(t),
                #[inline(always)]
                || {
                    launch::poison_all(t, args.comm.call.outputs);
                    args.fail(t);
                },
            );
        }
    }
}

/// Where a task has got to.
#[derive(Clone, Copy)]
struct Task {
    peer: u32,
    sends: bool,
    workspace: Global<Pack>,
    fifo: u32,
    /// It is done once this is the list's end.
    message: u32,
    messages_end: u32,
    /// The chunks of this message that it has moved.
    turn: u32,
    count: u32,
    /// The awaited flag as it was last acquired. While that lets a chunk move, there is no poll.
    seen: u32,
}

/// What a block's tasks wait for.
struct Peers {
    /// A bit for each.
    ranks: Cell<u64>,
    departed: Global<u32>,
    /// A poll looks at each in turn.
    tasks: u32,
}

// The unsafe methods are for a sound launch.
impl<const LISTS: usize, const MESSAGES: usize> Args<LISTS, MESSAGES> {
    /// Returns whether the rank has given up.
    #[inline(always)]
    unsafe fn data(&self, t: Thread<'_>) -> bool {
        let all = u32::from(self.list(t, self.list_count - 1).tasks_end);
        let tasks = all.saturating_sub(t.block()).div_ceil(t.grid_size().max(1));
        // SAFETY: the whole block takes the loop's branches. Its first thread changes a task, or the
        // current one, only after the barrier that follows the others' loads of them.
        unsafe {
            for place in strided(t.index(), tasks, t.block_size()) {
                self.first_state(t, t.block() + place * t.grid_size()).store(t, place);
            }
            let mut has_failed = Phase::read(t, &self.comm, all).has_failed();
            if self.comm.admit_early != 0 {
                t.admit_next_launch();
            }
            for place in strided(t.index(), tasks, t.block_size()) {
                let task = Task::load(t, place);
                if task.peer != self.comm.rank {
                    let count = t.load(self.count_of(task));
                    // Pairs with the peer's releasing store in `finish_chunk`, as does the poll.
                    let seen = t.load_acquire(self.end(t, task).awaited_flag(task.sends));
                    Task { count, seen, ..task }.store(t, place);
                }
            }
            t.barrier();
            let mut place = tasks.wrapping_sub(1);
            loop {
                if t.index() == 0 {
                    t.store_shared(
                        CURRENT,
                        if has_failed { GAVE_UP } else { self.wait_for_task(t, tasks, place) },
                    );
                }
                t.warp_barrier();
                t.barrier();
                place = t.load_shared(CURRENT);
                if place >= GAVE_UP {
                    return place == GAVE_UP;
                }
                let task = Task::load(t, place);
                has_failed = !self.move_chunk(t, task);
                t.warp_barrier();
                t.barrier();
                if (t.index() == 0) & !has_failed {
                    self.finish_chunk(t, task).store(t, place);
                }
            }
        }
    }

    /// Task `number` of the launch, but for its count and its flag.
    #[inline(always)]
    unsafe fn first_state(&self, t: Thread<'_>, number: u32) -> Task {
        let (mut index, mut before) = (0, List::default());
        while u32::from(self.list(t, index).tasks_end) <= number {
            (index, before) = (index + 1, self.list(t, index));
        }
        let List { peer, sends, messages_end, .. } = self.list(t, index);
        self.skip_to_chunk(
            t,
            Task {
                peer: peer.into(),
                sends,
                // SAFETY: the table has an entry for every rank. It never changes, so this need not wait.
                workspace: Global::new(unsafe { t.load(self.comm.workspaces.at(peer.into())) }),
                fifo: number - u32::from(before.tasks_end),
                message: before.messages_end.into(),
                messages_end: messages_end.into(),
                turn: 0,
                count: 0,
                seen: 0,
            },
        )
    }

    /// The first of the block's `tasks` after `latest` whose chunk can move.
    #[inline(always)]
    unsafe fn wait_for_task(&self, t: Thread<'_>, tasks: u32, latest: u32) -> u32 {
        let (peers, mut found, mut polls) =
            (Peers { ranks: Cell::new(0), departed: self.departed, tasks }, FINISHED, 0);
        // SAFETY: the tasks are the block's, and their flags lie in this rank's workspace.
        let poll = || unsafe {
            polls = channel::ACQUIRING_POLLS.min(polls + 1);
            peers.ranks.set(0);
            for place in rolled(latest.wrapping_add(1), latest.wrapping_add(1) + tasks) {
                let place = place.min(place.wrapping_sub(tasks));
                let task = Task::load(t, place);
                if task.message == task.messages_end {
                    continue;
                }
                let (end, sends) = (self.end(t, task), task.sends);
                let flag = end.awaited_flag(sends);
                let mut is_ready = (task.peer == self.comm.rank) | end.is_ready(sends, task.seen);
                if !is_ready
                    && (polls < channel::ACQUIRING_POLLS
                        || end.is_ready(sends, t.load_relaxed(flag)))
                {
                    let seen = t.load_acquire(flag);
                    is_ready = end.is_ready(sends, seen);
                    Task { seen, ..task }.store(t, place);
                }
                if is_ready {
                    found = place;
                    return None;
                }
                peers.ranks.set(peers.ranks.get() | 1 << task.peer);
            }
            (peers.ranks.get() != 0).then(|| self.cause + peers.ranks.get().trailing_zeros())
        };
        // SAFETY: the communicator is live.
        if unsafe { wait::for_ranks(t, &self.comm, &peers, poll) } { found } else { GAVE_UP }
    }

    /// Returns false in the first thread if the chunk is of a message that differs.
    #[inline(always)]
    unsafe fn move_chunk(&self, t: Thread<'_>, task: Task) -> bool {
        let (own, end, is_copy) =
            (self.chunk(t, task, 0), self.end(t, task), task.peer == self.comm.rank);
        let (from, to) = match task.sends {
            true if is_copy => (own, self.chunk(t, task, 1)),
            true => (own, Window::EMPTY),
            false => (arrived(end.chunk(), own), own),
        };
        let (header, has_header) =
            (self.message(t, task.message).header, (t.index() == 0) & !is_copy);
        // SAFETY: the flag has shown that the slots and the header are this rank's to use.
        unsafe {
            let (mut theirs, mut kind) = (header, self.kind);
            if has_header & task.sends {
                t.store(end.header(), header);
                t.store(end.header().at(1).cast(), self.kind);
            } else if has_header {
                (theirs, kind) = (t.load(end.header()), t.load(end.header().at(1).cast()));
            }
            let slots = (task.sends & !is_copy).then_some(end.chunk());
            for (_, start) in
                segments::<SEGMENT>(t, 1, (own.bytes as u32).div_ceil(Pack::BYTES as u32))
            {
                relay::<SEGMENT, false>(t, start, from, to, slots.into_iter());
            }
            let differs = (theirs != header) | (kind != self.kind);
            if differs {
                core::hint::cold_path();
                let field =
                    if theirs ^ header >= MAX_BYTES { Field::ELEMENT_TYPE } else { Field::LENGTH };
                let field = if kind != self.kind { Field::KIND } else { field };
                give_up(t, &self.comm, field.differs_at(task.peer));
            }
            !differs
        }
    }

    /// Tells the peer that the chunk has moved, and gives the task's next state.
    #[inline(always)]
    unsafe fn finish_chunk(&self, t: Thread<'_>, task: Task) -> Task {
        let end = self.end(t, task);
        if task.peer != self.comm.rank {
            // SAFETY: the flag lies in the peer's workspace, and the count is this task's.
            unsafe {
                if let Some((flag, value)) = end.raised_flag(task.sends) {
                    // Pairs with the peer's acquiring load in `wait_for_task`.
                    t.store_release(flag, value);
                }
                t.store(self.count_of(task), end.next_count());
            }
        }
        self.skip_to_chunk(t, Task { turn: task.turn + 1, count: end.next_count(), ..task })
    }

    /// Poisons all that is received, and tells the other ranks.
    #[inline(always)]
    unsafe fn fail(&self, t: Thread<'_>) {
        let mut first = 0;
        // SAFETY: the messages are live, and this is the warp that poisons.
        unsafe {
            for List { peer, sends, messages_end, .. } in
                rolled(0, self.list_count).map(|index| self.list(t, index))
            {
                for index in rolled(first, messages_end.into()) {
                    if !sends | (u32::from(peer) == self.comm.rank) & ((index - first) % 2 == 1) {
                        launch::poison(t, self.message(t, index).span());
                    }
                }
                first = messages_end.into();
            }
            notice::post(t, &self.comm);
        }
    }

    /// Moves on past the messages that have no more chunks for the task.
    #[inline(always)]
    fn skip_to_chunk(&self, t: Thread<'_>, mut task: Task) -> Task {
        while task.message != task.messages_end
            && (task.fifo | task.turn) != 0
            && self.chunk(t, task, 0).bytes == 0
        {
            task.message += if task.peer == self.comm.rank { 2 } else { 1 };
            task.turn = 0;
        }
        task
    }

    /// The task's next chunk, in the message that many `later` than its own.
    #[inline(always)]
    fn chunk(&self, t: Thread<'_>, task: Task, later: u32) -> Window {
        let span = self.message(t, task.message + later).span();
        let (packs, turn) = (self.fifos.chunk_packs(span.bytes), u64::from(task.turn));
        let number = turn * u64::from(self.fifos.per_peer) + u64::from(task.fifo);
        span.window(number * u64::from(packs)).first(packs)
    }

    #[inline(always)]
    fn end(
        &self,
        t: Thread<'_>,
        task @ Task { peer, workspace, fifo, sends, count, .. }: Task,
    ) -> End {
        self.fifos.end(
            &self.comm,
            (peer, workspace),
            (fifo, sends),
            count,
            self.chunk(t, task, 0).bytes as u32,
        )
    }

    #[inline(always)]
    fn count_of(&self, task: Task) -> Global<u32> {
        let number = self.comm.index_of(task.peer) * self.fifos.per_peer + task.fifo;
        self.counts.at((number + if task.sends { 0 } else { MAX_FIFOS }).into())
    }

    #[inline(always)]
    fn list(&self, t: Thread<'_>, index: u32) -> List {
        // SAFETY: these are the kernel's arguments, and the index is within the array.
        let word = unsafe {
            t.argument(&self.lists, offset_of!(Self, lists), index.min(LISTS as u32 - 1))
        };
        let field = |number: u32| (word >> (16 * number)) as u16;
        List { peer: field(0), sends: field(1) != 0, messages_end: field(2), tasks_end: field(3) }
    }

    #[inline(always)]
    fn message(&self, t: Thread<'_>, index: u32) -> Message {
        let index = index.min(MESSAGES as u32 - 1);
        // SAFETY: as in `list`.
        let word = |at| unsafe {
            t.argument(self.messages.as_flattened(), offset_of!(Self, messages), at)
        };
        Message { address: word(2 * index), header: word(2 * index + 1) }
    }
}

impl Task {
    #[inline(always)]
    unsafe fn load(t: Thread<'_>, place: u32) -> Self {
        // SAFETY: the caller names one of the block's tasks.
        let (Pack([low, high, route, seen]), Pack([message, messages_end, turn, count])) =
            unsafe { (t.load_shared(TASKS.at(2 * place)), t.load_shared(TASKS.at(2 * place + 1))) };
        let workspace = Global::new(u64::from(low) | u64::from(high) << 32);
        Self {
            peer: route / 2 % MAX_WORLD as u32,
            sends: route % 2 == 1,
            workspace,
            fifo: route / 2 / MAX_WORLD as u32,
            message,
            messages_end,
            turn,
            count,
            seen,
        }
    }

    #[inline(always)]
    unsafe fn store(self, t: Thread<'_>, place: u32) {
        let Self { peer, sends, workspace, fifo, message, messages_end, turn, count, seen } = self;
        let route = 2 * (fifo * MAX_WORLD as u32 + peer) + u32::from(sends);
        let address = workspace.address();
        // SAFETY: the caller names one of the block's tasks.
        unsafe {
            t.store_shared(
                TASKS.at(2 * place),
                Pack([address as u32, (address >> 32) as u32, route, seen]),
            );
            t.store_shared(TASKS.at(2 * place + 1), Pack([message, messages_end, turn, count]));
        }
    }
}

impl Awaited for Peers {
    #[inline(always)]
    fn polls_per_clock_read(&self) -> u32 {
        POLLS_PER_CLOCK_READ.div_ceil(self.tasks.max(1))
    }

    #[inline(always)]
    unsafe fn lost(&self, t: Thread<'_>, _: &DeviceComm) -> u32 {
        // SAFETY: the words live as long as the communicator.
        let (low, high) =
            unsafe { (t.load_relaxed(self.departed), t.load_relaxed(self.departed.at(1))) };
        let lost = (u64::from(low) | u64::from(high) << 32) & self.ranks.get();
        if lost == 0 { 0 } else { 1 + lost.trailing_zeros() }
    }

    #[inline(always)]
    unsafe fn notice(&self, t: Thread<'_>, comm: &DeviceComm) -> u32 {
        let (mut peers, mut told) = (self.ranks.get(), NO_NOTICE);
        while peers != 0 {
            // SAFETY: the communicator is live.
            told = told.min(unsafe { notice::Peer(peers.trailing_zeros()).notice(t, comm) });
            peers &= peers - 1;
        }
        told
    }
}
