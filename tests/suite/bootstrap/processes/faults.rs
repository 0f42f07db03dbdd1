//! Joins that must fail, with an error on every rank that names the fault.

use std::thread;
use std::time::Duration;

use rankfold::{CommunicatorBuilder, Emulator, Error, Id, Job, Link, Queue};
use rankfold_tests::backend::Backend;
use rankfold_tests::children::{Child, Children};

use super::bits::torchrun;
use super::rig::{
    self, assert_error, assert_healthy, await_our_socket, join, join_through, patient, root_first,
    shared_id,
};

fn queue(me: &Child) -> Queue {
    rig::queue(Backend::EMULATOR, me)
}

fn impatient() -> CommunicatorBuilder {
    patient().join_timeout(Duration::from_millis(700))
}

/// One child for each name, on a machine of that name.
fn placed(machines: &[&str]) -> Children {
    Children::new(machines.len()).env("RANKFOLD_HOSTID", |rank| machines[rank])
}

#[test]
fn another_world_size_is_named_and_the_id_stays_usable() {
    Children::new(3).run(|me| {
        let (queue, id, world) = (queue(me), shared_id(me), if me.rank == 1 { 2 } else { 3 });
        let all_gather = |bytes: &[u8]| Ok::<_, Error>(me.all_gather(bytes).concat());
        assert_error!(
            patient().join(&queue, me.rank, world, &id),
            Error::RanksDiffer { setting, rank, peer, .. } if setting == "world size" && (*rank == 1 || *peer == 1)
        );
        let text = assert_error!(
            patient().join_through(&queue, me.rank, world, all_gather),
            Error::RanksDiffer { .. } | Error::AllGather { .. }
        );
        // The odd rank gets more bytes than it expects, and cannot tell whose fault that is.
        assert!(text.contains(if me.rank == 1 { "each of 2 ranks" } else { "world size" }), "{text}");
        assert_healthy(&mut patient().join(&queue, me.rank, 3, &id).unwrap(), me);
    });
}

#[test]
fn another_setting_is_named_with_its_values() {
    Children::new(3).run(|me| {
        for (name, odd, odd_value) in [
            ("workspace_bytes", patient().workspace_bytes(1 << 20), "1048576"),
            ("link", patient().link(Link::Host), "host"),
        ] {
            let builder = if me.rank == 2 { odd } else { patient() };
            for way in [join, join_through] {
                assert_error!(
                    way(&builder, &queue(me), me),
                    Error::RanksDiffer { setting, peer: 2, peer_value, .. } if setting == name && peer_value == odd_value
                );
            }
        }
    });
}

#[test]
fn a_duplicate_rank_is_named() {
    Children::new(3).run(|me| {
        let (queue, rank) = (queue(me), me.rank.min(1));
        let all_gather = |bytes: &[u8]| Ok::<_, Error>(me.all_gather(bytes).concat());
        let through = patient().join_through(&queue, rank, 3, all_gather);
        assert_error!(through, Error::DuplicateRank { rank: 1, .. });
        let by_id = patient().join(&queue, rank, 3, &shared_id(me));
        assert_error!(by_id, Error::DuplicateRank { rank: 1, .. });
    });
}

#[test]
fn an_absent_rank_is_named() {
    Children::new(2).run(|me| {
        let outcome = impatient().join(&queue(me), 2 * me.rank, 3, &shared_id(me));
        let text = assert_error!(outcome, Error::RanksAbsent { ranks, .. } if ranks.contains(&1));
        assert!(text.contains("join_through"), "{text}");
    });
}

#[test]
fn a_wrong_or_damaged_id_does_not_join() {
    Children::new(4).run(|me| {
        let (queue, mut bytes) = (queue(me), shared_id(me).to_bytes());
        match me.rank {
            2 => bytes = Id::new().unwrap().to_bytes(),
            3 => bytes[40] ^= 1,
            _ => {}
        }
        let outcome = impatient().join(&queue, me.rank, 4, &Id::from_bytes(bytes));
        match me.rank {
            2 => assert_error!(outcome, Error::RanksAbsent { ranks, .. } if ranks == &[0, 1, 3]),
            3 => assert_error!(outcome, Error::BadId { cause, .. } if cause.contains("damaged")),
            _ => {
                assert_error!(outcome, Error::RanksAbsent { ranks, .. } if ranks.ends_with(&[2, 3]))
            }
        };
        for bytes in [[0; 128], [7; 128]] {
            let outcome = patient().join(&queue, me.rank, 4, &Id::from_bytes(bytes));
            assert_error!(outcome, Error::BadId { .. });
        }
    });
}

