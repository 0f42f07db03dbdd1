//! The preference for shared memory over L1 cache, which only a real GPU has.

use std::ptr;

use cust::context::{CacheConfig, CurrentContext};
use cust::stream::Stream;
use cust::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as CARVE_OUT;
use cust::sys::{self, CUresult::CUDA_SUCCESS, CUstreamCaptureMode};
use rankfold::{Algorithm, Codec, Communicator, Device, Op, Queue, Steps, bf16};
use rankfold_tests::backend::{builder, claim_gpus};

use crate::interop::gpu_only::group_on_cust_streams;

/// The kernel of each launch that `calls` makes on `stream`. None of them runs.
fn kernels_of(stream: &Stream, calls: impl FnOnce()) -> Vec<sys::CUfunction> {
    let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, ptr::null_mut());
    let mut nodes = [ptr::null_mut(); 16];
    let mut count = nodes.len();
    // SAFETY: the stream is live, the pointers are to locals, and the graph is destroyed once. The
    // parameters are plain numbers and pointers, for which zeros are valid.
    unsafe {
        assert_eq!(sys::cuStreamBeginCapture_v2(stream.as_inner(), mode), CUDA_SUCCESS);
        calls();
        assert_eq!(sys::cuStreamEndCapture(stream.as_inner(), &raw mut graph), CUDA_SUCCESS);
        assert_eq!(sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count), CUDA_SUCCESS);
        let kernel = |&node| {
            let mut launch = std::mem::zeroed();
            assert_eq!(sys::cuGraphKernelNodeGetParams(node, &raw mut launch), CUDA_SUCCESS);
            launch.func
        };
        let kernels = nodes[..count].iter().map(kernel).collect();
        sys::cuGraphDestroy(graph);
        kernels
    }
}

/// A second group may come to its GPU, though the context's preference is not changed for one rank.
#[test]
fn the_collectives_of_a_rank_alone_on_its_gpu_prefer_shared_memory() {
    const NO_PREFERENCE: i32 = -1;
    let _alone = claim_gpus();
    let (_context, streams, mut ranks) = group_on_cust_streams(1);
    let queues = [ranks[0].queue().clone()];
    let mut values = queues[0].zeros::<f32>(4096).unwrap();
    let sums =
        [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Pull].map(|way| Op::Sum.using(way));
    let kernels = kernels_of(&streams[0], || {
        for sum in sums.into_iter().chain([Op::Sum.encoded(Codec::Q8)]) {
            ranks[0].all_reduce_in_place(&mut values, sum).unwrap();
        }
    });
    assert_eq!(kernels.len(), 4);
    let percentages = || {
        let percent = |&kernel| {
            let mut percent = 0;
            // SAFETY: kernels are never unloaded, and the pointer is to a local.
            let result = unsafe { sys::cuFuncGetAttribute(&raw mut percent, CARVE_OUT, kernel) };
            assert_eq!(result, CUDA_SUCCESS);
            percent
        };
        kernels.iter().map(percent).collect::<Vec<_>>()
    };

    // All groups use the same kernels, so what another test's group has set must go first.
    for &kernel in &kernels {
        // SAFETY: as above.
        let result = unsafe { sys::cuFuncSetAttribute(kernel, CARVE_OUT, NO_PREFERENCE) };
        assert_eq!(result, CUDA_SUCCESS);
    }
    assert_eq!(percentages(), [NO_PREFERENCE; 4]);
    let _lone = builder().for_queues(&queues).unwrap();
    assert_eq!(percentages(), [100; 4]);
}

#[test]
fn the_context_prefers_shared_memory_only_while_ranks_share_it() {
    let _alone = claim_gpus();
    let (_context, _streams, first) = group_on_cust_streams(2);
    let device = first[0].queue().device().clone();
    let group = |world| builder().for_devices(&vec![device.clone(); world]).unwrap();
    let preference = || {
        // A wait frees what dropped groups have left.
        for ordinal in 0..Device::cuda_count().unwrap() {
            Queue::new(&Device::cuda(ordinal).unwrap()).unwrap().synchronize().unwrap();
        }
        CurrentContext::get_cache_config().unwrap()
    };
    let end = |ranks: Vec<Communicator>| {
        let queues: Vec<_> = ranks.into_iter().map(|comm| comm.queue().clone()).collect();
        queues.iter().for_each(|queue| queue.synchronize().unwrap());
    };
    let (mut second, _unshared) = (group(2), group(1));
    end(first);
    assert_eq!(preference(), CacheConfig::PreferShared);
    let graph = second[0].queue().clone().capture(|| second[0].barrier()).unwrap();
    end(second);
    assert_eq!(preference(), CacheConfig::PreferShared);
    drop(graph);
    assert_eq!(preference(), CacheConfig::PreferNone);

    for own in [CacheConfig::PreferL1, CacheConfig::PreferShared] {
        CurrentContext::set_cache_config(own).unwrap();
        let ranks = group(2);
        let during = preference();
        end(ranks);
        let after = preference();
        CurrentContext::set_cache_config(CacheConfig::PreferNone).unwrap();
        assert_eq!([during, after], [own; 2]);
    }
}

/// The copy has no preference of its own, the reduce-scatter waits on every multiprocessor, and the
/// codec's kernel needs more shared memory than either.
#[test]
fn a_kernel_with_little_shared_memory_leaves_room_for_a_late_rank() {
    const WORLD: usize = 8;
    const LEN: usize = 165_744;
    let _alone = claim_gpus();
    let devices = vec![Device::cuda(0).unwrap(); WORLD];
    let mut ranks = builder().for_devices(&devices).unwrap();
    let prepare = |comm: &mut Communicator| {
        let queue = comm.queue().clone();
        let (steps, ones) =
            (Steps::new(&queue).unwrap(), queue.upload(&vec![bf16::ONE; LEN]).unwrap());
        let (mut values, mut coded) = (queue.zeros(LEN).unwrap(), queue.zeros::<f32>(214).unwrap());
        let graph = queue.capture(|| {
            comm.barrier()?;
            steps.place(&mut values, 0, &ones)?;
            comm.reduce_scatter_in_place(&mut values, Op::Sum)?;
            comm.all_reduce_in_place(&mut coded, Op::Sum.encoded(Codec::Q4))
        });
        (graph.unwrap(), values)
    };
    let held: Vec<_> = ranks.iter_mut().map(prepare).collect();
    for _ in 0..2000 {
        held.iter().for_each(|(graph, _)| graph.replay().unwrap());
        ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
    }
    for (rank, (_, values)) in held.iter().enumerate() {
        let values = values.to_vec().unwrap();
        let own = values.chunks(LEN / WORLD).nth(rank).unwrap();
        assert!(own.iter().all(|value| value.to_f32() == 8.0), "on rank {rank}");
    }
}
