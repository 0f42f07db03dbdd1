//! When the kernels of the norm's fusions are loaded. A GPU keeps them, so each test has a new process.

use std::thread;
use std::time::Duration;

use rankfold::{Buffer, Communicator, Error, F8E4M3, Id, Op, Queue, Result, RmsNorm};
use rankfold_tests::backend::builder;
use rankfold_tests::children::Children;
use rankfold_tests::on_both;

use crate::failures::bad_input::assert_refused;

/// One rank's row. Any sum of such rows has the codes of the weights.
struct Row {
    x: Buffer<f32>,
    residual: Buffer<f32>,
    weight: Buffer<f32>,
    scale: Buffer<f32>,
    codes: Buffer<F8E4M3>,
}

impl Row {
    fn new(queue: &Queue) -> Self {
        let [x, residual, weight, scale] = [&[1.0; 2][..], &[0.0; 2], &[448.0, -2.0], &[1.0]]
            .map(|each| queue.upload(each).unwrap());
        Self { x, residual, weight, scale, codes: queue.zeros(2).unwrap() }
    }

    fn of_each(ranks: &[Communicator]) -> Vec<Self> {
        ranks.iter().map(|comm| Self::new(comm.queue())).collect()
    }

    fn fused(&mut self, comm: &mut Communicator) -> Result<()> {
        let norm = RmsNorm::new(2, &self.weight, 1e-12).fp8_static(&mut self.codes, &self.scale);
        comm.all_reduce_rms_norm(&mut self.x, &mut self.residual, &norm, Op::Sum)
    }

    fn alone(&mut self, queue: &Queue) -> Result<()> {
        let norm = RmsNorm::new(2, &self.weight, 1e-12).fp8_static(&mut self.codes, &self.scale);
        queue.rms_norm(&mut self.x, &mut self.residual, &norm)
    }

    fn check(&self) {
        assert_eq!(self.codes.to_vec().unwrap(), [0x7E, 0xC0].map(F8E4M3));
    }
}

