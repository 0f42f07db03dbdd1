//! What the norm's fusions refuse, report and poison.

use std::time::Duration;

use rankfold::{Algorithm, Codec, Communicator, Error, F8E4M3, Fp8Scaling, Op, RmsNorm, bf16};
use rankfold_tests::backend::builder;
use rankfold_tests::data::Type;
use rankfold_tests::fusion_call::{
    self, Data, Entry, FusionCall, Moe, Prepared, Scale, Spec, Weights,
};
use rankfold_tests::kernels::Staller;
use rankfold_tests::on_both;
use rankfold_tests::reference::assert_same;
use rankfold_tests::table::Table;

use super::fusions::{GROUPS, MOE, TOKEN, groups, in_every_kernel, with_everything};
use crate::failures::bad_input::{alias, assert_refused, assert_usable};

/// Has every rank fail with a difference that names `cause`, and resets the group.
#[track_caller]
fn assert_mismatch(ranks: &mut [Communicator], cause: &str) {
    for comm in &*ranks {
        let outcome = comm.queue().synchronize();
        assert!(matches!(outcome, Err(Error::Mismatch { .. })), "{outcome:?}");
        assert_refused(outcome, cause);
    }
    Communicator::reset_all(ranks).unwrap();
}

on_both! {
    fn bad_fusions_are_refused_before_the_exchange(backend) {
        let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&backend.devices(2)).unwrap();
        let queue = ranks[0].queue().clone();
        queue.load_fusions().unwrap();
        let zeros = |len| queue.zeros::<bf16>(len).unwrap();
        let ([mut x, mut y, mut residual], weight) = ([384; 3].map(zeros), zeros(192));
        let (floats, map) = (queue.zeros::<f32>(256).unwrap(), queue.zeros::<i32>(6).unwrap());
        let (bytes, foreign) = (queue.zeros::<F8E4M3>(384).unwrap(), ranks[1].queue().zeros::<f32>(1).unwrap());
        let (codes, scales) = (|len| alias(&bytes, 0, len), |len| alias(&floats, 0, len));
        let [good, odd] = [128, 192].map(|hidden| RmsNorm::new(hidden, weight.slice(..hidden).unwrap(), 1e-5));
        let (per_group, row) = (Fp8Scaling::PerGroup { column_major: true, power_of_two: false }, weight.slice(..128).unwrap());
        let (wide, factors) = (floats.slice(..128).unwrap(), floats.slice(..6).unwrap());
        let moe = good.experts_f32(2, &map, factors);
        for (norm, cause) in [
            (odd.fp8(codes(384), scales(4), per_group), "`hidden` is 192, but must be a multiple of 128"),
            (good.fp8(codes(384), scales(3), per_group), "`scales` has 3 elements, but 4 are needed"),
            (good.fp8(codes(384), scales(2), Fp8Scaling::PerToken), "`scales` has 2 elements, but 3 are needed"),
            (good.fp8(codes(383), scales(3), Fp8Scaling::PerToken), "`codes` has 383 elements, but 384"),
            (good.fp8_static(codes(384), wide), "`scale` has 128 elements, but 1"),
            (good.fp8_static(codes(384), &foreign), "`scale` "),
            (good.fp8_only(), "`fp8_only` is set, but must be unset without an FP8 output"),
            (RmsNorm::with_f32_weight(128, &floats, 1e-5), "`weight` has 256 elements, but 128"),
            (RmsNorm::with_f32_weight(0, wide, 1e-5), "`hidden` is 0"),
            (RmsNorm::with_f32_weight(128, wide, 1e-5).fp8(codes(384), scales(3), Fp8Scaling::PerToken), "`weight` and `scales` overlap"),
            (good.norm_then_add(&weight, 1e-5, 0.0), "`first norm's weight` has 192 elements, but 128"),
            (good.norm_then_add(row, 0.0, 0.0), "`first norm's epsilon` is 0.0"),
            (good.norm_then_add_f32(wide, 1e-5, f32::NAN), "`first norm's weight_offset` is NaN"),
            (good.experts_f32(0, &map, factors), "`top_k` is 0"),
            (good.experts_f32(usize::MAX, &map, factors), "`top_k` is 18446744073709551615"),
            (good.experts_f32(3, &map, factors), "`expert map` has 6 elements, but 9"),
            (good.experts(2, &map, row), "`expert weights` has 128 elements, but 6"),
            (moe.shared_expert(row), "`shared expert` has 128 elements, but 384"),
            (moe.expert_scale(f32::INFINITY), "`expert_scale` is inf"),
            (good.expert_scale(2.0), "`expert_scale` is set, but must be unset without experts"),
            (good.shared_expert(row), "`shared_expert` is set"),
        ] {
            assert_refused(ranks[0].all_reduce_rms_norm((&x, &mut y), &mut residual, &norm, Op::Sum), cause);
            assert_refused(queue.rms_norm((&x, &mut y), &mut residual, &norm), cause);
        }

        let (comm, sharded) = (&mut ranks[0], good.sharded_residual());
        assert_refused(comm.all_reduce_rms_norm(&mut x, &mut residual, &moe, Op::Sum), "`input` and `output` overlap");
        assert_refused(comm.all_reduce_rms_norm((&weight, &mut y), &mut residual, &moe, Op::Sum), "whole rows of 128");
        assert_refused(comm.all_reduce_rms_norm(&mut x, &mut residual, &sharded, Op::Sum), "`residual` has 384 elements, but 128");
        for reduction in [Op::Max.into(), Op::Sum.using(Algorithm::OneShot), Op::Sum.encoded(Codec::Q8)] {
            let own = residual.slice_mut(..128).unwrap();
            assert_refused(comm.all_reduce_rms_norm(&mut x, own, &sharded, reduction), "for a sharded residual");
        }
        let ([mut x, wide], mut none) = ([20_000; 2].map(zeros), zeros(0));
        let outcome = comm.all_reduce_rms_norm(&mut x, &mut none, &RmsNorm::new(20_000, &wide, 1e-5).sharded_residual(), Op::Sum);
        assert!(matches!(outcome, Err(Error::WorkspaceTooSmall { .. })), "{outcome:?}");
        assert_usable(&mut ranks);
    }

    fn a_bad_expert_index_is_named_and_spoils_only_its_token(backend) {
        let mut ranks = backend.group(2);
        for dtype_is_fast in [true, false] {
            let base = Spec { experts: Some(MOE), misalignment: if dtype_is_fast { 0 } else { 13 }, ..Spec::new(Type::Bf16, 3, 264) };
            for (spec, bad) in in_every_kernel(base).into_iter().zip([None, Some(-2), Some(i32::MAX), Some(i32::MIN)]) {
                let mut data = Data::<bf16>::random(spec, 2, &mut fastrand::Rng::with_seed(1));
                let (_, mut expected) = data.expected(spec, 0..2);
                expected[264..2 * 264].fill(bf16::NAN);
                let experts = &mut data.experts[1];
                (experts.map[13], experts.weights[13]) = (bad.unwrap_or(experts.rows.len() as i32 / 264), 0.0);
                let mut call = FusionCall::new(&ranks, spec, data);
                ranks.iter_mut().for_each(|comm| call.enqueue(comm).unwrap());
                let outcome = ranks[1].queue().synchronize();
                assert!(matches!(outcome, Err(Error::BadExpertIndex { entry: 13, .. })), "{spec:?}: {outcome:?}");
                call.buffers.iter().for_each(|own| assert_same(&own.output.read(), &expected, "the output"));
            }
        }
        assert_usable(&mut ranks);
    }

    fn ranks_whose_fusions_differ_get_an_error_and_poison(backend) {
        let mut ranks = backend.group(2);
        let plain = Spec::new(Type::Bf16, 4, 128);
        let [fixed, token, by_group] = [Scale::Static, TOKEN, GROUPS].map(|scale| Spec { fp8: Some(scale), ..plain });
        let [first, moe] = [Spec { norm_then_add: Some(Weights::Same), ..plain }, Spec { experts: Some(MOE), ..plain }];
        for pair in [
            [plain, fixed],
            [plain, Spec { weight: Weights::F32, ..plain }],
            [plain, first],
            [plain, moe],
            [fixed, token],
            [token, by_group],
            [by_group, Spec { fp8: Some(groups(true, false)), ..plain }],
            [by_group, Spec { fp8: Some(groups(false, true)), ..plain }],
            [token, Spec { fp8_only: true, ..token }],
            [token, Spec { sharded: true, ..token }],
            [first, Spec { norm_then_add: Some(Weights::F32), ..plain }],
            [moe, Spec { experts: Some(Moe { top_k: 7, ..MOE }), ..plain }],
        ] {
            let mut calls = pair.map(|spec| spec.prepare(&ranks, &mut fastrand::Rng::with_seed(2)));
            ranks.iter_mut().zip(&mut calls).for_each(|(comm, call)| call.enqueue(comm).unwrap());
            assert_mismatch(&mut ranks, "the norm's fusions");
            assert!(calls[0].is_poisoned(0) && calls[1].is_poisoned(1), "{pair:?}");
        }
        for constants in [[(1e-5, 0.0), (1e-6, 0.0)], [(1e-5, 1.0), (1e-5, -1.0)]] {
            let mut buffers = [0, 1].map(|rank| [(); 3].map(|()| ranks[rank].queue().zeros::<f32>(8).unwrap()));
            for ((comm, [x, residual, weight]), (epsilon, offset)) in ranks.iter_mut().zip(&mut buffers).zip(constants) {
                let norm = RmsNorm::new(8, &*weight, 1e-5).norm_then_add(&*weight, epsilon, offset);
                comm.all_reduce_rms_norm(x, residual, &norm, Op::Sum).unwrap();
            }
            assert_mismatch(&mut ranks, "the norm's fusions");
        }
    }

    /// With this table, a sharded call by `Auto` goes over the channels.
    fn an_absent_rank_is_named_and_the_codes_are_poisoned(backend) {
        let settings = builder().timeout(Duration::from_millis(100)).tuning(Table::reducing("raw").tuning());
        let mut ranks = settings.for_devices(&backend.devices(2)).unwrap();
        let all = with_everything(Spec::new(Type::Bf16, 4, 256));
        let others = [Spec { sharded: true, ..all }, Spec { entry: Entry::Split, ..all }];
        for spec in in_every_kernel(all).into_iter().chain(others) {
            let mut call = spec.prepare(&ranks, &mut fastrand::Rng::with_seed(3));
            call.enqueue(&mut ranks[0]).unwrap();
            let outcome = ranks[0].queue().synchronize();
            assert!(matches!(outcome, Err(Error::Timeout { rank: 0, peer: 1, .. })), "{spec:?}: {outcome:?}");
            Communicator::reset_all(&mut ranks).unwrap();
            assert!(call.is_poisoned(0), "{spec:?}");
        }
        fusion_call::run(&mut ranks, &in_every_kernel(all), 3);
    }

    fn the_inputs_are_read_only_after_the_previous_kernel_has_ended(backend) {
        let mut ranks = backend.group(2);
        let staller = Staller::new(ranks[0].queue());
        let all = Spec { fp8: Some(Scale::Static), ..with_everything(Spec::new(Type::Bf16, 2, 128)) };
        for spec in in_every_kernel(all).into_iter().chain([Spec { entry: Entry::Alone, ..all }]) {
            for tensor in 0..4 {
                let data = Data::<bf16>::random(spec, 2, &mut fastrand::Rng::with_seed(5));
                let (mut call, fresh) = (FusionCall::new(&ranks, spec, data.clone()), FusionCall::new(&ranks, spec, data));
                let [(from, _), (to, bytes)] = [&fresh, &call].map(|call| {
                    let own = &call.buffers[0];
                    [(own.map.address(), 64), (own.scales.address(), 4), (own.first_weight.1.address(), 512), (own.residual.address(), 256)][tensor]
                });
                let zeros = ranks[0].queue().zeros::<u8>(bytes).unwrap();
                // SAFETY: all three buffers are rank 0's, and hold that many bytes.
                unsafe {
                    staller.stall_then_copy(Duration::ZERO, zeros.address(), to, bytes);
                    ranks[0].queue().synchronize().unwrap();
                    staller.stall_then_copy(Duration::from_millis(2), from, to, bytes);
                }
                ranks.iter_mut().for_each(|comm| call.enqueue(comm).unwrap());
                call.check();
            }
        }
    }
}
