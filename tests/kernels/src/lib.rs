//! Kernels that only the tests launch. They are built as a user's kernels would be.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]

pub mod building_blocks;
pub mod convergence;
pub mod convert;
pub mod delay;
pub mod observe;
pub mod reduce;

use building_blocks as blocks;
use rankfold_kernels::op::{Max, Min, Product, Sum};
use rankfold_kernels::tiles::Codec;
use rankfold_kernels::{Bf16, F8E4M3, F8E5M2, F16, SyncCounts, all_reduce};

/// The barriers and shuffles of the kernels, which the PTX audit holds them to.
const fn in_block(words: usize) -> SyncCounts {
    let in_warp = SyncCounts::of_warp_reduce::<u32>().plus(SyncCounts::of_warp_all_reduce::<u32>());
    in_warp.plus(SyncCounts::of_block_reduction::<u32>().times(5)).times(words).barriers(10)
}

const fn in_cluster(words: usize) -> SyncCounts {
    SyncCounts::of_cluster_reduction::<u32>().times(4).shuffles(40 * words)
}

const ONE_OF_EACH: SyncCounts = SyncCounts::NONE.barriers(1).cluster_barriers(1).shuffles(1);

rankfold_kernels::entries! {
    reduce {
        sum_f32: reduce::Reduce<f32, Sum> => in_block(1),
        product_f32: reduce::Reduce<f32, Product> => in_block(1),
        min_f32: reduce::Reduce<f32, Min> => in_block(1),
        max_f32: reduce::Reduce<f32, Max> => in_block(1),
        sum_f64: reduce::Reduce<f64, Sum> => in_block(2),
        min_i32: reduce::Reduce<i32, Min> => in_block(1),
        cluster_sum_f64: reduce::InCluster<f64, Sum> => in_cluster(2),
        cluster_max_f32: reduce::InCluster<f32, Max> => in_cluster(1),
    }
    support {
        convert: convert::Convert,
        late_copy: delay::LateCopy,
        observe: observe::Observe,
    }
    building_blocks {
        math: blocks::Math,
        through_f32: blocks::Through<f32>,
        through_f16: blocks::Through<F16>,
        through_bf16: blocks::Through<Bf16>,
        through_e4m3: blocks::Through<F8E4M3>,
        through_e5m2: blocks::Through<F8E5M2>,
        votes_and_atomics: blocks::VotesAndAtomics => SyncCounts::NONE.votes(3),
        encode: blocks::Encode => Codec::ENCODE_SYNC_COUNTS,
        decode: blocks::Decode,
        all_reduce_f32: blocks::Sum<f32> => all_reduce::SYNC_COUNTS,
        all_reduce_f16: blocks::Sum<F16> => all_reduce::SYNC_COUNTS,
        all_reduce_bf16: blocks::Sum<Bf16> => all_reduce::SYNC_COUNTS,
    }
    convergence {
        between_branches: convergence::BetweenBranches => ONE_OF_EACH,
        through_a_bool: convergence::ThroughABool => ONE_OF_EACH,
        around_a_cluster_barrier: convergence::AroundAClusterBarrier => ONE_OF_EACH,
        in_a_loop: convergence::InALoop => ONE_OF_EACH,
    }
}
