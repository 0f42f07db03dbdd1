//! A group with its arenas, on which a batch runs again and again.
//!
//! Runs alternate between two sets of inputs, so a result that is left over is wrong.

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use rankfold_kernels::Global;
use rankfold_kernels::local::timing::{Gate, GateArgs};

use super::calls::{Batch, Call, Kind, Type};
use super::check::check;
use super::expected::{EPSILON, Inputs, factor};
use super::faults::{Fault, check_poison};
use rankfold::internal::{self, cast, cast_mut};
use rankfold::{
    Buffer, Communicator, Element, Fp8Scaling, Function, Graph, InOut, Op, Queue, RmsNorm, Shape,
    Steps, View, ViewMut, bf16, f16,
};

pub(super) struct Rig {
    ranks: Vec<Rank>,
    pub inputs: [Inputs; 2],
    rivals: Vec<Rival>,
}

struct Rank {
    comm: Communicator,
    steps: Steps,
    gate: Function<GateArgs>,
    /// A word that stays 0, so that the gate takes all its time.
    closed: Buffer<u32>,
    /// Each holds the rank's own sections, and then the shared ones.
    sets: [Buffer<u8>; 2],
}

/// One rank's buffers for one batch.
struct Arenas {
    input: Buffer<u8>,
    output: Buffer<u8>,
}

/// Other work on a GPU.
struct Rival {
    steps: Steps,
    from: Buffer<u8>,
    to: Buffer<u8>,
}

impl Rig {
    pub fn new(comms: Vec<Communicator>, max_len: usize, rng: &mut Rng) -> Result<Self> {
        let inputs = [(); 2].map(|()| Inputs::random(comms.len(), max_len, rng));
        let mut devices: Vec<_> = comms.iter().map(|comm| comm.queue().device().clone()).collect();
        devices.sort_by_key(internal::ordinal);
        devices.dedup();
        let rival = |device| {
            let queue = Queue::new(device)?;
            Ok(Rival {
                steps: Steps::new(&queue)?,
                from: queue.zeros(32 * max_len)?,
                to: queue.zeros(32 * max_len)?,
            })
        };
        let rank = |comm: Communicator| {
            let queue = comm.queue();
            let upload = |set: &Inputs| {
                let sections = set.own[comm.rank()]
                    .iter()
                    .chain(&set.shared)
                    .zip(Type::ALL.into_iter().cycle());
                queue.upload(
                    &sections
                        .map(|(values, dtype)| dtype.to_bytes(values))
                        .collect::<Vec<_>>()
                        .concat(),
                )
            };
            queue.load_fusions()?;
            Ok(Rank {
                steps: Steps::new(queue)?,
                gate: internal::load::<Gate>(queue.device())?,
                closed: queue.zeros(1)?,
                sets: [upload(&inputs[0])?, upload(&inputs[1])?],
                comm,
            })
        };
        let ranks = comms.into_iter().map(rank).collect::<Result<_>>()?;
        Ok(Self { ranks, rivals: devices.iter().map(rival).collect::<Result<_>>()?, inputs })
    }

    /// In each run, each rank replays a graph or makes plain calls, and every output is checked.
    /// Returns the output arenas of the first.
    pub fn run(&mut self, batch: &Batch, runs: usize, rng: &mut Rng) -> Result<Vec<Vec<u8>>> {
        let all = self.ranks.iter_mut().map(|rank| rank.capture(batch));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        let mut verified: [Option<Vec<Vec<u8>>>; 2] = [None, None];
        for run in 0..runs {
            for Rival { steps, from, to } in &mut self.rivals {
                (0..rng.usize(..32)).try_for_each(|_| steps.place(&mut *to, 0, &*from))?;
            }
            let mut order: Vec<_> = self.ranks.iter_mut().zip(&mut all).collect();
            rng.shuffle(&mut order);
            for (rank, (arenas, graph)) in order {
                rank.steps.place(&mut arenas.input, 0, &rank.sets[run % 2])?;
                if rng.u8(..4) == 0 { rank.enqueue_all(batch, arenas) } else { graph.replay() }?;
            }
            let actual = all
                .iter()
                .map(|(arenas, _)| arenas.output.to_vec())
                .collect::<Result<Vec<_>, _>>()?;
            if verified[run % 2].as_ref() != Some(&actual) {
                check(batch, &self.inputs[run % 2], &actual)?;
                if verified[run % 2].replace(actual).is_some() {
                    bail!("a norm's bits changed from run to run");
                }
            }
        }
        self.rivals.iter().try_for_each(|rival| rival.to.queue().synchronize())?;
        Ok(verified[0].take().unwrap_or_default())
    }

