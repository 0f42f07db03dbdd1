//! The calls that take any element type, as one rank's part of a step.

use std::ops::Range;

use rankfold::{Buffer, Communicator, Factor, InOut, Op, Result, View, ViewMut};

use crate::guarded::{Guarded, Side};
use crate::rank_script::{Data, Part};
use crate::reference::assert_same_bytes;
use crate::reference::numbers::{self, NumberType, Numeric};
use crate::script::{Collective, Step};
use crate::with_number;

/// Which call a step makes. Its `len` is that of one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// With the step's algorithm, unless it has a factor.
    AllReduce,
    /// Never in place.
    ReduceScatter,
    /// To this root.
    Reduce(usize),
    /// Of equal parts.
    AllToAll,
    /// To this root, and never in place.
    Gather(usize),
    /// From this root, and never in place.
    Scatter(usize),
    /// Each pair of ranks has a length of its own, up to `len`. The parts lie in reverse order, with gaps.
    Uneven,
    /// A group that sends to the next rank, and then receives from the last.
    Ring,
}

/// Where the factor of a pre-multiplied sum lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residence {
    /// In the call.
    Host,
    /// In a buffer.
    Device,
}

/// One such call.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    /// What is called.
    pub pattern: Pattern,
    /// It stands in for the step's `dtype`.
    pub number: NumberType,
    /// It makes a reduction a pre-multiplied sum.
    pub factor: Option<Residence>,
}

impl Pattern {
    /// Those that compare the whole call among all ranks.
    pub fn even(root: usize) -> [Self; 6] {
        [
            Self::AllReduce,
            Self::ReduceScatter,
            Self::Reduce(root),
            Self::AllToAll,
            Self::Gather(root),
            Self::Scatter(root),
        ]
    }

    /// Whether it takes an operator or a factor.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce(_))
    }

    /// An aligned step with a plain sum.
    pub fn step(self, number: NumberType, len: usize) -> Step {
        Step::of(Collective::Exchange(Exchange { pattern: self, number, factor: None }), len)
    }
}

impl Exchange {
    pub(crate) fn part(self, comm: &Communicator, step: Step) -> Box<dyn Part> {
        with_number!(self.number, T => Box::new(Buffers::<T>::new(comm, self, step)))
    }
}

struct Buffers<T> {
    exchange: Exchange,
    step: Step,
    rank: usize,
    world: usize,
    /// Of all ranks.
    inputs: Vec<Vec<T>>,
    factors: Vec<T>,
    /// What the output held before the call.
    before: Vec<T>,
    /// Absent if in place.
    input: Option<Guarded<T>>,
    output: Guarded<T>,
    factor: Buffer<T>,
}

impl<T: Numeric> Buffers<T> {
    fn new(comm: &Communicator, exchange: Exchange, step: Step) -> Self {
        use Pattern::*;
        let (world, len) = (comm.world_size(), step.len);
        let (input_len, output_len) = match exchange.pattern {
            AllReduce | Reduce(_) | Ring => (len, len),
            ReduceScatter | Scatter(_) => (world * len, len),
            Gather(_) => (len, world * len),
            AllToAll => (world * len, world * len),
            Uneven => (world * (len + 1), world * (len + 1)),
        };
        let in_place =
            step.in_place && matches!(exchange.pattern, AllReduce | Reduce(_) | AllToAll);
        // A graph keeps a factor from the host, so those never change.
        let mut rng = fastrand::Rng::with_seed(len as u64);
        Self {
            exchange,
            step,
            rank: comm.rank(),
            world,
            inputs: vec![vec![T::zeroed(); input_len]; world],
            factors: exchange
                .factor
                .map_or(Vec::new(), |_| (0..world).map(|_| T::ordinary(&mut rng)).collect()),
            before: vec![T::zeroed(); output_len],
            input: (!in_place).then(|| Guarded::of_step(comm, step, input_len, Side::Input)),
            output: Guarded::of_step(comm, step, output_len, Side::Output),
            factor: comm.queue().zeros(1).unwrap(),
        }
    }

    /// Where the part from `sender` to `receiver` of an uneven all-to-all lies, in the buffer that has
    /// a place for each `peer`.
    fn uneven(&self, sender: usize, receiver: usize, peer: usize) -> Range<usize> {
        let start = (self.world - 1 - peer) * (self.step.len + 1);
        start..start + self.step.len * ((sender + 2 * receiver + 3) % 4) / 3
    }

    /// The ranges of the output that the call writes, each with what it gets.
    fn results(&self) -> Vec<(Range<usize>, Vec<T>)> {
        let Self { rank, world, ref inputs, .. } = *self;
        let own = rank * self.step.len..(rank + 1) * self.step.len;
        let op = if self.factors.is_empty() { self.step.method.op } else { Op::Sum };
        let parts = || Vec::from_iter(inputs.iter().map(|input| input[own.clone()].to_vec()));
        let whole = match self.exchange.pattern {
            Pattern::Reduce(root) | Pattern::Gather(root) if root != rank => return Vec::new(),
            Pattern::AllReduce | Pattern::Reduce(_) => {
                numbers::all_reduce(op, inputs, &self.factors)
            }
            Pattern::ReduceScatter => numbers::all_reduce(op, &parts(), &self.factors),
            Pattern::AllToAll => parts().concat(),
            Pattern::Gather(_) => inputs.concat(),
            Pattern::Scatter(root) => inputs[root][own].to_vec(),
            Pattern::Ring => inputs[(rank + world - 1) % world].clone(),
            Pattern::Uneven => {
                let from = |peer: usize| {
                    (
                        self.uneven(peer, rank, peer),
                        inputs[peer][self.uneven(peer, rank, rank)].to_vec(),
                    )
                };
                return (0..world).map(from).collect();
            }
        };
        vec![(0..whole.len(), whole)]
    }

