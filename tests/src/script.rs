//! Sequences of collectives, enqueued with no host wait between them and checked afterwards.

use std::time::Duration;

use rankfold::{Algorithm, Communicator, Graph, Queue};

use crate::all_reduce_call::AllReduceCall;
use crate::data::{Float, Type};
use crate::exchange::Exchange;
use crate::kernels::Staller;
use crate::method::Method;
use crate::norm_call::{Norm, NormCall};
use crate::rank_script::{Data, Part};
use crate::reduce_scatter_call::ReduceScatterCall;
use crate::{copy_call, with_type};

/// Both algorithms of the Lamport buffers.
pub const ALGORITHMS: [Algorithm; 2] = [Algorithm::OneShot, Algorithm::TwoShot];

/// Which collective a step calls. Each has a type that makes and checks the call.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// A plain all-reduce.
    AllReduce,
    /// An all-reduce with residual and RMSNorm, of `len` rows.
    Norm(Norm),
    /// A reduce-scatter into parts of `len`.
    ReduceScatter,
    /// An all-gather of parts of `len`.
    AllGather {
        /// One of [`ELEMENT_BYTES`](copy_call::ELEMENT_BYTES).
        element_bytes: usize,
    },
    /// A broadcast.
    Broadcast {
        /// One of [`ELEMENT_BYTES`](copy_call::ELEMENT_BYTES).
        element_bytes: usize,
        /// The rank whose input is copied.
        root: usize,
    },
    /// A barrier.
    Barrier,
    /// A call of any element type.
    Exchange(Exchange),
}

/// Which of a step's buffers are registered. In place, either stands for the one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registered {
    /// Both are ordinary.
    Neither,
    /// The input alone.
    Input,
    /// The output alone.
    Output,
    /// The input and the output.
    Both,
}

/// One call.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// What is called.
    pub collective: Collective,
    /// The element type.
    pub dtype: Type,
    /// In elements.
    pub len: usize,
    /// The operator and its options.
    pub method: Method,
    /// Whether the output is the input.
    pub in_place: bool,
    /// Seeds the offset of each rank's views. With 0, all are aligned.
    pub misalignment: u8,
    /// A rank that stalls before the call.
    pub late: Option<usize>,
    /// The buffers that peers may use directly.
    pub registered: Registered,
}

impl Step {
    /// An aligned all-reduce that is not in place.
    pub fn new(dtype: Type, len: usize, method: impl Into<Method>) -> Self {
        let (collective, method) = (Collective::AllReduce, method.into());
        let registered = Registered::Neither;
        Self {
            collective,
            dtype,
            len,
            method,
            in_place: false,
            misalignment: 0,
            late: None,
            registered,
        }
    }

    /// The same for another collective, in `f32` and as a sum where that matters.
    pub fn of(collective: Collective, len: usize) -> Self {
        Self { collective, ..Self::new(Type::F32, len, Method::SUM) }
    }

    /// The same call in turn aligned or not, and in place or not, as `turn` counts up.
    #[must_use]
    pub fn varied(self, turn: usize) -> Self {
        let misalignment = if turn & 1 == 0 { 0 } else { turn as u8 };
        Self { misalignment, in_place: turn & 2 != 0, ..self }
    }
}

/// Makes the calls on random data, and checks every result.
pub fn run(ranks: &mut [Communicator], steps: &[Step], seed: u64) {
    let mut script = Script::new(ranks, steps, seed);
    for comm in ranks {
        script.enqueue(comm);
    }
    script.check();
}

/// Captures the calls on every rank but 0, which makes them plainly, and checks several replays.
pub fn replay(ranks: &mut [Communicator], steps: &[Step], replays: usize) {
    let mut script = Script::new(ranks, steps, replays as u64);
    let capture = |comm: &mut Communicator| (comm.rank() > 0).then(|| script.capture(comm));
    let graphs: Vec<_> = ranks.iter_mut().map(capture).collect();
    for _ in 0..replays {
        script.repeat(ranks, &graphs);
    }
}

/// All-reduces one input for each rank, and returns each rank's output.
pub fn reduce_once<T: Float>(
    ranks: &mut [Communicator],
    inputs: &[Vec<T>],
    method: impl Into<Method>,
) -> Vec<Vec<T>> {
    let method: Method = method.into();
    let upload = |comm: &Communicator| comm.queue().upload(&inputs[comm.rank()]).unwrap();
    let mut buffers: Vec<_> = ranks.iter().map(upload).collect();
    for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
        comm.all_reduce_in_place(buffer, method).unwrap();
    }
    buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect()
}

