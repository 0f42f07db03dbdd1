//! Encoding and decoding on a device.

use std::fmt;

use rankfold_kernels::codec::Format;
use rankfold_kernels::local::codec;
use rankfold_kernels::{Global, warp};

use crate::runtime::{Region, expect_len};
use crate::{Codec, Element, Error, Function, Queue, Result, Shape, Steps, View, ViewMut};

const BLOCK: u32 = 256;

/// A kernel numbers its warps in 32 bits.
const MAX_LEN: u64 = 1 << 40;

/// The kernels of the [codecs](Codec), loaded for one queue.
///
/// Any length up to 2^40 works, at any address. Buffers that start on 16 bytes are fastest.
///
/// ```
/// use rankfold::{Codec, Coder, Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let coder = Coder::new(&queue)?;
/// let mut values = queue.upload(&[8.0f32, -4.0, 2.9])?;
/// let mut encoded = queue.zeros(Codec::Q4.encoded_bytes::<f32>(values.len()))?;
/// coder.encode(Codec::Q4, &values, &mut encoded)?;
/// coder.decode(Codec::Q4, &encoded, &mut values)?;
/// assert_eq!(values.to_vec()?, [8.0, -4.0, 3.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Coder {
    queue: Queue,
    encode: Function<codec::Args>,
    decode: Function<codec::Args>,
    /// For `Raw`, which is a copy.
    steps: Steps,
}

#[derive(Clone, Copy)]
enum Direction {
    Encode,
    Decode,
}

impl Coder {
    /// Loads the kernels. That can wait for every kernel on the GPU, so do it before any collective
    /// is pending.
    pub fn new(queue: &Queue) -> Result<Self> {
        let device = queue.device();
        Ok(Self {
            queue: queue.clone(),
            encode: device.load_embedded::<codec::Encode>()?,
            decode: device.load_embedded::<codec::Decode>()?,
            steps: Steps::new(queue)?,
        })
    }

    /// Encodes `values` into `encoded`, which has exactly [their size](Codec::encoded_bytes).
    pub fn encode<'v, 'e, T: Element>(
        &self,
        codec: Codec,
        values: impl Into<View<'v, T>>,
        encoded: impl Into<ViewMut<'e, u8>>,
    ) -> Result<()> {
        self.run(Direction::Encode, codec, values.into(), encoded.into().0.region)
    }

    /// Decodes `encoded` into `values`, which has the length that was encoded.
    pub fn decode<'e, 'v, T: Element>(
        &self,
        codec: Codec,
        encoded: impl Into<View<'e, u8>>,
        values: impl Into<ViewMut<'v, T>>,
    ) -> Result<()> {
        self.run(Direction::Decode, codec, values.into().0, encoded.into().region)
    }

    fn run<T: Element>(
        &self,
        direction: Direction,
        codec: Codec,
        values: View<'_, T>,
        encoded: Region<'_>,
    ) -> Result<()> {
        let (len, values) = (values.len(), values.region);
        self.queue.expect_same("values", values.queue)?;
        self.queue.expect_same("encoded", encoded.queue)?;
        if len as u64 > MAX_LEN {
            return Err(Error::invalid("values", format!("{len} long"), "2^40 long at most"));
        }
        expect_len("encoded", encoded.bytes, codec.encoded_bytes::<T>(len))?;
        if values.overlaps(encoded) {
            return Err(Error::Overlap { first: "values", second: "encoded" });
        }
        if len == 0 {
            return Ok(());
        }
        let uses = || [values.keep_alive(), encoded.keep_alive()].into_iter().flatten();
        let (function, from, to) = match direction {
            Direction::Encode => (&self.encode, values, encoded),
            Direction::Decode => (&self.decode, encoded, values),
        };
        let Some(width) = codec.width() else { return self.steps.enqueue_copy(from, to) };
        let tiles = len.div_ceil(Codec::TILE_LEN) as u32;
        let shape = Shape::new((tiles * codec::WARPS_PER_TILE).div_ceil(BLOCK / warp::SIZE), BLOCK);
        let args = codec::Args {
            values: values.span(),
            encoded: Global::new(encoded.address),
            tiles,
            format: Format { width, dtype: T::DTYPE },
        };
        // SAFETY: the regions are live, disjoint and of the right sizes.
        unsafe { self.queue.enqueue(function, shape, &args, uses) }
    }
}

impl fmt::Debug for Coder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coder").field("queue", &self.queue).finish_non_exhaustive()
    }
}
