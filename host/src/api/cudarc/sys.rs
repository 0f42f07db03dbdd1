//! The one name of `cudarc::nccl::sys` that its safe API shows.

macro_rules! data_types {
    ($($name:ident)*) => {
        /// NCCL's code for an element type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u32)]
        #[expect(non_camel_case_types, missing_docs, reason = "NCCL's own names")]
        pub enum ncclDataType_t {
            $($name,)*
        }

        impl ncclDataType_t {
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

data_types! {
    ncclInt8 ncclUint8 ncclInt32 ncclUint32 ncclInt64 ncclUint64
    ncclFloat16 ncclFloat32 ncclFloat64 ncclBfloat16 ncclFloat8e4m3 ncclFloat8e5m2
}
