//! Gradient buckets beside a GEMM on another stream of each rank, as in a backward pass.

use anyhow::{Result, ensure};
use libloading::Library;
use rankfold::internal::timing::nccl::Nccl;
use rankfold::train::GradientSync;
use rankfold::{Buffer, CommunicatorBuilder, Device, Graph, Op, Queue, bf16};

use super::cases::{Inputs, count_different, count_far};
use super::cublas::{self, Blas};
use super::median;
use super::nccl::{self, Collective};
use super::report::Report;
use super::stopwatch::{REPLAYS, Stopwatch};

/// `GradientSync`'s default bucket, in `bf16`.
const BUCKET_LEN: usize = (25 << 20) / 2;
const SIDE: usize = 4096;
/// The calls that are timed. What runs beside them lasts this many times as long, alone.
const CALLS: usize = 16;
const OUTLAST: f64 = 4.0;

/// One rank's work of one kind.
struct Lane {
    queue: Queue,
    input: Buffer<bf16>,
    output: Buffer<bf16>,
}

/// Each of the two `devices` has multiprocessors of its own.
pub(super) fn measure(
    builder: &CommunicatorBuilder,
    devices: &[Device],
    (library, nccl): (&'static Library, Option<Nccl>),
    inputs: &Inputs,
    report: &mut Report,
) -> Result<()> {
    let blocks = GradientSync::DEFAULT_MAX_BLOCKS;
    let mut comms = builder.clone().max_blocks(blocks).for_devices(devices)?;
    let lane = |queue: Queue, rank, len| {
        anyhow::Ok(Lane {
            input: queue.upload(&inputs.repeated(rank, len))?,
            output: queue.zeros(len)?,
            queue,
        })
    };
    let (mut buckets, mut gemms, mut handles) = (Vec::new(), Vec::new(), Vec::new());
    for comm in &comms {
        let compute = Queue::new(comm.queue().device())?;
        handles.push(Blas::new(library, &compute)?);
        buckets.push(lane(comm.queue().clone(), comm.rank(), BUCKET_LEN)?);
        gemms.push(lane(compute, comm.rank(), SIDE * SIDE)?);
    }
    // SAFETY: the buffers are the lane's, and outlive the graphs.
    let multiply = |rank: usize, Lane { input, output, .. }: &mut Lane| unsafe {
        handles[rank].linear((input, input, output), [SIDE; 3])
    };
    let mut average = |rank: usize, lane: &mut Lane| {
        comms[rank].all_reduce(&lane.input, &mut lane.output, Op::Average)
    };
    // cuBLAS loads its kernel at the first use.
    (0..).zip(&mut gemms).try_for_each(|(rank, lane)| multiply(rank, lane))?;

    let timed_gemms = capture(&mut gemms, CALLS, multiply)?;
    let timed_buckets = capture(&mut buckets, CALLS, &mut average)?;
    let (gemm_alone, bucket_alone) = (time(&timed_gemms, &[])?, time(&timed_buckets, &[])?);
    let outlasting =
        |timed: f64, each: f64| (OUTLAST * CALLS as f64 * timed / each).ceil() as usize;
    let many_buckets = capture(&mut buckets, outlasting(gemm_alone, bucket_alone), &mut average)?;
    let many_gemms = capture(&mut gemms, outlasting(bucket_alone, gemm_alone), multiply)?;
    let (gemm_beside, bucket_beside) =
        (time(&timed_gemms, &many_buckets)?, time(&timed_buckets, &many_gemms)?);

    let mean = |i: usize| {
        bf16::from_f32((inputs.ranks[0][i].to_f32() + inputs.ranks[1][i].to_f32()) / 2.0)
    };
    let expected = Vec::from_iter((0..BUCKET_LEN).map(mean));
    for (rank, (bucket, gemm)) in buckets.iter().zip(&gemms).enumerate() {
        ensure!(
            count_different(&bucket.output.to_vec()?, &expected) == 0,
            "a bucket's average is wrong"
        );
        check_last_row(&inputs.ranks[rank][..SIDE * SIDE], &gemm.output)?;
    }
    let mut figures = vec![
        ("overlap_gemm_alone", gemm_alone),
        ("overlap_gemm_beside_buckets", gemm_beside),
        ("overlap_bucket_alone", bucket_alone),
        ("overlap_bucket_beside_gemms", bucket_beside),
    ];
    if let Some(nccl) = nccl {
        let queues: Vec<_> = buckets.iter().map(|lane| lane.queue.clone()).collect();
        let group = nccl::Group::new(nccl, &queues, Some(blocks as u32))?;
        // SAFETY: the buffers are the lane's, and outlive the graphs.
        let average = |rank: usize, lane: &mut Lane| unsafe {
            group.enqueue(
                rank,
                Collective::Average,
                (lane.input.address(), lane.output.address()),
                BUCKET_LEN,
            )
        };
        group.warm_up(|rank| average(rank, &mut buckets[rank]))?;
        buckets.iter_mut().try_for_each(|lane| lane.output.write(&vec![bf16::NAN; BUCKET_LEN]))?;
        let theirs = capture(&mut buckets, CALLS, average)?;
        figures.push(("overlap_nccl_bucket_alone", time(&theirs, &[])?));
        figures.push(("overlap_nccl_bucket_beside_gemms", time(&theirs, &many_gemms)?));
        let many = capture(&mut buckets, outlasting(gemm_alone, figures[4].1), average)?;
        figures.push(("overlap_gemm_beside_nccl", time(&timed_gemms, &many)?));
        for lane in &buckets {
            ensure!(count_far(&lane.output.to_vec()?, &expected) == 0, "NCCL's average is wrong");
        }
    }
    figures.into_iter().try_for_each(|(name, time)| report.host_figure(name, time, "us"))
}

fn capture(
    lanes: &mut [Lane],
    calls: usize,
    mut call: impl FnMut(usize, &mut Lane) -> rankfold::Result<()>,
) -> Result<Vec<(Queue, Graph)>> {
    let of_rank = |(rank, lane): (usize, &mut Lane)| {
        let queue = lane.queue.clone();
        let graph = queue.capture(|| (0..calls).try_for_each(|_| call(rank, lane)))?;
        Ok((queue, graph))
    };
    lanes.iter_mut().enumerate().map(of_rank).collect()
}

/// The slowest rank's time for one of the `timed` calls, while the others run too.
fn time(timed: &[(Queue, Graph)], beside: &[(Queue, Graph)]) -> Result<f64> {
    let (queues, graphs): (Vec<_>, Vec<_>) =
        timed.iter().chain(beside).map(|(queue, graph)| (queue.clone(), graph)).unzip();
    let stopwatch = Stopwatch::new(&queues)?;
    let once = |_| {
        Ok(stopwatch.times(graphs.iter().copied())?[..timed.len()]
            .iter()
            .copied()
            .fold(0.0, f64::max))
    };
    Ok(median((0..REPLAYS).map(once).collect::<Result<_>>()?) / CALLS as f64)
}

fn check_last_row(matrix: &[bf16], product: &Buffer<bf16>) -> Result<()> {
    let last = &matrix[SIDE * (SIDE - 1)..];
    let dot =
        |row: &[bf16]| row.iter().zip(last).map(|(a, b)| a.to_f32() * b.to_f32()).sum::<f32>();
    let expected = Vec::from_iter(
        matrix.chunks(SIDE).map(|row| bf16::from_f32(dot(row) * cublas::scale(SIDE))),
    );
    ensure!(
        count_far(&product.slice(SIDE * (SIDE - 1)..)?.to_vec()?, &expected) == 0,
        "cuBLAS's product is wrong"
    );
    Ok(())
}
