//! A group with buffers, on which any collective can be timed and checked.

use std::borrow::Cow;

use super::cases::{EPSILON, Expected, Inputs, MAX_LEN, SHIFT, count_different, count_far};
use super::nccl::{self, Collective};
use super::producer::Producer;
use super::stopwatch::{REPLAYS, Stopwatch};
use rankfold::internal::rules::Rules;
use rankfold::internal::timing::nccl::Nccl;
use rankfold::internal::{cast, cast_mut, rules_of};
use rankfold::{Buffer, Communicator, Graph, Link, Op, Reduction, Result, RmsNorm, bf16};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    AllReduce(Reduction),
    /// A pull with registered input and output.
    ZeroCopy,
    Ring,
    Tree,
    Fused(Reduction),
    Split,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    /// Each rank to the next, in one group.
    SendRecv,
    /// Of each two values as one `i32`.
    IntegerAllReduce,
    Barrier,
    Nccl(Collective),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    /// Each call follows an ordinary kernel that writes its input, whose time counts.
    BehindProducer,
    BackToBack,
}

/// The size is that of the larger buffer.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub call: Call,
    pub tokens: usize,
    pub hidden: usize,
    pub timing: Timing,
}

pub(super) struct Rig<'a> {
    nccl: Option<nccl::Group>,
    ranks: Vec<Rank>,
    stopwatch: Stopwatch,
    inputs: &'a Inputs,
    expected: Expected,
}

struct Rank {
    comm: Communicator,
    producer: Producer,
    /// Input and output: ordinary, then registered.
    buffers: [(Buffer<bf16>, Buffer<bf16>); 2],
    residual: Buffer<bf16>,
    weight: Buffer<bf16>,
    new_residual: Buffer<bf16>,
}

impl<'a> Rig<'a> {
    /// `comms` is a whole group.
    pub fn new(comms: Vec<Communicator>, inputs: &'a Inputs, nccl: Option<Nccl>) -> Result<Self> {
        let queues: Vec<_> = comms.iter().map(|comm| comm.queue().clone()).collect();
        let rank = |comm: Communicator| {
            let (queue, values) = (comm.queue(), &inputs.ranks[comm.rank()]);
            let mut registered = comm.registered_zeros(values.len())?;
            registered.write(values)?;
            Ok(Rank {
                producer: Producer::new(queue, &queues)?,
                buffers: [
                    (queue.upload(values)?, queue.zeros(MAX_LEN)?),
                    (registered, comm.registered_zeros(MAX_LEN)?),
                ],
                residual: queue.upload(&inputs.residual)?,
                weight: queue.upload(&inputs.weight)?,
                new_residual: queue.zeros(MAX_LEN)?,
                comm,
            })
        };
        Ok(Self {
            nccl: nccl.map(|nccl| nccl::Group::new(nccl, &queues, None)).transpose()?,
            ranks: comms.into_iter().map(rank).collect::<Result<_>>()?,
            stopwatch: Stopwatch::new(&queues)?,
            inputs,
            expected: inputs.expected(queues.len()),
        })
    }

    pub fn first_rank(&self) -> &Communicator {
        &self.ranks[0].comm
    }

    pub fn has_nccl(&self) -> bool {
        self.nccl.is_some()
    }

    pub fn rules(&mut self) -> Rules {
        rules_of(&mut self.ranks[0].comm).clone()
    }

    pub fn set_rules(&mut self, rules: &Rules) {
        self.ranks.iter_mut().for_each(|rank| *rules_of(&mut rank.comm) = rules.clone());
    }

