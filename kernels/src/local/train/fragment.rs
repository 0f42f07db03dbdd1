//! Moving one tile's elements between memory and a block's registers.
//!
//! A *quad* is four consecutive elements. A thread takes `B` quads, a block apart, whatever the
//! type and the address are. So alignment changes the width of the accesses, and never a result.

use super::tiles::{TILE_LEN, block_for};
use crate::arch::target::opaque;
use crate::float::{FloatType, with_dtype};
use crate::unroll::unroll;
use crate::{Global, Pack, Thread};

pub(super) type Quad = [f32; 4];

/// Up to a tile of elements. Its unsafe methods need them to be live, and a block of
/// [`block_for`]`(B)`.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    pub start: u64,
    pub len: u32,
    pub dtype: FloatType,
    /// Whether whole quads of `f32` that are loaded should leave the cache first.
    pub is_streamed: bool,
}

/// Runs `$body` for element `$j` of each quad `$k`.
macro_rules! for_elements {
    ($k:ident < $batch:expr, $j:ident => $body:block) => {
        $crate::unroll::unroll!($k < $batch => { $crate::unroll::unroll!($j < 4 => $body) })
    };
}

pub(super) use for_elements;

impl Fragment {
    /// Whether element `j` of this thread's quad `k` exists.
    #[inline(always)]
    pub fn has<const B: usize>(self, t: Thread<'_>, k: usize, j: usize) -> bool {
        // Each comparison is then of one register with a constant.
        let left = self.len.wrapping_sub(4 * t.index()) as i32;
        left > (4 * k as u32 * block_for(B) + j as u32) as i32
    }

    /// The same fragment, but the compiler cannot share [`has`](Self::has) with a ragged load. It
    /// would then make those comparisons before every load, and hold them in registers.
    #[inline(always)]
    pub fn unshared(self) -> Self {
        Self { len: opaque(self.len), ..self }
    }

