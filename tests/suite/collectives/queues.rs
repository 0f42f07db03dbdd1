//! One rank's calls on several queues.

use std::time::Duration;

use rankfold::train::{BucketPlan, GradientSync};
use rankfold::{Buffer, Communicator, Error, Op, Queue, RmsNorm};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::kernels::Staller;
use rankfold_tests::on_both;

/// Rank 0 has a buffer on each of two queues, and rank 1 two on its one. If rank 0's calls changed
/// places, each would be summed with the other's partner.
struct Rig {
    ranks: Vec<Communicator>,
    queues: [Queue; 2],
    stallers: [Staller; 2],
    ours: [Buffer<i32>; 2],
    theirs: [Buffer<i32>; 2],
}

impl Rig {
    fn new(backend: Backend) -> Self {
        let ranks =
            builder().timeout(Duration::from_millis(500)).for_devices(&backend.devices(2)).unwrap();
        let queues = [ranks[0].queue().clone(), Queue::new(ranks[0].queue().device()).unwrap()];
        let ours = [0, 1].map(|at| queues[at].zeros(300).unwrap());
        let theirs = [10, 100].map(|value| ranks[1].queue().upload(&[value; 300]).unwrap());
        Self { stallers: queues.each_ref().map(Staller::new), ranks, queues, ours, theirs }
    }

    fn call(&mut self, at: usize) -> rankfold::Result<()> {
        self.ranks[0].set_queue(&self.queues[at])?;
        self.ranks[0].all_reduce_in_place(&mut self.ours[at], Op::Max)
    }

    /// `calls` makes the call on the queue `first`, which is late, and then that on the other.
    fn assert_in_order(&mut self, first: usize, calls: impl FnOnce(&mut Self)) {
        self.ours.iter_mut().for_each(|buffer| buffer.write(&[0; 300]).unwrap());
        self.stallers[first].stall(Duration::from_millis(3));
        calls(self);
        for at in [first, 1 - first] {
            self.ranks[1].all_reduce_in_place(&mut self.theirs[at], Op::Max).unwrap();
        }
        assert_eq!(
            self.ours.each_ref().map(|buffer| buffer.to_vec().unwrap()),
            [[10; 300], [100; 300]]
        );
    }
}

on_both! {
    fn calls_and_replays_keep_their_order_across_queues(backend) {
        let mut rig = Rig::new(backend);
        let graphs = [0, 1].map(|at| rig.queues[at].clone().capture(|| rig.call(at)).unwrap());
        for case in 0..8 {
            let first = case % 2;
            rig.assert_in_order(first, |rig| {
                for (at, is_replay) in [(first, case & 2 != 0), (1 - first, case & 4 != 0)] {
                    if is_replay { graphs[at].replay() } else { rig.call(at) }.unwrap();
                }
            });
        }
    }

    fn a_failure_reaches_every_queue_and_a_reset_waits_for_the_latest(backend) {
        let mut rig = Rig::new(backend);
        rig.call(1).unwrap();
        Communicator::reset_all(&mut rig.ranks).unwrap();
        assert_eq!(rig.ours[1].to_vec().unwrap(), [-1; 300]);
        rig.call(1).unwrap();
        rig.queues.iter().rev().for_each(|queue| assert!(matches!(queue.synchronize(), Err(Error::Timeout { .. }))));
    }

    /// The emulator finds any use of memory that was freed.
    fn a_group_outlives_its_calls_on_another_queue(backend) {
        let mut rig = Rig::new(backend);
        rig.stallers[1].stall(Duration::from_millis(3));
        rig.ranks[0].set_queue(&rig.queues[1]).unwrap();
        rig.ranks[1].send(&rig.theirs[0], 0).unwrap();
        rig.ranks[0].recv(&mut rig.ours[1], 1).unwrap();
        rig.ranks[1].queue().synchronize().unwrap();
        rig.ranks.clear();
        rig.queues[0].synchronize().unwrap();
        assert_eq!(rig.ours[1].to_vec().unwrap(), [10; 300]);
    }

    fn no_graph_of_another_queue_comes_between_the_halves_of_a_split_call(backend) {
        let mut comm = backend.group(1).remove(0);
        let (first, second) = (comm.queue().clone(), Queue::new(comm.queue().device()).unwrap());
        let graph = first.capture(|| comm.barrier()).unwrap();
        let [mut values, mut residual, weight] = [(); 3].map(|()| second.zeros::<f32>(8).unwrap());
        comm.set_queue(&second).unwrap();
        let between = || assert!(matches!(graph.replay(), Err(Error::ExchangeOpen { .. })));
        comm.all_reduce_rms_norm_split(&mut values, &mut residual, &RmsNorm::new(8, &weight, 1e-5), Op::Sum, between).unwrap();
        graph.replay().and_then(|()| first.synchronize()).unwrap();
    }

    fn a_gradient_sync_goes_on_only_on_the_queue_that_it_was_built_on(backend) {
        let mut comm = backend.group(1).remove(0);
        let first = comm.queue().clone();
        let mut tensors = [first.upload(&[3.0f32; 9]).unwrap()];
        let mut sync = GradientSync::builder().build(&comm, &BucketPlan::new(&first, &mut tensors).unwrap()).unwrap();
        comm.set_queue(&Queue::new(first.device()).unwrap()).unwrap();
        assert!(sync.finish(&mut comm).unwrap_err().to_string().contains("on another queue"));
        comm.set_queue(&first).and_then(|()| sync.finish(&mut comm)).unwrap();
        assert_eq!(tensors[0].to_vec().unwrap(), [3.0; 9]);
    }

    fn a_peers_queue_and_a_buffer_of_the_last_queue_are_refused(backend) {
        let mut rig = Rig::new(backend);
        let peers = rig.ranks[1].queue().clone();
        assert!(rig.ranks[0].set_queue(&peers).unwrap_err().to_string().contains("`queue`"));
        rig.ranks[0].set_queue(&rig.queues[1]).unwrap();
        assert!(matches!(rig.ranks[0].all_reduce_in_place(&mut rig.ours[0], Op::Sum), Err(Error::WrongQueue { .. })));
    }
}
