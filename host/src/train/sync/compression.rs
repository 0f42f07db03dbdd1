//! The forms in which gradients travel.

use std::fmt;

use crate::{Codec, Error, Result, Wire};

/// How a [`GradientSync`](super::GradientSync) sends its buckets. It prints as a short name.
///
/// The first three are all-reduces. The codes of the others cannot be added, so every rank gathers
/// and decodes all of them: their traffic grows with the number of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Compression {
    /// In the gradients' own type.
    #[default]
    None,
    /// Rounded to a 16-bit type, as is their average.
    Narrow(Wire),
    /// In a tile codec, as is their average.
    Tiles(Codec),
    /// [`Int8::Symmetric`](crate::train::Int8::Symmetric) for each tensor.
    Int8,
    /// [One bit](crate::train::Quantizer::encode_one_bit) for each value, with two levels for each
    /// tensor.
    OneBit,
    /// This share of each bucket, above 0 and up to 1 and rounded up to whole values: those of
    /// largest magnitude, with their indices.
    TopK(f64),
}

impl Compression {
    /// Whether to keep a residual, given what the caller asked for.
    pub(super) fn check(self, error_feedback: Option<bool>) -> Result<bool> {
        if let Self::TopK(share) = self
            && !(share > 0.0 && share <= 1.0)
        {
            return Err(Error::invalid("the share of top-k", share, "above 0, and 1 at most"));
        }
        let only = match self {
            Self::None | Self::Tiles(Codec::Raw) => Some(false),
            Self::OneBit | Self::TopK(_) => Some(true),
            Self::Narrow(_) | Self::Tiles(_) | Self::Int8 => None,
        };
        match (only, error_feedback) {
            (Some(only), Some(asked)) if only != asked => Err(Error::invalid(
                "error_feedback",
                asked,
                format!("{only} with the compression {self}"),
            )),
            _ => Ok(only.or(error_feedback).unwrap_or(false)),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.pad("none"),
            Self::Narrow(wire) => wire.fmt(f),
            Self::Tiles(codec) => codec.fmt(f),
            Self::Int8 => f.pad("int8"),
            Self::OneBit => f.pad("1-bit"),
            Self::TopK(share) => f.pad(&format!("top-k {share}")),
        }
    }
}
