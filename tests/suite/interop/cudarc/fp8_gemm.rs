//! cuBLASLt's FP8 GEMM takes the norm's codes and scales as they are. It needs Hopper, and cuBLAS 12.9.

use std::sync::Arc;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulMatrixScale_t::{self as ScaleMode, *};
use cudarc::cublaslt::sys::cudaDataType_t::{CUDA_R_8F_E4M3, CUDA_R_32F};
use cudarc::cublaslt::sys::{cublasComputeType_t, cublasLtMatmulPreferenceAttributes_t};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use rankfold::cudarc::{Comm, ReduceOp, RmsNorm};
use rankfold::{Fp8Scaling, bf16};
use rankfold_tests::backend::{builder, claim_gpus};
use rankfold_tests::reference::numbers::e4m3;
use safetensors::SafeTensors;

use super::{download, upload};

/// Of the recorded 35 rows of 576. Scales for groups need a multiple of 4 rows, and of 128 columns.
const ROWS: usize = 32;
const HIDDEN: usize = 512;
const OUTPUTS: usize = 128;
const STATIC_SCALE: f32 = 0.125;

/// Codes [rows, `HIDDEN`] and their scales.
type Operand<'a> = (&'a CudaSlice<u8>, &'a CudaSlice<f32>);

/// `activations` times the transpose of `weights`, as [`ROWS`, `OUTPUTS`].
fn linear(
    stream: &Arc<CudaStream>,
    activations: Operand<'_>,
    weights: Operand<'_>,
    mode: ScaleMode,
) -> Vec<f32> {
    const TRANSPOSED: u32 = 1;
    const WORKSPACE_BYTES: usize = 32 << 20;
    let mut workspace = stream.alloc_zeros::<u8>(WORKSPACE_BYTES).unwrap();
    let mut product = upload(stream, &[f32::NAN; ROWS * OUTPUTS]);
    stream.context().bind_to_thread().unwrap();
    let (handle, preference) = (lt::create_handle().unwrap(), lt::create_matmul_pref().unwrap());
    let gemm = lt::create_matmul_desc(cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F).unwrap();
    // cuBLAS is column-major, so its A is the weights and its B the activations.
    let layouts @ [of_a, of_b, of_d] = [
        (CUDA_R_8F_E4M3, HIDDEN, OUTPUTS),
        (CUDA_R_8F_E4M3, HIDDEN, ROWS),
        (CUDA_R_32F, OUTPUTS, ROWS),
    ]
    .map(|(dtype, rows, columns)| {
        lt::create_matrix_layout(dtype, rows as u64, columns as u64, rows as i64).unwrap()
    });
    let [(a, a_scales), (b, b_scales)] = [weights, activations]
        .map(|(codes, scales)| (codes.device_ptr(stream).0, scales.device_ptr(stream).0));
    let (d, scratch) = (product.device_ptr_mut(stream).0, workspace.device_ptr_mut(stream).0);
    // SAFETY: each attribute has the type that `cublasLt.h` gives it, and each buffer has its layout's size.
    // They are all on this stream, which is waited for before anything is destroyed.
    unsafe {
        for (attribute, value) in [
            (CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSED.to_ne_bytes()[..]),
            (CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &(mode as u32).to_ne_bytes()),
            (CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &(mode as u32).to_ne_bytes()),
            (CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &a_scales.to_ne_bytes()),
            (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &b_scales.to_ne_bytes()),
        ] {
            lt::set_matmul_desc_attribute(gemm, attribute, value.as_ptr().cast(), value.len())
                .unwrap();
        }
        let (limit, bytes) = (
            cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES as u64,
        );
        lt::set_matmul_pref_attribute(preference, limit, (&raw const bytes).cast(), 8).unwrap();
        let choice =
            lt::get_matmul_algo_heuristic(handle, gemm, of_a, of_b, of_d, of_d, preference)
                .unwrap_or_else(|error| {
                    panic!("cuBLASLt has no FP8 GEMM with {mode:?} here: {error}")
                });
        let (alpha, beta) = (1.0f32, 0.0f32);
        lt::matmul(
            handle,
            gemm,
            (&raw const alpha).cast(),
            (&raw const beta).cast(),
            a as _,
            of_a,
            b as _,
            of_b,
            d as _,
            of_d,
            d as _,
            of_d,
            &raw const choice.algo,
            scratch as _,
            WORKSPACE_BYTES,
            stream.cu_stream().cast(),
        )
        .unwrap();
        stream.synchronize().unwrap();
        layouts.into_iter().for_each(|layout| lt::destroy_matrix_layout(layout).unwrap());
        lt::destroy_matmul_desc(gemm).unwrap();
        lt::destroy_matmul_pref(preference).unwrap();
        lt::destroy_handle(handle).unwrap();
    }
    let product = stream.clone_dtoh(&product).unwrap();
    stream.synchronize().unwrap();
    product
}