    /// Each quad's bits, in the low bytes of a pack. What lies past the end reads as zero.
    #[inline(always)]
    pub unsafe fn load<const B: usize>(self, t: Thread<'_>) -> [Pack; B] {
        // SAFETY: the caller has the same duties.
        unsafe {
            if self.dtype == FloatType::F32 {
                self.load_sized::<4, B>(t)
            } else {
                self.load_sized::<2, B>(t)
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store<const B: usize>(self, t: Thread<'_>, packs: [Pack; B]) {
        // SAFETY: the caller has the same duties.
        unsafe {
            if self.dtype == FloatType::F32 {
                self.store_sized::<4, B>(t, packs);
            } else {
                self.store_sized::<2, B>(t, packs);
            }
        }
    }

    /// Converts what [`load`](Self::load) gave. It is a step of its own so that the loads of
    /// several fragments can be in flight together.
    #[inline(always)]
    pub fn widen<const B: usize>(self, packs: [Pack; B]) -> [Quad; B] {
        let mut quads = [[0.0; 4]; B];
        with_dtype!(self.dtype, |dtype| unroll!(k < B => {
            let [a, b, c, d, ..] = dtype.widen(packs[k]);
            quads[k] = [a, b, c, d];
        }));
        quads
    }

    #[inline(always)]
    pub fn narrow<const B: usize>(self, quads: [Quad; B]) -> [Pack; B] {
        let mut packs = [Pack::ZERO; B];
        with_dtype!(self.dtype, |dtype| unroll!(k < B => {
            let [a, b, c, d] = quads[k];
            packs[k] = dtype.narrow([a, b, c, d, 0.0, 0.0, 0.0, 0.0]);
        }));
        packs
    }

    /// What [`load`](Self::load) gave, in the type of `to`. The same type keeps the bits.
    #[inline(always)]
    pub fn convert<const B: usize>(self, packs: [Pack; B], to: Self) -> [Pack; B] {
        if self.dtype == to.dtype { packs } else { to.narrow(self.widen(packs)) }
    }

    #[inline(always)]
    pub unsafe fn read<const B: usize>(self, t: Thread<'_>) -> [Quad; B] {
        // SAFETY: the caller has the same duties.
        self.widen(unsafe { self.load(t) })
    }

    #[inline(always)]
    pub unsafe fn write<const B: usize>(self, t: Thread<'_>, quads: [Quad; B]) {
        // SAFETY: the caller has the same duties.
        unsafe { self.store(t, self.narrow(quads)) }
    }

    #[inline(always)]
    pub fn streamed(self) -> Self {
        Self { is_streamed: true, ..self }
    }

    /// The same elements, for a kernel that knows them to be `f32`.
    #[inline(always)]
    pub fn of_floats(self) -> Self {
        Self { dtype: FloatType::F32, ..self }
    }

    /// [`load`](Self::load) for elements of `SIZE` bytes: 1, 2 or 4.
    #[inline(always)]
    pub unsafe fn load_sized<const SIZE: usize, const B: usize>(self, t: Thread<'_>) -> [Pack; B] {
        let mut packs = [Pack::ZERO; B];
        // SAFETY: each access is aligned, and lies in the fragment.
        unsafe {
            if self.is_whole(SIZE) {
                unroll!(k < B => {
                    let place = self.place::<B>(t, SIZE, k, 0);
                    packs[k] = match SIZE {
                        4 if self.is_streamed => t.load_streaming(place.cast()),
                        4 => t.load(place.cast()),
                        2 => {
                            let bits: u64 = t.load(place.cast());
                            Pack([bits as u32, (bits >> 32) as u32, 0, 0])
                        }
                        _ => Pack([t.load(place.cast()), 0, 0, 0]),
                    };
                });
            } else {
                for_elements!(k < B, j => {
                    if self.has::<B>(t, k, j) {
                        let place = self.place::<B>(t, SIZE, k, j);
                        let bits: u32 = match SIZE {
                            4 => t.load(place.cast()),
                            2 => t.load::<u16>(place.cast()).into(),
                            _ => t.load(place).into(),
                        };
                        packs[k].0[j * SIZE / 4] |= bits << (j * SIZE % 4 * 8);
                    }
                });
            }
        }
        packs
    }

    #[inline(always)]
    pub unsafe fn store_sized<const SIZE: usize, const B: usize>(
        self,
        t: Thread<'_>,
        packs: [Pack; B],
    ) {
        // SAFETY: each access is aligned, and lies in the fragment.
        unsafe {
            if self.is_whole(SIZE) {
                unroll!(k < B => {
                    let (place, Pack([low, high, ..])) = (self.place::<B>(t, SIZE, k, 0), packs[k]);
                    match SIZE {
                        4 => t.store(place.cast(), packs[k]),
                        2 => t.store(place.cast(), u64::from(low) | u64::from(high) << 32),
                        _ => t.store(place.cast(), low),
                    }
                });
            } else {
                for_elements!(k < B, j => {
                    if self.has::<B>(t, k, j) {
                        let place = self.place::<B>(t, SIZE, k, j);
                        let bits = packs[k].0[j * SIZE / 4] >> (j * SIZE % 4 * 8);
                        match SIZE {
                            4 => t.store(place.cast(), bits),
                            2 => t.store(place.cast(), bits as u16),
                            _ => t.store(place, bits as u8),
                        }
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn is_whole(self, size: usize) -> bool {
        (self.len == TILE_LEN) & self.start.is_multiple_of(4 * size as u64)
    }

    #[inline(always)]
    fn place<const B: usize>(self, t: Thread<'_>, size: usize, k: usize, j: usize) -> Global<u8> {
        let first = Global::new(self.start).at(u64::from(t.index() * 4 * size as u32));
        first.at(((4 * k * block_for(B) as usize + j) * size) as u64)
    }
}
