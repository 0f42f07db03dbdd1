//! The norm's fusions give the bits of their unfused sequence.

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::raw::{self, DataType};
use rankfold::{Algorithm, Codec, Emulator, Fp8Scaling, Link, Op, Schedule, bf16, f16};
use rankfold_tests::backend::{Backend, builder, signature_bytes};
use rankfold_tests::data::{Float, Type};
use rankfold_tests::fusion_call::{
    self, Data, EPSILON, Entry, FIRST_NORM, FusionCall, Moe, Prepared, Scale, Spec, Weights,
};
use rankfold_tests::method::Method;
use rankfold_tests::on_both;
use rankfold_tests::property::{check, schedules, workspaces};
use rankfold_tests::reference::convert;
use rankfold_tests::table::{Table, WAYS};
use safetensors::SafeTensors;

pub(crate) const TOKEN: Scale = Scale::Dynamic(Fp8Scaling::PerToken);
pub(crate) const GROUPS: Scale = groups(false, false);
pub(crate) const MOE: Moe = Moe { top_k: 8, weights: Weights::F32, shared: true };
pub(crate) const SCALES: [Scale; 6] =
    [Scale::Static, TOKEN, GROUPS, groups(false, true), groups(true, false), groups(true, true)];

pub(crate) const fn groups(column_major: bool, power_of_two: bool) -> Scale {
    Scale::Dynamic(Fp8Scaling::PerGroup { column_major, power_of_two })
}

/// The call through each kernel: one-shot, two-shot, sharded, and over channels. For types other than `bf16`,
/// the last is the norm alone behind an all-reduce.
pub(crate) fn in_every_kernel(spec: Spec) -> [Spec; 4] {
    let by = |algorithm: Algorithm| Spec { method: algorithm.into(), ..spec };
    let two_shot = by(Algorithm::TwoShot);
    [by(Algorithm::OneShot), two_shot, Spec { sharded: true, ..two_shot }, by(Algorithm::Pull)]
}

/// With every fusion but the sharded residual.
pub(crate) fn with_everything(spec: Spec) -> Spec {
    let (norm_then_add, fp8, experts) = (Some(Weights::F32), Some(TOKEN), Some(MOE));
    Spec {
        weight: Weights::F32,
        bias: true,
        weight_offset: true,
        norm_then_add,
        fp8,
        experts,
        ..spec
    }
}

fn run_on<T: Float>(
    ranks: &mut [rankfold::Communicator],
    spec: Spec,
    data: &Data<T>,
) -> FusionCall<T> {
    let mut call = FusionCall::new(ranks, spec, data.clone());
    ranks.iter_mut().for_each(|comm| call.enqueue(comm).unwrap());
    call.check();
    call
}

/// Two ranks' inputs that make the new residual `h`.
fn giving<T: Float>(h: &[f32], weight: Vec<f32>) -> Data<T> {
    let zeros = vec![T::narrow(-0.0); h.len()];
    let inputs = vec![zeros.clone(), convert(h)];
    Data {
        inputs,
        experts: Vec::new(),
        residual: zeros,
        first_weight: Vec::new(),
        bias: Vec::new(),
        weight,
    }
}

