//! Buffers as a kernel's arguments, with their bounds.

use crate::unroll::unroll;
use crate::{Bits, Float, Global, Pack, Thread};

/// Elements in global memory that a kernel reads. No access leaves them, and none can panic.
///
/// The host makes one from a buffer with `Launch::read`. Whoever launches a kernel vouches that its slices are
/// live, and that no thread writes an element that another uses without a barrier between.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Slice<T> {
    start: Global<T>,
    len: u64,
}

/// Elements that a kernel also writes. It has the methods of a [`Slice`] too.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct SliceMut<T>(Slice<T>);

impl<T: Bits> Slice<T> {
    /// # Safety
    /// `len` elements at `start` are live and aligned whenever a kernel uses the result.
    #[inline(always)]
    pub const unsafe fn from_raw_parts(start: Global<T>, len: u64) -> Self {
        Self { start, len }
    }

    /// The number of elements.
    #[inline(always)]
    pub const fn len(self) -> u64 {
        self.len
    }

    /// Whether there are no elements.
    #[inline(always)]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Up to `len` elements from `first` on, as far as there are any.
    #[inline(always)]
    #[must_use]
    pub fn part(self, first: u64, len: u64) -> Self {
        let first = first.min(self.len);
        Self { start: self.start.at(first), len: len.min(self.len - first) }
    }

    /// The address of an element, for the accesses of a [`Thread`], such as its atomics.
    #[inline(always)]
    pub fn place(self, index: u64) -> Option<Global<T>> {
        (index < self.len).then_some(self.start.at(index))
    }

    /// Loads an element, if there is one.
    #[inline(always)]
    #[track_caller]
    pub fn get(self, t: Thread<'_>, index: u64) -> Option<T> {
        // SAFETY: it lies in the slice.
        Some(unsafe { t.load(self.place(index)?) })
    }

    /// The same memory as packs of 16 bytes, if it starts and ends on one. Their loads need no branch, so a thread can
    /// have many in flight.
    #[inline(always)]
    pub fn as_packs(self) -> Option<Slice<Pack>> {
        let bytes = self.len * size_of::<T>() as u64;
        (self.start.address() | bytes)
            .is_multiple_of(Pack::BYTES)
            .then_some(Slice { start: self.start.cast(), len: bytes / Pack::BYTES })
    }

    /// Whether these are eight elements that one access moves, or two for `f32`.
    #[inline(always)]
    fn is_vector(self) -> bool {
        (self.len == 8)
            & self.start.address().is_multiple_of((8 * size_of::<T>() as u64).min(Pack::BYTES))
    }
}

impl<T: Float> Slice<T> {
    /// Loads and widens the eight elements from `first` on. Those past the end read as +0. That is a vector
    /// load if the slice has them all, and they start on 16 bytes, or on 8 for FP8.
    #[inline(always)]
    #[track_caller]
    pub fn get_eight(self, t: Thread<'_>, first: u64) -> [f32; 8] {
        let (eight, mut packs) = (self.part(first, 8), [Pack::ZERO; 2]);
        if !eight.is_vector() {
            let mut values = [0.0; 8];
            unroll!(i < 8 => { values[i] = eight.get(t, i as u64).map_or(0.0, T::widen) });
            return values;
        }
        // SAFETY: the accesses are aligned, and cover the eight.
        unsafe {
            if size_of::<T>() == 1 {
                let bytes: u64 = t.load(eight.start.cast());
                packs[0] = Pack([bytes as u32, (bytes >> 32) as u32, 0, 0]);
            }
            unroll!(k < size_of::<T>() / 2 => { packs[k % 2] = t.load(eight.start.cast().at(k as u64)) });
        }
        T::widen_eight(packs)
    }
}

impl<T: Bits> SliceMut<T> {
    /// # Safety
    /// As for [`Slice::from_raw_parts`], and they may be written.
    #[inline(always)]
    pub const unsafe fn from_raw_parts(start: Global<T>, len: u64) -> Self {
        Self(Slice { start, len })
    }

    /// As [`Slice::part`].
    #[inline(always)]
    #[must_use]
    pub fn part(self, first: u64, len: u64) -> Self {
        Self(self.0.part(first, len))
    }

    /// Stores an element. Past the end it does nothing.
    #[inline(always)]
    #[track_caller]
    pub fn set(self, t: Thread<'_>, index: u64, value: T) {
        if let Some(place) = self.place(index) {
            // SAFETY: it lies in the slice.
            unsafe { t.store(place, value) };
        }
    }
}

impl<T: Float> SliceMut<T> {
    /// Narrows eight values, and stores those that have a place from `first` on: as a vector wherever
    /// [`get_eight`](Slice::get_eight) loads one.
    #[inline(always)]
    #[track_caller]
    pub fn set_eight(self, t: Thread<'_>, first: u64, values: [f32; 8]) {
        let eight = self.part(first, 8);
        if !eight.is_vector() {
            unroll!(i < 8 => { eight.set(t, i as u64, T::narrow(values[i])) });
            return;
        }
        let packs = T::narrow_eight(values);
        // SAFETY: the accesses are aligned, and cover the eight.
        unsafe {
            if size_of::<T>() == 1 {
                t.store(
                    eight.start.cast(),
                    u64::from(packs[0].0[0]) | u64::from(packs[0].0[1]) << 32,
                );
            }
            unroll!(k < size_of::<T>() / 2 => { t.store(eight.start.cast().at(k as u64), packs[k % 2]) });
        }
    }
}

impl<T> core::ops::Deref for SliceMut<T> {
    type Target = Slice<T>;

    #[inline(always)]
    fn deref(&self) -> &Slice<T> {
        &self.0
    }
}
