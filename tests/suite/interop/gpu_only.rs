//! What only a real GPU can show: `cust`'s own objects, the driver's limits, and huge messages.

use std::sync::Arc;
use std::{ptr, thread};

use cust::context::{Context, CurrentContext};
use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};
use rankfold::{Communicator, Device, Link, Op, Queue, View, ViewMut, bf16, f16};
use rankfold_tests::backend::{Backend, builder, claim_gpus};
use rankfold_tests::children::Children;
use rankfold_tests::script::ALGORITHMS;

use crate::failures::bad_input::{assert_refused, assert_usable};

fn adopt(device: &Device, stream: Arc<Stream>) -> rankfold::Result<Queue> {
    // SAFETY: each stream gets one queue, and the tests capture nothing but collectives.
    unsafe { Queue::from_cust(device, stream) }
}

/// A group on GPU 0, on streams of `cust`'s making. Its context is left current.
pub fn group_on_cust_streams(world: usize) -> (Context, Vec<Arc<Stream>>, Vec<Communicator>) {
    let device = Device::cuda(0).unwrap();
    let context = Context::new(cust::device::Device::get_device(0).unwrap()).unwrap();
    let streams = vec![(); world]
        .into_iter()
        .map(|()| Arc::new(Stream::new(StreamFlags::NON_BLOCKING, None).unwrap()));
    let streams: Vec<_> = streams.collect();
    let queue = |stream| adopt(&device, Arc::clone(stream)).unwrap();
    let queues: Vec<_> = streams.iter().map(queue).collect();
    (context, streams, builder().for_queues(&queues).unwrap())
}

#[test]
fn cust_streams_and_buffers_work_as_they_are() {
    let _alone = claim_gpus();
    let (context, streams, mut ranks) = group_on_cust_streams(2);
    let inputs =
        [1.0, 2.5].map(|x| DeviceBuffer::from_slice(&[bf16::from_f32(x).to_bits(); 999]).unwrap());
    let mut outputs = [(); 2].map(|()| DeviceBuffer::from_slice(&[0u16; 999]).unwrap());
    CurrentContext::synchronize().unwrap();
    for (comm, (input, output)) in ranks.iter_mut().zip(inputs.iter().zip(&mut outputs)) {
        let queue = comm.queue().clone();
        // SAFETY: the buffers outlive the waits below.
        let (input, output) =
            unsafe { (View::<bf16>::from_cust(&queue, input), ViewMut::from_cust(&queue, output)) };
        comm.all_reduce(input.unwrap(), output.unwrap(), Op::Sum).unwrap();
    }
    for (stream, output) in streams.iter().zip(&outputs) {
        stream.synchronize().unwrap();
        assert_eq!(output.as_host_vec().unwrap(), [bf16::from_f32(3.5).to_bits(); 999]);
    }
    assert_refused(
        adopt(&Device::emulator(), Arc::clone(&streams[0])),
        "`stream` is on a real GPU",
    );
    drop(context);
}

#[test]
fn stream_ordered_memory_works_in_and_out_of_a_graph() {
    let _alone = claim_gpus();
    let (_context, streams, mut ranks) = group_on_cust_streams(2);
    let mut held = Vec::new();
    for (comm, stream) in ranks.iter_mut().zip(&streams) {
        let queue = comm.queue().clone();
        // SAFETY: the buffer is written before it is read, and outlives the graph and the waits.
        let mut buffer = unsafe { DeviceBuffer::<f32>::uninitialized_async(5000, stream).unwrap() };
        // SAFETY: as above.
        let mut view = unsafe { ViewMut::<f32>::from_cust(&queue, &mut buffer).unwrap() };
        view.write(&[1.0; 5000]).unwrap();
        let graph = queue.capture(|| comm.all_reduce_in_place(&mut view, Op::Sum)).unwrap();
        comm.all_reduce_in_place(&mut view, Op::Sum).unwrap();
        graph.replay().unwrap();
        held.push((graph, buffer));
    }
    ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
    held.iter().for_each(|(_, buffer)| assert_eq!(buffer.as_host_vec().unwrap(), [4.0; 5000]));
}

#[test]
fn drops_do_not_spoil_the_callers_capture_of_another_stream() {
    use cust::sys::{self, CUresult::CUDA_SUCCESS, CUstreamCaptureMode};

    let _alone = claim_gpus();
    let (_context, _streams, ranks) = group_on_cust_streams(2);
    let buffer = ranks[0].queue().zeros::<f32>(8).unwrap();
    ranks[0].queue().synchronize().unwrap();
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
    let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, ptr::null_mut());
    // SAFETY: the stream is live, the pointer is to a local, and the graph is destroyed once.
    unsafe {
        assert_eq!(sys::cuStreamBeginCapture_v2(stream.as_inner(), mode), CUDA_SUCCESS);
        drop((buffer, ranks));
        assert_eq!(sys::cuStreamEndCapture(stream.as_inner(), &raw mut graph), CUDA_SUCCESS);
        sys::cuGraphDestroy(graph);
    }
}

