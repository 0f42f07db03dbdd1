//! More than 2048 tiles, where each block of a reduction or a selection takes several.

use rankfold::bf16;
use rankfold::train::{Int8, Selector, Update};
use rankfold_tests::on_both;
use rankfold_tests::reference::train::sum_squares;

use super::bench::{Bench, Fill, TILE};
use super::buckets::plan_of;
use super::reducer::{STATISTICS, assert_exact, exact_values, squared};
use super::{int8, one_bit, selector};

/// Two tiles for each block, but for the last, which has part of one.
pub const TWO_EACH: usize = TILE * (TILE + 2) + 37;

/// Three tiles for each block, but for the last, which has one and part of another.
const THREE_EACH: usize = TILE * (2 * TILE + 3) + 1001;

/// From -1 to 1 in steps of 2^-15, so that many are equal. It is quicker than a normal
/// distribution.
pub fn uniform(bench: &mut Bench, len: usize) -> Vec<f32> {
    (0..len).map(|_| f32::from(bench.rng.i16(..)) / 32768.0).collect()
}

on_both! {
    fn every_element_counts_once(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let values = exact_values::<f32>(&mut bench, TWO_EACH);
        assert_exact(&mut bench, &values, &STATISTICS[..backend.sized(1, STATISTICS.len())]);
    }

    fn every_square_counts_once(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let values = exact_values::<bf16>(&mut bench, THREE_EACH);
        let input = bench.holding(&values);
        assert_eq!(squared(&mut bench, &input), sum_squares(&values));
    }

    fn a_plan_sums_long_tensors_among_short_ones(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let lens = [5, TILE * 1500 + 1, 0, TILE, TILE * 600 - 1, 3];
        let values = exact_values::<bf16>(&mut bench, lens.iter().sum());
        let mut plan = plan_of(&mut bench.queue.upload(&values).unwrap(), &lens);
        let (mut total, mut each) = (bench.blank(1), bench.blank(lens.len()));
        plan.sum_squares(total.view_mut(), Update::Overwrite).unwrap();
        plan.sum_squares_each(each.view_mut(), Update::Overwrite).unwrap();
        assert_eq!(total.read(), [sum_squares(&values)]);
        assert_eq!(each.read(), Vec::from_iter(plan.ranges().map(|range| sum_squares(&values[range]))));
    }

    fn a_plan_sums_thousands_of_short_tensors(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let lens: Vec<_> = (0..TILE + 3).map(|number| 1 + number % 7).collect();
        let values = exact_values::<f32>(&mut bench, lens.iter().sum());
        let (mut plan, mut total) = (plan_of(&mut bench.queue.upload(&values).unwrap(), &lens), bench.blank(1));
        plan.sum_squares(total.view_mut(), Update::Overwrite).unwrap();
        assert_eq!(total.read(), [sum_squares(&values)]);
    }

    fn the_int8_range_covers_every_tile_of_a_block(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let mut values = uniform(&mut bench, TWO_EACH);
        (values[TILE + 5], values[TWO_EACH - 1]) = (-2.0, 3.1);
        assert_eq!(int8::round_trip(&mut bench, Int8::Affine, &values).parameters, [5.1 / 255.0, -2.0]);
    }

    fn one_bit_matches_the_reference(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let [values, mut residual] = [(); 2].map(|()| uniform(&mut bench, TWO_EACH));
        let levels = one_bit::round_trip(&mut bench, &values, Some(&mut residual)).levels;
        // Each half of a triangular distribution from -2 to 2 has its mean at 2/3.
        assert!(levels.iter().all(|level| (level.abs() - 2.0 / 3.0).abs() < 0.01), "{levels:?}");
    }

    fn selections_match_the_reference(backend) {
        let mut bench = Bench::for_many_blocks(backend);
        let cases = [
            (Fill::Halves, TWO_EACH, 0.0, 50_001),
            (Fill::Awkward, TWO_EACH, 1.0, TWO_EACH / 4),
            (Fill::Zeros, THREE_EACH, 0.0, 4 * TILE + 1),
        ];
        let mut selector = Selector::new(&bench.queue, THREE_EACH).unwrap();
        for &(fill, len, threshold, k) in &cases[..backend.sized(1, cases.len())] {
            let dense = bench.values(fill, len);
            assert_eq!(selector::round_trip(&mut bench, &mut selector, &dense, threshold, k).indices.len(), k);
        }
    }
}
