//! How time and memory grow with messages far beyond the workspace.

use anyhow::Result;

use super::cases::{Inputs, MAX_LEN, SHIFT, count_different};
use super::report::{Report, Row};
use super::stopwatch::Stopwatch;
use rankfold::internal::timing::free_bytes;
use rankfold::{Communicator, Op, bf16};

const HIDDEN: usize = 8192;
/// 64 MiB and 640 MiB.
const TOKENS: [usize; 2] = [4096, 40_960];
const CALLS: usize = 2;

/// `ranks` is a whole group.
pub(super) fn measure(
    mut ranks: Vec<Communicator>,
    inputs: &Inputs,
    report: &mut Report,
) -> Result<()> {
    let (world, expected) = (ranks.len(), inputs.expected(ranks.len()).sum);
    let queues: Vec<_> = ranks.iter().map(|comm| comm.queue().clone()).collect();
    let (stopwatch, longest) = (Stopwatch::new(&queues)?, TOKENS[1] * HIDDEN);
    let mut buffers = Vec::new();
    for (queue, values) in queues.iter().zip(&inputs.ranks) {
        let mut input = queue.zeros::<bf16>(longest)?;
        for start in (0..longest).step_by(MAX_LEN) {
            input.slice_mut(start..start + MAX_LEN)?.write(&values[SHIFT..])?;
        }
        buffers.push((input, queue.zeros::<bf16>(longest)?));
    }
    let mut free = Vec::new();
    for tokens in TOKENS {
        let (len, mut graphs) = (tokens * HIDDEN, Vec::new());
        for ((comm, queue), (input, output)) in ranks.iter_mut().zip(&queues).zip(&mut buffers) {
            let call = |_| comm.all_reduce(input.slice(..len)?, output.slice_mut(..len)?, Op::Sum);
            graphs.push(queue.capture(|| (0..CALLS).try_for_each(call))?);
        }
        let (samples, mut wrong) = (stopwatch.sample(&graphs, CALLS)?, 0);
        free.push(free_bytes(&queues[0])? as f64);
        for (_, output) in &buffers {
            for start in (0..len).step_by(MAX_LEN) {
                wrong +=
                    count_different(&output.slice(start..start + MAX_LEN)?.to_vec()?, &expected);
            }
        }
        let (op, algo) = ("allreduce_large".into(), "auto".into());
        report.row(Row { op, algo, world, tokens, hidden: HIDDEN, samples, wrong })?;
    }
    report.host_figure("large_memory_growth", (free[0] - free[1]) / f64::from(1 << 20), "MiB")
}
