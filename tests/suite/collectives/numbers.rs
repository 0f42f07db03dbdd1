//! Reductions of integers, `f64` and FP8, the pre-multiplied sum, and the reduce.

use rankfold::{Algorithm, Codec, Communicator, F8E4M3, F8E5M2, Link, Op, Schedule, Wire, f16};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::exchange::{Exchange, Pattern, Residence};
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::on_both;
use rankfold_tests::reference::numbers::{self, NumberType, Numeric};
use rankfold_tests::script::{self, Collective, Step};
use rankfold_tests::table::{Table, WAYS};

const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Pull, Algorithm::Auto];

/// Every rank must get `expected` under every algorithm.
#[track_caller]
fn assert_gives<T: Numeric>(ranks: &mut [Communicator], op: Op, inputs: &[Vec<T>], expected: &[T]) {
    for algorithm in ALGORITHMS {
        let mut buffers = Vec::from_iter(
            ranks.iter().zip(inputs).map(|(comm, input)| comm.queue().upload(input).unwrap()),
        );
        for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
            comm.all_reduce_in_place(buffer, op.using(algorithm)).unwrap();
        }
        for buffer in &buffers {
            numbers::assert_same(
                &buffer.to_vec().unwrap(),
                expected,
                &format!("{op} by {algorithm}"),
            );
        }
    }
}

#[track_caller]
fn assert_pair<T: Numeric>(ranks: &mut [Communicator], op: Op, a: T, b: T, expected: T) {
    assert_gives(ranks, op, &[vec![a; 37], vec![b; 37]], &[expected; 37]);
}

fn assert_every_pair_of_codes<T: Numeric>(ranks: &mut [Communicator], ops: &[Op]) {
    let inputs = [0, 8].map(|shift| {
        Vec::from_iter((0..=u16::MAX).map(|pair| bytemuck::cast((pair >> shift) as u8)))
    });
    for &op in ops {
        assert_gives::<T>(ranks, op, &inputs, &numbers::all_reduce(op, &inputs, &[]));
    }
}

fn small_group(backend: Backend, world: usize, link: Link, way: &'static str) -> Vec<Communicator> {
    let settings = builder()
        .link(link)
        .workspace_bytes(smallest_workspace(world))
        .tuning(Table::reducing(way).tuning());
    settings
        .for_devices(&backend.scheduled(24 * world as u64, Schedule::Random).devices(world))
        .unwrap()
}

