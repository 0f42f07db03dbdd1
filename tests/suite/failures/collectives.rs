//! Ring, tree and the collectives besides all-reduce, with a rank missing or with bad input.

use std::time::Duration;

use rankfold::{Algorithm, Buffer, Communicator, Device, Link, Op, Queue, Result};
use rankfold_tests::backend::builder;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;
use rankfold_tests::script::{self, Collective, Step};
use rankfold_tests::table::Table;

use crate::failures::bad_input::{alias, assert_refused};
use crate::failures::timeouts::blame;

/// A call in place on a buffer of 3000 values.
type Call = fn(&mut Communicator, &mut Buffer<f32>) -> Result<()>;

/// A refused or abandoned call that had left anything behind would be matched with one of these.
fn assert_all_work(ranks: &mut [Communicator]) {
    let steps = [
        Step::of(Collective::AllGather { element_bytes: 4 }, 2),
        Step::of(Collective::AllGather { element_bytes: 4 }, 1000),
        Step::of(Collective::Barrier, 0),
        Step::of(Collective::ReduceScatter, 100),
        Step::of(Collective::Broadcast { element_bytes: 4, root: 1 }, 100),
        Step::new(Type::F32, 100, Algorithm::Ring),
    ];
    script::run(ranks, &steps, 1);
}

