//! The 8-bit and one-bit codecs of a whole tensor.

use rankfold_kernels::Global;
use rankfold_kernels::local::train::int8;
use rankfold_kernels::local::train::one_bit::PARTIALS_PER_RUN;
use rankfold_kernels::local::train::reduce::{Form, Range};
use rankfold_kernels::local::train::sources::Sources;
use rankfold_kernels::local::train::tiles::{BLOCK, Tiles};

use super::call::{Access, Call, MAX_LEN, check_max_len};
use super::debug_with_queue;
use super::one_bit::OneBitKernels;
use super::stages::{Job, Stages, max_runs};
use crate::{Buffer, Device, Element, Function, Queue, Result, Shape, View, ViewMut};

/// With more blocks on each multiprocessor, decoding is 1% slower in `rankfold bench` on an H100.
const DECODE_BLOCKS: u32 = 7;

/// A codec with an `i8` for each value, and one step `s` for the whole tensor. A value comes back
/// within about `s / 2`.
///
/// One value that is NaN, or 2^126 or more in magnitude, makes the whole tensor decode to NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Int8 {
    /// 255 steps from the lowest value to the highest. Its two parameters are `s` and the lowest.
    Affine,
    /// 127 steps to either side of 0. Its one parameter is the largest magnitude.
    Symmetric,
}

/// The 8-bit and one-bit codecs, for tensors up to a given length on one queue.
///
/// ```
/// use rankfold::train::{Int8, Quantizer};
/// use rankfold::{Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let mut quantizer = Quantizer::new(&queue, 3)?;
/// let mut values = queue.upload(&[0.0f32, 100.2, 255.0])?;
/// let (mut codes, mut parameters) = (queue.zeros(3)?, queue.zeros(Int8::Affine.parameter_len())?);
/// quantizer.encode_int8(Int8::Affine, &values, &mut codes, &mut parameters)?;
/// quantizer.decode_int8(Int8::Affine, &codes, &parameters, &mut values)?;
/// assert_eq!(values.to_vec()?, [0.0, 100.0, 255.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Quantizer {
    pub(super) queue: Queue,
    pub(super) max_len: usize,
    pub(super) partials: Buffer<u64>,
    pub(super) one_bit: OneBitKernels,
    int8: Int8Kernels,
}

pub(super) struct Int8Kernels {
    range: Stages,
    encode: Function<int8::Args>,
    decode: Function<int8::Args>,
    /// Shared memory that only keeps a multiprocessor to [`DECODE_BLOCKS`].
    decode_padding: u32,
}

impl Quantizer {
    /// Its scratch is 24 bytes for each 2048 elements, and 192 KiB at most.
    pub fn new(queue: &Queue, max_len: usize) -> Result<Self> {
        check_max_len(max_len, MAX_LEN)?;
        Ok(Self {
            queue: queue.clone(),
            max_len,
            partials: queue.zeros(PARTIALS_PER_RUN * max_runs(max_len))?,
            one_bit: OneBitKernels::load(queue.device())?,
            int8: Int8Kernels::load(queue.device())?,
        })
    }

    /// Encodes `values` into as many `codes`, and the codec's [`parameters`](Int8::parameter_len).
    pub fn encode_int8<'v, 'c, 'p, T: Element>(
        &mut self,
        codec: Int8,
        values: impl Into<View<'v, T>>,
        codes: impl Into<ViewMut<'c, i8>>,
        parameters: impl Into<ViewMut<'p, f32>>,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values.into(), self.max_len, Access::Read)?;
        let args =
            codec.args(&mut call, tiles, codes.into().0, parameters.into().0, Access::Write)?;
        let form = if codec == Int8::Affine { Form::AFFINE } else { Form::SYMMETRIC };
        let job = Job::new(tiles, call.scratch(&self.partials), args.parameters, form);
        // SAFETY: the call holds all of it, and the scratch serves any length that it let pass.
        unsafe { self.int8.encode(&call, job, args) }
    }

    /// Decodes `codes` into as many `values`.
    pub fn decode_int8<'c, 'p, 'v, T: Element>(
        &self,
        codec: Int8,
        codes: impl Into<View<'c, i8>>,
        parameters: impl Into<View<'p, f32>>,
        values: impl Into<ViewMut<'v, T>>,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values.into().0, self.max_len, Access::Write)?;
        let args = codec.args(&mut call, tiles, codes.into(), parameters.into(), Access::Read)?;
        // SAFETY: the call holds all of it.
        unsafe { self.int8.decode(&call, args) }
    }
}

debug_with_queue!(Quantizer, queue);

impl Int8 {
    /// The number of its `f32` parameters.
    pub const fn parameter_len(self) -> usize {
        match self {
            Self::Affine => 2,
            Self::Symmetric => 1,
        }
    }

    fn args<'a>(
        self,
        call: &mut Call<'a>,
        tiles: Tiles,
        codes: View<'a, i8>,
        parameters: View<'a, f32>,
        access: Access,
    ) -> Result<int8::Args> {
        Ok(int8::Args {
            tiles,
            owners: Global::new(0),
            codes: call.sized("codes", codes, tiles.len as usize, access)?,
            parameters: call.sized("parameters", parameters, self.parameter_len(), access)?,
            residual: Global::new(0),
            sources: Sources::ONE,
            is_affine: (self == Self::Affine).into(),
        })
    }
}

/// The methods need a call on the device that holds all memory, in the sizes that the kernels need.
impl Int8Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self {
            range: Stages::load::<Range>(device)?,
            encode: device.load_embedded::<int8::Encode>()?,
            decode: device.load_embedded::<int8::Decode>()?,
            decode_padding: (device.info().resources.shared_bytes / (DECODE_BLOCKS + 1))
                .min(Shape::MAX_SHARED_BYTES),
        })
    }

    /// `job` finds the parameters.
    pub unsafe fn encode(&self, call: &Call<'_>, job: Job, args: int8::Args) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            self.range.run(call, job)?;
            call.launch(&self.encode, Shape::new(args.tiles.count, BLOCK), &args)
        }
    }

    pub unsafe fn decode(&self, call: &Call<'_>, args: int8::Args) -> Result<()> {
        let shape = Shape::new(args.tiles.count, BLOCK).shared_bytes(self.decode_padding);
        // SAFETY: the caller vouches for the memory.
        unsafe { call.launch(&self.decode, shape, &args) }
    }
}