    /// Waits, checks that all else is as it was, and gives each written range with what it should hold.
    fn written(&self, what: &str) -> Vec<(Vec<T>, Vec<T>)> {
        if let Some(input) = &self.input {
            assert_same_bytes(
                &input.read(),
                &self.inputs[self.rank],
                &format!("{what}, the input"),
            );
        }
        let (mut output, mut written) = (self.output.read(), Vec::new());
        for (range, expected) in self.results() {
            written.push((output[range.clone()].to_vec(), expected));
            output[range.clone()].copy_from_slice(&self.before[range]);
        }
        assert_same_bytes(&output, &self.before, &format!("{what}, beside the results"));
        written
    }
}

impl<T: Numeric> Part for Buffers<T> {
    fn refresh(&mut self, _: Data, rng: &mut fastrand::Rng) {
        self.inputs.iter_mut().for_each(|input| *input = numbers::values(rng, input.len()));
        self.before = numbers::values(rng, self.before.len());
        match &mut self.input {
            Some(input) => input.write(&self.inputs[self.rank]),
            None => self.before.clone_from(&self.inputs[self.rank]),
        }
        self.output.write(&self.before);
        if self.exchange.factor == Some(Residence::Device) {
            self.factors.fill_with(|| T::ordinary(rng));
            self.factor.write(&self.factors[self.rank..=self.rank]).unwrap();
        }
    }

    fn enqueue(&mut self, comm: &mut Communicator) -> Result<()> {
        let Self { rank, world, step: Step { method, .. }, .. } = *self;
        let sent = Vec::from_iter((0..world).map(|peer| self.uneven(rank, peer, peer)));
        let received = Vec::from_iter((0..world).map(|peer| self.uneven(peer, rank, peer)));
        let factor = self.exchange.factor.map(|residence| match residence {
            Residence::Host => Factor::from(self.factors[rank]),
            Residence::Device => Factor::from(&self.factor),
        });
        let (input, output) = (self.input.as_ref().map(Guarded::view), self.output.view_mut());
        match (self.exchange.pattern, factor, input) {
            (Pattern::AllReduce, None, Some(input)) => comm.all_reduce(input, output, method),
            (Pattern::AllReduce, None, None) => comm.all_reduce_in_place(output, method),
            (Pattern::AllReduce, Some(factor), _) => {
                comm.all_reduce_premultiplied(pair(input, output), factor)
            }
            (Pattern::Reduce(root), None, _) => comm.reduce(pair(input, output), method.op, root),
            (Pattern::Reduce(root), Some(factor), _) => {
                comm.reduce_premultiplied(pair(input, output), factor, root)
            }
            (Pattern::AllToAll, ..) => comm.all_to_all(pair(input, output)),
            (_, _, None) => unreachable!("only those work in place"),
            (Pattern::ReduceScatter, None, Some(input)) => {
                comm.reduce_scatter(input, output, method.op)
            }
            (Pattern::ReduceScatter, Some(factor), Some(input)) => {
                comm.reduce_scatter_premultiplied(input, output, factor)
            }
            (Pattern::Gather(root), _, Some(input)) => comm.gather(input, output, root),
            (Pattern::Scatter(root), _, Some(input)) => comm.scatter(input, output, root),
            (Pattern::Uneven, _, Some(input)) => {
                comm.all_to_all_uneven(input, &sent, output, &received)
            }
            (Pattern::Ring, _, Some(input)) => comm
                .group()
                .send(input, (rank + 1) % world)
                .recv(output, (rank + world - 1) % world)
                .end(),
        }
    }

    fn check(&self, what: &str) -> u32 {
        let (what, mut checksum) =
            (&format!("{what}, rank {} of {}", self.rank, self.world), crc32fast::Hasher::new());
        for (actual, expected) in self.written(what) {
            match self.exchange.pattern.reduces() {
                true => numbers::assert_same(&actual, &expected, what),
                false => assert_same_bytes(&actual, &expected, what),
            }
            checksum.update(bytemuck::cast_slice(&actual));
        }
        checksum.finalize()
    }

    fn is_poisoned(&self) -> bool {
        let written = self.written(&format!("{:?}", self.step));
        written
            .iter()
            .flat_map(|(actual, _)| bytemuck::cast_slice::<T, u8>(actual))
            .all(|&byte| byte == u8::MAX)
    }

    fn has_output(&self) -> bool {
        self.results().iter().any(|(range, _)| !range.is_empty())
    }
}

fn pair<'a, T: Numeric>(input: Option<View<'a, T>>, output: ViewMut<'a, T>) -> InOut<'a, T> {
    match input {
        Some(input) => (input, output).into(),
        None => output.into(),
    }
}
