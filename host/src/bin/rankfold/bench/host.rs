//! What rankfold costs the host: loading, and each call.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::median;
use super::nccl::{Collective, Group};
use super::report::Report;
use rankfold::internal::timing::nccl::Nccl;
use rankfold::internal::timing::time_bare_launches;
use rankfold::{CommunicatorBuilder, Device, Op, Queue, bf16};

/// Few enough that the driver's launch queue never fills.
const CALLS: u32 = 200;
const SAMPLES: usize = 51;

/// Nothing is loaded on `devices` yet. They are eight, whose kernels are the largest.
pub(super) fn measure(
    builder: &CommunicatorBuilder,
    devices: &[Device],
    report: &mut Report,
) -> Result<()> {
    let start = Instant::now();
    let eight = builder.for_devices(devices)?;
    report.host_figure("load_and_connect", start.elapsed().as_secs_f64(), "s")?;
    drop(eight);
    let mut ranks = builder.for_devices(&devices[..2])?;

    let mut buffers = Vec::new();
    for comm in &ranks {
        buffers.push((comm.queue().upload(&[bf16::ONE; 4096])?, comm.queue().zeros(4096)?));
    }
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    let per_launch_us = 1e6 / f64::from(2 * CALLS);
    for _ in 0..SAMPLES {
        let start = Instant::now();
        for (comm, (input, output)) in ranks.iter_mut().zip(&mut buffers) {
            (0..CALLS).try_for_each(|_| comm.all_reduce(&*input, &mut *output, Op::Sum))?;
        }
        ours.push(start.elapsed().as_secs_f64() * per_launch_us);
        for (_, output) in &buffers {
            ensure!(output.to_vec()? == [bf16::from_f32(2.0); 4096], "1 + 1 did not give 2");
        }

        let mut seconds = 0.0;
        for comm in &ranks {
            seconds += time_bare_launches(comm.queue(), CALLS)?.as_secs_f64();
        }
        bare.push(seconds * per_launch_us);
        ranks.iter().try_for_each(|comm| comm.queue().synchronize())?;
    }
    report.host_figure("allreduce_call", median(ours), "us")?;
    report.host_figure("bare_launch", median(bare), "us")
}

/// The same call as `ncclAllReduce` of NVIDIA's library or of ours, on two queues.
pub(super) fn through_c_interface(nccl: Nccl, queues: &[Queue], report: &mut Report) -> Result<()> {
    /// Fewer, because events take room in the launch queue too.
    const BATCH: u32 = CALLS / 2;
    const LEN: usize = 4096;

    let mut buffers = Vec::new();
    for queue in queues {
        buffers.push((queue.upload(&[bf16::ONE; LEN])?, queue.zeros::<bf16>(LEN)?));
    }
    let group = Group::new(nccl, queues, None)?;
    let call = |rank: usize| {
        let addresses = (buffers[rank].0.address(), buffers[rank].1.address());
        // SAFETY: the buffers are the rank's own, and outlive the group.
        unsafe { group.enqueue(rank, Collective::AllReduce, addresses, LEN) }
    };
    group.warm_up(call)?;
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        let start = Instant::now();
        for rank in 0..queues.len() {
            (0..BATCH).try_for_each(|_| call(rank))?;
        }
        samples.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * BATCH));
        for (_, output) in &buffers {
            ensure!(output.to_vec()? == [bf16::from_f32(2.0); LEN], "1 + 1 did not give 2");
        }
    }
    report.host_figure("nccl_call", median(samples), "us")
}

#[cfg(feature = "cudarc")]
pub(super) mod through_cudarc {
    use cudarc::driver::CudaContext;

    use super::*;
    use rankfold::cudarc::{Comm, ReduceOp};

    /// Fewer, because events take room in the launch queue too.
    const CALLS: u32 = super::CALLS / 2;

    /// With tracking, cudarc itself waits for three events and records two in each call.
    pub fn measure(
        builder: &CommunicatorBuilder,
        devices: [&Device; 2],
        report: &mut Report,
    ) -> Result<()> {
        for (name, is_per_thread, is_tracked) in [
            ("cudarc_call", false, false),
            ("cudarc_call_per_thread", true, false),
            ("cudarc_call_tracked", false, true),
        ] {
            let mut streams = Vec::new();
            for device in devices {
                let context = CudaContext::new(rankfold::internal::ordinal(device))?;
                if !is_tracked {
                    // SAFETY: each buffer is used on one stream.
                    unsafe { context.disable_event_tracking() };
                }
                streams.push(match is_per_thread && streams.is_empty() {
                    true => context.per_thread_stream(),
                    false => context.new_stream()?,
                });
            }
            let ranks = Comm::for_streams(builder, streams)?;
            // SAFETY: `ranks` holds the stream for longer, and nothing is captured or left pending.
            let queue = unsafe {
                Queue::from_raw_stream(devices[0], ranks[0].stream().cu_stream().cast())?
            };
            let (ours, bare) = time_rank_0(&ranks, &queue)?;
            report.host_figure(name, ours, "us")?;
            report.host_figure(&format!("bare_launch_beside_{name}"), bare, "us")?;
        }
        Ok(())
    }

    /// Times its calls in turns with bare launches on `queue`, which is over its stream, since the
    /// driver's cost drifts. It goes first in half of the calls, as in the figure of the typed
    /// call.
    fn time_rank_0(ranks: &[Comm], queue: &Queue) -> Result<(f64, f64)> {
        let mut buffers = Vec::new();
        for stream in ranks.iter().map(Comm::stream) {
            buffers.push((stream.clone_htod(&[1.0f32; 2048])?, stream.alloc_zeros::<f32>(2048)?));
            stream.synchronize()?;
        }
        let (mut ours, mut bare) = (Vec::new(), Vec::new());
        let per_launch_us = 1e6 / f64::from(2 * CALLS);
        for _ in 0..SAMPLES {
            let mut seconds = [0.0; 2];
            for order in [[0, 1], [1, 0]] {
                for rank in order {
                    let ((input, output), start) = (&mut buffers[rank], Instant::now());
                    for _ in 0..CALLS {
                        ranks[rank].all_reduce(input, output, &ReduceOp::Sum)?;
                    }
                    seconds[rank] += start.elapsed().as_secs_f64();
                }
                ranks.iter().try_for_each(Comm::synchronize)?;
            }
            ours.push(seconds[0] * per_launch_us);
            bare.push(time_bare_launches(queue, 2 * CALLS)?.as_secs_f64() * per_launch_us);
            queue.synchronize()?;
        }
        for (comm, (_, output)) in ranks.iter().zip(&buffers) {
            ensure!(comm.stream().clone_dtoh(output)? == [2.0; 2048], "1 + 1 did not give 2");
        }
        Ok((median(ours), median(bare)))
    }
}