/// Any call of about `max_len` values at most, whose rows fit the workspace.
fn specs(world: usize, max_len: usize, workspace_bytes: usize) -> impl Strategy<Value = Spec> {
    // A sharded call with two results takes a little over 64 bytes for each value of a row and rank.
    let longest = (workspace_bytes / 72 / world).min(max_len).clamp(128, 9000);
    let hidden = prop_oneof![
        1..40usize,
        1..=longest,
        (1..=longest / 8).prop_map(|n| 8 * n),
        Just(longest / 8 * 8)
    ];
    let dtype = select(&[Type::Bf16, Type::Bf16, Type::F16, Type::F32][..]);
    let entry = select(&[Entry::Fused, Entry::Fused, Entry::Fused, Entry::Split, Entry::Alone][..]);
    let method = prop_oneof![
        3 => Just(Method::SUM),
        6 => select(&Method::EXACT[..]),
        1 => select(vec![Op::Max.into(), Op::Average.into(), Algorithm::Ring.into(), Codec::Q8.into()]),
    ];
    let weights = || select(&[Weights::Same, Weights::F32][..]);
    let experts = (1..11usize, weights(), any::<bool>()).prop_map(|(top_k, weights, shared)| Moe {
        top_k,
        weights,
        shared,
    });
    let options = (
        weights(),
        proptest::option::weighted(0.3, weights()),
        proptest::option::weighted(0.7, prop_oneof![select(&SCALES[..3]), select(&SCALES[..])]),
        proptest::option::weighted(0.3, experts),
        any::<[bool; 4]>(),
        proptest::bool::weighted(0.35),
    );
    let misalignment = prop_oneof![2 => Just(0u8), 1 => any::<u8>()];
    (dtype, hidden, 0..max_len, entry, method, misalignment, options).prop_map(
        move |(dtype, hidden, len, entry, method, misalignment, options)| {
            let (
                weight,
                norm_then_add,
                fp8,
                experts,
                [bias, weight_offset, only, in_place],
                sharded,
            ) = options;
            let has_groups = fp8.is_some_and(|scale| SCALES[2..].contains(&scale));
            let hidden = if has_groups { (hidden / 128).max(1) * 128 } else { hidden };
            let method = match method.algorithm {
                Algorithm::OneShot if sharded || entry == Entry::Split => Algorithm::TwoShot.into(),
                Algorithm::TwoShot => method,
                _ if sharded => Method::SUM,
                _ => method,
            };
            // A short row is padded, so it counts as long. Even shards can go over the channels.
            let rows = len.div_ceil(hidden.max(32 * world));
            let rows = if len % 2 == 0 && rows > world { rows / world * world } else { rows };
            let fp8_only = only && fp8.is_some();
            Spec {
                dtype,
                rows,
                hidden,
                entry,
                method,
                weight,
                bias,
                weight_offset,
                norm_then_add,
                fp8,
                fp8_only,
                experts,
                sharded,
                in_place,
                misalignment,
                machines: 1,
            }
        },
    )
}

