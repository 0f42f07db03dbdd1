//! TEMPORARY.
#![allow(missing_docs)]
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
pub static KNOBS: [AtomicU32; 16] = [const { AtomicU32::new(0) }; 16];
pub fn knob(i: usize, default: u32) -> u32 {
    match KNOBS[i].load(Relaxed) {
        0 => default,
        v => v,
    }
}
