//! Each mistake gives an error that names it, enqueues nothing, and spoils nothing.

use std::fmt::Debug;
use std::time::Duration;

use bytemuck::Pod;
use rankfold::{
    Buffer, Communicator, Device, Emulator, Link, Op, Queue, Result, Shape, View, ViewMut,
};
use rankfold_kernels::Global;
use rankfold_test_kernels::delay::{self, LateCopy};
use rankfold_tests::backend::builder;
use rankfold_tests::script::reduce_once;
use rankfold_tests::{kernels, on_both};

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, cause: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

/// A refused call that had been enqueued all the same would be matched with this one.
pub fn assert_usable(ranks: &mut [Communicator]) {
    let outputs = reduce_once(ranks, &[vec![1.0f32, 2.0], vec![10.0, 20.0]], Op::Sum);
    assert_eq!(outputs, [[11.0, 22.0]; 2]);
}

/// `len` values from `start` on, whatever else borrows them.
pub fn alias<T: Pod>(buffer: &Buffer<T>, start: usize, len: usize) -> ViewMut<'_, T> {
    assert!(start + len <= buffer.len());
    let address = buffer.address() + (start * size_of::<T>()) as u64;
    // SAFETY: the range is within the buffer, which only its own queue uses.
    unsafe { ViewMut::from_raw_parts(buffer.queue(), address, len).unwrap() }
}

on_both! {
    fn wrong_buffers_are_refused(backend) {
        let mut ranks = backend.group(2);
        let queue = ranks[0].queue().clone();
        let (mut four, mut five) = (queue.zeros::<f32>(4).unwrap(), queue.zeros::<f32>(5).unwrap());
        let mut of_other_queue = Queue::new(queue.device()).unwrap().zeros::<f32>(4).unwrap();
        let mut of_other_device = Queue::new(&Device::emulator()).unwrap().zeros::<f32>(4).unwrap();
        let comm = &mut ranks[0];

        assert_refused(comm.all_reduce(&four, &mut five, Op::Sum), "`output` has 5 elements, but 4 are needed");
        assert_refused(comm.all_reduce(&of_other_queue, &mut four, Op::Sum), "`input` belongs to another queue");
        assert_refused(comm.all_reduce(&four, &mut of_other_queue, Op::Sum), "`output` belongs to another queue");
        assert_refused(comm.all_reduce_in_place(&mut of_other_device, Op::Sum), "`buffer` is on emulated GPU 0");
        // SAFETY: the buffer outlives the call, which is refused.
        let shifted = unsafe { ViewMut::from_raw_parts(&queue, five.address() + 4, 4).unwrap() };
        assert_refused(comm.all_reduce(five.slice(..4).unwrap(), shifted, Op::Sum), "`input` and `output` overlap");
        assert_usable(&mut ranks);
    }

    fn neighbouring_and_identical_views_are_no_overlap(backend) {
        let mut comm = backend.group(1).remove(0);
        let queue = comm.queue().clone();
        let mut buffer = queue.upload(&[1.0f32, 2.0, 3.0, 4.0]).unwrap();
        let (front, back) = ViewMut::from(&mut buffer).split_at(2).unwrap();
        comm.all_reduce(&front, back, Op::Sum).unwrap();
        // SAFETY: the buffer outlives the wait below.
        let same = unsafe { ViewMut::<f32>::from_raw_parts(&queue, buffer.address(), 4).unwrap() };
        comm.all_reduce(&buffer, same, Op::Sum).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [1.0, 2.0, 1.0, 2.0]);
    }

    fn wrong_ranges_and_addresses_are_refused(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        let mut buffer = queue.upload(&[1.0f32; 4]).unwrap();
        assert_refused(buffer.slice(2..5), "`range` is 2..5, but must be a rising range within 0..4");
        assert_refused(buffer.slice(5..), "`range` is 5..4");
        assert_refused(buffer.slice(..=usize::MAX), "`range`");
        assert_refused(buffer.write(&[0.0; 3]), "`values` has 3 elements, but 4 are needed");
        // SAFETY: no view comes of it.
        let view = |address, len| unsafe { View::<f32>::from_raw_parts(&queue, address, len) };
        assert_refused(view(buffer.address() + 2, 1), "aligned to 4 bytes");
        assert_refused(view(0, 1), "in device memory");
        assert_refused(view(buffer.address(), usize::MAX / 4), "`len`");
        assert_eq!(buffer.to_vec().unwrap(), [1.0; 4]);
    }

    fn wrong_launches_are_refused(backend) {
        let queue = Queue::new(&backend.device()).unwrap();
        let args = delay::Args { from: Global::new(0), to: Global::new(0), len: 0, delay_ns: 0 };
        let launch = |device: &Device, shape| {
            // SAFETY: with no elements, the kernel touches nothing.
            unsafe { queue.launch(&device.load::<LateCopy>(kernels::SUPPORT)?, shape, &args) }
        };
        assert_refused(launch(queue.device(), Shape::new(0, 1)), "`grid` is 0");
        assert_refused(launch(queue.device(), Shape::new(1, 1025)), "`block` is 1025");
        assert_refused(launch(queue.device(), Shape::new(1, 1).shared_bytes(1 << 20)), "`shared_bytes`");
        assert_refused(launch(&Device::emulator(), Shape::new(1, 1)), "`function` is on");
        assert_refused(launch(queue.device(), Shape::new(9, 1).cluster(9)), "`cluster` is 9");
        let cause = if queue.device().has_clusters() { "multiple of the cluster" } else { "PTX for sm_90" };
        assert_refused(launch(queue.device(), Shape::new(3, 1).cluster(2)), cause);
    }

    fn wrong_groups_are_refused(backend) {
        let device = backend.device();
        let pair = [device.clone(), device.clone()];
        assert_refused(builder().for_devices(&[]), "1 to 64 ranks, but 0");
        assert_refused(builder().for_devices(&vec![device.clone(); 65]), "1 to 64 ranks, but 65");
        assert_refused(builder().for_devices(&[device.clone(), Device::emulator()]), "different machines");
        assert_refused(builder().for_queues(&vec![Queue::new(&device).unwrap(); 2]), "the same queue");
        assert_refused(builder().timeout(Duration::ZERO).for_devices(&pair), "`timeout` is 0ns");
        assert_refused(builder().timeout(Duration::MAX).for_devices(&pair), "1 ms to a year");
        assert_refused(builder().workspace_bytes(1000).for_devices(&pair), "`workspace_bytes` is 1000");
        assert_refused(builder().workspace_bytes((288 << 10) - 1).for_devices(&vec![device; 9]), "from 288 KiB");
        assert_refused(builder().workspace_bytes(usize::MAX).for_devices(&pair), "to 16 GiB");
    }

    fn running_out_of_memory_spoils_nothing(backend) {
        let mut ranks = backend.group(2);
        assert_refused(ranks[0].queue().zeros::<f32>(1 << 40), "out of memory: no room for 4398046511104 bytes");
        assert_refused(ranks[0].queue().zeros::<f32>(usize::MAX), "out of memory");
        assert_usable(&mut ranks);
    }
}

