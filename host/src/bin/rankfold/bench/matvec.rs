//! One token's row-parallel product: with the all-reduce inside its kernel, and as two launches.

use anyhow::Result;
use rankfold::internal::load;
use rankfold::{Buffer, Communicator, Function, Op, Shape, bf16};
use rankfold_kernels::Entry;
use rankfold_kernels::local::matvec::{Args, Operands, Product, ProductAllReduce, SHARED_BYTES};

use super::cases::count_different;
use super::producer::Producer;
use super::report::{Report, Row};
use super::stopwatch::Stopwatch;

const HIDDEN: usize = 4096;
const CALLS: usize = 50;

struct Rank<const WORLD: usize> {
    comm: Communicator,
    producer: Producer,
    product: Function<Operands>,
    fused: Function<Args<WORLD, true>>,
    matrix: Buffer<bf16>,
    vector: Buffer<bf16>,
    output: Buffer<bf16>,
}

/// `comms` is a whole group over peer memory. The vector of the hidden size is split over them.
pub(super) fn measure<const WORLD: usize>(
    comms: Vec<Communicator>,
    report: &mut Report,
) -> Result<()>
where
    ProductAllReduce<WORLD, true>: Entry<Args = Args<WORLD, true>>,
{
    let queues = Vec::from_iter(comms.iter().map(|comm| comm.queue().clone()));
    let (columns, stopwatch) = (HIDDEN / WORLD, Stopwatch::new(&queues)?);
    let (mut rng, mut ranks, mut sums) =
        (fastrand::Rng::with_seed(3), Vec::new(), vec![0.0; HIDDEN]);
    for comm in comms {
        // Small integers, whose sums in `f32` are exact in any order.
        let [matrix, vector] = [HIDDEN * columns, columns]
            .map(|len| Vec::from_iter((0..len).map(|_| bf16::from(rng.i8(-2..=2)))));
        for (sum, row) in sums.iter_mut().zip(matrix.chunks(columns)) {
            *sum +=
                bf16::from_f32(row.iter().zip(&vector).map(|(a, b)| a.to_f32() * b.to_f32()).sum())
                    .to_f32();
        }
        let (queue, device) = (comm.queue(), comm.queue().device());
        let (product, fused) =
            (load::<Product>(device)?, load::<ProductAllReduce<WORLD, true>>(device)?);
        let (matrix, vector, output) =
            (queue.upload(&matrix)?, queue.upload(&vector)?, queue.zeros(HIDDEN)?);
        let producer = Producer::new(queue, &queues)?;
        ranks.push(Rank { comm, producer, product, fused, matrix, vector, output });
    }
    let expected = Vec::from_iter(sums.into_iter().map(bf16::from_f32));
    for (algo, is_fused) in [("unfused", false), ("fused", true)] {
        let mut graphs = Vec::new();
        for rank in &mut ranks {
            rank.output.write(&[bf16::NAN; HIDDEN])?;
            graphs.push(
                rank.comm
                    .queue()
                    .clone()
                    .capture(|| (0..CALLS).try_for_each(|_| rank.forward(is_fused)))?,
            );
        }
        let samples = stopwatch.sample(&graphs, CALLS)?;
        let wrong = ranks
            .iter()
            .map(|rank| Ok(count_different(&rank.output.to_vec()?, &expected)))
            .sum::<Result<_>>()?;
        let (op, algo) = ("matvec_allreduce".into(), algo.into());
        report.row(Row { op, algo, world: WORLD, tokens: 1, hidden: HIDDEN, samples, wrong })?;
    }
    Ok(())
}

impl<const WORLD: usize> Rank<WORLD> {
    /// Each warp has eight rows, and all ranks together have 128 blocks.
    const SHAPE: Shape =
        Shape::new(128 / WORLD as u32, 128 * WORLD as u32).shared_bytes(SHARED_BYTES);

    /// Both forms have the same grid, and follow a kernel that writes the vector.
    fn forward(&mut self, is_fused: bool) -> rankfold::Result<()> {
        let Self { comm, producer, product, fused, matrix, vector, output } = self;
        // SAFETY: the vector is whole packs, and outlives the graph.
        unsafe { producer.enqueue(vector.address(), vector.len())? };
        macro_rules! operands {
            ($launch:ident) => {
                Operands {
                    matrix: $launch.read(&*matrix)?,
                    vector: $launch.read(&*vector)?,
                    output: $launch.write(&mut *output)?,
                }
            };
        }
        if is_fused {
            let mut launch = fused.launch(comm.queue(), Self::SHAPE);
            let operands = operands!(launch);
            // SAFETY: the kernel is ours, and runs the all-reduce over the whole output.
            return unsafe {
                launch.enqueue_with_all_reduce(comm, HIDDEN, |all_reduce| Args {
                    all_reduce,
                    operands,
                })
            };
        }
        let mut launch = product.launch(comm.queue(), Self::SHAPE.dependent(true));
        let operands = operands!(launch);
        // SAFETY: the kernel is ours, and waits for the previous launch.
        unsafe { launch.enqueue(&operands)? };
        comm.all_reduce_in_place(output, Op::Sum)
    }
}
