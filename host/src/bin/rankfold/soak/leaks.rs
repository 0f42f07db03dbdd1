//! Creating and dropping groups, to see whether anything grows.

use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::progress::Progress;
use crate::say;
use rankfold::{Buffer, Communicator, CommunicatorBuilder, Device, Id, Op, Queue};

/// Pools and allocators fill during the first cycles.
const WARM_UP_CYCLES: u32 = 20;

/// What the allocator's own moves can add, however many cycles there are.
const HOST_SLACK_KIB: i64 = 2048;

struct Usage {
    /// From any origin.
    device_kib: i64,
    host_kib: i64,
    descriptors: i64,
}

/// Every other group is made in one call, and the rest by two threads that join.
pub(super) fn search(builder: &CommunicatorBuilder, devices: &[Device], cycles: u32) -> Result<()> {
    if cycles == 0 {
        return Ok(());
    }
    let builder = builder.clone().workspace_bytes(1 << 20);
    let queues = [Queue::new(&devices[0])?, Queue::new(&devices[1])?];
    let progress = Progress::new(u64::from(WARM_UP_CYCLES) + u64::from(cycles));
    progress.describe("creating and dropping groups".into());
    let run = |count: u32| {
        for number in 0..count {
            cycle(&builder, devices, number % 2 == 1)?;
            progress.advance(1);
        }
        Usage::now(&queues)
    };
    let (mut before, mut after) = (run(WARM_UP_CYCLES)?, run(cycles)?);
    // A leak grows in every run, and a pool that reaches a new peak only once.
    if after.host_kib - before.host_kib > HOST_SLACK_KIB {
        before.host_kib = after.host_kib;
        after = run(cycles)?;
    }
    let (device, host) = (after.device_kib - before.device_kib, after.host_kib - before.host_kib);
    let descriptors = after.descriptors - before.descriptors;
    let growth = format!(
        "{device} KiB of device memory, {host} KiB of host memory and {descriptors} descriptors"
    );
    ensure!(
        device <= 0 && host <= HOST_SLACK_KIB && descriptors <= 0,
        "{cycles} cycles of create and drop leaked {growth}"
    );
    say(&format!("{cycles} cycles of create and drop added {growth}"))
}

fn cycle(builder: &CommunicatorBuilder, devices: &[Device], joins: bool) -> Result<()> {
    let mut comms = if joins {
        let id = Id::new()?;
        let join = |rank: usize| builder.join(&Queue::new(&devices[rank])?, rank, 2, &id);
        let (first, second) = thread::scope(|scope| {
            let second = scope.spawn(|| join(1));
            (join(0), second.join())
        });
        vec![first?, second.ok().context("a rank panicked")??]
    } else {
        builder.for_devices(devices)?
    };
    let upload = |comm: &Communicator| comm.queue().upload(&[1.0f32]);
    let mut values = comms.iter().map(upload).collect::<Result<Vec<Buffer<_>>, _>>()?;
    for (comm, values) in comms.iter_mut().zip(&mut values) {
        comm.all_reduce_in_place(values, Op::Sum)?;
    }
    values.iter().try_for_each(|values| {
        ensure!(values.to_vec()? == [2.0], "1 + 1 did not give 2");
        Ok(())
    })
}

/// An emulated GPU's memory is the host's.
fn free_bytes(queue: &Queue) -> rankfold::Result<usize> {
    match queue {
        #[cfg(feature = "cuda")]
        real if !real.device().is_emulated() => rankfold::internal::timing::free_bytes(real),
        _ => Ok(0),
    }
}

impl Usage {
    fn now(queues: &[Queue]) -> Result<Self> {
        // A wait frees what dropped groups have left.
        queues.iter().try_for_each(Queue::synchronize)?;
        let status =
            fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        let free = queues.iter().map(free_bytes).sum::<rankfold::Result<usize>>()?;
        Ok(Self {
            device_kib: -((free >> 10) as i64),
            host_kib: resident.context("the system does not give the resident size")?.parse()?,
            descriptors: fs::read_dir("/proc/self/fd")?.count() as i64,
        })
    }
}
