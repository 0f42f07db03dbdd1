//! Memory is freed, and not while a kernel may still use it.

use rankfold::{Emulator, Op, Queue};
use rankfold_tests::backend::builder;
use rankfold_tests::on_both;

on_both! {
    fn buffers_and_ranks_may_be_dropped_with_work_pending(backend) {
        let mut outputs = Vec::new();
        for mut comm in backend.group(3) {
            let input = comm.queue().upload(&[2.0f32; 2000]).unwrap();
            let mut output = comm.queue().zeros(2000).unwrap();
            comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
            outputs.push(output);
        }
        outputs.iter().for_each(|output| assert_eq!(output.to_vec().unwrap(), [6.0; 2000]));
    }

    fn a_group_may_be_dropped_while_another_waits(backend) {
        let devices = backend.devices(2);
        let [mut waiting, other] = [(); 2].map(|()| builder().for_devices(&devices).unwrap());
        let mut buffers: Vec<_> = waiting.iter().map(|c| c.queue().upload(&[1.0f32]).unwrap()).collect();
        waiting[0].all_reduce_in_place(&mut buffers[0], Op::Sum).unwrap();
        let queue = other[0].queue().clone();
        drop(other);
        queue.zeros::<u8>(backend.sized(1, 200 << 20)).unwrap();
        queue.synchronize().unwrap();
        waiting[1].all_reduce_in_place(&mut buffers[1], Op::Sum).unwrap();
        assert_eq!(buffers[0].to_vec().unwrap(), [2.0]);
    }
}

#[test]
fn groups_and_buffers_give_their_memory_back() {
    // Room for one group with its buffers, and not for two.
    let emulator = Emulator::builder().memory_bytes(3 << 20).build();
    let queues = [(); 2].map(|()| Queue::new(&emulator.devices()[0]).unwrap());
    for drop_while_busy in [false, true, true, false] {
        let mut ranks = builder().workspace_bytes(1 << 20).for_queues(&queues).unwrap();
        let mut buffers = queues.each_ref().map(|queue| queue.zeros::<f32>(100_000).unwrap());
        for (comm, buffer) in ranks.iter_mut().zip(&mut buffers).filter(|_| drop_while_busy) {
            comm.all_reduce_in_place(buffer.slice_mut(..8).unwrap(), Op::Sum).unwrap();
        }
        drop((ranks, buffers));
        queues.iter().for_each(|queue| queue.synchronize().unwrap());
    }
    assert!(queues[0].zeros::<u8>(3 << 20).is_ok());
}

#[test]
fn a_group_dropped_while_busy_is_freed_though_nobody_waits_on_its_queues_again() {
    let device = Emulator::builder().memory_bytes(3 << 20).build().devices()[0].clone();
    for _ in 0..4 {
        for mut comm in builder()
            .workspace_bytes(1 << 20)
            .for_devices(&[device.clone(), device.clone()])
            .unwrap()
        {
            let mut buffer = comm.queue().zeros::<f32>(8).unwrap();
            comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
        }
    }
    assert!(Queue::new(&device).unwrap().zeros::<u8>(3 << 20).is_ok());
}
