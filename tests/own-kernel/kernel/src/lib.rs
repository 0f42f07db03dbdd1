//! Kernels for the GPU and the emulator.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]

pub mod matvec;
pub mod softmax;

rankfold_kernels::entries! {
    example {
        softmax: softmax::Softmax => softmax::SYNC_COUNTS,
        product: matvec::Product => matvec::PRODUCT_SYNC_COUNTS,
        product_all_reduce: matvec::ProductAllReduce => matvec::SYNC_COUNTS,
        product_all_reduce_2: matvec::ProductAllReduce<2, true> => matvec::EXACT_SYNC_COUNTS,
    }
}
