//! The factor of a pre-multiplied sum.

use super::{Number, Region, expect_len};
use crate::{Buffer, Result, View};

/// What one rank's input is multiplied by in a [pre-multiplied
/// sum](crate::Communicator::all_reduce_premultiplied).
///
/// It converts from a value, and from a view or a buffer of one element. That is read when the call
/// runs, so each replay of a graph can have another.
#[derive(Clone, Copy, Debug)]
pub enum Factor<'a, T> {
    /// On the host.
    Value(T),
    /// On the device.
    Device(View<'a, T>),
}

#[derive(Clone, Copy)]
pub(crate) enum UntypedFactor<'a> {
    /// In the low bytes.
    Bits(u64),
    Device(Region<'a>),
}

impl<'a, T: Number> Factor<'a, T> {
    pub(crate) fn untyped(self) -> Result<UntypedFactor<'a>> {
        match self {
            Self::Value(value) => Ok(UntypedFactor::Bits(bits_of(value))),
            Self::Device(view) => {
                expect_len("factor", view.len(), 1).map(|()| UntypedFactor::Device(view.region))
            }
        }
    }
}

impl<'a> UntypedFactor<'a> {
    pub fn region(self) -> Option<Region<'a>> {
        if let Self::Device(region) = self { Some(region) } else { None }
    }
}

pub(crate) fn bits_of<T: Number>(value: T) -> u64 {
    bytemuck::bytes_of(&value).iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

impl<T: Number> From<T> for Factor<'_, T> {
    fn from(value: T) -> Self {
        Self::Value(value)
    }
}

impl<'a, T: Number> From<View<'a, T>> for Factor<'a, T> {
    fn from(view: View<'a, T>) -> Self {
        Self::Device(view)
    }
}

impl<'a, T: Number> From<&'a Buffer<T>> for Factor<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::Device(buffer.into())
    }
}
