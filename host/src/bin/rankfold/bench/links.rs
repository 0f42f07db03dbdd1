//! Timing the encoded all-reduce over one link, and the host link itself.

use anyhow::{Result, ensure};

use super::cases::{Inputs, SHIFT, count_different};
use super::codecs::CODECS;
use super::median;
use super::report::{Report, Row};
use super::stopwatch::Stopwatch;
use rankfold::internal::timing::enqueue_copy;
use rankfold::{Codec, Communicator, Device, Link, Op, Queue, bf16};

const TOKENS: usize = 2048;
const HIDDEN: usize = 4096;
const LEN: usize = TOKENS * HIDDEN;
const CALLS: usize = 6;

/// `ranks` is a whole group.
pub(super) fn measure(
    mut ranks: Vec<Communicator>,
    inputs: &Inputs,
    report: &mut Report,
) -> Result<()> {
    let (world, link) = (ranks.len(), ranks[0].link());
    let queues: Vec<_> = ranks.iter().map(|comm| comm.queue().clone()).collect();
    let stopwatch = Stopwatch::new(&queues)?;
    let mut buffers = Vec::new();
    for (queue, values) in queues.iter().zip(&inputs.ranks) {
        buffers.push((queue.upload(&values[..SHIFT + LEN])?, queue.zeros(LEN)?));
    }
    for codec in CODECS {
        let mut graphs = Vec::new();
        for ((comm, queue), (input, output)) in ranks.iter_mut().zip(&queues).zip(&mut buffers) {
            let call = |call: usize| {
                let input = input.slice(call % 2 * SHIFT..)?.slice(..LEN)?;
                comm.all_reduce(input, &mut *output, Op::Sum.encoded(codec))
            };
            graphs.push(queue.capture(|| (0..CALLS).try_for_each(call))?);
        }
        let (samples, expected) = (stopwatch.sample(&graphs, CALLS)?, sum(codec, inputs, world)?);
        let mut wrong = 0;
        for (_, output) in &buffers {
            wrong += count_different(&output.to_vec()?, &expected);
        }
        let (op, algo) = (format!("allreduce_{link}_link"), codec.to_string());
        report.row(Row { op, algo, world, tokens: TOKENS, hidden: HIDDEN, samples, wrong })?;
    }
    if link == Link::Host {
        measure_bus(queues[0].device(), inputs, report)?;
    }
    Ok(())
}

/// What the last call must give.
fn sum(codec: Codec, inputs: &Inputs, world: usize) -> Result<Vec<bf16>> {
    let round_trip = |values: &[f32]| codec.decode::<f32>(&codec.encode(values), LEN);
    let mut total = vec![0.0; LEN];
    for values in &inputs.ranks[..world] {
        let values: Vec<_> = values[SHIFT..][..LEN].iter().map(|value| value.to_f32()).collect();
        total.iter_mut().zip(round_trip(&values)?).for_each(|(total, value)| *total += value);
    }
    Ok(round_trip(&total)?.into_iter().map(bf16::from_f32).collect())
}

/// The rates at which the copy engines move data to and from pinned memory: each alone, and both at
/// once.
fn measure_bus(device: &Device, inputs: &Inputs, report: &mut Report) -> Result<()> {
    const BYTES: usize = 2 * LEN;
    let queues = [Queue::new(device)?, Queue::new(device)?];
    let values = &inputs.ranks[0][..LEN];
    let (source, target) = (queues[0].upload(values)?, queues[1].zeros::<bf16>(LEN)?);
    // It is never given back, so no failure below can free it under a pending copy.
    let pinned = rankfold::internal::leak_host_memory(&queues[0], 2 * BYTES)?;
    let copies = |queue: &Queue, from: u64, to: u64| {
        // SAFETY: the ranges are disjoint and live, and the stopwatch waits for each replay.
        let copy = |_| unsafe { enqueue_copy(queue, from, to, BYTES) };
        queue.capture(|| (0..CALLS).try_for_each(copy))
    };
    let there = |to| copies(&queues[0], source.address(), to);
    let back = || copies(&queues[1], pinned, target.address());
    let mut rates = Vec::new();
    for (name, queues, graphs) in [
        ("host_link_write", &queues[..1], vec![there(pinned)?]),
        ("host_link_read", &queues[1..], vec![back()?]),
        ("host_link_each_way", &queues[..], vec![there(pinned + BYTES as u64)?, back()?]),
    ] {
        let microseconds = median(Stopwatch::new(queues)?.sample(&graphs, CALLS)?);
        rates.push((name, BYTES as f64 / microseconds / 1e3));
    }
    ensure!(count_different(&target.to_vec()?, values) == 0, "a copy through host memory is wrong");
    rates.into_iter().try_for_each(|(name, rate)| report.host_figure(name, rate, "GB/s"))
}
