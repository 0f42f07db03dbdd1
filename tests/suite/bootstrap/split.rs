//! Groups that are split from one.

use std::thread;

use rankfold::{Communicator, Error, Op};
use rankfold_tests::on_both;

/// The old ranks of a new group's members, in their new order.
fn members(comm: &mut Communicator, old_rank: usize) -> Vec<u64> {
    let (own, mut all) = (
        comm.queue().upload(&[old_rank as u64]).unwrap(),
        comm.queue().zeros(comm.world_size()).unwrap(),
    );
    comm.all_gather(&own, &mut all).unwrap();
    all.to_vec().unwrap()
}

on_both! {
    fn colours_pick_the_ranks_and_keys_order_them(backend) {
        let choices = [(Some(7), 5), (None, 0), (Some(7), -5), (Some(u32::MAX), 0), (Some(7), 5)];
        let split = |mut comm: Communicator| {
            let (colour, key) = choices[comm.rank()];
            let part = comm.split(colour, key).unwrap().map(|mut part| members(&mut part, comm.rank()));
            // No rank frees memory while another's call is waiting.
            comm.barrier().and_then(|()| comm.queue().synchronize()).unwrap();
            part
        };
        let parts = thread::scope(|scope| {
            let threads = Vec::from_iter(backend.group(5).into_iter().map(|comm| scope.spawn(|| split(comm))));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let three = Some(vec![2, 0, 4]);
        assert_eq!(parts, [three.clone(), None, three.clone(), Some(vec![3]), three]);
    }

    fn rows_and_columns_work_side_by_side_and_outlive_the_whole(backend) {
        let mut whole = backend.group(4);
        let mut split = |colour: fn(u32) -> u32| {
            let parts = Communicator::split_all(&mut whole, &[0, 1, 2, 3].map(|rank| (Some(colour(rank)), 0))).unwrap();
            Vec::from_iter(parts.into_iter().flatten())
        };
        let (mut rows, mut columns) = (split(|rank| rank / 2), split(|rank| rank % 2));
        assert!(matches!(Communicator::split_all(&mut whole, &[(None, 0)]), Err(Error::Length { .. })));
        drop(whole);
        let len = backend.sized(9000, 4_000_000);
        let mut buffers = [0, 1, 2, 3].map(|rank| rows[rank].queue().upload(&vec![(1 << rank) as f32; len]).unwrap());
        for rank in 0..4 {
            assert_eq!((rows[rank].rank(), columns[rank].rank()), (rank % 2, rank / 2));
            rows[rank].all_reduce_in_place(&mut buffers[rank], Op::Sum).unwrap();
            columns[rank].all_reduce_in_place(&mut buffers[rank], Op::Product).unwrap();
        }
        buffers.iter().for_each(|buffer| assert_eq!(buffer.to_vec().unwrap(), vec![36.0; len]));
    }
}