#[test]
fn a_machine_that_cannot_hold_the_group_says_why() {
    let two = || Emulator::builder().gpus(2);
    let group = |emulator: Emulator| {
        builder().timeout(Duration::from_secs(1)).link(Link::Peer).for_devices(emulator.devices())
    };
    assert_refused(
        group(two().peer_access(false).build()),
        "emulated GPU 0 has no peer access to emulated GPU 1",
    );
    for broken in [two().lose_peer_stores(true), two().lose_peer_loads(true)] {
        assert_refused(group(broken.build()), "trial exchange from rank 1 to rank 0 failed");
    }
    assert_refused(group(two().memory_bytes(1 << 20).build()), "emulated GPU 0 is out of memory");

    let small = Emulator::builder().resident_threads(256).build().devices()[0].clone();
    assert_refused(
        builder().for_devices(&vec![small.clone(); 5]),
        "5 ranks share emulated GPU 0, which can run 4",
    );
    assert!(builder().for_devices(&vec![small; 4]).is_ok());
}

#[test]
fn memory_of_another_device_is_refused() {
    let emulator = Emulator::builder().gpus(2).build();
    let mut ranks = builder().for_devices(emulator.devices()).unwrap();
    let mut theirs = ranks[1].queue().zeros::<f32>(4).unwrap();
    let cause = "`buffer` is on emulated GPU 1, but the call runs on emulated GPU 0";
    assert_refused(ranks[0].all_reduce_in_place(&mut theirs, Op::Sum), cause);
    // SAFETY: no view comes of it.
    let raw = unsafe { View::<f32>::from_raw_parts(ranks[0].queue(), theirs.address(), 4) };
    assert_refused(raw, "`address` is on GPU 1");
    assert_usable(&mut ranks);
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_build_without_cuda_says_so() {
    assert_refused(Device::cuda(0), "enable its feature `cuda`");
    assert!(Device::auto().unwrap().is_emulated());
}