    /// Runs the batch once with a fault on one rank, checks what every rank gets, and resets.
    pub fn run_with_fault(&mut self, batch: &Batch, rng: &mut Rng) -> Result<()> {
        let (world, (fault, odd_batch)) = (self.ranks.len(), Fault::random(batch, rng));
        let odd = rng.usize(..world);
        let batch_of = |rank: usize| if rank == odd { &odd_batch } else { batch };
        // A graph has all its calls enqueued before any fails.
        let all = self.ranks.iter_mut().map(|rank| rank.capture(batch_of(rank.comm.rank())));
        let all = all.collect::<Result<Vec<_>>>()?;
        all.iter().try_for_each(|(_, graph)| graph.replay())?;
        if fault == Fault::Absent {
            self.ranks.iter().for_each(|rank| rank.comm.abort_handle().abort());
        }
        let mut check = || {
            for (number, rank) in self.ranks.iter().enumerate() {
                fault.check_error(number, rank.comm.queue().synchronize())?;
            }
            std::thread::scope(|scope| {
                let resets =
                    self.ranks.iter_mut().map(|Rank { comm, .. }| scope.spawn(|| comm.reset()));
                Vec::from_iter(resets)
                    .into_iter()
                    .try_for_each(|reset| reset.join().expect("a reset does not panic"))
            })?;
            all.iter().enumerate().try_for_each(|(rank, (arenas, _))| {
                check_poison(batch_of(rank), rank, world, &arenas.output.to_vec()?)
            })
        };
        check().with_context(|| format!("with the fault {fault:?} on rank {odd}"))
    }
}

impl Rank {
    fn capture(&mut self, batch: &Batch) -> Result<(Arenas, Graph)> {
        let (queue, comm) = (self.comm.queue().clone(), &self.comm);
        let zeros =
            |len| if batch.is_registered { comm.registered_zeros(len) } else { queue.zeros(len) };
        let mut arenas =
            Arenas { input: zeros(self.sets[0].len())?, output: zeros(batch.output_bytes)? };
        let graph = queue.capture(|| self.enqueue_all(batch, &mut arenas))?;
        Ok((arenas, graph))
    }

    fn enqueue_all(&mut self, batch: &Batch, arenas: &mut Arenas) -> rankfold::Result<()> {
        batch.calls.iter().try_for_each(|call| match call.dtype {
            Type::F32 => self.enqueue::<f32>(call, arenas),
            Type::F16 => self.enqueue::<f16>(call, arenas),
            Type::Bf16 => self.enqueue::<bf16>(call, arenas),
        })
    }

