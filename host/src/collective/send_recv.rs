//! Sends and receives that progress together, and the uneven all-to-all, which is one of each for
//! every rank.

use std::ops::Range;

use rankfold_kernels::collective::send_recv::{self, Args, List, MAX_BYTES, MAX_MESSAGES};
use rankfold_kernels::protocol::device_comm::DeviceComm;
use rankfold_kernels::protocol::wait::POINT_TO_POINT;
use rankfold_kernels::{Global, catalog};

use super::kernels::Variant;
use super::{Call, Collective, Kind, Launcher, Rank, Signature};
use crate::plan::{Pattern, Plan, Protocol, fifos};
use crate::runtime::{ElementType, Region, expect_len};
use crate::transport::Transfer;
use crate::{Error, Result};

/// One send or one receive.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    pub region: Region<'a>,
    pub element: ElementType,
    pub peer: usize,
    pub is_send: bool,
}

/// Its call is [bare](Call::bare).
pub(crate) struct SendRecv<'a> {
    /// The sends and then the receives, each by peer and then in the order of issue.
    messages: Vec<Message<'a>>,
    kind: Kind,
}

impl<'a> SendRecv<'a> {
    pub fn new(mut messages: Vec<Message<'a>>) -> Self {
        messages.sort_by_key(|message| (!message.is_send, message.peer));
        Self { messages, kind: Kind::SendRecv }
    }

