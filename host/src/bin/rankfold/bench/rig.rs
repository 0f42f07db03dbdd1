//! A group with buffers, on which any collective can be timed and checked.

use super::cases::{EPSILON, Expected, Inputs, MAX_LEN, SHIFT, count_different};
use super::stopwatch::{REPLAYS, Stopwatch};
use rankfold::internal::rules::Rules;
use rankfold::internal::rules_of;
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
    Barrier,
}

/// The size is that of the larger buffer.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub call: Call,
    pub tokens: usize,
    pub hidden: usize,
}

pub(super) struct Rig<'a> {
    ranks: Vec<Rank>,
    stopwatch: Stopwatch,
    inputs: &'a Inputs,
    expected: Expected,
}

struct Rank {
    comm: Communicator,
    /// Input and output: ordinary, then registered.
    buffers: [(Buffer<bf16>, Buffer<bf16>); 2],
    residual: Buffer<bf16>,
    weight: Buffer<bf16>,
    new_residual: Buffer<bf16>,
}

impl<'a> Rig<'a> {
    /// `comms` is a whole group.
    pub fn new(comms: Vec<Communicator>, inputs: &'a Inputs) -> Result<Self> {
        let queues: Vec<_> = comms.iter().map(|comm| comm.queue().clone()).collect();
        let rank = |comm: Communicator| {
            let (queue, values) = (comm.queue(), &inputs.ranks[comm.rank()]);
            let mut registered = comm.registered_zeros(values.len())?;
            registered.write(values)?;
            Ok(Rank {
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
            ranks: comms.into_iter().map(rank).collect::<Result<_>>()?,
            stopwatch: Stopwatch::new(&queues)?,
            inputs,
            expected: inputs.expected(queues.len()),
        })
    }

    pub fn first_rank(&self) -> &Communicator {
        &self.ranks[0].comm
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
        let all = (len * self.ranks.len()).max(1);
        let calls = match self.first_rank().link() {
            Link::Peer => 2 * ((64 << 20) / all).clamp(5, 100),
            _ => 2 * ((1 << 20) / all).clamp(1, 100),
        };
        let graphs = self.ranks.iter_mut().map(|rank| rank.capture(case, calls));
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

    fn count_wrong(&self, Case { call, tokens, hidden }: Case) -> Result<usize> {
        let (len, world, Expected { sum, residual }) =
            (tokens * hidden, self.ranks.len(), &self.expected);
        let (part, inputs) = (len / world, &self.inputs.ranks[..world]);
        let read = |rank: &Rank| rank.buffers[call.buffers()].1.slice(..len)?.to_vec();
        let mut wrong = 0;
        let expected = match call {
            Call::AllReduce(_) | Call::ZeroCopy | Call::ReduceScatter | Call::Barrier => {
                sum[..len].to_vec()
            }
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
            let own = if call == Call::ReduceScatter {
                &expected[number * part..][..part]
            } else {
                &expected
            };
            wrong += count_different(&read(rank)?, own);
            if call.has_norm() {
                wrong += count_different(&rank.new_residual.slice(..len)?.to_vec()?, residual);
            }
        }
        Ok(wrong)
    }
}

impl Call {
    fn buffers(self) -> usize {
        (self == Self::ZeroCopy).into()
    }

    fn has_norm(self) -> bool {
        matches!(self, Self::Fused(_) | Self::Split)
    }
}

impl Rank {
    fn capture(&mut self, case: Case, calls: usize) -> Result<Graph> {
        let queue = self.comm.queue().clone();
        queue.capture(|| (0..calls).try_for_each(|call| self.enqueue(case, call % 2 * SHIFT)))
    }

    fn enqueue(&mut self, Case { call, tokens, hidden }: Case, shift: usize) -> Result<()> {
        use rankfold::Algorithm::{Pull, Ring, Tree, TwoShot};
        let (len, comm, (input, output)) =
            (tokens * hidden, &mut self.comm, &mut self.buffers[call.buffers()]);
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
            Call::Barrier => comm.barrier(),
        }
    }
}
