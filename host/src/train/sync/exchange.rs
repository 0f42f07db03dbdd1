//! Averaging one packed bucket over the ranks, on the communicator's queue.

use std::ops::Range;

use rankfold_kernels::codec::{Format, TILE_VEC8S, Width};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::feedback;

use super::Compression;
use super::gather::Gather;
use super::packer::{Packed, Packer, Residual};
use crate::collective::{self, AllReduce};
use crate::runtime::DataType;
use crate::train::call::{Access, Call, Place, tile_count};
use crate::train::list::TensorList;
use crate::{Buffer, Codec, Communicator, Function, Op, Reduction, Result, Shape, View, ViewMut};

pub(super) struct Bucket {
    pub tensors: Range<usize>,
    /// Its elements in the packed buffer, and in the residual.
    pub place: Range<usize>,
}

/// Its memory belongs to the communicator's queue, but for the residual that is kept.
pub(super) struct Exchange {
    /// In the order in which they are sent.
    pub buckets: Vec<Bucket>,
    packed: Buffer<u8>,
    pub residual: Option<Residual>,
    /// Of `packed`.
    dtype: FloatType,
    method: Method,
}

enum Method {
    Reduce { reduction: Reduction, format: Option<Format>, feedback: Function<feedback::Args> },
    Gather(Box<Gather>),
}

impl Exchange {
    pub fn new(
        comm: &Communicator,
        list: &TensorList,
        buckets: Vec<Bucket>,
        compression: Compression,
        has_residual: bool,
    ) -> Result<Self> {
        let queue = comm.queue();
        let own = if has_residual { FloatType::F32 } else { list.common_type() };
        let (dtype, reduction) = match compression {
            Compression::None | Compression::Tiles(Codec::Raw) => {
                (own, Some((Op::Average.into(), None)))
            }
            Compression::Narrow(wire) if !has_residual => {
                (wire.dtype(), Some((Op::Average.into(), None)))
            }
            Compression::Narrow(wire) => {
                let format = Format { width: Width::HALF, dtype: wire.dtype() };
                (own, Some((Op::Average.narrowed(wire), Some(format))))
            }
            Compression::Tiles(codec) => {
                let format = codec.width().map(|width| Format { width, dtype: own });
                (own, Some((Op::Average.encoded(codec), format)))
            }
            Compression::Int8 | Compression::OneBit | Compression::TopK(_) => {
                (FloatType::F32, None)
            }
        };
        let packed = queue.zeros(list.bucket_len * dtype.bytes())?;
        let method = match reduction {
            Some((reduction, format)) => {
                let feedback = queue.device().load_embedded::<feedback::Feedback>()?;
                Method::Reduce { reduction, format, feedback }
            }
            None => {
                Method::Gather(Box::new(Gather::new(comm, list, &buckets, &packed, compression)?))
            }
        };
        let len = list.bucket_len;
        let residual = || -> Result<_> {
            Ok(Residual { kept: list.queue.zeros(len)?, working: queue.zeros(len)? })
        };
        Ok(Self {
            buckets,
            packed,
            residual: has_residual.then(residual).transpose()?,
            dtype,
            method,
        })
    }

    /// It has a place for every tensor.
    pub fn packed(&self) -> Packed<'_> {
        Packed {
            buffer: &self.packed,
            dtype: self.dtype,
            start: 0,
            residual: self.residual.as_ref(),
        }
    }

    /// The size of a bucket as it travels.
    pub fn message_bytes(&self, number: usize) -> usize {
        let len = self.buckets[number].place.len();
        match &self.method {
            _ if len == 0 => 0,
            Method::Reduce { format: Some(format), .. } => {
                tile_count(len) as usize * format.width.tile_bytes() as usize
            }
            Method::Reduce { .. } => len * self.dtype.bytes(),
            Method::Gather(gather) => gather.message_bytes(&self.buckets[number]),
        }
    }

    /// Replaces a packed bucket by its average.
    pub fn average(&mut self, comm: &Communicator, packer: &Packer, number: usize) -> Result<()> {
        let (bucket, size) = (&self.buckets[number], self.dtype.bytes());
        let Range { start, end } = bucket.place;
        if start == end {
            return Ok(());
        }
        let values = self.packed.slice_mut(start * size..end * size)?;
        let residual = self
            .residual
            .as_mut()
            .map(|residual| residual.working.slice_mut(start..end))
            .transpose()?;
        let submit = |call: collective::Call<'_>| comm.submit(&packer.numbered(number, call));
        match &mut self.method {
            Method::Gather(gather) => {
                gather.average(comm, submit, (number, bucket), values.cast(), residual)
            }
            Method::Reduce { reduction, format, feedback } => {
                if let Some((residual, format)) = residual.zip(*format) {
                    feed_back(feedback, values.0.cast(), residual, format)?;
                }
                let (values, data_type) = (values.0.region, DataType::from(self.dtype));
                let kind = AllReduce(*reduction);
                submit(collective::Call::new(&kind, values, values, data_type))
            }
        }
    }
}

/// Both are equally long, and the kernel is on their device.
fn feed_back(
    kernel: &Function<feedback::Args>,
    values: View<'_, f32>,
    residual: ViewMut<'_, f32>,
    format: Format,
) -> Result<()> {
    let (shape, values, residual) =
        (Shape::new(tile_count(values.len()), TILE_VEC8S), values.region, residual.0.region);
    let mut call = Call::on(values.queue);
    call.add("values", Place::Buffer(values), Access::Write)?;
    call.add("residual", Place::Buffer(residual), Access::Write)?;
    let args = feedback::Args { values: values.span(), residual: residual.span(), format };
    // SAFETY: the call holds both.
    unsafe { call.launch(kernel, shape, &args) }
}