    /// The time per call of each replay, after one to warm up, and the number of elements that the
    /// last call got wrong.
    pub fn measure(&mut self, case: Case) -> Result<(Vec<f64>, usize)> {
        let len = case.tokens * case.hidden;
        let calls = calls_in_graph(self.first_rank().link(), len * self.ranks.len());
        let nccl = self.nccl.as_ref();
        if let (Call::Nccl(_), Some(group)) = (case.call, nccl) {
            group.warm_up(|rank| self.ranks[rank].enqueue(case, 0, nccl))?;
        }
        let graphs = self.ranks.iter_mut().map(|rank| rank.capture(case, calls, nccl));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        self.stopwatch.time(&graphs)?;
        let mut samples = Vec::new();
        for replay in 1..=REPLAYS {
            if replay == REPLAYS {
                let poison = vec![bf16::NAN; len];
                for rank in &mut self.ranks {
                    rank.buffers[case.call.buffers()].1.slice_mut(..len)?.write(&poison)?;
                    if case.call.has_norm() {
                        rank.new_residual.slice_mut(..len)?.write(&poison)?;
                    }
                }
            }
            samples.push(self.stopwatch.time(&graphs)? / calls as f64);
        }
        Ok((samples, self.count_wrong(case)?))
    }

    fn count_wrong(&self, Case { call, tokens, hidden, .. }: Case) -> Result<usize> {
        let adds_in_any_order = matches!(
            call,
            Call::Nccl(Collective::AllReduce | Collective::ReduceScatter | Collective::Reduce)
        );
        let (call, count) =
            (call.ours(), if adds_in_any_order { count_far } else { count_different });
        let (len, world, Expected { sum, residual }) =
            (tokens * hidden, self.ranks.len(), &self.expected);
        let (part, inputs) = (len / world, &self.inputs.ranks[..world]);
        let read = |rank: &Rank| rank.buffers[call.buffers()].1.slice(..len)?.to_vec();
        let mut wrong = 0;
        let expected = match call {
            Call::AllReduce(_)
            | Call::ZeroCopy
            | Call::ReduceScatter
            | Call::Reduce
            | Call::Barrier
            | Call::Nccl(_) => sum[..len].to_vec(),
            Call::AllToAll | Call::SendRecv => Vec::new(),
            Call::IntegerAllReduce => self.inputs.sum_of_pairs(world, len),
            Call::Ring => self.inputs.ring(world, len),
            Call::Tree => self.inputs.tree(world, len),
            Call::AllGather => {
                inputs.iter().flat_map(|input| &input[SHIFT..][..part]).copied().collect()
            }
            Call::Broadcast => inputs[0][SHIFT..][..len].to_vec(),
            Call::Fused(_) | Call::Split => {
                let first = read(&self.ranks[0])?;
                wrong += self.inputs.count_badly_normed(&first, residual, hidden);
                first
            }
        };
        for (number, rank) in self.ranks.iter().enumerate() {
            let own: Cow<'_, [bf16]> = match call {
                Call::ReduceScatter => expected[number * part..][..part].into(),
                Call::Reduce if number > 0 => continue,
                Call::AllToAll => inputs
                    .iter()
                    .flat_map(|input| &input[SHIFT + number * part..][..part])
                    .copied()
                    .collect(),
                Call::SendRecv => inputs[(number + world - 1) % world][SHIFT..][..len].into(),
                _ => (&expected).into(),
            };
            wrong += count(&read(rank)?, &own);
            if call.has_norm() {
                wrong += count_different(&rank.new_residual.slice(..len)?.to_vec()?, residual);
            }
        }
        Ok(wrong)
    }
}

/// An even number, for calls with `len` values on all ranks together.
pub(super) fn calls_in_graph(link: Link, len: usize) -> usize {
    match link {
        Link::Peer => 2 * ((64 << 20) / len.max(1)).clamp(5, 100),
        _ => 2 * ((1 << 20) / len.max(1)).clamp(1, 100),
    }
}

impl Call {
    /// The call of ours that gives the same.
    fn ours(self) -> Self {
        match self {
            Self::Nccl(Collective::AllGather) => Self::AllGather,
            Self::Nccl(Collective::ReduceScatter) => Self::ReduceScatter,
            Self::Nccl(Collective::Broadcast) => Self::Broadcast,
            Self::Nccl(Collective::Reduce) => Self::Reduce,
            Self::Nccl(Collective::AllToAll) => Self::AllToAll,
            Self::Nccl(Collective::SendRecv) => Self::SendRecv,
            Self::Nccl(Collective::IntegerAllReduce) => Self::IntegerAllReduce,
            other => other,
        }
    }

