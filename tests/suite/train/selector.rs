//! Selecting the largest magnitudes, and expanding them.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rankfold::Error;
use rankfold::train::Selector;
use rankfold_tests::data::any_bits;
use rankfold_tests::on_both;
use rankfold_tests::reference::assert_same_bytes;
use rankfold_tests::reference::train::Selection;

use super::bench::{Bench, Fill, TILE, check, fills, lens};
use crate::failures::bad_input::assert_refused;

/// Selects and expands, and compares all of it with the reference.
pub fn round_trip(
    bench: &mut Bench,
    selector: &mut Selector,
    dense: &[f32],
    threshold: f32,
    k: usize,
) -> Selection {
    let (input, mut output, mut counts) =
        (bench.holding(dense), bench.blank(dense.len()), bench.blank(2));
    let (mut values, mut indices) = (bench.blank::<f32>(k), bench.blank::<u32>(k));
    let untouched = (values.read(), indices.read());
    selector
        .select(input.view(), threshold, values.view_mut(), indices.view_mut(), counts.view_mut())
        .unwrap();
    let count = counts.view().slice(1..).unwrap();
    selector.expand(values.view(), indices.view(), count, output.view_mut()).unwrap();

    let expected = Selection::of(dense, threshold, k);
    let kept = expected.indices.len();
    assert_eq!(counts.read(), [expected.found, kept as u32], "found and kept");
    let slots = [&expected.indices, &untouched.1[kept..]].concat();
    assert_same_bytes(&indices.read(), &slots, "the indices");
    let slots = [&expected.values, &untouched.0[kept..]].concat();
    assert_same_bytes(&values.read(), &slots, "the values");
    assert_same_bytes(&output.read(), &expected.expand(dense.len()), "expanded");
    assert_same_bytes(&input.read(), dense, "the input");
    expected
}

fn selected(bench: &mut Bench, dense: &[f32], threshold: f32, k: usize) -> Selection {
    let mut selector = Selector::new(&bench.queue, dense.len()).unwrap();
    round_trip(bench, &mut selector, dense, threshold, k)
}

/// Expands ones at `indices`, and checks that the next wait alone reports them, and the guards.
#[track_caller]
fn assert_bad_indices(bench: &mut Bench, indices: &[u32], kept: u32, len: usize, cause: &str) {
    let selector = Selector::new(&bench.queue, len).unwrap();
    let ones = vec![1.0f32; indices.len()];
    let (values, places, count) =
        (bench.holding(&ones), bench.holding(indices), bench.holding(&[kept]));
    let mut output = bench.blank(len);
    selector.expand(values.view(), places.view(), count.view(), output.view_mut()).unwrap();
    let outcome = bench.queue.synchronize();
    let what = format!("{kept} of {} indices into {len}", indices.len());
    assert!(matches!(outcome, Err(Error::BadIndices { .. })), "{what} gave {outcome:?}");
    assert_refused(outcome, cause);
    bench.queue.synchronize().unwrap();
    assert_eq!(output.read().len(), len);
    assert_eq!((values.read(), places.read(), count.read()), (ones, indices.to_vec(), vec![kept]));
}

/// How a case picks its threshold.
#[derive(Clone, Debug)]
enum Threshold {
    Fixed(f32),
    /// The magnitude of an element, or the next above it.
    At(Index, bool),
}

impl Threshold {
    fn among(&self, dense: &[f32]) -> f32 {
        let value = match self {
            Self::Fixed(value) => *value,
            Self::At(..) if dense.is_empty() => 0.0,
            Self::At(index, false) => index.get(dense).abs(),
            Self::At(index, true) => index.get(dense).abs().next_up(),
        };
        if value.is_nan() { f32::INFINITY } else { value }
    }
}