    /// Each buffer comes with the range of its elements for each rank.
    pub fn uneven_all_to_all(
        world: usize,
        element: ElementType,
        input: (Region<'a>, &[Range<usize>]),
        output: (Region<'a>, &[Range<usize>]),
    ) -> Result<Self> {
        let mut messages = Vec::with_capacity(2 * world);
        for (argument, (buffer, parts), is_send) in
            [("sent", input, true), ("received", output, false)]
        {
            expect_len(argument, parts.len(), world)?;
            for (peer, part) in parts.iter().enumerate() {
                let (len, size) = (element.len_of(buffer.bytes), element.bytes());
                if part.start > part.end || (part.end > len && size > 0) {
                    let expected = format!("a rising range within 0..{len}");
                    return Err(Error::invalid(
                        argument,
                        format!("{part:?} for rank {peer}"),
                        expected,
                    ));
                }
                messages.push(Message {
                    region: buffer.part(part.start * size, part.len() * size),
                    element,
                    peer,
                    is_send,
                });
            }
        }
        Ok(Self { messages, kind: Kind::UnevenAllToAll })
    }

    /// The sends of `rank` to itself, and its receives from itself.
    fn own(&self, rank: &Rank) -> [&[Message<'a>]; 2] {
        [true, false].map(|is_send| {
            let is_own =
                |list: &&[Message<'_>]| (list[0].is_send, list[0].peer) == (is_send, rank.number());
            self.lists().find(is_own).unwrap_or_default()
        })
    }

    fn lists(&self) -> impl Iterator<Item = &[Message<'a>]> {
        self.messages.chunk_by(|a, b| (a.is_send, a.peer) == (b.is_send, b.peer))
    }

    fn check_copies(&self, rank: &Rank) -> Result<()> {
        let [sends, receives] = self.own(rank);
        if sends.len() != receives.len() {
            let actual =
                format!("this rank in {} sends and {} receives", sends.len(), receives.len());
            return Err(Error::invalid("peer", actual, "so in as many of each, within one group"));
        }
        let describe = |message: &Message<'_>| {
            format!("{} × {}", message.element.len_of(message.region.bytes), message.element)
        };
        let differ = |(a, b): &(&Message<'_>, &Message<'_>)| {
            (a.region.bytes, a.element) != (b.region.bytes, b.element)
        };
        sends.iter().zip(receives).find(differ).map_or(Ok(()), |(send, receive)| {
            Err(Error::invalid(
                "a receive from this rank",
                describe(receive),
                format!("{}, as its send is", describe(send)),
            ))
        })
    }

    /// What is received lies apart from everything else. A copy onto itself counts as that alone.
    fn check_overlaps(&self, rank: &Rank) -> Result<()> {
        let [sends, receives] = self.own(rank);
        let moved = sends
            .iter()
            .zip(receives)
            .filter(|(from, to)| !from.region.is(to.region))
            .map(|(from, _)| from);
        let others = self
            .messages
            .iter()
            .filter(|message| !message.is_send || message.peer != rank.number());
        let mut all =
            Vec::from_iter(others.chain(moved).filter(|message| message.region.bytes > 0));
        all.sort_unstable_by_key(|message| message.region.address);
        let (mut read_end, mut written_end) = (0, 0);
        for &Message { region, is_send, .. } in all {
            if region.address < written_end || (!is_send && region.address < read_end) {
                let second = if is_send || region.address >= written_end {
                    "a part that is sent"
                } else {
                    "another"
                };
                return Err(Error::Overlap { first: "a part that is received", second });
            }
            let end = if is_send { &mut read_end } else { &mut written_end };
            *end = (region.address + region.bytes as u64).max(*end);
        }
        Ok(())
    }

    /// # Safety
    /// The messages have passed their checks, and they and their lists fit the arguments.
    unsafe fn launch_with<const LISTS: usize, const MESSAGES: usize>(
        &self,
        on: &Launcher<'_>,
        variant: &Variant<Args<LISTS, MESSAGES>>,
    ) -> Result<()> {
        let (workspace, fifos) = (on.rank.member.workspace(), on.topology.layout.fifos);
        let (mut lists, mut messages, mut last, mut list_count) =
            ([0; LISTS], [[0; 2]; MESSAGES], List::default(), 0);
        let ([_, own_receives], mut largest) = (self.own(on.rank), 0);
        for list in self.lists().filter(|list| list[0].is_send || list[0].peer != on.rank.number())
        {
            let destinations = if list[0].peer == on.rank.number() { own_receives } else { &[] };
            let mut tasks = 0;
            for (at, message) in list.iter().enumerate() {
                for Message { region, element, .. } in
                    [message].into_iter().chain(destinations.get(at))
                {
                    messages[usize::from(last.messages_end)] =
                        send_recv::Message::words(region.span(), element.code());
                    last.messages_end += 1;
                }
                let bytes = message.region.bytes as u64;
                (tasks, largest) = (tasks.max(fifos.used_by(bytes)), largest.max(bytes));
            }
            last = List {
                peer: list[0].peer as u16,
                sends: list[0].is_send,
                tasks_end: last.tasks_end + tasks as u16,
                ..last
            };
            lists[list_count] = last.to_word();
            list_count += 1;
        }
        let shape = fifos::shape(on.topology, on.budget(variant), last.tasks_end.into(), largest);
        on.most_blocks_to_admit.set(fifos::EARLY_BLOCKS);
        let timeouts = workspace.status.timeouts;
        let timeout =
            if self.is_collective() { timeouts.collective } else { timeouts.point_to_point };
        let args = |comm| Args {
            comm: DeviceComm { timeout_ns: timeout.as_nanos() as u64, ..comm },
            fifos,
            list_count: list_count as u32,
            counts: workspace.fifo_counts(),
            departed: Global::new(workspace.status.departed_address()),
            kind: self.kind as u32,
            cause: if self.is_collective() { 0 } else { POINT_TO_POINT },
            lists,
            messages,
        };
        // SAFETY: the checks and the lists' order are the conditions of `Args`.
        unsafe { on.launch(variant, shape, 0, args) }
    }
}

impl Collective for SendRecv<'_> {
    fn plan(&self, rank: &Rank, _: &Call<'_>) -> Result<Plan> {
        rank.expect_world("to send or receive")?;
        if self.messages.len() > MAX_MESSAGES {
            let actual = format!("{} sends and receives", self.messages.len());
            return Err(Error::invalid("the group", actual, format!("at most {MAX_MESSAGES}")));
        }
        for &Message { region, peer, is_send, .. } in &self.messages {
            let argument = if is_send { "input" } else { "output" };
            rank.check_rank("peer", peer)?;
            rank.queue().expect_same(argument, region.queue)?;
            if region.bytes as u64 >= MAX_BYTES {
                return Err(Error::invalid(
                    argument,
                    format!("{} bytes", region.bytes),
                    "under 1 TiB",
                ));
            }
        }
        self.check_copies(rank)?;
        self.check_overlaps(rank)?;
        Ok(Pattern::OneShot.by(Protocol::Push))
    }

    fn signature(&self, _: &Rank, call: &Call<'_>, plan: Plan) -> Signature {
        let bare = Signature::new(self.kind, call, plan);
        Signature {
            len: self.messages.len(),
            element: self.messages.first().map_or(bare.element, |first| first.element),
            ..bare
        }
    }

    unsafe fn launch(&self, on: &Launcher<'_>, _: &Call<'_>, _: Plan) -> Result<()> {
        let kernels = &on.rank.kernels;
        // SAFETY: planning has checked the messages, each list has one, and the larger arguments hold
        // two lists for every rank.
        unsafe {
            if let Some(nodes) = on.rank.inter_node() {
                let transfer = |&Message { region, element, peer, is_send }| Transfer {
                    region,
                    peer,
                    is_send,
                    tag: element.code() << 1 | u32::from(self.is_collective()),
                };
                return on.transfer(nodes, &Vec::from_iter(self.messages.iter().map(transfer)));
            }
            match self.messages.len() {
                0 => Ok(()),
                1..=send_recv::FEW => {
                    self.launch_with(on, kernels.get::<catalog::SendRecv>().general())
                }
                _ => self.launch_with(on, kernels.get::<catalog::SendRecvMany>().general()),
            }
        }
    }

    fn is_collective(&self) -> bool {
        matches!(self.kind, Kind::UnevenAllToAll)
    }

    fn other_regions(&self) -> Vec<Region<'_>> {
        self.messages.iter().map(|message| message.region).collect()
    }
}