/// Ranks 0 to 2 wait for rank 3, which first has one of them killed. Rank 0 is the root.
#[test]
fn a_rank_that_is_killed_during_the_join_is_named() {
    for victim in [1, 0] {
        Children::new(4).run(|me| {
            let (queue, id) = (queue(me), shared_id(me));
            let join = || patient().join_timeout(Duration::from_secs(5)).join(&queue, me.rank, 4, &id);
            let outcome = if me.rank == 3 {
                (0..2).for_each(|_| me.barrier());
                thread::sleep(Duration::from_millis(200));
                me.kill(victim);
                if victim == 0 {
                    return;
                }
                join()
            } else {
                if me.rank != 0 {
                    me.barrier();
                }
                thread::scope(|scope| {
                    scope.spawn(|| {
                        await_our_socket();
                        (0..if me.rank == 0 { 2 } else { 1 }).for_each(|_| me.barrier());
                    });
                    join()
                })
            };
            // It counts as absent if the kill came before the handshake's end.
            match outcome {
                Err(Error::RankLost { rank, .. }) => assert_eq!(rank, victim),
                other => drop(assert_error!(other, Error::RanksAbsent { ranks, .. } if ranks.contains(&victim))),
            }
        });
    }
}

#[test]
fn a_rank_whose_own_set_up_fails_tells_the_others_why() {
    Children::new(3).run(|me| {
        let check = |outcome: rankfold::Result<_>, why: &str| {
            let text = match me.rank {
                1 => assert_error!(outcome, error if !matches!(error, Error::PeerFailed { .. })),
                _ => assert_error!(outcome, Error::PeerFailed { peer: 1, .. }),
            };
            assert!(text.contains(why), "{text}");
        };
        for root in [0, 1] {
            for (odd, why) in [
                (Emulator::builder().peer_access(false), "no peer access"),
                (Emulator::builder().memory_bytes(16), "out of memory"),
            ] {
                let emulator = if me.rank == 1 { odd } else { Emulator::builder() }.build();
                let (queue, id) = (Queue::new(&emulator.devices()[0]).unwrap(), shared_id(me));
                let join = || patient().link(Link::Peer).join(&queue, me.rank, 3, &id);
                check(root_first(me, root, join), why);
            }
        }
        let all_gather = |bytes: &[u8]| Ok::<_, Error>(me.all_gather(bytes).concat());
        let rank = if me.rank == 1 { 9 } else { me.rank };
        check(patient().join_through(&queue(me), rank, 3, all_gather), "`rank` is 9");
    });
}

#[test]
fn a_launch_that_spans_machines_points_to_the_other_way() {
    let children = torchrun(2, "two machines").env("LOCAL_WORLD_SIZE", |_| "1");
    children.env("LOCAL_RANK", |_| "0").run(|me| {
        let outcome = patient().join_job(&queue(me), &Job::from_env().unwrap());
        let text = assert_error!(outcome, Error::SeveralMachines { world_size: 2, .. });
        assert!(text.contains("join_through"), "{text}");
    });
}

#[test]
fn a_bad_all_gather_is_blamed() {
    type Spoil = fn(Vec<Vec<u8>>) -> Result<Vec<u8>, &'static str>;
    let faults: [(Spoil, &str); 4] = [
        (|_| Err("the line is down"), "the line is down"),
        (|parts| Ok(parts[0].clone()), "gave 1024 bytes"),
        (|parts| Ok([&parts[1][..], &parts[0]].concat()), "rank 1 in place 0"),
        (|parts| Ok([&parts[0][..], &[0; 1024]].concat()), "rank 1 is damaged"),
    ];
    Children::new(2).run(|me| {
        for (spoil, why) in faults {
            let all_gather = |bytes: &[u8]| spoil(me.all_gather(bytes));
            let outcome = patient().join_through(&queue(me), me.rank, 2, all_gather);
            assert_error!(outcome, Error::AllGather { cause, .. } if cause.contains(why));
        }
    });
}

#[test]
fn a_plain_id_on_another_machine_names_the_remedy() {
    placed(&["a", "a", "b", "b"]).run(|me| {
        let text = assert_error!(join(&impatient(), &queue(me), me), Error::RanksAbsent { .. });
        assert!(text.contains("Id::for_machines") && text.contains("join_through"), "{text}");
        assert_eq!(text.contains("made on another machine"), me.rank >= 2, "{text}");
    });
}
