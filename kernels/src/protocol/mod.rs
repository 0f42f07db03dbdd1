//! How data gets from one rank to another.

pub mod channel;
pub mod chunks;
pub mod device_comm;
pub mod escape;
pub mod fifo;
pub mod lamport;
pub mod launch;
pub mod notice;
pub mod peer_barrier;
pub mod phase;
pub mod segment;
pub mod signature;
pub mod two_shot;
pub mod wait;
