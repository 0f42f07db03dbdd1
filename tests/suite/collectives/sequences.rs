//! Random sequences of every kind of call on one communicator, with no host wait between them.

use proptest::prelude::*;
use rankfold::Link;
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::on_both;
use rankfold_tests::property::{any_steps, check, schedules, tables, workspaces};
use rankfold_tests::script::Script;

/// Runs each sequence twice, with a random set of the ranks replaying it from graphs.
fn check_sequences(backend: Backend, link: Link, most_ranks: usize) {
    let worlds = prop_oneof![2 => Just(2), 1 => Just(4), 1 => Just(8), 4 => 1..=most_ranks];
    let groups = worlds.prop_flat_map(|world| (Just(world), workspaces(world)));
    let case = groups.prop_flat_map(move |(world, workspace)| {
        let max_len = backend.sized(100_000 / (world * world).max(4), 200_000 / world);
        let graphed = prop_oneof![Just(0), Just(u16::MAX), any::<u16>()];
        let max_blocks = prop_oneof![3 => Just(usize::MAX), 1 => 1..=20usize];
        let settings = (Just(workspace), any::<bool>(), max_blocks, graphed, tables(max_len));
        (Just(world), schedules(world), settings, any_steps(world, max_len, workspace))
    });
    check(backend.sized(45, 30), case, |(world, (seed, schedule), settings, steps)| {
        let (workspace, dependent, max_blocks, graphed, table) = settings;
        let settings = builder().link(link).workspace_bytes(workspace).dependent_launch(dependent);
        let devices = backend.scheduled(seed, schedule).devices(world);
        let mut ranks =
            settings.max_blocks(max_blocks).tuning(table.tuning()).for_devices(&devices).unwrap();
        let mut script = Script::new(&ranks, &steps, seed);
        let graphs: Vec<_> = ranks
            .iter_mut()
            .map(|comm| (graphed >> comm.rank() & 1 == 1).then(|| script.capture(comm)))
            .collect();
        script.repeat(&mut ranks, &graphs);
        script.repeat(&mut ranks, &graphs);
    });
}

on_both! {
    fn any_sequence_is_right_over_peer_memory(backend) {
        check_sequences(backend, Link::Peer, 9);
    }

    fn any_sequence_is_right_over_host_memory(backend) {
        check_sequences(backend, Link::Host, 9);
    }
}

#[cfg(feature = "cuda")]
#[test]
fn any_sequence_is_right_on_gpu_partitions() {
    let _alone = rankfold_tests::backend::claim_gpus();
    check_sequences(Backend::Partitions, Link::Peer, 8);
}
