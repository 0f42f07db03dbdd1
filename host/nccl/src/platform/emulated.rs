//! Emulated GPUs, and the few calls that stand in for CUDA's runtime in a test.
//!
//! Each process has an emulator of its own. The null stream is one more stream of each GPU.

use std::cell::Cell;
use std::ffi::c_int;
use std::slice;
use std::sync::{LazyLock, Mutex};

use rankfold::c_interface::stream_handle;
use rankfold::{CommunicatorBuilder, Device, Emulator, Id, Queue, View, ViewMut};

use crate::lock;
use crate::result::{Code, Failure, Out, Result, run};

const GPUS: usize = 4;

static EMULATOR: LazyLock<Emulator> =
    LazyLock::new(|| Emulator::builder().gpus(GPUS).resident_threads(1024).build());

/// The null stream of each GPU, and then those that have been made.
static STREAMS: LazyLock<Mutex<Vec<Queue>>> = LazyLock::new(|| {
    let null = |device| Queue::new(device).expect("the emulator has no limit on queues");
    Mutex::new(EMULATOR.devices().iter().map(null).collect())
});

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

export! {
    fn rankfoldEmulatedSetDevice(ordinal: c_int) -> Code {
        run("rankfoldEmulatedSetDevice", || device(ordinal as usize).map(|_| CURRENT.set(ordinal as usize)))
    }

    fn rankfoldEmulatedStreamCreate(stream: Out<usize>) -> Code {
        run("rankfoldEmulatedStreamCreate", || {
            let queue = Queue::new(&device(CURRENT.get())?)?;
            stream.write("stream", stream_handle(lock(&STREAMS).push_mut(queue)))
        })
    }

    fn rankfoldEmulatedStreamSynchronize(stream: usize) -> Code {
        run("rankfoldEmulatedStreamSynchronize", || Ok(queue(CURRENT.get(), stream)?.synchronize()?))
    }

    // It waits for no stream.
    fn rankfoldEmulatedCopy(address: u64, host: *mut u8, bytes: usize, is_to_device: bool) -> Code {
        run("rankfoldEmulatedCopy", || {
            let queue = Queue::new(&device(CURRENT.get())?)?;
            // SAFETY: the emulator checks the one range, and the caller vouches for the other.
            unsafe {
                let (mut view, host) = (ViewMut::<u8>::from_remote_parts(&queue, address, bytes)?, slice::from_raw_parts_mut(host, bytes));
                if is_to_device { view.write(host)? } else { host.copy_from_slice(&View::from(&view).to_vec()?) }
            }
            Ok(())
        })
    }
}

pub fn current_ordinal() -> Result<usize> {
    Ok(CURRENT.get())
}

pub fn device(ordinal: usize) -> Result<Device> {
    let refusal = || Failure::argument("the device", ordinal, format_args!("below {GPUS}"));
    EMULATOR.devices().get(ordinal).cloned().ok_or_else(refusal)
}

pub fn stream(ordinal: usize, handle: usize) -> Result<usize> {
    queue(ordinal, handle).map(|queue| stream_handle(&queue))
}

pub fn id_for_machines() -> Result<Id> {
    Ok(Id::for_emulated_machines()?)
}

pub fn with_nccl(builder: CommunicatorBuilder) -> Result<CommunicatorBuilder> {
    Ok(builder)
}

pub fn with_loaded_nccl(builder: CommunicatorBuilder) -> CommunicatorBuilder {
    builder
}

fn queue(ordinal: usize, handle: usize) -> Result<Queue> {
    let (streams, device) = (lock(&STREAMS), device(ordinal)?);
    let is_named = |queue: &&Queue| {
        *queue.device() == device && (handle == 0 || stream_handle(queue) == handle)
    };
    streams
        .iter()
        .find(is_named)
        .cloned()
        .ok_or_else(|| Failure::new(Code::Cuda, "the stream is none of this GPU's"))
}
