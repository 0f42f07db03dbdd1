//! Kernels that only the tests launch. They are built as a user's kernels would be.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]

pub mod convergence;
pub mod convert;
pub mod delay;
pub mod observe;
pub mod reduce;

use rankfold_kernels::SyncCounts;
use rankfold_kernels::op::{Max, Min, Product, Sum};

/// The barriers and shuffles of the kernels, which the PTX audit holds them to.
const fn in_block(words: usize) -> SyncCounts {
    SyncCounts::NONE.barriers(10).shuffles(61 * words)
}

const fn in_cluster(words: usize) -> SyncCounts {
    SyncCounts::NONE.barriers(16).cluster_barriers(8).shuffles(40 * words)
}

const ONE_OF_EACH: SyncCounts = SyncCounts([1; 3]);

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
    convergence {
        between_branches: convergence::BetweenBranches => ONE_OF_EACH,
        through_a_bool: convergence::ThroughABool => ONE_OF_EACH,
        around_a_cluster_barrier: convergence::AroundAClusterBarrier => ONE_OF_EACH,
        in_a_loop: convergence::InALoop => ONE_OF_EACH,
    }
}