    fn enqueue<T: Element>(&mut self, call: &Call, arenas: &mut Arenas) -> rankfold::Result<()> {
        let (comm, half) = (&mut self.comm, arenas.input.len() / 2);
        // The sections of a half take four, two and two eighths.
        let start = half / 8 * [0, 4, 6][call.dtype as usize];
        let (own, shared): (View<'_, T>, View<'_, T>) =
            (cast(arenas.input.slice(start..)?), cast(arenas.input.slice(half + start..)?));
        let (rank, world) = (comm.rank(), comm.world_size());
        let (input, own_part) = (own.slice(call.input(rank))?, call.part(rank, world));
        let (scales, codes) = (call.scales(), call.codes(rank));
        let (outputs, fp8) = arenas.output.slice_mut(..)?.split_at(scales.start)?;
        let (mut output, new_residual) =
            cast_mut::<T>(outputs.slice(call.outputs(rank))?).split_at(call.len)?;
        if let Some((_, patience_ns)) = call.late.filter(|late| late.0 == rank) {
            let args =
                GateArgs { word: Global::new(self.closed.address()), open_at: 1, patience_ns };
            // SAFETY: the gate only reads the word, which the rank keeps until its graphs are gone.
            unsafe { comm.queue().launch(&self.gate, Shape::new(1, 1), &args)? };
        }
        if call.in_place {
            self.steps.place(&mut output, 0, input)?;
        }
        match call.kind {
            Kind::AllReduce(op, method) if call.in_place => {
                comm.all_reduce_in_place(output, method.of(op))
            }
            Kind::AllReduce(op, method) => comm.all_reduce(input, output, method.of(op)),
            Kind::AllGather if call.in_place => comm.all_gather_in_place(output),
            Kind::AllGather => comm.all_gather(input.slice(own_part)?, output),
            Kind::ReduceScatter(op) if call.in_place => comm.reduce_scatter_in_place(output, op),
            Kind::ReduceScatter(op) => comm.reduce_scatter(input, output.slice(own_part)?, op),
            Kind::Broadcast { root } => comm.broadcast(pair(call, input, output), root),
            Kind::Reduce(op, root) => comm.reduce(pair(call, input, output), op, root),
            Kind::Premultiplied => {
                let factor: T = bytemuck::pod_read_unaligned(&call.dtype.to_bytes(&[factor(rank)]));
                comm.all_reduce_premultiplied(pair(call, input, output), factor)
            }
            Kind::ByteSum(algorithm) if call.in_place => {
                comm.all_reduce_in_place(cast_mut::<u8>(output), Op::Sum.using(algorithm))
            }
            Kind::ByteSum(algorithm) => {
                comm.all_reduce(cast::<u8>(input), cast_mut(output), Op::Sum.using(algorithm))
            }
            Kind::AllToAll { is_uneven: false } => comm.all_to_all(pair(call, input, output)),
            Kind::AllToAll { is_uneven: true } => {
                let parts = call.written(rank, world);
                comm.all_to_all_uneven(input, &parts, output, &parts)
            }
            Kind::Gather { root } => comm.gather(input.slice(own_part)?, output, root),
            Kind::Scatter { root } => comm.scatter(input, output.slice(own_part)?, root),
            Kind::SendRecv { distance } => comm
                .group()
                .send(input, (rank + distance) % world)
                .recv(output, (rank + world - distance) % world)
                .end(),
            Kind::Barrier => comm.barrier(),
            Kind::Norm { hidden, algorithm, is_split, is_sharded, gives_fp8 } => {
                let own = call.residual(rank, world);
                let residual =
                    (shared.slice(call.start..)?.slice(own.clone())?, new_residual.slice(own)?);
                let (values, sum) = (pair(call, input, output), Op::Sum.using(algorithm));
                let mut norm = RmsNorm::new(hidden, shared.slice(..hidden)?, EPSILON);
                if is_sharded {
                    norm = norm.sharded_residual();
                }
                if gives_fp8 {
                    let (before, after) = fp8.split_at(codes.start - scales.start)?;
                    let (codes, scales) =
                        (after.slice(..codes.len())?, before.slice(..scales.len())?);
                    norm = norm.fp8(cast_mut(codes), cast_mut(scales), Fp8Scaling::PerToken);
                }
                if is_split {
                    comm.all_reduce_rms_norm_split(values, residual, &norm, sum, || ())
                } else {
                    comm.all_reduce_rms_norm(values, residual, &norm, sum)
                }
            }
        }
    }
}

fn pair<'a, T: Element>(call: &Call, input: View<'a, T>, output: ViewMut<'a, T>) -> InOut<'a, T> {
    if call.in_place { output.into() } else { (input, output).into() }
}