on_both! {
    fn a_first_use_loads_them_behind_calls_that_all_ranks_have_made(backend) {
        Children::new(1).run(|_| {
            let mut ranks = backend.group(2);
            let mut rows = Row::of_each(&ranks);
            ranks.iter_mut().for_each(|comm| comm.barrier().unwrap());
            for (comm, row) in ranks.iter_mut().zip(&mut rows) {
                row.fused(comm).unwrap();
            }
            rows.iter().for_each(Row::check);
        });
    }

    fn a_first_use_waits_for_a_rank_on_another_thread(backend) {
        Children::new(1).run(|_| {
            let mut ranks = backend.group(2);
            let mut rows = Row::of_each(&ranks);
            thread::scope(|scope| {
                for (comm, row) in ranks.iter_mut().zip(&mut rows) {
                    scope.spawn(move || {
                        thread::sleep(Duration::from_millis(200) * comm.rank() as u32);
                        comm.barrier().and_then(|()| row.fused(comm)).unwrap();
                    });
                }
            });
            rows.iter().for_each(Row::check);
        });
    }

    /// The load would wait for the barrier, and that for this thread.
    fn a_first_use_is_refused_behind_a_call_that_needs_its_thread(backend) {
        Children::new(1).run(|_| {
            let mut ranks = backend.group(2);
            let mut rows = Row::of_each(&ranks);
            ranks[0].barrier().unwrap();
            assert_refused(rows[0].fused(&mut ranks[0]), "an earlier call waits for a rank of this process: call `load_fusions`");
            assert!(matches!(rows[0].alone(ranks[0].queue()), Err(Error::FusionsNotLoaded { .. })));
            ranks[1].barrier().unwrap();
            for (comm, row) in ranks.iter_mut().zip(&mut rows) {
                row.fused(comm).unwrap();
            }
            rows.iter().for_each(Row::check);
        });
    }

    fn sends_and_a_failure_do_not_hide_who_is_ahead(backend) {
        Children::new(1).run(|_| {
            let mut ranks = backend.group(2);
            let mut rows = Row::of_each(&ranks);
            (0..2).for_each(|_| ranks[0].barrier().unwrap());
            ranks[0].abort_handle().abort();
            Communicator::reset_all(&mut ranks).unwrap();
            ranks[0].group().send(&rows[0].x, 1).send(&rows[0].x, 1).end().unwrap();
            (0..2).for_each(|_| ranks[1].recv(&mut rows[1].x, 0).unwrap());
            ranks[1].barrier().unwrap();
            assert!(matches!(rows[1].fused(&mut ranks[1]), Err(Error::FusionsNotLoaded { .. })));
            ranks[0].barrier().unwrap();
            ranks.iter_mut().zip(&mut rows).for_each(|(comm, row)| row.fused(comm).unwrap());
            rows.iter().for_each(Row::check);
        });
    }

    fn ranks_that_join_as_threads_know_of_each_other(backend) {
        Children::new(1).run(|_| {
            let (devices, id) = (backend.devices(2), Id::new().unwrap());
            let mut ranks = thread::scope(|scope| {
                let (devices, id) = (&devices, &id);
                let joins = [0, 1].map(|rank| scope.spawn(move || builder().join(&Queue::new(&devices[rank])?, rank, 2, id)));
                joins.map(|join| join.join().unwrap().unwrap())
            });
            let mut rows = Row::of_each(&ranks);
            ranks[0].barrier().unwrap();
            assert!(matches!(rows[0].fused(&mut ranks[0]), Err(Error::FusionsNotLoaded { .. })));
            ranks[1].barrier().unwrap();
            ranks.iter_mut().zip(&mut rows).for_each(|(comm, row)| row.fused(comm).unwrap());
            rows.iter().for_each(Row::check);
        });
    }

    fn one_rank_that_has_them_does_not_leave_its_peers_behind(backend) {
        Children::new(2).run(|me| {
            let queues = Vec::from_iter(backend.devices(2).iter().map(|device| Queue::new(device).unwrap()));
            let load_if = |is_due: bool| is_due.then(|| queues[0].load_fusions().unwrap());
            load_if(me.rank == 0);
            let mut ranks = builder().for_queues(&queues).unwrap();
            load_if(me.rank == 1);
            let mut rows = Row::of_each(&ranks);
            ranks.iter_mut().zip(&mut rows).for_each(|(comm, row)| row.fused(comm).unwrap());
            rows.iter().for_each(Row::check);
        });
    }

    fn a_capture_needs_them_on_its_device_from_any_queue(backend) {
        Children::new(1).run(|_| {
            let device = backend.device();
            let [first, second] = [(); 2].map(|()| Queue::new(&device).unwrap());
            let (mut warm_up, mut row) = (Row::new(&first), Row::new(&second));
            assert_refused(second.capture(|| row.alone(&second)), "during a capture: call `load_fusions`");
            assert_refused(second.capture(|| second.load_fusions()), "cannot load kernels");
            warm_up.alone(&first).unwrap();
            warm_up.check();
            second.capture(|| row.alone(&second)).unwrap().replay().unwrap();
            row.check();
        });
    }

    fn they_follow_a_rank_to_another_queue(backend) {
        Children::new(1).run(|_| {
            let mut ranks = backend.group(2);
            ranks.iter().for_each(|comm| comm.queue().load_fusions().unwrap());
            let queues = [0, 1].map(|rank| Queue::new(ranks[rank].queue().device()).unwrap());
            let mut rows = queues.each_ref().map(Row::new);
            for ((comm, queue), row) in ranks.iter_mut().zip(&queues).zip(&mut rows) {
                comm.barrier().unwrap();
                comm.set_queue(queue).unwrap();
                row.fused(comm).unwrap();
            }
            rows.iter().for_each(Row::check);
        });
    }
}
