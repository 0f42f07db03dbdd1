//! Saving, restoring and clearing the residual.

use rankfold::train::AdamW;
use rankfold::{Error, f16};
use rankfold_tests::data::edited;
use rankfold_tests::on_both;

use super::model::{Case, Model, ONE_BIT, TOP_K, WAYS};
use super::rig::{Group, Queues, Rig};
use crate::bootstrap::processes::rig::assert_error;

const VERSION_1: &[u8] = include_bytes!("../../../data/residual_v1.safetensors");

const VERSION_2: &[u8] = include_bytes!("../../../data/residual_v2.safetensors");

/// The tensors of both, in two buckets.
fn pinned_case() -> Case {
    Case { form: ONE_BIT, lens: vec![4, 0, 4], bucket_len: 4 }
}

on_both! {
    fn a_restored_residual_continues_bit_for_bit(backend) {
        let mut group = Group::new(backend, 2, Queues::Separate);
        for form in WAYS.into_iter().filter(|form| form.1) {
            let case = Case::small(form);
            let mut first = Rig::<f32>::new(&group, &case, 0);
            first.step(&mut group);
            // The same settings, other buckets, and another compression too.
            let other_buckets = Case { bucket_len: 200, ..case.clone() };
            let other_form = Case { form: WAYS[3], bucket_len: 0, ..case.clone() };
            for case in [case, other_buckets, other_form] {
                let mut second = Rig::<f32>::new(&group, &case, 1);
                for (new, old) in second.ranks.iter_mut().zip(&first.ranks) {
                    let saved = old.sync.save().unwrap();
                    new.sync.restore(&saved).unwrap();
                    assert_eq!(new.sync.save().unwrap(), saved);
                }
                second.model.residuals.clone_from(&first.model.residuals);
                second.step(&mut group);
            }
        }
    }

    fn a_lone_residual_of_another_rank_or_world_is_refused(backend) {
        let (mut group, case) = (Group::new(backend, 2, Queues::Same), pinned_case());
        let mut rig = Rig::<f32>::new(&group, &case, 0);
        let mut alone = Rig::<f32>::new(&Group::new(backend, 1, Queues::Same), &case, 0);
        rig.step(&mut group);
        let first = rig.ranks[0].sync.save().unwrap();
        for (sync, own) in [(&mut rig.ranks[1].sync, "rank 1 of 2"), (&mut alone.ranks[0].sync, "rank 0 of 1")] {
            let text = assert_error!(sync.restore(&first), Error::BadState { .. });
            assert!(text.contains(&format!("of rank 0 of 2, and this is {own}")), "{text}");
            assert!(assert_error!(sync.restore_all(&[&first, &first]), Error::BadState { .. }).contains("both of rank 0"));
        }
        assert_error!(rig.ranks[0].sync.restore(VERSION_2), Error::BadState { .. });
        rig.check();
        // Version 1 does not say whose it is.
        rig.ranks[1].sync.restore(VERSION_1).unwrap();
    }

    fn all_ranks_residuals_keep_their_mean_in_another_world(backend) {
        let (mut group, case) = (Group::new(backend, 2, Queues::Same), Case::small(TOP_K));
        let mut old = Rig::<f32>::new(&group, &case, 0);
        old.step(&mut group);
        let files = [1, 0].map(|rank| old.ranks[rank].sync.save().unwrap());
        let mean = Vec::from_iter((0..case.len()).map(|i| old.model.residuals[0][i].midpoint(old.model.residuals[1][i])));
        for world in 1..=3 {
            let mut group = Group::new(backend, world, Queues::Same);
            let mut new = Rig::<f32>::new(&group, &case, 1);
            new.ranks.iter_mut().for_each(|rank| rank.sync.restore_all(&files).unwrap());
            new.model.residuals = if world == 2 { old.model.residuals.clone() } else { vec![mean.clone(); world] };
            new.step(&mut group);
        }
    }

    fn a_cleared_residual_starts_afresh(backend) {
        let (mut group, case) = (Group::new(backend, 2, Queues::Separate), Case::small(TOP_K));
        let mut rig = Rig::<f16>::new(&group, &case, 0);
        rig.refresh();
        rig.finish(&mut group);
        rig.ranks.iter_mut().for_each(|rank| rank.sync.clear_residual().unwrap());
        rig.model = Model::new(&case, 2);
        rig.step(&mut group);
    }

    fn version_1_is_read_and_version_2_written(backend) {
        let mut group = Group::new(backend, 1, Queues::Same);
        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        rig.ranks[0].sync.restore(VERSION_1).unwrap();
        rig.model.residuals[0] = vec![0.0, -1.0, -1.0, 2.0, 0.0, -2.0, -2.0, 4.0];
        assert_eq!(rig.ranks[0].residual(), rig.model.residuals[0]);
        assert_eq!(rig.ranks[0].sync.save().unwrap(), VERSION_2);
        rig.step(&mut group);

        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        for _ in 0..3 {
            rig.load(&[vec![0.0, 1.0, 3.0, 4.0, 0.0, 2.0, 6.0, 8.0]]);
            rig.finish(&mut group);
        }
        assert_eq!(rig.ranks[0].read(), [-1.0, 3.0, 3.0, 3.0, -2.0, 6.0, 6.0, 6.0]);
        assert_eq!(rig.ranks[0].sync.save().unwrap(), VERSION_2);
    }

    fn a_damaged_or_foreign_file_is_refused_and_changes_nothing(backend) {
        let mut group = Group::new(backend, 1, Queues::Separate);
        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        rig.step(&mut group);
        let saved_for = |lens| {
            Rig::<f32>::new(&group, &Case { lens, ..pinned_case() }, 0).ranks[0].sync.save().unwrap()
        };
        let mut files = vec![
            (edited(VERSION_1, "residual 1", "residual 3"), "version"),
            (edited(VERSION_1, "rankfold", "somebody"), "did not write"),
            (edited(VERSION_1, "crc32", "crc64"), "`crc32` is missing"),
            (edited(VERSION_1, "F32", "I32"), "`residual` is missing or misshapen"),
            (AdamW::builder().build(&rig.ranks[0].plan).unwrap().save().unwrap(), "adamw"),
            (saved_for(vec![4, 4]), "2 tensors"),
            (saved_for(vec![4, 4, 0]), "4 elements in tensor 1"),
            ([VERSION_1, &[0]].concat(), "not a whole"),
        ];
        for at in 0..VERSION_1.len() {
            let mut flipped = VERSION_1.to_vec();
            flipped[at] ^= 1 << (at % 8);
            // The count of steps, the residual and the checksum come last.
            files.push((flipped, if at + 8 + 32 + 4 >= VERSION_1.len() { "checksum" } else { "" }));
            files.push((VERSION_1[..at].to_vec(), "not a whole"));
        }
        for (file, expected) in files {
            let outcome = rig.ranks[0].sync.restore(&file);
            let is_refused = matches!(&outcome, Err(Error::BadState { cause, .. }) if cause.contains(expected));
            assert!(is_refused, "{outcome:?} for {}", file.escape_ascii());
        }
        rig.check();
        rig.step(&mut group);
    }
}
