//! The codecs, their sizes, and their form on the CPU.

use std::fmt;

use rankfold_kernels::Pack;
use rankfold_kernels::codec::{Format, TILE_LEN, Width};
use rankfold_kernels::float::{FloatType, Values};

use crate::runtime::expect_len;
use crate::{Element, Result};

/// A way to store or send values, in tiles of 2048. It prints as its name in lower case.
///
/// In the lossy ones, 32 values share a 16-bit scale `d`, about their largest magnitude over half
/// the number of codes. A value comes back within `|d|`, and nearly always within half of that.
/// Zero stays zero but loses its sign. A NaN or an infinity turns the 32 into NaN.
///
/// The methods here run on the CPU, and a [`Coder`](crate::Coder) gives the same bytes on a device.
///
/// ```
/// use rankfold::Codec;
///
/// let encoded = Codec::Q4.encode(&[8.0f32, -4.0, 2.9]);
/// assert_eq!(encoded.len(), Codec::Q4.encoded_bytes::<f32>(3));
/// assert_eq!(Codec::Q4.decode::<f32>(&encoded, 3)?, [8.0, -4.0, 3.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// The values themselves.
    Raw,
    /// 8.5 bits a value.
    Q8,
    /// 6.5 bits a value.
    Q6,
    /// 4.5 bits a value.
    Q4,
    /// 3.5 bits a value.
    Q3,
}

impl Codec {
    /// The version of the layout. An encoded buffer has no header, so store this, the codec, the
    /// element type and the length beside it.
    pub const FORMAT_VERSION: u32 = 1;

    /// The values in a tile. The last tile is padded with zeros.
    pub const TILE_LEN: usize = TILE_LEN as usize;

    /// The size of `len` encoded values, or `usize::MAX` if it is larger than that.
    pub fn encoded_bytes<T: Element>(self, len: usize) -> usize {
        let raw = Self::TILE_LEN * size_of::<T>();
        let tile = self.width().map_or(raw, |width| width.tile_bytes() as usize);
        len.div_ceil(Self::TILE_LEN).saturating_mul(tile)
    }

    /// Encodes `values`.
    pub fn encode<T: Element>(self, values: &[T]) -> Vec<u8> {
        let mut encoded = vec![0; self.encoded_bytes::<T>(values.len())];
        let Some(width) = self.width() else {
            encoded[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
            return encoded;
        };
        let tiles = encoded.chunks_mut(width.tile_bytes() as usize);
        for (values, tile) in values.chunks(Self::TILE_LEN).zip(tiles) {
            let mut vec8s = [[0.0; 8]; _];
            for (vec8, values) in vec8s.iter_mut().zip(values.chunks(8)) {
                *vec8 = widen(values);
            }
            Format { width, dtype: T::DTYPE }.encode_tile(&vec8s, tile);
        }
        encoded
    }

    /// Decodes `len` values from exactly [their size](Self::encoded_bytes). Any bytes are valid.
    pub fn decode<T: Element>(self, encoded: &[u8], len: usize) -> Result<Vec<T>> {
        expect_len("encoded", encoded.len(), self.encoded_bytes::<T>(len))?;
        let mut values = vec![T::zeroed(); len];
        let Some(width) = self.width() else {
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(&encoded[..len * size_of::<T>()]);
            return Ok(values);
        };
        let tiles = encoded.chunks(width.tile_bytes() as usize);
        for (values, tile) in values.chunks_mut(Self::TILE_LEN).zip(tiles) {
            let vec8s = Format { width, dtype: T::DTYPE }.decode_tile(&mut tile.to_vec());
            values.chunks_mut(8).zip(vec8s).for_each(|(values, vec8)| narrow(vec8, values));
        }
        Ok(values)
    }

    /// Absent for `Raw`.
    pub(crate) fn width(self) -> Option<Width> {
        match self {
            Self::Raw => None,
            Self::Q8 => Some(Width::Q8),
            Self::Q6 => Some(Width::Q6),
            Self::Q4 => Some(Width::Q4),
            Self::Q3 => Some(Width::Q3),
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Up to eight values, padded with zeros.
fn widen<T: Element>(values: &[T]) -> Values {
    let mut words = [[0u32; 4]; 2];
    bytemuck::bytes_of_mut(&mut words)[..size_of_val(values)]
        .copy_from_slice(bytemuck::cast_slice(values));
    match T::DTYPE {
        FloatType::F32 => FloatType::join(words.map(Pack)),
        half => half.widen(Pack(words[0])),
    }
}

/// Rounds as many of a vec8's values as `values` has room for.
fn narrow<T: Element>(vec8: Values, values: &mut [T]) {
    let words = [T::DTYPE.narrow(vec8).0, FloatType::halve(vec8)[1].0];
    values.copy_from_slice(&bytemuck::cast_slice(&words)[..values.len()]);
}
