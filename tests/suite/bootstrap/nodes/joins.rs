//! Ids for several machines, and splits of their groups.

use std::time::Duration;

use rankfold::{Communicator, Error, Id, Op};
use rankfold_tests::backend::Backend;
use rankfold_tests::on_both;

use super::rig::{join, placed};
use crate::bootstrap::processes::rig::{assert_error, assert_healthy, patient, queue};

/// Checks that the group has these ranks of the whole, in this order.
fn assert_members(comm: &mut Communicator, own: usize, members: &[usize]) {
    let (queue, expected) =
        (comm.queue().clone(), Vec::from_iter(members.iter().map(|&rank| rank as f32)));
    let (mut own, mut all) =
        (queue.upload(&[own as f32]).unwrap(), queue.zeros::<f32>(members.len()).unwrap());
    comm.all_gather(&own, &mut all).unwrap();
    comm.all_reduce_in_place(&mut own, Op::Sum).unwrap();
    assert_eq!(own.to_vec().unwrap(), [expected.iter().sum::<f32>()]);
    assert_eq!(all.to_vec().unwrap(), expected);
}

on_both! {
    fn a_split_gives_groups_on_one_machine_and_on_several(backend) {
        placed("aabb").run(|me| {
            let mut whole = join(&patient(), backend, me).unwrap();
            let splits: [&[&[usize]]; 3] = [&[&[0, 1], &[3, 2]], &[&[0, 2], &[1, 3]], &[&[0, 3, 1]]];
            for parts in splits {
                let colour = parts.iter().position(|members| members.contains(&me.rank));
                let members = colour.map_or(&[][..], |colour| parts[colour]);
                let key = members.iter().take_while(|&&member| member != me.rank).count();
                let part = whole.split(colour.map(|colour| colour as u32), key as i32).unwrap();
                assert_eq!(part.is_some(), colour.is_some());
                if let Some(mut part) = part {
                    assert_members(&mut part, me.rank, members);
                    // Only a group on one machine can be reset.
                    assert_eq!(part.reset().is_ok(), members.iter().all(|member| member / 2 == me.rank / 2));
                }
            }
            assert_members(&mut whole, me.rank, &[0, 1, 2, 3]);
        });
    }

    fn such_an_id_also_serves_one_machine(backend) {
        placed("aa").run(|me| {
            let mut comm = join(&patient(), backend, me).unwrap();
            assert_healthy(&mut comm, me);
            comm.reset().unwrap();
        });
    }

    fn ranks_whose_settings_differ_all_get_an_error(backend) {
        placed("ab").run(|me| {
            let text = assert_error!(join(&patient().max_blocks(4 + me.rank), backend, me), _);
            assert!(text.contains("max_blocks"), "{text}");
        });
    }
}

#[test]
fn a_rank_that_stays_away_ends_the_join_at_its_deadline() {
    placed("a").run(|me| {
        let (queue, id) = (queue(Backend::EMULATOR, me), Id::for_emulated_machines().unwrap());
        let builder = patient().join_timeout(Duration::from_millis(200));
        let text = assert_error!(builder.join(&queue, 0, 2, &id), Error::Join { .. });
        assert!(text.contains("did not answer in time"), "{text}");
        assert_error!(builder.join(&queue, 2, 2, &id), Error::Invalid { argument: "rank", .. });
    });
}

#[cfg(not(feature = "cuda"))]
#[test]
fn an_id_for_real_machines_needs_nccl() {
    assert_error!(Id::for_machines(&patient()), Error::NoNccl { .. });
}

#[cfg(feature = "cuda")]
mod with_nccl {
    use rankfold_tests::backend::claim_gpus;

    use super::*;
    use crate::bootstrap::processes::rig::join_through;

    #[test]
    fn a_blocking_nccl_is_refused_on_every_rank_gpu() {
        let _alone = claim_gpus();
        placed("ab").env("NCCL_COMM_BLOCKING", |rank| rank.to_string()).run(|me| {
            let outcome = join_through(&patient(), &queue(Backend::Gpu, me), me);
            let text =
                assert_error!(outcome, Error::Invalid { .. } | Error::PeerFailed { peer: 1, .. });
            assert!(text.contains("`NCCL_COMM_BLOCKING` is 1"), "{text}");
        });
    }

    #[test]
    fn a_missing_library_reaches_every_rank_gpu() {
        let _alone = claim_gpus();
        placed("aabb").run(|me| {
            let (queue, builder) = (queue(Backend::Gpu, me), patient());
            let missing = builder.clone().nccl_library("/nonexistent");
            let text = assert_error!(join_through(&missing, &queue, me), Error::NoNccl { .. });
            assert!(text.contains("libnccl2") && text.contains("/nonexistent"), "{text}");
            let outcome = join_through(if me.rank == 3 { &missing } else { &builder }, &queue, me);
            let text =
                assert_error!(outcome, Error::NoNccl { .. } | Error::PeerFailed { peer: 3, .. });
            assert!(text.contains("libnccl2"), "{text}");
            assert_error!(Id::for_machines(&missing), Error::NoNccl { .. });
            let emulated = Id::for_emulated_machines().unwrap();
            assert_error!(builder.join(&queue, 0, 1, &emulated), Error::BadId { .. });
        });
    }

    /// NCCL refuses those within one communicator, so the group has only its rails.
    #[test]
    fn ranks_that_share_a_gpu_can_all_reduce_but_not_send_gpu() {
        let _alone = claim_gpus();
        let children = placed("aabb").env("NCCL_HOSTID", |rank| format!("machine{}", rank / 2));
        children.env("CUDA_VISIBLE_DEVICES", |_| "0").run(|me| {
            let mut comm = join_through(&patient(), &queue(Backend::Gpu, me), me).unwrap();
            assert_members(&mut comm, me.rank, &[0, 1, 2, 3]);
            let values = comm.queue().zeros::<u8>(1).unwrap();
            let text = assert_error!(comm.send(&values, 0), Error::Invalid { .. });
            assert!(text.contains("share a GPU"), "{text}");
        });
    }
}
