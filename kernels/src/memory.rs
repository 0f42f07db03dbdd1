//! Typed device addresses, and the values that one instruction can move.

use core::marker::PhantomData;

/// The address of a `T` in global memory: the GPU's own, a peer's, or mapped host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Global<T>(u64, PhantomData<T>);

impl<T> Global<T> {
    /// Wraps a device address.
    #[inline(always)]
    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The device address.
    #[inline(always)]
    pub const fn address(self) -> u64 {
        self.0
    }

    /// Whether the address is 0, which stands for an argument that is absent.
    #[inline(always)]
    pub const fn is_null(&self) -> bool {
        self.0 == 0
    }

    /// The address `index` values further on.
    #[inline(always)]
    #[must_use]
    pub const fn at(self, index: u64) -> Self {
        Self::new(self.0.wrapping_add(index.wrapping_mul(size_of::<T>() as u64)))
    }

    /// The same address, holding another type.
    #[inline(always)]
    pub const fn cast<U>(self) -> Global<U> {
        Global::new(self.0)
    }
}

/// The place of a `T` in the block's shared memory, whose size is set at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Shared<T>(u32, PhantomData<T>);

impl<T> Shared<T> {
    /// The place `offset_bytes` from the start of shared memory, which is 16-byte aligned.
    #[inline(always)]
    pub const fn new(offset_bytes: u32) -> Self {
        Self(offset_bytes, PhantomData)
    }

    /// The distance from the start of shared memory.
    #[inline(always)]
    pub const fn offset_bytes(self) -> u32 {
        self.0
    }

    /// The place `index` values further on.
    #[inline(always)]
    #[must_use]
    pub const fn at(self, index: u32) -> Self {
        Self::new(self.0.wrapping_add(index.wrapping_mul(size_of::<T>() as u32)))
    }
}

/// Sixteen bytes as four little-endian words: the widest access a thread can make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Pack(pub [u32; 4]);

impl Pack {
    /// The size of a pack, which is also its alignment in device memory.
    pub const BYTES: u64 = 16;
    /// All bits clear.
    pub const ZERO: Self = Self([0; 4]);
}

/// A value that one instruction loads or stores. In device memory it is aligned to its size.
pub trait Bits: Copy + sealed::InPack {}

pub(crate) mod sealed {
    /// Carries a value in the low bytes of a pack, so that the back ends deal in one type.
    pub trait InPack {
        #[doc(hidden)]
        fn into_pack(self) -> super::Pack;
        #[doc(hidden)]
        fn from_pack(pack: super::Pack) -> Self;
    }
}

impl Bits for Pack {}

impl sealed::InPack for Pack {
    #[inline(always)]
    fn into_pack(self) -> Pack {
        self
    }

    #[inline(always)]
    fn from_pack(pack: Pack) -> Self {
        pack
    }
}

macro_rules! scalar_bits {
    ($($scalar:ty as $unsigned:ty),*) => {$(
        impl Bits for $scalar {}

        impl sealed::InPack for $scalar {
            #[inline(always)]
            fn into_pack(self) -> Pack {
                let bits = u64::from(<$unsigned>::from_ne_bytes(self.to_ne_bytes()));
                Pack([bits as u32, (bits >> 32) as u32, 0, 0])
            }

            #[inline(always)]
            fn from_pack(Pack([low, high, ..]): Pack) -> Self {
                let bits = u64::from(low) | u64::from(high) << 32;
                Self::from_ne_bytes((bits as $unsigned).to_ne_bytes())
            }
        }
    )*};
}

scalar_bits!(u8 as u8, u16 as u16, u32 as u32, u64 as u64);
scalar_bits!(i32 as u32, i64 as u64, f32 as u32, f64 as u64);
