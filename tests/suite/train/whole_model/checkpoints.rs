//! Resuming from saved state, on as many ranks or on another number.

use rankfold::Error;
use rankfold_tests::backend::Backend;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;

use super::model::Case;
use super::rig::{Engine, Rig, with_part};
use crate::bootstrap::processes::rig::assert_error;
use crate::train::bench::saved_array;
use crate::train::gradient_sync::rig::{Group, Queues};

fn rig(backend: Backend, world: usize, case: &Case) -> Rig {
    Rig::new(Group::new(backend, world, Queues::Same), case)
}

/// Every rank has the same gradients. Their average is those again in any world, since they are `bf16` and are
/// summed in `f32`.
fn step_alike(rig: &mut Rig, case: &Case, step: u64) {
    let batch = case.draw(&mut fastrand::Rng::with_seed(step), 1).remove(0).remove(0);
    rig.step(&vec![vec![batch]; rig.ranks.len()], step);
}

on_both! {
    fn all_ranks_files_resume_with_the_same_bits_in_any_world_sharded_or_not(backend) {
        for is_adamw in [true, false] {
            let mut case = Case { is_adamw, ..Case::small(true) };
            case.tensors[1].2 = Type::Bf16;
            let mut first = rig(backend, 3, &case);
            (0..3).for_each(|step| step_alike(&mut first, &case, step));
            let files = [2, 0, 1].map(|rank| first.ranks[rank].save());
            let (weights, scaler) = (Vec::from_iter(first.ranks[0].weights.iter().map(|each| each.get())), first.ranks[0].scaler.save().unwrap());
            (3..6).for_each(|step| step_alike(&mut first, &case, step));

            for (world, is_sharded, bucket_bytes) in [(3, true, case.bucket_bytes), (2, true, 1000), (4, true, 200), (1, false, 0)] {
                let case = Case { is_sharded, bucket_bytes, ..case.clone() };
                let mut second = rig(backend, world, &case);
                step_alike(&mut second, &case, 9);
                for (number, rank) in second.ranks.iter_mut().enumerate() {
                    let own = &files[(number + 1) % 3];
                    with_part!(state optimizer of &mut rank.engine => if world == 3 { optimizer.restore(own) } else { optimizer.restore_all(&files) }).unwrap();
                    rank.weights.iter_mut().zip(&weights).for_each(|(tensor, values)| tensor.set(values));
                    rank.scaler.restore(&scaler).unwrap();
                }
                (3..6).for_each(|step| step_alike(&mut second, &case, step));
                assert_eq!(second.read(), first.read(), "{case:?} on {world} ranks");
            }
        }
    }

    fn a_file_of_version_1_opens_on_shards(backend) {
        const VERSION_1: &[u8] = include_bytes!("../../../data/adamw_v1.safetensors");
        let case = Case { tensors: [3, 0, 2].map(|len| (len, Type::F32, Type::F32)).into(), ..Case::small(true) };
        let (mut shards, mut whole) = (rig(backend, 2, &case), rig(backend, 1, &Case { is_sharded: false, ..case.clone() }));
        shards.ranks.iter_mut().for_each(|rank| with_part!(state optimizer of &mut rank.engine => optimizer.restore(VERSION_1)).unwrap());
        let files = Vec::from_iter(shards.ranks.iter().map(|rank| rank.save()));
        assert_eq!(saved_array(&files[1], "second_moment").unwrap(), [27.0, 1.0]);
        with_part!(state optimizer of &mut whole.ranks[0].engine => optimizer.restore_all(&files)).unwrap();
        assert_eq!(whole.ranks[0].save(), include_bytes!("../../../data/adamw_v2.safetensors"));
    }

    fn shards_that_do_not_fit_are_refused_and_change_nothing(backend) {
        let case = Case::small(true);
        let saved = |world, case: &Case, steps| {
            let mut rig = rig(backend, world, case);
            (0..steps).for_each(|step| rig.step(&case.draw_plain(step, world), 0));
            Vec::from_iter(rig.ranks.iter().map(|rank| rank.save()))
        };
        let (pair, later, three) = (saved(2, &case, 0), saved(2, &case, 1), saved(3, &case, 0));
        let other_buckets = saved(2, &Case { bucket_bytes: 1000, ..case.clone() }, 0);
        let other_model = saved(2, &Case { tensors: case.tensors[1..].into(), ..case.clone() }, 0);
        let mut rig = rig(backend, 2, &case);
        rig.step(&case.draw_plain(5, 2), 0);
        let before = rig.snapshot();
        for (files, cause) in [
            (vec![], "there is no file"),
            (vec![&pair[1]], "of rank 1 of 2, and this is rank 0 of 2"),
            (vec![&three[0]], "of rank 0 of 3, and this is rank 0 of 2"),
            (vec![&other_buckets[0]], "of other buckets"),
            (vec![&three[0], &three[1]], "of rank 0 of 3, but there are 2 files"),
            (vec![&pair[1], &pair[1]], "both of rank 1"),
            (vec![&pair[0], &later[1]], "not of one run and step"),
            (vec![&pair[0], &other_buckets[1]], "not of one run and step"),
            (vec![&pair[0], &other_model[1]], "of file 1: it has 3 tensors"),
        ] {
            let outcome = with_part!(state optimizer of &mut rig.ranks[0].engine => optimizer.restore_all(&files));
            let text = assert_error!(outcome, Error::BadState { .. });
            assert!(text.contains(cause), "{text}");
        }
        assert!(rig.snapshot() == before);
    }
}
