//! The table of element types. Every layer takes its sizes, tags and trait impls from here.

use std::any::{TypeId, type_name};
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use rankfold_kernels::float::FloatType;

use crate::{Error, Result};

/// `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Pod + Send + Sync + sealed::Float {}

pub(crate) mod sealed {
    /// The tag has the type's size, on which the bounds of every call rest.
    #[cfg_attr(not(feature = "cudarc"), expect(dead_code, reason = "only `NcclType` asks for it"))]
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
    ($($name:ident: $rust:ty, nccl $code:literal $(, reduced as $float:ident)?;)*) => {
        /// The type of a tensor's elements. It prints as its name in Rust.
        ///
        /// Reductions take `F16`, `Bf16` and `F32`. The collectives that only copy take all.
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

data_types! {
    I8: i8, nccl 0;
    U8: u8, nccl 1;
    I32: i32, nccl 2;
    U32: u32, nccl 3;
    I64: i64, nccl 4;
    U64: u64, nccl 5;
    F16: f16, nccl 6, reduced as F16;
    Bf16: bf16, nccl 9, reduced as Bf16;
    F32: f32, nccl 7, reduced as F32;
    F64: f64, nccl 8;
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

    /// The type as a reduction's kernel knows it, if it can be reduced.
    #[inline]
    pub fn float(self) -> Result<FloatType> {
        let float = if let Self::Listed(listed) = self { listed.float() } else { None };
        float.ok_or_else(|| Error::invalid("data type", self, "f32, f16 or bf16 in a reduction"))
    }

    fn bytes(self) -> usize {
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