on_both! {
    /// Each selector serves two calls, so the second meets what the first left in the scratch.
    fn selections_match_the_reference(backend) {
        let threshold = prop_oneof![
            select(&[0.0, 0.0, 0.0, -0.0, 1e-45, 1.0, f32::INFINITY][..]).prop_map(Threshold::Fixed),
            any::<(Index, bool)>().prop_map(|(index, above)| Threshold::At(index, above)),
        ];
        // In thousandths of the length.
        let share = prop_oneof![1 => Just(0), 1 => Just(1000), 2 => 1..20usize, 4 => 0..1200usize];
        let calls = proptest::collection::vec((fills(), lens(), threshold, share), 2);
        check(backend, 70, calls, |bench, calls| {
            let mut selector = Selector::new(&bench.queue, calls[0].1.max(calls[1].1)).unwrap();
            for (fill, len, threshold, share) in calls {
                let dense = bench.values(fill, len);
                round_trip(bench, &mut selector, &dense, threshold.among(&dense), (len * share).div_ceil(1000));
            }
        });
    }

    fn the_largest_are_kept_and_all_candidates_counted(backend) {
        let kept = selected(&mut Bench::new(backend), &[1.0, 2.0, 3.0, -4.0], 0.5, 2);
        assert_eq!((kept.indices, kept.values, kept.found), (vec![2, 3], vec![3.0, -4.0], 4));
    }

    fn nan_ranks_above_infinity_and_keeps_its_payload(backend) {
        let mut bench = Bench::new(backend);
        assert_eq!(selected(&mut bench, &[f32::NAN, 1.0], 0.0, 1).indices, [0]);
        let dense = [0x7F80_0000, 0xFF80_0001, 0x7FC1_2345, u32::MAX, 0x7FFF_FFFF].map(f32::from_bits);
        assert_eq!(selected(&mut bench, &dense, 0.0, 1).indices, [3]);
        assert_eq!(selected(&mut bench, &dense, f32::INFINITY, 4).indices, [1, 2, 3, 4]);
        let dense = any_bits(&mut bench.rng, TILE + 9);
        assert_eq!(selected(&mut bench, &dense, 0.0, TILE).indices.len(), TILE);
    }

    fn keeping_nothing_expands_to_zeros(backend) {
        let mut bench = Bench::new(backend);
        for (len, threshold, k, found) in [(TILE + 1, 2.0, 3, 0), (TILE + 1, 1.0, 0, TILE + 1), (0, 0.0, 3, 0), (0, 0.0, 0, 0)] {
            let kept = selected(&mut bench, &vec![-1.0; len], threshold, k);
            assert_eq!((kept.indices.len(), kept.found as usize), (0, found));
        }
    }

    fn the_first_of_equal_magnitudes_are_kept(backend) {
        let mut bench = Bench::new(backend);
        let len = 2 * TILE + 3;
        for (magnitude, k) in [(0.0, 1), (0.0, TILE + 1), (0.0, len + 5), (2.5, TILE), (2.5, len - 1), (1e-45, 33)] {
            let dense: Vec<f32> = (0..len).map(|i| if i % 3 == 0 { -magnitude } else { magnitude }).collect();
            assert_eq!(selected(&mut bench, &dense, 0.0, k).indices, Vec::from_iter(0..k.min(len) as u32));
        }
    }

    fn a_magnitude_equal_to_the_threshold_is_a_candidate(backend) {
        let dense = [0.3f32.next_down(), -0.3, 0.3f32.next_up(), 0.0];
        assert_eq!(selected(&mut Bench::new(backend), &dense, 0.3, 9).indices, [1, 2]);
    }

    fn bad_indices_are_reported_once_and_stay_in_bounds(backend) {
        let mut bench = Bench::new(backend);
        let len = 3 * TILE + 1;
        for (indices, len, cause) in [
            (&[2, 1][..], 4, "do not ascend strictly"),
            (&[1, 1], 4, "do not ascend strictly"),
            (&[5000, 7], len, "do not ascend strictly"),
            (&[0, 4], 4, "lie past the end"),
            (&[0, len as u32], len, "lie past the end"),
            (&[u32::MAX], len, "lie past the end"),
            (&[0], 0, "lie past the end"),
        ] {
            assert_bad_indices(&mut bench, indices, indices.len() as u32, len, cause);
        }
        for kept in [3, u32::MAX] {
            assert_bad_indices(&mut bench, &[0, 1], kept, 4, "fewer than its count");
        }
        assert_bad_indices(&mut bench, &[], 1, 4, "fewer than its count");
        let dense = bench.values(Fill::Normal, len);
        assert_eq!(selected(&mut bench, &dense, 0.0, 10).indices.len(), 10);
    }

    fn a_count_without_indices_is_reported_even_if_the_output_is_empty(backend) {
        assert_bad_indices(&mut Bench::new(backend), &[], 1, 0, "fewer than its count");
    }

    fn one_bad_index_anywhere_is_reported(backend) {
        check(backend, 60, (2..4 * TILE, 1..40u32, any::<Index>(), 0..4u8), |bench, (len, stride, at, fault)| {
            let mut indices: Vec<u32> = (0..len as u32 - 1).step_by(stride as usize).chain([len as u32 - 1]).collect();
            let at = 1 + at.index(indices.len() - 1);
            match fault {
                0 => indices[at] = indices[at - 1],
                1 => indices[at] = bench.rng.u32(..=indices[at - 1]),
                2 => indices[at] = bench.rng.u32(len as u32..),
                _ => indices.rotate_left(at),
            }
            assert_bad_indices(bench, &indices, indices.len() as u32, len, "a sparse buffer's indices");
        });
    }

    fn bad_indices_fail_a_read_even_after_the_selector_is_gone(backend) {
        let mut bench = Bench::new(backend);
        let (values, indices, kept) = (bench.holding(&[1.0f32]), bench.holding(&[9]), bench.holding(&[1]));
        let mut output = bench.queue.zeros(4).unwrap();
        Selector::new(&bench.queue, 4).unwrap().expand(values.view(), indices.view(), kept.view(), &mut output).unwrap();
        assert!(matches!(output.to_vec(), Err(Error::BadIndices { .. })));
        assert_eq!(values.read(), [1.0]);
    }
}
