//! The exchange of codes that cannot be added: encode, all-gather, and decode into the average.

use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::sources::Sources;

use super::Compression;
use super::exchange::Bucket;
use crate::collective::{AllGather, Call};
use crate::train::list::{Tensor, TensorList};
use crate::train::one_bit::OneBitEach;
use crate::train::{BucketPlan, Selector};
use crate::{Buffer, Communicator, Op, Result, Steps, View, ViewMut};

pub(super) struct Gather {
    codec: Codec,
    /// Every rank's message for one bucket. The buckets take turns.
    messages: Buffer<u32>,
    /// What encoding gives that is not sent.
    spare: Buffer<u32>,
    steps: Steps,
}

enum Codec {
    /// The first two have a plan over each packed bucket.
    Int8(Vec<BucketPlan<f32>>),
    OneBit(Vec<BucketPlan<f32>>, Box<OneBitEach>),
    TopK(Box<Selector>, f64),
}

/// A message's words: codes or indices, and then the `f32` that go with them.
#[derive(Clone, Copy)]
struct Message {
    codes: usize,
    floats: usize,
}

impl Gather {
    /// `packed` holds the list's bucket in `f32`. `compression` is one of those that gather.
    pub fn new(
        comm: &Communicator,
        list: &TensorList,
        buckets: &[Bucket],
        packed: &Buffer<u8>,
        compression: Compression,
    ) -> Result<Self> {
        let queue = comm.queue();
        let max_len = buckets.iter().map(|bucket| bucket.place.len()).max().unwrap_or(0);
        let plan = |Bucket { tensors, place }: &Bucket| {
            let packed_tensor = |&Tensor { offset, len, number, .. }: &Tensor| Tensor {
                address: packed.address() + 4 * offset as u64,
                len,
                offset: offset - place.start,
                dtype: FloatType::F32,
                number: number - tensors.start,
                _owner: View::from(packed).region.keep_alive(),
            };
            BucketPlan::of(
                queue,
                list.tensors[tensors.clone()].iter().map(packed_tensor).collect(),
                place.len(),
            )
        };
        let plans = || buckets.iter().map(plan).collect::<Result<Vec<_>>>();
        let codec = match compression {
            Compression::Int8 => Codec::Int8(plans()?),
            Compression::TopK(share) => {
                Codec::TopK(Box::new(Selector::new(queue, max_len)?), share)
            }
            _ => {
                let plans = plans()?;
                let codec = Box::new(OneBitEach::new(queue, &plans)?);
                Codec::OneBit(plans, codec)
            }
        };
        let stride = buckets.iter().map(|bucket| codec.message(bucket).stride()).max().unwrap_or(0);
        Ok(Self {
            codec,
            messages: queue.zeros(stride * comm.world_size())?,
            spare: queue.zeros(2)?,
            steps: Steps::new(queue)?,
        })
    }

    pub fn message_bytes(&self, bucket: &Bucket) -> usize {
        4 * self.codec.message(bucket).stride()
    }

    /// `values` is the packed `bucket`, which has this `number` and is not empty.
    pub fn average(
        &mut self,
        comm: &Communicator,
        submit: impl FnOnce(Call<'_>) -> Result<()>,
        (number, bucket): (usize, &Bucket),
        mut values: ViewMut<'_, f32>,
        residual: Option<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let (message, len, world) = (self.codec.message(bucket), values.len(), comm.world_size());
        if let (Some(residual), Codec::Int8(_) | Codec::TopK(..)) = (&residual, &self.codec) {
            self.steps.combine(&mut values, 0, residual, Op::Sum)?;
        }
        let (codes, floats) =
            message.split(self.messages.slice_mut(comm.rank() * message.stride()..)?)?;
        let spare = ViewMut::from(&mut self.spare);
        match &mut self.codec {
            Codec::Int8(plans) => {
                plans[number].encode_int8(codes.cast().slice(..len)?, floats, residual)
            }
            // SAFETY: it was made for these plans.
            Codec::OneBit(plans, codec) => unsafe {
                codec.encode(&plans[number], (codes, floats), residual)
            },
            Codec::TopK(selector, _) => {
                selector.select_into(values.0, 0.0, (floats.0, codes.0), spare, residual)
            }
        }?;

        let all = self.messages.slice(..world * message.stride())?;
        let own = all.slice(comm.rank() * message.stride()..)?.slice(..message.stride())?;
        submit(Call::typed(&AllGather, own, all))?;

        let (codes, floats) = message.split((&mut self.messages).into())?;
        let sources = Sources { stride_bytes: 4 * message.stride() as u64, count: world as u32 };
        // SAFETY: the all-gather has shown that the buffer holds a message for each rank.
        unsafe {
            match &mut self.codec {
                Codec::Int8(plans) => {
                    plans[number].decode_int8(codes.0.cast().slice(..len)?, floats.0, sources)
                }
                Codec::OneBit(plans, codec) => {
                    codec.average(&plans[number], (codes.0, floats.0), sources)
                }
                Codec::TopK(selector, _) => {
                    selector.average((floats.0, codes.0), None, values, sources)
                }
            }
        }
    }
}

impl Codec {
    fn message(&self, bucket: &Bucket) -> Message {
        let len = bucket.place.len();
        match self {
            Self::Int8(_) => Message { codes: len.div_ceil(4), floats: bucket.tensors.len() },
            Self::OneBit(..) => {
                Message { codes: len.div_ceil(32), floats: 2 * bucket.tensors.len() }
            }
            Self::TopK(_, share) => {
                let kept = ((share * len as f64).ceil() as usize).min(len);
                Message { codes: kept, floats: kept }
            }
        }
    }
}

impl Message {
    /// Its size in whole packs, which is how far apart the ranks' messages lie.
    fn stride(self) -> usize {
        (self.codes + self.floats).next_multiple_of(4)
    }

    /// The two parts of the message that `words` starts with.
    fn split(self, words: ViewMut<'_, u32>) -> Result<(ViewMut<'_, u32>, ViewMut<'_, f32>)> {
        let (codes, rest) = words.split_at(self.codes)?;
        Ok((codes, rest.slice(..self.floats)?.cast()))
    }
}