#[test]
fn gpu_an_fp8_gemm_takes_the_codes_and_scales_as_they_are() {
    let _alone = claim_gpus();
    let context = CudaContext::new(0).unwrap();
    let streams = [(); 4].map(|()| context.new_stream().unwrap());
    let ranks = Comm::for_streams(&builder(), streams.to_vec()).unwrap();
    ranks[0].load_fusions().unwrap();
    let file =
        SafeTensors::deserialize(include_bytes!("../../../data/tensor_parallel.safetensors"))
            .unwrap();
    let rows = |name, first: usize, count: usize| -> Vec<bf16> {
        let rows = file.tensor(name).unwrap().data().chunks(2 * 576).skip(first).take(count);
        rows.flat_map(|row| row[..2 * HIDDEN].chunks(2)).map(bytemuck::pod_read_unaligned).collect()
    };
    // From ±0.5 to ±2, with scales of 1, so that all error is that of the activations.
    let mut rng = fastrand::Rng::with_seed(1);
    let weights =
        Vec::from_iter((0..OUTPUTS * HIDDEN).map(|_| rng.u8(0x30..=0x40) | rng.u8(..2) << 7));
    let layer =
        (upload(&streams[0], &weights), upload(&streams[0], &[1.0f32; OUTPUTS * HIDDEN / 128]));

    let groups = Fp8Scaling::PerGroup { column_major: true, power_of_two: false };
    // Each with the scales from one row to the next, and from one group to the next.
    for (scaling, mode, (row_stride, group_stride)) in [
        (None, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, (0, 0)),
        (Some(Fp8Scaling::PerToken), CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, (1, 0)),
        (Some(groups), CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F, (1, ROWS)),
    ] {
        let mut tensors = [0, 1, 2, 3].map(|rank| {
            let values =
                [rows("input", 35 * rank, ROWS), rows("residual", 0, ROWS), rows("weight", 0, 1)];
            let (stream, scales) = (&streams[rank], [STATIC_SCALE; ROWS * HIDDEN / 128]);
            (
                values.map(|each| upload(stream, &each)),
                upload(stream, &[0u8; ROWS * HIDDEN]),
                upload(stream, &scales),
            )
        });
        for (comm, ([x, residual, weight], codes, scales)) in ranks.iter().zip(&mut tensors) {
            let norm = match scaling {
                Some(scaling) => RmsNorm::new(weight, 1e-5).fp8(codes, scales, scaling),
                None => RmsNorm::new(weight, 1e-5).fp8_static(codes, scales),
            };
            comm.all_reduce_rms_norm_in_place(x, residual, norm, &ReduceOp::Sum).unwrap();
        }
        // cuBLASLt loads its kernels at their first use, which must find no rank waiting.
        ranks.iter().for_each(|comm| comm.synchronize().unwrap());
        let ([y, ..], codes, scales) = &tensors[0];
        let product = linear(&streams[0], (codes, scales), (&layer.0, &layer.1), mode);

        let (y, codes, scales) =
            (download(&ranks[0], y), download(&ranks[0], codes), download(&ranks[0], scales));
        for (place, &actual) in product.iter().enumerate() {
            let (row, weights) = (place / OUTPUTS, &weights[place % OUTPUTS * HIDDEN..][..HIDDEN]);
            let [mut of_y, mut of_codes, mut magnitude, mut format_error] = [0.0; 4];
            for (column, &weight) in weights.iter().enumerate() {
                let (i, weight) = (row * HIDDEN + column, f64::from(e4m3(weight)));
                let scale = f64::from(scales[row * row_stride + column / 128 * group_stride]);
                let term = f64::from(e4m3(codes[i])) * scale * weight;
                (of_y, of_codes, magnitude) =
                    (of_y + y[i].to_f64() * weight, of_codes + term, magnitude + term.abs());
                // A code has three bits of mantissa, and its subnormals are 2⁻⁹ apart.
                format_error += (y[i].to_f64().abs() / 16.0).max(scale / 1024.0) * weight.abs();
            }
            // Hopper's tensor cores keep about 14 bits of a sum of FP8 products, in each of 16 steps.
            let (actual, sum_error) = (f64::from(actual), magnitude / 1024.0);
            assert!(
                (actual - of_codes).abs() <= sum_error,
                "{mode:?}, {place}: {actual}, but the codes give {of_codes}"
            );
            assert!(
                (actual - of_y).abs() <= format_error + sum_error,
                "{mode:?}, {place}: {actual}, but bf16 gives {of_y}"
            );
        }
    }
}