on_both! {
    /// Some calls have no fusion, which ties the reference to the plain kernels.
    fn any_sequence_of_fusions_has_the_bits_of_the_reference(backend) {
        let worlds = prop_oneof![3 => Just(2), 3 => Just(4), 2 => Just(8), 4 => 1..=7usize, 1 => 9..=backend.max_world().min(20)];
        let groups = worlds.prop_flat_map(|world| (Just(world), workspaces(world)));
        let case = groups.prop_flat_map(move |(world, workspace)| {
            let max_len = backend.sized(100_000 / (world * world).max(6), 400_000 / world);
            let settings = (Just(workspace), any::<bool>(), select(&WAYS[..]), proptest::bool::weighted(0.1));
            (Just(world), schedules(world), settings, proptest::collection::vec(specs(world, max_len, workspace), 1..6))
        });
        check(backend.sized(150, 150), case, |(world, (seed, schedule), (workspace, dependent, way, over_host), specs)| {
            let devices = backend.scheduled(seed, schedule).devices(world);
            let settings = builder().workspace_bytes(workspace).dependent_launch(dependent).tuning(Table::reducing(way).tuning());
            let settings = if over_host { settings.link(Link::Host) } else { settings };
            fusion_call::run(&mut settings.for_devices(&devices).unwrap(), &specs, seed);
        });
    }

    fn the_plain_norm_has_the_bits_of_the_reference(backend) {
        let specs = Type::ALL.map(|dtype| [100, 2880, 9000].map(|hidden| Spec::new(dtype, 2, hidden)));
        fusion_call::run(&mut backend.group(2), specs.as_flattened(), 1);
    }

    fn real_activations_have_the_codes_and_scales_of_the_reference(backend) {
        let file = SafeTensors::deserialize(include_bytes!("../../data/tensor_parallel.safetensors")).unwrap();
        let mut ranks = backend.group(4);
        for (scale, hidden) in [(Scale::Static, 576), (TOKEN, 576), (GROUPS, 512), (groups(true, true), 512)] {
            let columns = |name| -> Vec<bf16> {
                let all: Vec<bf16> = file.tensor(name).unwrap().data().chunks(2).map(bytemuck::pod_read_unaligned).collect();
                all.chunks(576).flat_map(|row| &row[..hidden]).copied().collect()
            };
            let inputs = columns("input").chunks(35 * hidden).map(<[_]>::to_vec).collect();
            let data = Data { inputs, residual: columns("residual"), ..giving(&[], convert(&columns("weight"))) };
            for spec in in_every_kernel(Spec { fp8: Some(scale), ..Spec::new(Type::Bf16, 35, hidden) }) {
                run_on(&mut ranks, spec, &data);
            }
        }
    }

    /// The seeds give GPUs with and without clusters, and the longest rows span several blocks or loads.
    fn a_scale_is_that_of_the_whole_rounded_row(backend) {
        for (seed, world, dtype) in [(0, 2, Type::Bf16), (12, 2, Type::Bf16), (2, 3, Type::F16)] {
            let specs = [(128, GROUPS), (128, TOKEN), (2880, TOKEN), (16_384, TOKEN), (16_384, GROUPS)]
                .map(|(hidden, scale)| in_every_kernel(Spec { fp8: Some(scale), ..Spec::new(dtype, 2, hidden) }));
            fusion_call::run(&mut backend.scheduled(seed, Schedule::Random).group(world), specs.as_flattened(), seed);
        }
    }

    fn every_fast_kernel_takes_every_fusion(backend) {
        for world in [2, 4, 8] {
            let all = with_everything(Spec::new(Type::Bf16, world + 1, 1152));
            let specs = [all, Spec { fp8: Some(GROUPS), fp8_only: true, ..all }].map(in_every_kernel);
            let alone = [Spec { entry: Entry::Alone, ..all }];
            fusion_call::run(&mut backend.group(world), &[specs.as_flattened(), &alone].concat(), 2);
        }
    }

    /// The row is a block, and a cluster where the GPU has those.
    fn a_decoding_step_gives_codes_with_every_scale(backend) {
        for (world, rows, hidden) in [(2, 1, 8192), (4, 3, 1152), (8, 2, 384)] {
            let spec = Spec { method: Algorithm::OneShot.into(), ..Spec::new(Type::Bf16, rows, hidden) };
            let both = |scale| [false, true].map(|fp8_only| Spec { fp8: Some(scale), fp8_only, weight_offset: fp8_only, in_place: fp8_only, ..spec });
            fusion_call::run(&mut backend.group(world), SCALES.map(both).as_flattened(), 8);
        }
    }

    /// Some of a block's teams have no row in its last turn, and the longest row leaves room for one team.
    fn a_block_takes_several_rows_at_a_time_over_channels(backend) {
        for (world, way, hidden) in [(2, "pull", 1152), (4, "raw", 4096), (8, "pull", 384), (2, "raw", 16_384)] {
            let plain = Spec::new(Type::Bf16, backend.sized(50_000, 2_000_000) / hidden + 1, hidden);
            let codes = Spec { fp8: Some(TOKEN), fp8_only: true, in_place: true, ..plain };
            let specs = [plain, codes, Spec { fp8: Some(GROUPS), experts: None, ..with_everything(plain) }];
            let settings = builder().tuning(Table::reducing(way).tuning()).max_blocks(backend.sized(2, 7));
            fusion_call::run(&mut settings.for_devices(&backend.devices(world)).unwrap(), &specs, 6);
        }
    }

    /// Ranks that share a GPU finalize an output of this size in a launch of its own.
    fn many_tokens_experts_are_finalized_before_the_exchange(backend) {
        let experts = Some(Moe { top_k: backend.sized(1, 9), ..MOE });
        let plain = Spec { experts, ..Spec::new(Type::Bf16, 115, 1152) };
        let codes = Spec { fp8: Some(TOKEN), fp8_only: true, ..plain };
        // By `Auto`, these two ranks take the channels for the codes under either table.
        let specs = [plain, codes, Spec { method: Algorithm::TwoShot.into(), ..codes }, Spec { dtype: Type::F32, hidden: 577, ..plain }];
        for way in ["two-shot", "pull"] {
            let settings = builder().tuning(Table::reducing(way).tuning());
            let ranks = settings.for_devices(&vec![backend.devices(1).remove(0); 2]);
            fusion_call::run(&mut ranks.unwrap(), &specs, 7);
        }
    }

    fn a_row_of_zeros_gets_zero_codes_and_a_wild_row_spoils_only_itself(backend) {
        let h = [[0.0; 128], [f32::NAN; 128], [2.0; 128], [-0.0; 128]];
        let (mut ranks, data) = (backend.group(2), giving::<bf16>(h.as_flattened(), vec![1.0; 128]));
        for (scale, least) in [(TOKEN, 1.0 / (448.0 * 512.0)), (GROUPS, 1e-10 * (1.0 / 448.0))] {
            for spec in in_every_kernel(Spec { fp8: Some(scale), ..Spec::new(Type::Bf16, 4, 128) }) {
                let call = run_on(&mut ranks, spec, &data);
                let (codes, scales) = (call.buffers[0].codes.read(), call.buffers[0].scales.read());
                assert_eq!(bytemuck::cast_slice::<_, u8>(&codes), [0x00, 0x7F, 0x7E, 0x80].map(|code| [code; 128]).as_flattened());
                assert!(scales[0] == least && scales[1].is_nan() && scales[2] == 1.0 / 448.0, "{scales:?}");
            }
        }
    }

    /// A row of ones gives the weights as its output. Each group has one large value and 127 of every
    /// `f16` below it, ties among them. In the last the output overflows.
    fn every_f16_value_gets_its_nearest_code(backend) {
        let mut weight = Vec::new();
        for first in (0..0x5F00u16).step_by(127) {
            weight.push([448.0, 449.25, 3000.0][usize::from(first) % 3]);
            weight.extend((first..first + 127).map(|bits| f16::from_bits(bits | bits << 15).to_f32()));
        }
        weight.extend([1e6].into_iter().chain([-1.0; 127]));
        let (mut ranks, hidden) = (backend.group(2), weight.len());
        let data = giving::<f16>(&vec![1024.0; hidden], weight);
        for scale in SCALES {
            run_on(&mut ranks, Spec { fp8: Some(scale), weight: Weights::F32, ..Spec::new(Type::F16, 1, hidden) }, &data);
        }
    }

    fn a_sharded_residual_may_have_fewer_rows_than_ranks(backend) {
        for (world, dtype) in [(3, Type::F32), (4, Type::Bf16)] {
            let mut ranks = backend.group(world);
            let specs = [0, 1, world + 1].map(|rows| {
                let plain = Spec { sharded: true, ..Spec::new(dtype, rows, 256) };
                [plain, Spec { fp8: Some(groups(true, false)), ..plain }, Spec { fp8: Some(TOKEN), fp8_only: true, ..plain }]
            });
            fusion_call::run(&mut ranks, specs.as_flattened(), 3);
        }
        let shards = |rows| Vec::from_iter(backend.group(4).iter().map(|comm| comm.residual_rows(rows)));
        assert_eq!(shards(1), [0..0, 0..0, 0..0, 0..1]);
        assert_eq!(shards(6), [0..1, 1..3, 3..4, 4..6]);
    }

    fn a_large_sharded_call_goes_over_the_channels(backend) {
        let table = Table { all_gather: vec![(0, "mailbox"), (512, "channels")], ..Table::reducing("raw") };
        for world in [2, 3] {
            let plain = Spec { sharded: true, ..Spec::new(Type::Bf16, 2 * world, 384) };
            let specs = SCALES.map(|scale| [with_everything(plain), Spec { fp8_only: true, in_place: true, ..plain }].map(|spec| Spec { fp8: Some(scale), ..spec }));
            let mut ranks = builder().tuning(table.tuning()).for_devices(&backend.devices(world)).unwrap();
            fusion_call::run(&mut ranks, &[specs.as_flattened(), &[plain]].concat(), 4);
        }
    }

    fn rows_beyond_the_workspace_go_in_chunks_and_replay(backend) {
        for (world, dtype) in [(2, Type::Bf16), (3, Type::F32)] {
            let devices = backend.scheduled(world as u64, Schedule::Starve(1)).devices(world);
            let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&devices).unwrap();
            let mut rng = fastrand::Rng::with_seed(5);
            let specs = in_every_kernel(with_everything(Spec::new(dtype, 37, 1024)));
            let mut calls = specs.map(|spec| spec.prepare(&ranks, &mut rng));
            let capture = |comm: &mut rankfold::Communicator| {
                comm.queue().clone().capture(|| calls.iter_mut().try_for_each(|call| call.enqueue(comm))).unwrap()
            };
            let graphs = Vec::from_iter(ranks.iter_mut().map(capture));
            for _ in 0..2 {
                graphs.iter().for_each(|graph| graph.replay().unwrap());
                calls.iter().for_each(|call| call.check());
            }
        }
    }

    fn the_raw_layer_takes_every_fusion(backend) {
        let mut ranks = backend.group(2);
        let all = with_everything(Spec { sharded: true, ..Spec::new(Type::Bf16, 3, 256) });
        let (weight, experts) = (Weights::Same, Some(Moe { weights: Weights::Same, ..MOE }));
        let others = Spec { weight, norm_then_add: Some(weight), experts, fp8: Some(Scale::Static), fp8_only: true, ..all };
        for spec in [all, others] {
            let call = FusionCall::new(&ranks, spec, Data::<bf16>::random(spec, 2, &mut fastrand::Rng::with_seed(6)));
            for ((comm, own), experts) in ranks.iter_mut().zip(&call.buffers).zip(&call.data.experts) {
                let (rows, map, (epsilon, offset)) = (experts.rows.len() / 256, own.map.address(), FIRST_NORM);
                let norm = match spec.weight {
                    Weights::F32 => raw::RmsNorm::with_f32_weight(256, own.weight.1.address(), EPSILON)
                        .norm_then_add_f32(own.first_weight.1.address(), epsilon, offset)
                        .experts_f32(rows, MOE.top_k, map, own.expert_weights.1.address())
                        .fp8(own.codes.address(), own.scales.address(), Fp8Scaling::PerToken),
                    Weights::Same => raw::RmsNorm::new(256, own.weight.0.address(), EPSILON)
                        .norm_then_add(own.first_weight.0.address(), epsilon, offset)
                        .experts(rows, MOE.top_k, map, own.expert_weights.0.address())
                        .fp8_static(own.codes.address(), own.scales.address())
                        .fp8_only(),
                };
                let norm = norm.bias(own.bias.address()).weight_offset(1.0).sharded_residual().expert_scale(experts.scale);
                let norm = if experts.shared.is_some() { norm.shared_expert(own.shared.address()) } else { norm };
                let (values, residual) = ((own.input.address(), own.output.address()), (own.residual.address(), own.new_residual.address()));
                // SAFETY: the buffers have the call's lengths, and outlive the check.
                unsafe { raw::all_reduce_rms_norm(comm, values, residual, 3 * 256, DataType::Bf16, &norm, Op::Sum) }.unwrap();
            }
            call.check();
        }
    }
}

