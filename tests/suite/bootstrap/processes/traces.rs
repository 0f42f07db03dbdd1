//! What a group opens, and that nothing of it stays.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs, thread};

use rankfold::Link;
use rankfold_tests::children::Children;
use rankfold_tests::on_both;

use super::rig::{
    assert_healthy, await_our_socket, descriptors, join, patient, queue, shared_id, sockets,
};

const LINKS: [Link; 2] = [Link::Peer, Link::Host];

fn files() -> BTreeSet<PathBuf> {
    let folders = [env::temp_dir(), "/dev/shm".into()].into_iter().flat_map(fs::read_dir);
    folders.flatten().flatten().map(|entry| entry.path()).collect()
}

/// Those of files and devices. The others come and go with the allocator and the emulator's stacks.
fn mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned())).collect()
}

fn network_sockets() -> usize {
    sockets().iter().filter(|address| address.is_err()).count()
}

on_both! {
    fn a_group_opens_no_network_socket_and_leaves_nothing_behind(backend) {
        const ROUNDS: usize = 3;
        let folder = tempfile::tempdir().unwrap();
        Children::new(2).env("TMPDIR", |_| folder.path()).run(|me| {
            let queue = queue(backend, me);
            let id = shared_id(me);
            let (old_files, inherited) = (files(), network_sockets());
            let assert_no_trace = |when: &str| {
                assert_eq!(network_sockets(), inherited, "{when}: {:?}", descriptors());
                let new: Vec<_> = files().difference(&old_files).cloned().collect();
                assert!(new.is_empty(), "{when}, there are new files: {new:?}");
            };
            thread::scope(|scope| {
                let join = || patient().join(&queue, me.rank, 2, &id).unwrap();
                let root = (me.rank == 0).then(|| scope.spawn(join));
                if root.is_some() {
                    await_our_socket();
                    assert_no_trace("while the root listens");
                }
                me.barrier();
                let _comm = root.map_or_else(join, |root| root.join().unwrap());
                assert_no_trace("in a group");
            });

            let round = || {
                for link in LINKS {
                    assert_healthy(&mut join(&patient().link(link), &queue, me).unwrap(), me);
                    queue.synchronize().unwrap();
                }
                (descriptors(), mappings())
            };
            let first = round();
            (1..ROUNDS).for_each(|_| drop(round()));
            let last = round();
            // A leak adds one in each round at least, whereas the driver's pools may grow once.
            let slack = backend.sized(0, ROUNDS - 1);
            assert!(last.0.len() <= first.0.len() + slack, "descriptors: {:?}, then {:?}", first.0, last.0);
            assert!(last.1.len() <= first.1.len() + slack, "mappings: {:?}, then {:?}", first.1, last.1);
            let mut all = last.0.iter().map(|(_, target)| target).chain(&last.1);
            assert_eq!(all.find(|name| name.contains("memfd:rankfold")), None);
            assert_no_trace("after the drop");
        });
    }
}
