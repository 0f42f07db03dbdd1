//! What all-to-all, gather and scatter give.

use rankfold::raw::{self, DataType, Parts};
use rankfold::{Link, Schedule};
use rankfold_tests::backend::{builder, smallest_workspace};
use rankfold_tests::exchange::Pattern;
use rankfold_tests::on_both;
use rankfold_tests::reference::numbers::NumberType;
use rankfold_tests::script;
use rankfold_tests::table::{GATHER_WAYS, Table};

on_both! {
    fn parts_of_any_size_and_alignment_reach_their_ranks(backend) {
        let groups = [1, 2, 3, 4, 8].into_iter().flat_map(|world| GATHER_WAYS.map(|way| (world, way)));
        for (seed, (world, way)) in (0..).zip(groups) {
            let link = if seed % 4 == 3 { Link::Host } else { Link::Peer };
            let settings = builder().link(link).workspace_bytes(smallest_workspace(world)).tuning(Table::gathering(way).tuning());
            let mut ranks = settings.for_devices(&backend.scheduled(seed, Schedule::Random).devices(world)).unwrap();
            let step = |turn: usize| {
                let pattern = [Pattern::AllToAll, Pattern::Gather(turn % world), Pattern::AllToAll, Pattern::Scatter(turn % world), Pattern::Uneven][turn % 5];
                let (number, len) = [(NumberType::U8, 37), (NumberType::F32, 64), (NumberType::F16, 0), (NumberType::U64, 20_000 / (world * world))][turn % 4];
                pattern.step(number, len).varied(turn / 3)
            };
            script::run(&mut ranks, &Vec::from_iter((0..20).map(step)), seed);
        }
    }

    /// The root works in place, and the others pass null for what only it uses.
    fn the_raw_calls_take_what_nccls_do(backend) {
        let mut ranks = backend.group(2);
        let buffers = [0, 1].map(|rank| ranks[rank].queue().upload(&[1, 2, 3, 4, 5, 6].map(|value| 10 * rank as u32 + value)).unwrap());
        for (comm, buffer) in ranks.iter_mut().zip(&buffers) {
            let (rank, at) = (comm.rank(), |index: u64| buffer.address() + 4 * index);
            let on_root = |index| if rank == 1 { at(index) } else { 0 };
            let parts = |counts, offsets| Parts { address: at(0), counts, offsets };
            let (sent, received) = ([&[0, 1], &[0, 0]][rank], [&[0, 0], &[1, 0]][rank]);
            // SAFETY: the buffer outlives the waits below.
            unsafe {
                raw::gather(comm, at(1), on_root(0), 1, DataType::U32, 1).unwrap();
                raw::scatter(comm, on_root(2), at(3), 1, DataType::U32, 1).unwrap();
                raw::reduce(comm, at(4), on_root(4), 1, DataType::U32, rankfold::Op::Sum, 1).unwrap();
                raw::all_to_all_uneven(comm, parts(sent, &[usize::MAX, 5]), parts(received, &[5, 99]), DataType::U32).unwrap();
                raw::all_to_all(comm, at(0), at(0), 1, DataType::U32).unwrap();
                raw::all_reduce_premultiplied(comm, at(2), at(2), 1, DataType::U32, raw::Factor::Bits(2 + rank as u64)).unwrap();
            }
        }
        assert_eq!(buffers.map(|buffer| buffer.to_vec().unwrap()), [[1, 2, 45, 13, 5, 6], [2, 12, 45, 14, 20, 6]]);
    }

    fn a_wrong_root_count_or_offset_is_named_before_any_launch(backend) {
        let mut ranks = backend.group(2);
        let comm = &mut ranks[0];
        let (input, mut output) = (comm.queue().zeros::<u8>(5).unwrap(), comm.queue().upload(&[9u8; 5]).unwrap());
        let refusals = [
            (comm.all_to_all((&input, &mut output)), "equal parts for 2 ranks"),
            (comm.gather(&input, &mut output, 2), "`root` is 2"),
            (comm.gather(&input, &mut output, 0), "`output` has 5 elements, but 10"),
            (comm.scatter(&input, &mut output, 0), "`input` has 5 elements, but 10"),
            (comm.all_to_all_uneven(&input, &[0..1, 0..1, 0..1], &mut output, &[0..1, 1..2]), "`sent` has 3"),
            (comm.all_to_all_uneven(&input, &[0..1, 4..6], &mut output, &[0..1, 1..2]), "4..6 for rank 1"),
            (comm.all_to_all_uneven(&input, &[0..2, 0..2], &mut output, &[0..2, 1..3]), "overlap"),
            (comm.all_to_all_uneven(&input, &[0..2, 0..2], &mut output, &[0..1, 1..3]), "must be 2 × u8"),
        ];
        for (outcome, named) in refusals {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
        assert_eq!(output.to_vec().unwrap(), [9; 5]);
    }
}
