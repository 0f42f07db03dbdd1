//! Ring and tree, bit for bit in their own orders of rounding.

use rankfold::{Algorithm, Codec, Communicator, Link, Op, Schedule, Wire, f16};
use rankfold_tests::backend::{Backend, builder, smallest_workspace};
use rankfold_tests::data::Type;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::reference::{self, assert_all_ranks};
use rankfold_tests::script::{self, Registered, Step, reduce_once};

use crate::failures::bad_input::{assert_refused, assert_usable};

const ROUTES: [Algorithm; 2] = [Algorithm::Ring, Algorithm::Tree];

fn group(backend: Backend, world: usize, link: Link) -> Vec<Communicator> {
    let devices = backend.scheduled(world as u64, Schedule::Random).devices(world);
    builder().link(link).workspace_bytes(smallest_workspace(world)).for_devices(&devices).unwrap()
}

/// Each rank gives its value in every element. The reference is held to the result too.
#[track_caller]
fn assert_gives(ranks: &mut [Communicator], method: Method, values: &[f32], expected: &[f32]) {
    let inputs: Vec<_> = values.iter().map(|&x| vec![f16::from_f32(x); expected.len()]).collect();
    let mut outputs = reduce_once(ranks, &inputs, method);
    outputs.push(reference::all_reduce(method, &inputs));
    assert_all_ranks(&outputs, &reference::convert(expected), &format!("{method:?}"));
}

on_both! {
    fn any_length_is_exact_in_any_world(backend) {
        for world in [1, 2, 3, 4, 5, 8, 13] {
            let lens =
                [0, 1, world - 1, world + 1, 8 * world, 9 * world - 1, 1031, backend.sized(2048, 4096)];
            let cases = ROUTES.into_iter().flat_map(|route| lens.map(|len| (route, len)));
            let steps = cases
                .enumerate()
                .map(|(i, (route, len))| Step::new(Type::ALL[(i + world) % 3], len, route).varied(i + world));
            script::run(&mut group(backend, world, Link::Peer), &steps.collect::<Vec<_>>(), world as u64);
        }
    }

    fn every_operator_and_type_is_exact(backend) {
        for world in [2, 5] {
            let mut steps = Vec::new();
            for (dtype, op) in Type::ALL.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op))) {
                steps.extend(ROUTES.map(|route| Step::new(dtype, 403, Method { op, ..route.into() })));
            }
            script::run(&mut group(backend, world, Link::Peer), &steps, 1);
        }
    }

    fn a_tree_is_exact_with_groups_of_any_size(backend) {
        for world in [1, 2, 4, 7] {
            let step = |size: usize| {
                let method = Method { op: [Op::Sum, Op::Average][size % 2], ..Method::grouped(size) };
                Step::new(Type::Bf16, 403, method).varied(size)
            };
            let steps: Vec<_> = (1..=world + 1).chain([64]).map(step).collect();
            script::run(&mut group(backend, world, Link::Peer), &steps, 2);
        }
    }

    fn many_ranks_are_exact(backend) {
        let world = backend.sized(64, 23);
        let methods =
            [Algorithm::Ring.into(), Algorithm::Tree.into(), Method::grouped(1), Method::grouped(world - 1)];
        script::run(
            &mut group(backend, world, Link::Peer),
            &methods.map(|method| Step::new(Type::F16, 101, method)),
            3,
        );
    }

    fn a_message_larger_than_the_workspace_keeps_its_order_on_both_links(backend) {
        for (world, link) in [(2, Link::Peer), (3, Link::Host), (5, Link::Peer)] {
            let steps = ROUTES
                .map(|route| Step { late: Some(1), ..Step::new(Type::F32, 66_001, route).varied(world) });
            script::run(&mut group(backend, world, link), &steps, 4);
        }
    }

    fn replays_and_norms_and_registered_buffers_keep_the_order(backend) {
        let steps = ROUTES.map(|route| {
            let step = Step::new(Type::Bf16, 3, route);
            let registered = Step { registered: Registered::Both, len: 3001, ..step };
            [registered, Norm::new(576, Form::Fused).of(step), Norm::new(77, Form::Split).of(step.varied(3))]
        });
        for link in [Link::Peer, Link::Host] {
            script::replay(&mut group(backend, 3, link), steps.as_flattened(), 3);
        }
    }

    /// In f16, 2048 + 1 rounds to 2048, and 2050 + 1 to 2052.
    fn a_ring_starts_each_chunk_at_its_rank_and_rounds_at_every_hop(backend) {
        let (mut ranks, ring) = (backend.group(3), Algorithm::Ring.into());
        assert_gives(&mut ranks, ring, &[2048.0, 1.0, 1.0], &[2048.0, 2050.0, 2048.0]);
        // The chunks of 5 elements have 1, 2 and 2, and those of 2 have 0, 1 and 1.
        assert_gives(&mut ranks, ring, &[2048.0, 1.0, 1.0], &[2048.0, 2050.0, 2050.0, 2048.0, 2048.0]);
        assert_gives(&mut ranks, ring, &[2048.0, 1.0, 1.0], &[2050.0, 2048.0]);
        // Each hop passes on a mean, where the sum would overflow.
        let average = Method { op: Op::Average, ..ring };
        assert_gives(&mut ranks, average, &[30_000.0; 3], &[30_000.0; 3]);
        assert_gives(&mut ranks, average, &[60_000.0; 3], &[60_000.0; 3]);
    }

    fn a_tree_rounds_each_group_and_then_their_fold(backend) {
        let mut ranks = backend.group(4);
        for (size, sum) in [(1, 2052.0), (2, 2050.0), (3, 2052.0), (4, 2052.0)] {
            assert_gives(&mut ranks, Method::grouped(size), &[2048.0, 1.0, 1.0, 1.0], &[sum]);
        }
        assert_gives(&mut ranks, Algorithm::Tree.into(), &[2048.0, 1.0, 1.0, 1.0], &[2050.0]);
        let average = |size| Method { op: Op::Average, ..Method::grouped(size) };
        assert_gives(&mut ranks, average(2), &[30_000.0; 4], &[30_000.0]);
        assert_gives(&mut ranks, average(3), &[30_000.0; 4], &[30_000.0]);
    }

    fn options_that_do_not_fit_are_refused(backend) {
        let mut ranks = backend.group(2);
        let mut buffer = ranks[0].queue().zeros::<f32>(4).unwrap();
        for (reduction, cause) in [
            (Op::Sum.grouped(0), "`group size` is 0, but must be from 1 to 64"),
            (Op::Sum.grouped(65), "`group size` is 65"),
            (Op::Sum.grouped(2).encoded(Codec::Q8), "`algorithm` is tree"),
            (Op::Sum.using(Algorithm::Ring).narrowed(Wire::F16), "`algorithm` is ring"),
            (Op::Sum.using(Algorithm::Pull).encoded(Codec::Raw), "`algorithm` is pull"),
        ] {
            assert_refused(ranks[0].all_reduce_in_place(&mut buffer, reduction), cause);
        }
        assert_usable(&mut ranks);
    }
}
