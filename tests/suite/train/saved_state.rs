//! Saving and restoring AdamW's state.

use rankfold::train::AdamW;
use rankfold::{Error, bf16};
use rankfold_tests::data::edited;
use rankfold_tests::on_both;
use rankfold_tests::reference::assert_same_bytes;

use super::bench::{Bench, Fill, Tensors, check, lists, saved_array};
use crate::failures::bad_input::assert_refused;

const VERSION_1: &[u8] = include_bytes!("../../data/adamw_v1.safetensors");

const VERSION_2: &[u8] = include_bytes!("../../data/adamw_v2.safetensors");

/// The gradients of the two steps that led to both.
const GRADIENTS: [[f32; 5]; 2] = [[4.0, -8.0, 0.0, 12.0, 2.0], [2.0, 4.0, -6.0, 0.0, 1.0]];

/// Parameters of ones, and an optimizer with the betas of [`VERSION_1`].
fn fresh(bench: &mut Bench, lens: &[usize]) -> (Tensors<f32>, AdamW) {
    let parameters = bench.dense(&Vec::from_iter(lens.iter().map(|&len| vec![1.0; len])));
    let adamw = AdamW::builder().betas(0.5, 0.75).build(&parameters.plan).unwrap();
    (parameters, adamw)
}

/// An optimizer that has taken one step, which a refused file must not undo.
fn in_use(bench: &mut Bench, lens: &[usize]) -> AdamW {
    let mut adamw = fresh(bench, lens).1;
    adamw.step(bench.holding(&vec![3.0f32; lens.iter().sum()]).view(), 0.1).unwrap();
    adamw
}

#[track_caller]
fn assert_bad_state(adamw: &mut AdamW, file: &[u8], cause: &str) {
    let before = adamw.save().unwrap();
    let outcome = adamw.restore(file);
    assert!(matches!(outcome, Err(Error::BadState { .. })), "{outcome:?}");
    assert_refused(outcome, cause);
    assert_same_bytes(&adamw.save().unwrap(), &before, "the state");
}