    fn buffers(self) -> usize {
        (self == Self::ZeroCopy).into()
    }

    fn has_norm(self) -> bool {
        matches!(self, Self::Fused(_) | Self::Split)
    }
}

impl Rank {
    fn capture(&mut self, case: Case, calls: usize, nccl: Option<&nccl::Group>) -> Result<Graph> {
        let queue = self.comm.queue().clone();
        let call = |shift| self.produce(case, shift).and_then(|()| self.enqueue(case, shift, nccl));
        queue.capture(|| (0..calls).map(|call| call % 2 * SHIFT).try_for_each(call))
    }

    fn produce(&self, Case { call, tokens, hidden, timing }: Case, shift: usize) -> Result<()> {
        let parts = if call.ours() == Call::AllGather { self.comm.world_size() } else { 1 };
        if timing == Timing::BackToBack {
            return Ok(());
        }
        let input = self.buffers[call.buffers()].0.address() + 2 * shift as u64;
        // SAFETY: the input is whole packs of a buffer that outlives the graph.
        unsafe { self.producer.enqueue(input, tokens * hidden / parts) }
    }

    fn enqueue(&mut self, case: Case, shift: usize, nccl: Option<&nccl::Group>) -> Result<()> {
        use rankfold::Algorithm::{Pull, Ring, Tree, TwoShot};
        let Case { call, tokens, hidden, .. } = case;
        let (len, comm, (input, output)) =
            (tokens * hidden, &mut self.comm, &mut self.buffers[call.buffers()]);
        let addresses = (input.address() + 2 * shift as u64, output.address());
        let (input, output) = (input.slice(shift..shift + len)?, output.slice_mut(..len)?);
        let residual =
            (self.residual.slice(shift..shift + len)?, self.new_residual.slice_mut(..len)?);
        let (norm, part) =
            (RmsNorm::new(hidden, self.weight.slice(..hidden)?, EPSILON), len / comm.world_size());
        match call {
            Call::AllReduce(sum) => comm.all_reduce(input, output, sum),
            Call::ZeroCopy => comm.all_reduce(input, output, Op::Sum.using(Pull)),
            Call::Ring => comm.all_reduce(input, output, Op::Sum.using(Ring)),
            Call::Tree => comm.all_reduce(input, output, Op::Sum.using(Tree)),
            Call::Fused(sum) => comm.all_reduce_rms_norm((input, output), residual, &norm, sum),
            Call::Split => comm.all_reduce_rms_norm_split(
                (input, output),
                residual,
                &norm,
                Op::Sum.using(TwoShot),
                || (),
            ),
            Call::AllGather => comm.all_gather(input.slice(..part)?, output),
            Call::ReduceScatter => comm.reduce_scatter(input, output.slice(..part)?, Op::Sum),
            Call::Broadcast => comm.broadcast((input, output), 0),
            Call::Reduce => comm.reduce((input, output), Op::Sum, 0),
            Call::AllToAll => comm.all_to_all((input, output)),
            Call::SendRecv => {
                let (rank, world) = (comm.rank(), comm.world_size());
                comm.group()
                    .send(input, (rank + 1) % world)
                    .recv(output, (rank + world - 1) % world)
                    .end()
            }
            Call::IntegerAllReduce => {
                comm.all_reduce(cast::<i32>(input), cast_mut(output), Op::Sum)
            }
            Call::Barrier => comm.barrier(),
            // SAFETY: both buffers are this queue's, hold `len`, and outlive the graph.
            Call::Nccl(collective) => unsafe {
                nccl.expect("its cases need it").enqueue(comm.rank(), collective, addresses, len)
            },
        }
    }
}
