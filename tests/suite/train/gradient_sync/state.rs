//! Saving, restoring and clearing the residual.

use rankfold::train::AdamW;
use rankfold::{Error, f16};
use rankfold_tests::data::edited;
use rankfold_tests::on_both;

use super::model::{Case, Model, ONE_BIT, TOP_K, WAYS};
use super::rig::{Group, Queues, Rig};

const VERSION_1: &[u8] = include_bytes!("../../../data/residual_v1.safetensors");

/// The tensors of [`VERSION_1`], in two buckets.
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

    fn a_cleared_residual_starts_afresh(backend) {
        let (mut group, case) = (Group::new(backend, 2, Queues::Separate), Case::small(TOP_K));
        let mut rig = Rig::<f16>::new(&group, &case, 0);
        rig.refresh();
        rig.finish(&mut group);
        rig.ranks.iter_mut().for_each(|rank| rank.sync.clear_residual().unwrap());
        rig.model = Model::new(&case, 2);
        rig.step(&mut group);
    }

    fn version_1_is_read_and_written(backend) {
        let mut group = Group::new(backend, 1, Queues::Same);
        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        rig.ranks[0].sync.restore(VERSION_1).unwrap();
        rig.model.residuals[0] = vec![0.0, -1.0, -1.0, 2.0, 0.0, -2.0, -2.0, 4.0];
        assert_eq!(rig.ranks[0].residual(), rig.model.residuals[0]);
        rig.step(&mut group);

        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        for _ in 0..3 {
            rig.load(&[vec![0.0, 1.0, 3.0, 4.0, 0.0, 2.0, 6.0, 8.0]]);
            rig.finish(&mut group);
        }
        assert_eq!(rig.ranks[0].read(), [-1.0, 3.0, 3.0, 3.0, -2.0, 6.0, 6.0, 6.0]);
        assert_eq!(rig.ranks[0].sync.save().unwrap(), VERSION_1);
    }

    fn a_damaged_or_foreign_file_is_refused_and_changes_nothing(backend) {
        let mut group = Group::new(backend, 1, Queues::Separate);
        let mut rig = Rig::<f32>::new(&group, &pinned_case(), 0);
        rig.step(&mut group);
        let saved_for = |lens| {
            Rig::<f32>::new(&group, &Case { lens, ..pinned_case() }, 0).ranks[0].sync.save().unwrap()
        };
        let mut files = vec![
            (edited(VERSION_1, "residual 1", "residual 2"), "version"),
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