/// The buffers and data of a sequence of calls.
pub struct Script {
    calls: Vec<(Step, Box<dyn Call>)>,
    stallers: Vec<Staller>,
    rng: fastrand::Rng,
}

impl Script {
    /// Allocates and fills the buffers.
    pub fn new(ranks: &[Communicator], steps: &[Step], seed: u64) -> Self {
        let call = |&step: &Step| {
            let call: Box<dyn Call> = with_type!(step.dtype, T => match step.collective {
                Collective::AllReduce => Box::new(AllReduceCall::<T>::new(ranks, step)),
                Collective::Norm(norm) => Box::new(NormCall::<T>::new(ranks, step, norm)),
                Collective::ReduceScatter => Box::new(ReduceScatterCall::<T>::new(ranks, step)),
                Collective::AllGather { element_bytes } => copy_call::new(ranks, step, element_bytes, None),
                Collective::Broadcast { element_bytes, root } => copy_call::new(ranks, step, element_bytes, Some(root)),
                Collective::Exchange(exchange) => Box::new(Vec::from_iter(ranks.iter().map(|comm| exchange.part(comm, step)))),
                Collective::Barrier => Box::new(BarrierCall(ranks.iter().map(|comm| comm.queue().clone()).collect())),
            });
            (step, call)
        };
        let mut script = Self {
            calls: steps.iter().map(call).collect(),
            stallers: ranks.iter().map(|comm| Staller::new(comm.queue())).collect(),
            rng: fastrand::Rng::with_seed(seed),
        };
        script.refresh();
        script
    }

    /// Gives every call new inputs.
    pub fn refresh(&mut self) {
        self.calls.iter_mut().for_each(|(_, call)| call.refresh(&mut self.rng));
    }

    /// Makes all of one rank's calls.
    pub fn enqueue(&mut self, comm: &mut Communicator) {
        for (step, call) in &mut self.calls {
            if step.late == Some(comm.rank()) {
                self.stallers[comm.rank()].stall(Duration::from_micros(100));
            }
            call.enqueue(comm);
        }
    }

    /// Records all of one rank's calls.
    pub fn capture(&mut self, comm: &mut Communicator) -> Graph {
        let queue = comm.queue().clone();
        let record = || {
            self.enqueue(comm);
            Ok(())
        };
        queue.capture(record).unwrap()
    }

    /// Gives every call new inputs, replays each rank's graph or else makes its calls, and checks.
    pub fn repeat(&mut self, ranks: &mut [Communicator], graphs: &[Option<Graph>]) {
        self.refresh();
        for (comm, graph) in ranks.iter_mut().zip(graphs) {
            match graph {
                Some(graph) => graph.replay().unwrap(),
                None => self.enqueue(comm),
            }
        }
        self.check();
    }

    /// Waits, and checks every result.
    pub fn check(&self) {
        for (number, (step, call)) in self.calls.iter().enumerate() {
            call.check(&format!("call {number}, {step:?}"));
        }
    }
}

/// The buffers and data of one step, on all ranks.
pub(crate) trait Call {
    /// Writes new inputs.
    fn refresh(&mut self, rng: &mut fastrand::Rng);
    /// Makes one rank's call, with no wait.
    fn enqueue(&mut self, comm: &mut Communicator);
    /// Waits, and compares all ranks with the reference.
    fn check(&self, what: &str);
}

/// Each rank's part draws the inputs of all.
impl Call for Vec<Box<dyn Part>> {
    fn refresh(&mut self, rng: &mut fastrand::Rng) {
        let shared = rng.fork();
        self.iter_mut().for_each(|part| part.refresh(Data::Random, &mut shared.clone()));
    }

    fn enqueue(&mut self, comm: &mut Communicator) {
        self[comm.rank()].enqueue(comm).unwrap();
    }

    fn check(&self, what: &str) {
        self.iter().for_each(|part| _ = part.check(what));
    }
}

/// A barrier has no result, but it must end on every queue.
struct BarrierCall(Vec<Queue>);

impl Call for BarrierCall {
    fn refresh(&mut self, _: &mut fastrand::Rng) {}

    fn enqueue(&mut self, comm: &mut Communicator) {
        comm.barrier().unwrap();
    }

    fn check(&self, what: &str) {
        self.0.iter().for_each(|queue| queue.synchronize().expect(what));
    }
}
