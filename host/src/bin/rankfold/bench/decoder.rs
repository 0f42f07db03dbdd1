//! A decoder layer under tensor parallelism: cuBLAS's GEMMs, with two fused all-reduces among them.

use anyhow::Result;
use libloading::Library;
use rankfold::internal::timing::nccl::Nccl;
use rankfold::{Buffer, Communicator, Op, RmsNorm, bf16};

use super::cases::{EPSILON, Inputs, count_different, count_far};
use super::cublas::Blas;
use super::nccl::{self, Collective};
use super::report::{Report, Row};
use super::stopwatch::Stopwatch;

/// Those of Llama 3's 8B model. Attention itself is left out, and so is the gate.
const HIDDEN: usize = 4096;
const FEED_FORWARD: usize = 14_336;
const TOKENS: [usize; 3] = [1, 32, 512];
const MOST_TOKENS: usize = TOKENS[2];
const LAYERS: usize = 8;

#[derive(Clone, Copy)]
enum Exchange<'a> {
    /// The norm alone, of a rank's own partial sums.
    None,
    Fused,
    Nccl(&'a nccl::Group),
}

struct Rank {
    comm: Communicator,
    blas: Blas,
    weights: Buffer<bf16>,
    norm_weight: Buffer<bf16>,
    residual: Buffer<bf16>,
    new_residual: Buffer<bf16>,
    normed: Buffer<bf16>,
    inner: Buffer<bf16>,
    partial: Buffer<bf16>,
}

/// `comms` is a whole group.
pub(super) fn measure(
    comms: Vec<Communicator>,
    (library, nccl): (&'static Library, Option<Nccl>),
    inputs: &Inputs,
    report: &mut Report,
) -> Result<()> {
    let queues: Vec<_> = comms.iter().map(|comm| comm.queue().clone()).collect();
    let (stopwatch, world) = (Stopwatch::new(&queues)?, queues.len());
    let mut ranks = comms
        .into_iter()
        .map(|comm| Rank::new(comm, library, inputs))
        .collect::<Result<Vec<_>>>()?;
    let nccl = nccl.map(|nccl| nccl::Group::new(nccl, &queues, None)).transpose()?;
    let ways = [("none", Exchange::None), ("auto", Exchange::Fused)];
    for tokens in TOKENS {
        // cuBLAS loads its kernels at their first use, which could wait for a rank.
        ranks.iter_mut().try_for_each(|rank| rank.layer(tokens, Exchange::None))?;
        for (algo, exchange) in
            ways.into_iter().chain(nccl.as_ref().map(|group| ("nccl", Exchange::Nccl(group))))
        {
            if let Exchange::Nccl(group) = exchange {
                group.warm_up(|rank| ranks[rank].sum_by_nccl(group, tokens))?;
            }
            let capture = |rank: &mut Rank| {
                let queue = rank.comm.queue().clone();
                queue.capture(|| (0..LAYERS).try_for_each(|_| rank.layer(tokens, exchange)))
            };
            let graphs = ranks.iter_mut().map(capture).collect::<Result<Vec<_>, _>>()?;
            let samples = stopwatch.sample(&graphs, LAYERS)?;
            let wrong = count_wrong(&ranks, exchange, &inputs.residual[..tokens * HIDDEN])?;
            let (op, algo) = ("decoder_layer".into(), algo.into());
            report.row(Row { op, algo, world, tokens, hidden: HIDDEN, samples, wrong })?;
        }
    }
    Ok(())
}

/// Checks the last exchange's new residual against the partial sums that went into it.
fn count_wrong(ranks: &[Rank], exchange: Exchange<'_>, residual: &[bf16]) -> Result<usize> {
    let read = |buffer: &Buffer<bf16>| buffer.slice(..residual.len())?.to_vec();
    let partials = ranks.iter().map(|rank| read(&rank.partial)).collect::<Result<Vec<_>, _>>()?;
    let mut wrong = partials.iter().flatten().filter(|value| !value.is_finite()).count();
    for (number, rank) in ranks.iter().enumerate() {
        let parts =
            if let Exchange::None = exchange { &partials[number..=number] } else { &partials };
        let sum = |i: usize| bf16::from_f32(parts.iter().map(|part| part[i].to_f32()).sum());
        let expected = Vec::from_iter((0..).zip(residual).map(|(i, old)| sum(i) + *old));
        let count = if let Exchange::Nccl(_) = exchange { count_far } else { count_different };
        wrong += count(&read(&rank.new_residual)?, &expected);
    }
    Ok(wrong)
}

impl Rank {
    fn new(comm: Communicator, library: &'static Library, inputs: &Inputs) -> Result<Self> {
        let (queue, width) = (comm.queue(), FEED_FORWARD / comm.world_size());
        let rows = |values: &[bf16]| queue.upload(&values[..MOST_TOKENS * HIDDEN]);
        Ok(Self {
            blas: Blas::new(library, queue)?,
            weights: queue.upload(&inputs.repeated(comm.rank(), width * HIDDEN))?,
            norm_weight: queue.upload(&inputs.weight[..HIDDEN])?,
            residual: rows(&inputs.residual)?,
            new_residual: rows(&inputs.residual)?,
            normed: rows(&inputs.ranks[0])?,
            inner: queue.zeros(MOST_TOKENS * width)?,
            partial: queue.zeros(MOST_TOKENS * HIDDEN)?,
            comm,
        })
    }

    fn layer(&mut self, tokens: usize, exchange: Exchange<'_>) -> rankfold::Result<()> {
        let (len, queue) = (tokens * HIDDEN, self.comm.queue().clone());
        for width in [HIDDEN, FEED_FORWARD].map(|all| all / self.comm.world_size()) {
            // SAFETY: the buffers are this queue's, and outlive the graphs.
            unsafe {
                self.blas
                    .linear((&self.normed, &self.weights, &self.inner), [tokens, HIDDEN, width])?;
                self.blas
                    .linear((&self.inner, &self.weights, &self.partial), [tokens, width, HIDDEN])?;
            }
            if let Exchange::Nccl(group) = exchange {
                self.sum_by_nccl(group, tokens)?;
            }
            let (partial, normed) = (self.partial.slice(..len)?, self.normed.slice_mut(..len)?);
            let residual = (self.residual.slice(..len)?, self.new_residual.slice_mut(..len)?);
            let norm = RmsNorm::new(HIDDEN, &self.norm_weight, EPSILON);
            match exchange {
                Exchange::None => queue.rms_norm((partial, normed), residual, &norm),
                Exchange::Fused => {
                    self.comm.all_reduce_rms_norm((partial, normed), residual, &norm, Op::Sum)
                }
                Exchange::Nccl(_) => queue.rms_norm(normed, residual, &norm),
            }?;
        }
        Ok(())
    }

    fn sum_by_nccl(&self, group: &nccl::Group, tokens: usize) -> rankfold::Result<()> {
        let buffers = (self.partial.address(), self.normed.address());
        // SAFETY: both are this queue's, hold that many rows, and outlive the graphs.
        unsafe { group.enqueue(self.comm.rank(), Collective::AllReduce, buffers, tokens * HIDDEN) }
    }
}