#[test]
fn the_callers_context_is_left_as_it_was() {
    let _alone = claim_gpus();
    let current = || {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cust::sys::cuCtxGetCurrent(&raw mut context) };
        context
    };
    let on_a_fresh_thread = move || {
        assert_usable(&mut Backend::Gpu.group(2));
        assert!(current().is_null());
        let flags = cust::context::legacy::ContextFlags::SCHED_AUTO;
        let device = cust::device::Device::get_device(0).unwrap();
        let _own = cust::context::legacy::Context::create_and_push(flags, device).unwrap();
        let before = current();
        assert_usable(&mut Backend::Gpu.group(2));
        assert_eq!(current(), before);
        let stream = Arc::new(Stream::new(StreamFlags::NON_BLOCKING, None).unwrap());
        assert_refused(adopt(&Device::cuda(0).unwrap(), stream), "another device or context");
    };
    thread::spawn(on_a_fresh_thread).join().unwrap();
}

/// In a process of its own, where no other test's rank is busy.
#[test]
fn pinned_memory_goes_back_once_no_rank_waits() {
    let _alone = claim_gpus();
    Children::new(1).run(|_| {
        let resident_mib = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
            line.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
        };
        let over_host = |mib: usize| {
            let settings = builder().link(Link::Host).workspace_bytes(mib << 20);
            settings.for_devices(&Backend::Gpu.devices(2)).unwrap()
        };
        let mut other = over_host(1);
        let before = resident_mib();
        for mib in [3, 33, 129] {
            assert_usable(&mut over_host(mib));
        }
        assert!(resident_mib() < before + 32, "{} MiB after {before}", resident_mib());

        let last = over_host(257);
        other[0].barrier().unwrap();
        drop(last);
        assert!(resident_mib() > before + 256, "{} MiB after {before}", resident_mib());
        other[1].barrier().unwrap();
        other.iter().for_each(|comm| comm.queue().synchronize().unwrap());
        assert!(resident_mib() < before + 32, "{} MiB after {before}", resident_mib());
    });
}

#[test]
fn more_ranks_than_hardware_queues_and_a_missing_ordinal_are_refused() {
    let _alone = claim_gpus();
    let devices = vec![Device::cuda(0).unwrap(); 33];
    assert_refused(builder().for_devices(&devices), "33 ranks share GPU 0");
    assert_refused(Device::cuda(1000), "`ordinal` is 1000");
}

#[test]
fn a_length_past_32_bits_is_exact_to_the_last_element() {
    const LEN: usize = (1 << 31) + 8;
    const CHUNK: usize = 1 << 24;
    let _alone = claim_gpus();
    let chunks = || (0..LEN).step_by(CHUNK).map(|start| start..LEN.min(start + CHUNK));
    let mut ranks = Communicator::for_devices(&Backend::Gpu.devices(2)).unwrap();
    let mut buffers: Vec<_> =
        ranks.iter().map(|comm| comm.queue().zeros::<f16>(LEN).unwrap()).collect();
    let ones = vec![f16::ONE; CHUNK];
    for (buffer, range) in
        [0, 1].into_iter().flat_map(|rank| chunks().map(move |range| (rank, range)))
    {
        buffers[buffer].slice_mut(range.clone()).unwrap().write(&ones[..range.len()]).unwrap();
    }
    for algorithm in ALGORITHMS {
        for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
            comm.all_reduce_in_place(buffer, Op::Sum.using(algorithm)).unwrap();
        }
    }
    let fours = vec![f16::from_f32(4.0).to_bits(); CHUNK];
    for (buffer, range) in
        buffers.iter().flat_map(|buffer| chunks().map(move |range| (buffer, range)))
    {
        let values = buffer.slice(range.clone()).unwrap().to_vec().unwrap();
        assert!(bytemuck::cast_slice::<_, u16>(&values) == &fours[..range.len()], "in {range:?}");
    }
}

#[test]
fn ptx_that_does_not_compile_gives_the_compilers_log() {
    static BROKEN: rankfold::Ptx = rankfold::Ptx::new(&[(
        80,
        ".version 8.0\n.target sm_80\n.address_size 64\n.entry late_copy() { nonsense; }\n",
    )]);
    let _alone = claim_gpus();
    let outcome = Device::cuda(0).unwrap().load::<rankfold_test_kernels::delay::LateCopy>(BROKEN);
    assert_refused(outcome.map(drop), "nonsense");
}
