//! Averaging one packed bucket over the ranks, on the communicator's queue.

use std::ops::Range;

use rankfold_kernels::codec::{Format, TILE_VEC8S, Width};
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::feedback;
use rankfold_kernels::local::train::tiles::Flat;

use super::Compression;
use super::commit::Commit;
use super::gather::Gather;
use crate::collective::{self, AllReduce};
use crate::runtime::{DataType, Region};
use crate::train::call::{Access, Call, Place, tile_count};
use crate::train::list::TensorList;
use crate::{Buffer, Codec, Communicator, Function, Op, Reduction, Result, Shape, View, ViewMut};

pub(super) struct Bucket {
    pub tensors: Range<usize>,
    /// Its elements in the packed buffer, and in the residual.
    pub place: Range<usize>,
}

/// All of its memory belongs to the communicator's queue.
pub(super) struct Exchange {
    /// In the order in which they are sent.
    pub buckets: Vec<Bucket>,
    pub packed: Buffer<u8>,
    pub residual: Option<Residual>,
    /// A digest of the tensors, the buckets and the settings, which every call compares.
    context: u32,
    max_blocks: u32,
    commit: Commit,
    /// Of `packed`.
    dtype: FloatType,
    method: Method,
}

/// A step works on a copy, so that a bucket that fails undoes those before it too.
pub(super) struct Residual {
    pub current: Buffer<f32>,
    next: Buffer<f32>,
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
        max_blocks: u32,
    ) -> Result<Self> {
        let queue = comm.queue();
        let own = if has_residual { FloatType::F32 } else { list.dtype };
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
        let zeros = || queue.zeros(list.bucket_len);
        let residual = || -> Result<_> { Ok(Residual { current: zeros()?, next: zeros()? }) };
        let residual = has_residual.then(residual).transpose()?;
        let firsts: Vec<_> = buckets.iter().map(|bucket| bucket.tensors.start).collect();
        let layout = (
            list.dtype,
            Vec::from_iter(list.lens()),
            firsts,
            compression,
            has_residual,
            max_blocks,
        );
        let context = crc32fast::hash(format!("{layout:?}").as_bytes());
        let commit = Commit::new(queue)?;
        Ok(Self { buckets, packed, residual, context, max_blocks, commit, dtype, method })
    }

    pub fn flat(&self) -> Flat {
        Flat { start: self.packed.address(), dtype: self.dtype }
    }

    pub fn clear_residual(&mut self) -> Result<()> {
        let Some(residual) = &self.residual else { return Ok(()) };
        residual.current.queue().synchronize()?;
        residual.current.allocation.fill(0)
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
    pub fn average(&mut self, comm: &mut Communicator, number: usize) -> Result<()> {
        let (bucket, size) = (&self.buckets[number], self.dtype.bytes());
        let Range { start, end } = bucket.place;
        // With its number, a bucket does not pass for another of the same length.
        let context = self.context.wrapping_add(number as u32);
        if start == end {
            return compare_only(comm, context);
        }
        let values = self.packed.slice_mut(start * size..end * size)?;
        let mut residual = None;
        if let Some(Residual { current, next }) = &mut self.residual {
            let (from, to) =
                (current.slice(start..end)?, residual.insert(next.slice_mut(start..end)?));
            self.commit.copy(from.region, to.0.region)?;
        }
        match &mut self.method {
            Method::Gather(gather) => gather.average(
                comm,
                (number, context, self.max_blocks),
                bucket,
                values.cast(),
                residual,
            ),
            Method::Reduce { reduction, format, feedback } => {
                if let Some((residual, format)) = residual.zip(*format) {
                    feed_back(feedback, values.0.cast(), residual, format)?;
                }
                let (values, data_type) = (values.0.region, DataType::from(self.dtype));
                let kind = AllReduce(*reduction);
                let call = collective::Call::new(&kind, values, values, data_type);
                comm.submit(&collective::Call { context, max_blocks: self.max_blocks, ..call })
            }
        }
    }

    /// Ends a step whose buckets have all been sent. It takes on the new residual, or else poisons
    /// every bucket if a call has failed.
    pub fn commit(&mut self, comm: &Communicator) -> Result<()> {
        if self.buckets.is_empty() {
            return compare_only(comm, self.context);
        }
        let nothing = Region::empty(comm.queue());
        let copy =
            self.residual.as_ref().map_or((nothing, nothing), |Residual { current, next }| {
                (View::from(next).region, View::from(current).region)
            });
        self.commit.copy_or_poison(copy, View::from(&self.packed).region)
    }
}

/// Stands in for the exchange of no gradients, which a peer may have.
fn compare_only(comm: &Communicator, context: u32) -> Result<()> {
    let (nothing, kind) = (Region::empty(comm.queue()), AllReduce(Op::Average.into()));
    comm.submit(&collective::Call {
        context,
        ..collective::Call::new(&kind, nothing, nothing, DataType::F32)
    })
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