on_both! {
    fn an_absent_rank_is_named_and_a_reset_recovers(backend) {
        let calls: [(&str, Call); 9] = [
            ("barrier", |comm, _| comm.barrier()),
            ("short all-gather", |comm, buffer| comm.all_gather_in_place(buffer.slice_mut(..6)?)),
            ("long all-gather", |comm, buffer| comm.all_gather_in_place(buffer)),
            ("reduce-scatter", |comm, buffer| comm.reduce_scatter_in_place(buffer, Op::Sum)),
            ("broadcast", |comm, buffer| comm.broadcast(buffer, 2)),
            ("short reduce-scatter", |comm, buffer| comm.reduce_scatter_in_place(buffer.slice_mut(..6)?, Op::Max)),
            ("short broadcast", |comm, buffer| comm.broadcast(buffer.slice_mut(..6)?, 0)),
            ("ring", |comm, buffer| comm.all_reduce_in_place(buffer, Op::Sum.using(Algorithm::Ring))),
            ("tree", |comm, buffer| comm.all_reduce_in_place(buffer, Op::Sum.using(Algorithm::Tree))),
        ];
        let table = Table { all_gather: vec![(0, "mailbox"), (100, "channels")], ..Table::default() };
        let settings =
            builder().timeout(Duration::from_millis(100)).workspace_bytes(256 << 10).tuning(table.tuning());
        // A GPU really waits, so there the links share the calls between them.
        for (parity, link) in [Link::Peer, Link::Host].into_iter().enumerate() {
            let mut ranks = settings.clone().link(link).for_devices(&backend.devices(3)).unwrap();
            let mut buffers: Vec<_> =
                ranks[..2].iter().map(|comm| comm.queue().zeros(3000).unwrap()).collect();
            for (name, call) in calls.into_iter().skip(backend.sized(0, parity)).step_by(backend.sized(1, 2))
            {
                ranks.iter_mut().zip(&mut buffers).for_each(|(comm, buffer)| call(comm, buffer).unwrap());
                for (rank, (comm, buffer)) in ranks.iter_mut().zip(&mut buffers).enumerate() {
                    assert_eq!(blame(&comm.queue().synchronize()), (rank, 2), "{name} over {link}");
                    assert_eq!(blame(&call(comm, buffer)), (rank, 2), "another {name}");
                }
                Communicator::reset_all(&mut ranks).unwrap();
                assert_all_work(&mut ranks);
            }
        }
    }

    fn wrong_lengths_and_roots_are_refused(backend) {
        let mut ranks = backend.group(2);
        let [mut empty, mut four, mut five] =
            [0, 4, 5].map(|len| ranks[0].queue().zeros::<f32>(len).unwrap());
        let comm = &mut ranks[0];
        assert_refused(comm.all_gather(&four, &mut five), "`output` has 5 elements, but 8 are needed");
        assert_refused(comm.all_gather(&empty, &mut four), "`output` has 4 elements, but 0 are needed");
        assert_refused(
            comm.reduce_scatter(&five, &mut four, Op::Sum),
            "`input` has 5 elements, but 8 are needed",
        );
        assert_refused(comm.broadcast((&four, &mut five), 0), "`output` has 5 elements, but 4 are needed");
        let unequal = "`buffer` is 5 values long, but must be equal parts for 2 ranks";
        assert_refused(comm.all_gather_in_place(&mut five), unequal);
        assert_refused(comm.reduce_scatter_in_place(&mut five, Op::Max), unequal);
        assert_refused(comm.broadcast(&mut four, 2), "`root` is 2, but must be below 2");
        assert_refused(comm.broadcast(&mut four, 1 << 32), "`root` is 4294967296");
        assert_refused(comm.broadcast(&mut empty, 2), "`root` is 2");
        assert_all_work(&mut ranks);
    }

    fn buffers_of_another_queue_are_refused(backend) {
        let mut ranks = backend.group(2);
        let queue = ranks[0].queue().clone();
        let [mut part, mut whole] = [2, 4].map(|len| queue.zeros::<f32>(len).unwrap());
        for (device, cause) in [
            (queue.device().clone(), "belongs to another queue"),
            (Device::emulator(), "is on emulated GPU 0"),
        ] {
            let other = Queue::new(&device).unwrap();
            let [mut other_part, mut other_whole] = [2, 4].map(|len| other.zeros::<f32>(len).unwrap());
            let comm = &mut ranks[0];
            for (outcome, argument) in [
                (comm.all_gather(&other_part, &mut whole), "input"),
                (comm.all_gather(&part, &mut other_whole), "output"),
                (comm.all_gather_in_place(&mut other_whole), "buffer"),
                (comm.reduce_scatter(&other_whole, &mut part, Op::Sum), "input"),
                (comm.reduce_scatter(&whole, &mut other_part, Op::Sum), "output"),
                (comm.reduce_scatter_in_place(&mut other_whole, Op::Sum), "buffer"),
                (comm.broadcast((&other_part, &mut part), 0), "input"),
                (comm.broadcast((&part, &mut other_part), 1), "output"),
            ] {
                assert_refused(outcome, &format!("`{argument}` {cause}"));
            }
        }
        assert_all_work(&mut ranks);
    }

    fn a_part_may_overlap_the_whole_only_as_this_ranks_own(backend) {
        let mut ranks = backend.group(2);
        let values = [[1.0f32, 2.0, 0.0, 0.0, 9.0], [0.0, 0.0, 3.0, 4.0, 9.0]];
        let buffers = [0, 1].map(|rank| ranks[rank].queue().upload(&values[rank]).unwrap());
        let (comm, buffer) = (&mut ranks[1], &buffers[1]);
        for start in [0, 1, 3] {
            assert_refused(
                comm.all_gather(&alias(buffer, start, 2), alias(buffer, 0, 4)),
                "`input` and `output` overlap",
            );
            assert_refused(
                comm.reduce_scatter(&alias(buffer, 0, 4), alias(buffer, start, 2), Op::Sum),
                "`output` and `input` overlap",
            );
        }
        assert_refused(
            comm.broadcast((&alias(buffer, 0, 4), alias(buffer, 1, 4)), 0),
            "`input` and `output` overlap",
        );

        for (comm, buffer) in ranks.iter_mut().zip(&buffers) {
            let own = 2 * comm.rank();
            comm.all_gather(&alias(buffer, own, 2), alias(buffer, 0, 4)).unwrap();
            comm.reduce_scatter(&alias(buffer, 0, 4), alias(buffer, own, 2), Op::Sum).unwrap();
        }
        assert_eq!(
            buffers.map(|buffer| buffer.to_vec().unwrap()),
            [[2.0, 4.0, 3.0, 4.0, 9.0], [1.0, 2.0, 6.0, 8.0, 9.0]]
        );
    }

    fn an_empty_call_takes_part_like_any_other(backend) {
        let calls: [Call; 7] = [
            |comm, empty| comm.all_gather_in_place(empty),
            |comm, empty| comm.reduce_scatter_in_place(empty, Op::Sum),
            |comm, empty| comm.broadcast(empty, 1),
            |comm, empty| comm.all_reduce_in_place(empty, Op::Sum),
            |comm, empty| comm.all_reduce_in_place(empty, Op::Sum.using(Algorithm::Pull)),
            |comm, empty| comm.all_reduce_in_place(empty, Op::Sum.using(Algorithm::Ring)),
            |comm, empty| comm.all_reduce_in_place(empty, Op::Sum.using(Algorithm::Tree)),
        ];
        let mut ranks = builder().timeout(Duration::from_millis(100)).for_devices(&backend.devices(2)).unwrap();
        let mut empties = [0, 1].map(|rank| ranks[rank].queue().zeros::<f32>(0).unwrap());
        for call in calls {
            (0..2).for_each(|rank| call(&mut ranks[rank], &mut empties[rank]).unwrap());
            ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
            call(&mut ranks[0], &mut empties[0]).unwrap();
            assert_eq!(blame(&ranks[0].queue().synchronize()), (0, 1));
            Communicator::reset_all(&mut ranks).unwrap();
        }
        assert_all_work(&mut ranks);
    }
}