on_both! {
    fn a_restored_optimizer_continues_with_the_same_bits_at_other_offsets(backend) {
        check(backend, 15, (lists(), 0..3u64), |bench, (lens, steps)| {
            let layouts = [(); 2].map(|()| bench.scattered(&lens));
            let [start, other] = [(); 2].map(|()| bench.values_for::<f32>(Fill::Normal, &layouts[0]));
            let mut parameters = layouts.each_ref().map(|layout| bench.tensors(layout, &other));
            let mut both = parameters.each_ref().map(|each| AdamW::builder().build(&each.plan).unwrap());
            let step = |bench: &mut Bench, both: &mut [AdamW], first: usize| {
                let gradients = bench.values_for::<f32>(Fill::Normal, &layouts[0]);
                for (adamw, layout) in both.iter_mut().zip(&layouts[first..]) {
                    adamw.step(bench.holding(&layout.bucket(&gradients, f32::NAN)).view(), 0.01).unwrap();
                }
            };
            (0..steps).for_each(|_| step(bench, &mut both[..1], 0));
            // The second has a state of its own to lose.
            step(bench, &mut both[1..], 1);
            let saved = both[0].save().unwrap();
            both[1].restore(&saved).unwrap();
            assert_eq!(both[1].steps().unwrap(), steps);
            assert_same_bytes(&both[1].save().unwrap(), &saved, "saved again");

            parameters.iter_mut().for_each(|each| each.write(&start));
            (0..2).for_each(|_| step(bench, &mut both, 0));
            assert_same_bytes(&parameters[1].read(), &parameters[0].read(), "the parameters");
            assert_same_bytes(&both[1].save().unwrap(), &both[0].save().unwrap(), "the state");
        });
    }

    fn version_2_is_written_and_version_1_opens_as_the_same(backend) {
        let mut bench = Bench::new(backend);
        let (mut live, mut restored) = (fresh(&mut bench, &[3, 0, 2]), fresh(&mut bench, &[3, 0, 2]));
        for gradients in GRADIENTS {
            live.1.step(bench.holding(&gradients).view(), 0.0).unwrap();
        }
        assert_same_bytes(&live.1.save().unwrap(), VERSION_2, "the file");

        // A file may lie at any address.
        restored.1.restore(&[&[0], VERSION_1].concat()[1..]).unwrap();
        assert_same_bytes(&restored.1.save().unwrap(), VERSION_2, "the migrated file");
        for (_, adamw) in [&mut live, &mut restored] {
            adamw.step(bench.holding(&GRADIENTS[0]).view(), 0.5).unwrap();
            assert_eq!(adamw.steps().unwrap(), 3);
        }
        assert_eq!(restored.0.read(), live.0.read());
    }

    fn the_state_fits_parameters_of_another_type(backend) {
        let parameters = Bench::new(backend).dense(&[3, 0, 2].map(|len| vec![bf16::ONE; len]));
        let mut adamw = AdamW::builder().build(&parameters.plan).unwrap();
        adamw.restore(VERSION_1).unwrap();
        let saved = adamw.save().unwrap();
        for name in ["first_moment", "second_moment"] {
            assert_eq!(saved_array(&saved, name), saved_array(VERSION_1, name));
        }
        // The file has master weights, of which `f32` parameters have no need.
        let mut wide = fresh(&mut Bench::new(backend), &[3, 0, 2]).1;
        wide.restore(&saved).unwrap();
        assert_same_bytes(&wide.save().unwrap(), VERSION_2, "saved again");
        assert_eq!(parameters.read(), [bf16::ONE; 5]);
    }

    fn a_file_cut_short_or_with_any_bit_flipped_is_refused(backend) {
        let mut adamw = in_use(&mut Bench::new(backend), &[3, 0, 2]);
        let before = adamw.save().unwrap();
        for whole in [VERSION_1, VERSION_2] {
            for len in 0..whole.len() {
                assert!(matches!(adamw.restore(&whole[..len]), Err(Error::BadState { .. })), "{len} bytes");
            }
            for bit in 0..8 * whole.len() {
                let mut file = whole.to_vec();
                file[bit / 8] ^= 1 << (bit % 8);
                assert!(matches!(adamw.restore(&file), Err(Error::BadState { .. })), "bit {bit}");
            }
        }
        assert_same_bytes(&adamw.save().unwrap(), &before, "the state");
    }

    fn a_refusal_says_what_is_wrong_with_the_file(backend) {
        let mut bench = Bench::new(backend);
        let mut adamw = in_use(&mut bench, &[3, 0, 2]);
        let mut damaged = VERSION_1.to_vec();
        damaged[VERSION_1.len() - 9] ^= 1;
        for (file, cause) in [
            (VERSION_1[..VERSION_1.len() - 1].to_vec(), "not a whole safetensors file"),
            ([VERSION_1, &[0]].concat(), "not a whole safetensors file"),
            (damaged, "its checksum is wrong"),
            (edited(VERSION_1, "rankfold", "somebody"), "rankfold did not write it"),
            (edited(VERSION_1, "adamw 1", "other 1"), "of the kind \"other\""),
            (edited(VERSION_1, "adamw 1", "adamw 3"), "format version is \"3\""),
            (edited(VERSION_1, "second_moment", "second_memory"), "`second_moment` is missing"),
            (edited(VERSION_1, "F32", "I32"), "`first_moment` is missing or misshapen"),
        ] {
            assert_bad_state(&mut adamw, &file, cause);
        }
        assert_bad_state(&mut in_use(&mut bench, &[3, 2]), VERSION_1, "it has 3 tensors, but there are 2");
        assert_bad_state(&mut in_use(&mut bench, &[2, 0, 3]), VERSION_1, "3 elements in tensor 0");
        assert_bad_state(&mut in_use(&mut bench, &[3, 0, 4]), VERSION_1, "2 elements in tensor 2");
    }
}