on_both! {
    fn every_bit_pattern_is_data(backend) {
        let ranks = &mut backend.group(2);
        assert_pair(ranks, Op::Sum, -1i32, 0, -1);
        assert_pair(ranks, Op::Sum, -1i32, -1, -2);
        assert_pair(ranks, Op::Max, 255u8, 254, 255);
        assert_pair(ranks, Op::Min, u64::MAX, u64::MAX, u64::MAX);
        let ends_in_ones = f64::from_bits(0x3FF0_0000_FFFF_FFFF);
        assert_pair(ranks, Op::Sum, ends_in_ones, 0.0, ends_in_ones);
    }

    fn integers_are_exact_wrap_and_keep_their_sign(backend) {
        let ranks = &mut backend.group(2);
        assert_pair(ranks, Op::Sum, (1i64 << 53) + 1, 1, (1 << 53) + 2);
        assert_pair(ranks, Op::Sum, (1i32 << 24) + 1, 0, (1 << 24) + 1);
        assert_pair(ranks, Op::Max, 1u32 << 31, 1, 1 << 31);
        assert_pair(ranks, Op::Min, -128i8, 127, -128);
        assert_pair(ranks, Op::Average, -4i8, 1, -1);
        assert_pair(ranks, Op::Average, 200u8, 100, 22);
        assert_pair(ranks, Op::Average, i64::MIN, 0, i64::MIN / 2);
    }

    fn fp8_saturates_and_an_average_of_finite_doubles_is_finite(backend) {
        let ranks = &mut backend.group(2);
        assert_pair(ranks, Op::Sum, F8E4M3(0xFE), F8E4M3(0xFE), F8E4M3(0xFE));
        assert_pair(ranks, Op::Sum, F8E5M2(0x7B), F8E5M2(0x7B), F8E5M2(0x7B));
        // 1 + 1/16 lies halfway, and 1 has the even code.
        assert_pair(ranks, Op::Sum, F8E4M3(0x38), F8E4M3(0x18), F8E4M3(0x38));
        assert_pair(ranks, Op::Average, f64::MAX, f64::MAX, f64::MAX);
        assert_pair(ranks, Op::Average, 5e-324, 5e-324, 5e-324);
    }

    fn every_pair_of_fp8_codes_is_rounded_rightly(backend) {
        let (ranks, ops) = (&mut backend.group(2), backend.sized(&OPS[1..3], &OPS));
        assert_every_pair_of_codes::<F8E4M3>(ranks, ops);
        assert_every_pair_of_codes::<F8E5M2>(ranks, ops);
    }

    fn every_type_takes_every_operator_in_every_reduction(backend) {
        for (world, link, way) in [(1, Link::Peer, "raw"), (2, Link::Peer, "one-shot"), (3, Link::Host, "pull"), (9, Link::Peer, "raw")] {
            let cases = NumberType::ALL.into_iter().flat_map(|number| OPS.map(|op| (number, op)));
            let step = |(turn, (number, op)): (usize, _)| {
                let pattern = [Pattern::AllReduce, Pattern::AllReduce, Pattern::ReduceScatter, Pattern::Reduce(turn % world)][(turn + world) % 4];
                let method = Method { op, ..ALGORITHMS[turn / 4 % 4].into() };
                Step { method, ..pattern.step(number, [67, 1, 256, 0, 45, 130, 19][turn % 7]).varied(turn / 3) }
            };
            script::run(&mut small_group(backend, world, link, way), &Vec::from_iter(cases.enumerate().map(step)), 1);
        }
    }

    fn a_reduce_gives_the_root_the_bits_of_the_all_reduce_and_touches_no_other(backend) {
        for (world, way) in [2, 3, 4].into_iter().flat_map(|world| WAYS.map(|way| (world, way))) {
            let step = |turn: usize| {
                let (number, len) = (NumberType::ALL[8 + turn % 4], [4096, backend.sized(40_000, 400_000) / world, 9][turn % 3]);
                Pattern::Reduce(turn % world).step(number, len).varied(turn / 2)
            };
            script::run(&mut small_group(backend, world, Link::Peer, way), &Vec::from_iter((1..7).map(step)), 2);
        }
    }

    /// Each replay reads another factor from the device.
    fn each_rank_has_a_factor_of_its_own(backend) {
        for (world, link, way) in [(1, Link::Peer, "raw"), (3, Link::Host, "pull"), (17, Link::Peer, "raw")] {
            let step = |(turn, number): (usize, NumberType)| {
                let (pattern, factor) = (Pattern::even(turn % world)[turn % 3], Some([Residence::Host, Residence::Device][turn % 2]));
                let len = if turn == 5 { 90_000 / (world * world) } else { 3 + 9 * turn };
                Step::of(Collective::Exchange(Exchange { pattern, number, factor }), len).varied(turn / 2)
            };
            script::replay(&mut small_group(backend, world, link, way), &Vec::from_iter(NumberType::ALL.into_iter().enumerate().map(step)), 2);
        }
    }

    /// Each product is past the largest `f16`.
    fn a_premultiplied_sum_is_rounded_once(backend) {
        let mut ranks = backend.group(2);
        let mut buffers = [40_000.0, -39_968.0].into_iter().zip(&ranks).map(|(value, comm)| comm.queue().upload(&[f16::from_f32(value)]).unwrap()).collect::<Vec<_>>();
        for (comm, buffer) in ranks.iter_mut().zip(&mut buffers) {
            comm.all_reduce_premultiplied(buffer, f16::from_f32(3.0)).unwrap();
        }
        assert_eq!(buffers[1].to_vec().unwrap(), [f16::from_f32(96.0)]);
    }

    fn what_only_floats_can_do_is_refused_by_name(backend) {
        let mut comm = backend.group(1).remove(0);
        let (mut values, factors) = (comm.queue().upload(&[7i32, 8]).unwrap(), comm.queue().zeros::<i32>(2).unwrap());
        for (reduction, named) in [(Op::Sum.using(Algorithm::Ring), "`algorithm` is ring"), (Op::Sum.encoded(Codec::Q8), "`codec` is q8"), (Op::Sum.narrowed(Wire::F16), "`wire` is f16")] {
            let error = comm.all_reduce_in_place(&mut values, reduction).unwrap_err().to_string();
            assert!(error.contains(named) && error.contains("i32"), "{error}");
        }
        assert!(comm.all_reduce_premultiplied(&mut values, &factors).unwrap_err().to_string().contains("`factor` has 2"));
        assert!(comm.reduce(&mut values, Op::Sum, 1).unwrap_err().to_string().contains("`root` is 1"));
        assert_eq!(values.to_vec().unwrap(), [7, 8]);
    }
}
