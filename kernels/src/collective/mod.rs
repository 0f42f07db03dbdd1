//! The kernels that exchange data between ranks: one file for each algorithm.

pub mod agree;
pub mod all_gather;
pub mod all_reduce;
pub mod all_to_all;
pub mod any_one_shot;
pub mod any_two_shot;
pub mod broadcast;
pub mod coded_two_shot;
pub mod envelope;
pub mod inter_node;
pub mod pull;
pub mod raw_all_to_all;
pub mod raw_two_shot;
pub mod reduce_scatter;
pub mod routed;
pub mod send_recv;
pub mod small_all_reduce;
pub mod spread;
