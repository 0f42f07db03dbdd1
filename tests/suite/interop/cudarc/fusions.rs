//! The norm's fusions, on cudarc's buffers.

use cudarc::driver::CudaContext;
use rankfold::cudarc::{ReduceOp, RmsNorm};
use rankfold::{Error, Fp8Scaling, bf16};
use rankfold_tests::backend::claim_gpus;
use rankfold_tests::data::Type;
use rankfold_tests::fusion_call::{Data, EPSILON, FIRST_NORM, Moe, STATIC_SCALE, Spec, Weights};
use rankfold_tests::reference::fusions::{quantize, quantize_static};
use rankfold_tests::reference::{assert_same, assert_same_bytes, convert};

use super::{assert_refused, download, pair, upload};
use crate::collectives::fusions::{MOE, with_everything};

const ROWS: usize = 3;
const HIDDEN: usize = 256;
const LEN: usize = ROWS * HIDDEN;

/// One call has `f32` weights and a scale for each token, and the other neither, and gives only FP8.
#[test]
fn gpu_a_comm_takes_every_fusion() {
    let _alone = claim_gpus();
    let ranks = pair(&CudaContext::new(0).unwrap());
    ranks.iter().for_each(|comm| comm.load_fusions().unwrap());
    for weight in [Weights::F32, Weights::Same] {
        let (norm_then_add, experts) = (Some(weight), Some(Moe { weights: weight, ..MOE }));
        let spec = Spec {
            weight,
            norm_then_add,
            experts,
            ..with_everything(Spec::new(Type::Bf16, ROWS, HIDDEN))
        };
        let data = Data::<bf16>::random(spec, 2, &mut fastrand::Rng::with_seed(6));
        let shard = |rank: usize| [0..HIDDEN, HIDDEN..LEN][rank].clone();
        let mut tensors = [0, 1].map(|rank| {
            let (stream, experts) = (&ranks[rank].stream(), &data.experts[rank]);
            let weights = [&data.weight, &data.first_weight, &experts.weights];
            let (zeros, shared) =
                (vec![bf16::ZERO; LEN], experts.shared.as_ref().unwrap_or(&data.bias));
            // cudarc cannot allocate nothing, and a rank's experts may have no rows.
            let rows = [&experts.rows[..], &zeros].concat();
            let values = [&rows, &zeros, &data.residual[shard(rank)], &zeros, &data.bias, shared];
            (
                values.map(|each| upload(stream, each)),
                weights
                    .map(|each| (upload(stream, each), upload(stream, &convert::<_, bf16>(each)))),
                (
                    upload(stream, &experts.map),
                    upload(stream, &[0u8; LEN]),
                    upload(stream, &[STATIC_SCALE; ROWS]),
                ),
            )
        });
        for ((comm, own), experts) in ranks.iter().zip(&mut tensors).zip(&data.experts) {
            let ([rows, y, old, new, bias, shared], [last, first, router], (map, codes, scales)) =
                own;
            let (epsilon, offset) = FIRST_NORM;
            let norm = match weight {
                Weights::F32 => RmsNorm::with_f32_weight(&last.0, EPSILON)
                    .norm_then_add_f32(&first.0, epsilon, offset)
                    .experts_f32(MOE.top_k, map, &router.0),
                Weights::Same => RmsNorm::new(&last.1, EPSILON)
                    .norm_then_add(&first.1, epsilon, offset)
                    .experts(MOE.top_k, map, &router.1)
                    .fp8_only(),
            };
            let norm =
                norm.bias(bias).weight_offset(1.0).sharded_residual().expert_scale(experts.scale);
            let norm = if experts.shared.is_some() { norm.shared_expert(shared) } else { norm };
            let norm = match weight {
                Weights::F32 => norm.fp8(codes, scales, Fp8Scaling::PerToken),
                Weights::Same => norm.fp8_static(codes, scales),
            };
            comm.all_reduce_rms_norm(rows, y, old, new, norm, &ReduceOp::Sum).unwrap();
        }

        let (residual, output) = data.expected(spec, 0..2);
        for (comm, ([_, y, _, new, ..], _, (_, codes, scales))) in ranks.iter().zip(&tensors) {
            let (shard, rows) = (shard(comm.rank()), comm.residual_rows(ROWS));
            assert_eq!(rows.start * HIDDEN..rows.end * HIDDEN, shard);
            assert_same(&download(comm, new)[..shard.len()], &residual[shard], "the residual");
            let mut expected = quantize_static(&output, STATIC_SCALE);
            if weight == Weights::F32 {
                let quantized = quantize(&output, HIDDEN, Fp8Scaling::PerToken);
                assert_same(&download(comm, y), &output, "the output");
                assert_same(
                    &download(comm, scales),
                    &Vec::from_iter(quantized.scales.into_iter().flatten()),
                    "the scales",
                );
                expected = quantized.codes;
            }
            assert_same_bytes(&download(comm, codes), &expected, "the codes");
            comm.check_expert_indices().unwrap();
        }
    }
}

#[test]
fn gpu_a_comm_names_short_scales_and_a_bad_expert_index() {
    let _alone = claim_gpus();
    let ranks = pair(&CudaContext::new(0).unwrap());
    ranks.iter().for_each(|comm| comm.load_fusions().unwrap());
    let mut tensors = [0, 1].map(|rank| {
        let stream = &ranks[rank].stream();
        let values =
            [LEN, LEN, LEN, LEN, HIDDEN, ROWS].map(|len| upload(stream, &vec![1.0f32; len]));
        (values, upload(stream, &[0, [2, 3][rank], -1]), upload(stream, &[0u8; LEN]))
    });

    let ([x, _, residual, _, weight, scales], _, codes) = &mut tensors[0];
    let groups = Fp8Scaling::PerGroup { column_major: false, power_of_two: false };
    let norm = RmsNorm::new(weight, EPSILON).fp8(codes, scales, groups);
    let outcome = ranks[0].all_reduce_rms_norm_in_place(x, residual, norm, &ReduceOp::Sum);
    assert_refused(outcome, "`scales` has 3 elements, but 6");

    for (comm, ([x, y, old, new, weight, router], map, _)) in ranks.iter().zip(&mut tensors) {
        let norm = RmsNorm::new(weight, EPSILON).experts(1, map, router);
        comm.all_reduce_rms_norm(x, y, old, new, &norm, &ReduceOp::Sum).unwrap();
    }
    ranks[1].stream().synchronize().unwrap();
    let outcome = ranks[1].check_expert_indices().map_err(|error| error.0);
    assert!(matches!(outcome, Err(Error::BadExpertIndex { entry: 1, .. })), "{outcome:?}");
    for (comm, ([_, y, ..], ..)) in ranks.iter().zip(&tensors) {
        let are_nan = Vec::from_iter(download(comm, y).into_iter().map(f32::is_nan));
        assert_eq!(are_nan, [false, true, false].map(|is_nan| [is_nan; HIDDEN]).as_flattened());
        comm.check_expert_indices().unwrap();
    }
}
