//! The table of element types. Every layer takes its sizes, tags and trait impls from here.

use std::any::{TypeId, type_name};
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::number::NumberType;

use super::{F8E4M3, F8E5M2};
use crate::{Error, Result};

/// A type that can be reduced: one of the [`DataType`]s.
pub trait Number: Pod + Send + Sync + sealed::Tagged {}

/// `f32`, [`f16`](struct@f16) or [`bf16`], which the norm, the codecs and training take.
pub trait Element: Number + sealed::Float {}

pub(crate) mod sealed {
    /// The tag has the type's size, on which the bounds of every call rest.
    pub trait Tagged {
        #[doc(hidden)]
        const DATA_TYPE: super::DataType;
    }

    pub trait Float {
        #[doc(hidden)]
        const DTYPE: super::FloatType;
    }
}

macro_rules! data_types {
    ($($name:ident: $rust:ty, nccl $code:literal, $number:ident $(, also as $float:ident)?;)*) => {
        /// The type of a tensor's elements. It prints as its name in lower case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($rust), "`.")] $name,)*
        }

        impl DataType {
            pub(crate) const fn bytes(self) -> usize {
                match self { $(Self::$name => size_of::<$rust>(),)* }
            }

            /// Its `ncclDataType_t`.
            pub(crate) const fn nccl_code(self) -> i32 {
                match self { $(Self::$name => $code,)* }
            }

            /// The one with that `ncclDataType_t`.
            #[doc(hidden)]
            pub const fn from_nccl_code(code: i32) -> Option<Self> {
                match code { $($code => Some(Self::$name),)* _ => None }
            }

            pub(crate) const fn number(self) -> NumberType {
                match self { $(Self::$name => NumberType::$number,)* }
            }

            const fn float(self) -> Option<FloatType> {
                match self { $(Self::$name => [$(Some(FloatType::$float),)? None][0],)* }
            }

            #[inline]
            fn of<T: 'static>() -> Option<Self> {
                $(if TypeId::of::<T>() == TypeId::of::<$rust>() { return Some(Self::$name); })*
                None
            }
        }

        impl From<FloatType> for DataType {
            fn from(float: FloatType) -> Self {
                match float { $($(FloatType::$float => Self::$name,)?)* }
            }
        }

        $(
            impl Number for $rust {}

            impl sealed::Tagged for $rust {
                const DATA_TYPE: DataType = DataType::$name;
            }

            $(
                impl Element for $rust {}

                impl sealed::Float for $rust {
                    const DTYPE: FloatType = FloatType::$float;
                }
            )?
        )*
    };
}

// The three with a `FloatType` have the fast kernels.
data_types! {
    I8: i8, nccl 0, I8;
    U8: u8, nccl 1, U8;
    I32: i32, nccl 2, I32;
    U32: u32, nccl 3, U32;
    I64: i64, nccl 4, I64;
    U64: u64, nccl 5, U64;
    F16: f16, nccl 6, F16, also as F16;
    Bf16: bf16, nccl 9, BF16, also as Bf16;
    F32: f32, nccl 7, F32, also as F32;
    F64: f64, nccl 8, F64;
    F8E4M3: F8E4M3, nccl 10, E4M3;
    F8E5M2: F8E5M2, nccl 11, E5M2;
}

/// As in `cudarc::nccl`.
impl sealed::Tagged for char {
    const DATA_TYPE: DataType = DataType::U32;
}

/// The type of a call's elements: a row of the table, or any other type that is only copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ElementType {
    Listed(DataType),
    Other { bytes: usize, name: &'static str },
}

impl ElementType {
    #[inline]
    pub fn of<T: Pod>() -> Self {
        let other = Self::Other { bytes: size_of::<T>(), name: type_name::<T>() };
        DataType::of::<T>().map_or(other, Self::Listed)
    }

    /// The same in every process. Its low bits tell it from other types.
    #[inline]
    pub fn code(self) -> u32 {
        match self {
            Self::Listed(listed) => (listed as u32) << 1,
            Self::Other { bytes, name } => {
                // Two programs may have the same type in modules of different names.
                let mut hasher = crc32fast::Hasher::new();
                for path in name.split_inclusive(['<', '[', '(', ' ']) {
                    hasher.update(path.rsplit(':').next().unwrap_or(path).as_bytes());
                }
                (hasher.finalize() ^ bytes as u32) << 1 | 1
            }
        }
    }

    /// The number of elements in `bytes`.
    #[inline]
    pub fn len_of(self, bytes: usize) -> usize {
        bytes.checked_div(self.bytes()).unwrap_or(0)
    }

    /// The type as the fast kernels know it, if they do.
    #[inline]
    pub fn as_float(self) -> Option<FloatType> {
        if let Self::Listed(listed) = self { listed.float() } else { None }
    }

    /// The same, where only those will do.
    #[inline]
    pub fn float(self) -> Result<FloatType> {
        self.as_float()
            .ok_or_else(|| Error::invalid("data type", self, "f32, f16 or bf16 in this call"))
    }

    /// Its row in the table, which a reduction needs.
    pub fn listed(self) -> Result<DataType> {
        match self {
            Self::Listed(listed) => Ok(listed),
            Self::Other { .. } => Err(Error::invalid("data type", self, "a number in a reduction")),
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Listed(listed) => listed.bytes(),
            Self::Other { bytes, .. } => bytes,
        }
    }
}

impl From<DataType> for ElementType {
    fn from(listed: DataType) -> Self {
        Self::Listed(listed)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listed(listed) => listed.fmt(f),
            Self::Other { name, .. } => f.write_str(name),
        }
    }
}
