//! Encoding and decoding a tile on the CPU, with the kernels' own arithmetic and layout.

use core::cell::Cell;

use super::arithmetic::Peak;
use super::layout::Tile;
use super::{Coded, Format, RUN_VEC8S, TILE_VEC8S};
use crate::float::Values;
use crate::{Bits, Pack};

/// A tile's values.
pub type Vec8s = [Values; TILE_VEC8S as usize];

impl Format {
    /// Fills `bytes`, which has the size of a tile. The width has scales.
    pub fn encode_tile(self, vec8s: &Vec8s, bytes: &mut [u8]) {
        let tile = Cell::from_mut(bytes).as_slice_of_cells();
        for (number, run) in (0..).zip(vec8s.chunks(RUN_VEC8S as usize)) {
            let [even, odd] = [0, 1].map(|group| {
                let peaks = run.iter().map(|&values| Peak::of(values)[group]);
                self.scale(peaks.max().unwrap_or_default())
            });
            for (vec8, &values) in (number * RUN_VEC8S..).zip(run) {
                let pairs = self.quantize(values, [even.reciprocal, odd.reciprocal]);
                let coded = Coded { pairs, scales: even.bits | odd.bits << 16 };
                // SAFETY: this kind of tile checks its own bounds.
                unsafe { self.width.write(tile, vec8, coded) };
            }
        }
    }

    /// The inverse of [`encode_tile`](Self::encode_tile).
    pub fn decode_tile(self, bytes: &mut [u8]) -> Vec8s {
        let tile = Cell::from_mut(bytes).as_slice_of_cells();
        // SAFETY: this kind of tile checks its own bounds.
        core::array::from_fn(|vec8| self.decode(unsafe { self.width.read(tile, vec8 as u32) }))
    }
}

impl Tile for &[Cell<u8>] {
    unsafe fn get<T: Bits>(self, offset: u32) -> T {
        let mut pack = Pack::ZERO;
        for (i, byte) in self[offset as usize..][..size_of::<T>()].iter().enumerate() {
            pack.0[i / 4] |= u32::from(byte.get()) << (i % 4 * 8);
        }
        T::from_pack(pack)
    }

    unsafe fn put<T: Bits>(self, offset: u32, value: T) {
        let Pack(words) = value.into_pack();
        for (i, byte) in self[offset as usize..][..size_of::<T>()].iter().enumerate() {
            byte.set((words[i / 4] >> (i % 4 * 8)) as u8);
        }
    }
}