#[test]
fn every_kernel_works_with_multicast() {
    for world in [2, 3] {
        let emulator = Emulator::builder().gpus(world).resident_threads(512).build();
        let mut ranks = builder().multicast(true).for_devices(emulator.devices()).unwrap();
        assert!(ranks[0].has_multicast());
        let specs = in_every_kernel(with_everything(Spec::new(Type::Bf16, 5, 640)));
        fusion_call::run(&mut ranks, &specs.repeat(3), 7);
    }
}

#[test]
fn a_sharded_call_sends_the_codes_in_the_place_of_the_output() {
    let emulator = Emulator::builder().gpus(4).resident_threads(512).build();
    let mut ranks = builder().for_devices(emulator.devices()).unwrap();
    let plain = Spec { sharded: true, ..Spec::new(Type::Bf16, 8, 1024) };
    // Each row comes from three ranks and goes to three. A scale takes 16 bytes.
    for (fp8, result_bytes) in
        [(None, 2048), (Some(TOKEN), 1024 + 16), (Some(GROUPS), 1024 + 8 * 16)]
    {
        let before = emulator.peer_bytes();
        fusion_call::run(&mut ranks, &[Spec { fp8, fp8_only: fp8.is_some(), ..plain }], 8);
        assert_eq!(
            emulator.peer_bytes() - before,
            8 * 3 * (2048 + result_bytes) + signature_bytes(4)
        );
    }
}

#[test]
fn kernels_that_were_loaded_first_keep_to_the_budget_of_a_later_group() {
    let device = Backend::EMULATOR.scheduled(11, Schedule::Random).devices(4).remove(0);
    let queues = [(); 4].map(|()| rankfold::Queue::new(&device).unwrap());
    queues.iter().for_each(|queue| queue.load_fusions().unwrap());
    let specs = in_every_kernel(Spec { fp8: Some(TOKEN), ..Spec::new(Type::Bf16, 64, 256) });
    fusion_call::run(&mut builder().for_queues(&queues).unwrap(), &specs, 9);
}
