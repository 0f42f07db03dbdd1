//! The benchmark's table of the norm's fusions, behind a producer.

mod check;
mod tensors;

use anyhow::Result;
use rankfold::{Algorithm, Communicator, Link, Reduction};

use super::cases::{HIDDENS, Inputs, SHIFT, Selection};
use super::collectives::AUTO;
use super::producer::Producer;
use super::report::{Report, Row};
use super::rig::calls_in_graph;
use super::stopwatch::{REPLAYS, Stopwatch};
use check::Reference;
use tensors::Tensors;

/// What a call has beside the plain norm. One that gives FP8 gives only that, as TensorRT-LLM's does.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Fp8Static,
    Fp8Token,
    Fp8Groups,
    Experts,
    NormThenAdd,
    F32Weight,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Fused(Reduction),
    /// The all-reduce, and then one kernel for all the rest.
    Unfused,
    Sharded,
}

/// Each with its algo.
type Ways = &'static [(&'static str, Way)];

const AGAINST_PEER: Ways = &[
    ("oneshot", Way::Fused(AUTO.using(Algorithm::OneShot))),
    ("twoshot", Way::Fused(AUTO.using(Algorithm::TwoShot))),
    ("auto", Way::Fused(AUTO)),
];
const AGAINST_UNFUSED: Ways = &[("auto", Way::Fused(AUTO)), ("unfused", Way::Unfused)];
const AGAINST_UNSHARDED: Ways = &[("auto", Way::Sharded), ("unsharded", Way::Fused(AUTO))];

const OPS: [(&str, Form, Ways); 8] = [
    ("allreduce_rmsnorm_fp8_static", Form::Fp8Static, AGAINST_PEER),
    ("allreduce_rmsnorm_fp8_token", Form::Fp8Token, AGAINST_PEER),
    ("moe_finalize_allreduce_rmsnorm", Form::Experts, AGAINST_PEER),
    ("allreduce_rmsnorm_fp8_group", Form::Fp8Groups, AGAINST_UNFUSED),
    ("allreduce_rmsnorm_add_rmsnorm", Form::NormThenAdd, AGAINST_UNFUSED),
    ("allreduce_rmsnorm_f32_weight", Form::F32Weight, AGAINST_UNFUSED),
    ("allreduce_rmsnorm_sharded", Form::Plain, AGAINST_UNSHARDED),
    ("allreduce_rmsnorm_fp8_token_sharded", Form::Fp8Token, AGAINST_UNSHARDED),
];

/// `ranks` is a whole group.
pub(super) fn measure(
    mut ranks: Vec<Communicator>,
    inputs: &Inputs,
    rows: Selection<'_>,
    report: &mut Report,
) -> Result<()> {
    let (world, link) = (ranks.len(), ranks[0].link());
    let queues = Vec::from_iter(ranks.iter().map(|comm| comm.queue().clone()));
    queues.iter().try_for_each(|queue| queue.load_fusions())?;
    let producers = queues.iter().map(|queue| Producer::new(queue, &queues));
    let (producers, stopwatch) =
        (producers.collect::<Result<Vec<_>, _>>()?, Stopwatch::new(&queues)?);
    // Large messages would take minutes in Lamport buffers in host memory.
    let tokens = rows.tokens.iter().copied().filter(|&tokens| link != Link::Host || tokens <= 32);
    for (hidden, tokens) in
        HIDDENS.into_iter().flat_map(|hidden| tokens.clone().map(move |n| (hidden, n)))
    {
        let reference = Reference::new(inputs, world, tokens, hidden);
        let tensors = ranks.iter().map(|comm| Tensors::new(comm, inputs, tokens, hidden));
        let mut tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        let (calls, ones) =
            (calls_in_graph(link, tokens * hidden * world), vec![u32::MAX; tokens * hidden]);
        for (op, form, ways) in OPS {
            for &(algo, way) in ways.iter().filter(|way| rows.has(way.0)) {
                let mut graphs = Vec::new();
                for ((comm, own), producer) in ranks.iter_mut().zip(&mut tensors).zip(&producers) {
                    let queue = comm.queue().clone();
                    let call = |shift| {
                        let (address, len) = own.input(form, shift);
                        // SAFETY: the input is whole packs of a buffer that outlives the graph.
                        unsafe { producer.enqueue(address, len)? };
                        own.enqueue(comm, (form, way), shift)
                    };
                    graphs.push(
                        queue.capture(|| (0..calls).map(|n| n % 2 * SHIFT).try_for_each(call))?,
                    );
                }
                stopwatch.time(&graphs)?;
                let mut samples = Vec::new();
                for replay in 1..=REPLAYS {
                    if replay == REPLAYS {
                        tensors.iter_mut().try_for_each(|own| own.poison(&ones))?;
                    }
                    samples.push(stopwatch.time(&graphs)? / calls as f64);
                }
                let wrong = reference.count_wrong(&tensors, (form, way))?;
                let op = format!("{op}{}", if link == Link::Host { "_host_link" } else { "" });
                report.row(Row { op, algo: algo.into(), world, tokens, hidden, samples, wrong })?;
            }
        }
    }
    Ok(())
}

impl Form {
    /// The values that share a scale, if it gives FP8 with scales of its own.
    fn values_per_scale(self, hidden: usize) -> Option<usize> {
        match self {
            Self::Fp8Token => Some(hidden),
            Self::Fp8Groups => Some(128),
            _ => None,
        }
    }

    fn gives_fp8(self) -> bool {
        matches!(self, Self::Fp8Static | Self::Fp8Token | Self::Fp8Groups)
    }
}
