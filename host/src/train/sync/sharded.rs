//! An optimizer of whose state each rank holds a shard.

use std::sync::Arc;

use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::exchange::Stage;
use rankfold_kernels::local::train::reduce::{Form, Squares};

use super::builder::connect;
use super::packer::{Packed, Packer};
use super::progress::Mark;
use super::shards::{Bucket, Shards};
use super::{Compression, GradientSyncBuilder};
use crate::collective::{self, AllGather, AllReduce, ReduceScatter};
use crate::runtime::{DataType, Region};
use crate::train::call::{Access, Call, Place};
use crate::train::elementwise::Way;
use crate::train::list::TensorList;
use crate::train::optimizer::{Optimizer, state_methods};
use crate::train::scalar::check_from_zero;
use crate::train::scaler::Unscaler;
use crate::train::stages::{Job, MAX_RUNS, Stages};
use crate::train::{BucketPlan, Gradients, OptimizerSettings, Scalar, debug_with_queue};
use crate::{Buffer, Codec, Communicator, Error, Op, Result, View};

/// An optimizer whose state is spread over the ranks, as in ZeRO. It takes the place of a
/// [`GradientSync`](super::GradientSync) and an optimizer, and without clipping gives their bits on one
/// machine.
///
/// The buckets are reduce-scattered during the backward pass, through one buffer of a bucket's size. Each
/// rank then steps on its shard, and all gather the weights. A step leaves the gradients with unspecified values.
///
/// ```
/// use rankfold::train::{AdamW, BucketPlan, GradientSync};
/// use rankfold::{Communicator, Device};
///
/// let mut comm = Communicator::for_devices(&[Device::auto()?])?.remove(0);
/// let queue = comm.queue().clone();
/// let (mut weights, mut grads) = (queue.upload(&[1.0f32, 1.0])?, queue.upload(&[3.0f32, -4.0])?);
/// let parameters = BucketPlan::new(&queue, [&mut weights])?;
/// let gradients = BucketPlan::new(&queue, [&mut grads])?;
/// let adamw = AdamW::builder().weight_decay(0.0);
/// let mut optimizer = GradientSync::builder().build_sharded(&comm, &parameters, &gradients, adamw)?;
///
/// optimizer.ready(&mut comm, 0)?; // as the backward pass completes each
/// optimizer.step(&mut comm, 0.5, 1.0)?;
/// assert_eq!(optimizer.norm().to_vec()?, [5.0]);
/// assert!((weights.to_vec()?[1] - 1.5).abs() < 1e-6);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct ShardedOptimizer {
    /// Its list has all pieces of the gradients, and `weights` those of the parameters.
    packer: Packer,
    weights: Arc<TensorList>,
    /// This rank's pieces, in which the averages of its shard end up.
    own_gradients: Arc<TensorList>,
    optimizer: Optimizer,
    buckets: Vec<Bucket>,
    /// One bucket at a time, on the communicator's queue.
    staging: Buffer<u8>,
    /// The types in which the gradients and the weights travel.
    types: [FloatType; 2],
    /// Of the shard's gradients and then of all, on the communicator's queue.
    squares: Buffer<f64>,
    partials: Buffer<u64>,
    stages: Stages,
    unscaler: Unscaler,
}

impl ShardedOptimizer {
    pub(super) fn new<G>(
        settings: &GradientSyncBuilder,
        comm: &Communicator,
        parameters: &TensorList,
        plan: &BucketPlan<G>,
        optimizer: &OptimizerSettings,
    ) -> Result<Self> {
        let (gradients, queue, rank) = (&plan.list, &plan.list.queue, comm.rank());
        queue.expect_same("parameters", &parameters.queue)?;
        parameters.expect_alike("gradients", gradients)?;
        if parameters.overlaps_list(gradients) {
            return Err(Error::Overlap { first: "parameters", second: "gradients" });
        }
        comm.rank
            .inter_node()
            .map_or(Ok(()), |nodes| nodes.expect_world("for a sharded optimizer"))?;
        let wire = match (settings.compression, settings.check(comm, gradients)?) {
            (Compression::None | Compression::Tiles(Codec::Raw), _) => gradients.common_type(),
            (Compression::Narrow(wire), false) => wire.dtype(),
            (other, _) => {
                let expected = "none, or narrow without error feedback, for a sharded optimizer";
                return Err(Error::invalid("compression", other, expected));
            }
        };
        let (types, bucket_len) = (
            [wire, parameters.common_type()],
            settings.bucket_bytes / gradients.common_type().bytes(),
        );
        let shards = Shards::new(parameters.lens().collect(), comm.world_size(), bucket_len);
        let (extent, staged) =
            (shards.extent(rank), shards.buckets.first().map_or(0, |bucket| bucket.place.len()));
        let all = |list: &TensorList| {
            TensorList::new(queue, shards.cut(&list.tensors), shards.len).map(Arc::new)
        };
        let state_len = extent.array_len;
        let own = |list: &TensorList| {
            TensorList::new(queue, shards.cut_for(rank, &list.tensors), state_len).map(Arc::new)
        };
        // Each rank's settings decide every rank's weights in its shard.
        let context = settings.context(
            gradients,
            (staged, Vec::from_iter(parameters.tensors.iter().map(|each| each.dtype)), optimizer),
        );
        let sharded = Self {
            optimizer: Optimizer::of_extent(optimizer, own(parameters)?, extent)?,
            packer: Packer::new(settings, comm, all(gradients)?, &plan.skips, context)?,
            weights: all(parameters)?,
            own_gradients: own(gradients)?,
            staging: comm.queue().zeros(staged * types[0].bytes().max(types[1].bytes()))?,
            types,
            squares: comm.queue().zeros(1)?,
            partials: queue.zeros(MAX_RUNS as usize)?,
            stages: Stages::load::<Squares>(queue.device())?,
            unscaler: Unscaler::new(queue)?,
            buckets: shards.buckets,
        };
        connect(comm, &sharded.packer).map(|()| sharded)
    }

    /// As [`GradientSync::ready`](super::GradientSync::ready). Before it sends a bucket, the gradients' queue
    /// waits for the exchange of the one before.
    pub fn ready(&mut self, comm: &mut Communicator, tensor: usize) -> Result<()> {
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark(tensor, Mark::Ready)?;
        self.send(comm).inspect_err(|_| self.packer.progress.end_step())
    }

    /// As [`GradientSync::unused`](super::GradientSync::unused).
    pub fn unused(&mut self, tensor: usize) -> Result<()> {
        self.packer.mark_unused(tensor)
    }

    /// As [`GradientSync::accumulate`](super::GradientSync::accumulate). The sums are not sharded.
    pub fn accumulate(&mut self) -> Result<()> {
        self.packer.accumulate()
    }

    /// Sends the buckets that are left, finds the norm of all averages, steps on this rank's shard, and
    /// [gathers](Self::gather) the weights. The gradients are divided by the scale of any
    /// [scaler](GradientSyncBuilder::loss_scaler), and clipped to `max_norm`, which may be infinite.
    ///
    /// All ranks skip the step if that norm is not finite. So does a rank on which a call before it has
    /// failed.
    pub fn step<'a>(
        &mut self,
        comm: &mut Communicator,
        learning_rate: impl Into<Scalar<'a>>,
        max_norm: f32,
    ) -> Result<()> {
        let rate = learning_rate.into();
        check_from_zero("max_norm", max_norm)?;
        self.optimizer.check(Gradients::of_list(&self.own_gradients, &self.packer.skips), rate)?;
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark_rest(Mark::Ready);
        let stepped = self.end_step(comm, rate, max_norm);
        self.packer.progress.end_step();
        stepped
    }

    /// Ends a step without a result, in place of [`step`](Self::step), and forgets its micro-batches. The other
    /// ranks may step or abandon, wherever they are, and none changes its state.
    pub fn abandon(&mut self, comm: &mut Communicator) -> Result<()> {
        self.packer.progress.resume_on(comm)?;
        self.packer.progress.mark_rest(Mark::Unused);
        let abandoned = self
            .packer
            .begin(Stage::Abandon)
            .and_then(|()| self.end_step(comm, 0.0.into(), f32::INFINITY));
        self.packer.progress.end_step();
        abandoned
    }

    /// Gives every rank each rank's shard of the weights, between steps. All ranks make this call.
    ///
    /// A step does so itself. If that fails, each shard is whole on its own rank, and the other weights may be
    /// those from before the step: reset the group and call this.
    pub fn gather(&mut self, comm: &mut Communicator) -> Result<()> {
        self.packer.progress.expect_between_steps()?;
        self.packer.progress.resume_on(comm)?;
        self.gather_weights(comm)
    }

    /// Its one element is the norm of the latest step's gradients, without any scale and before clipping.
    pub fn norm(&self) -> &Buffer<f32> {
        &self.unscaler.norm
    }

    state_methods!();

    /// Reduce-scatters the buckets that have no pending tensor.
    fn send(&mut self, comm: &Communicator) -> Result<()> {
        comm.status().check()?;
        self.packer.begin(Stage::Exchange)?;
        while let Some(bucket) = self.buckets.get(self.packer.progress.sent_buckets)
            && bucket.first_tensor >= self.packer.progress.ready_from
        {
            self.take_part(comm)?;
            let packed = self.staged(bucket, self.types[0]);
            // SAFETY: the staging buffer holds any bucket, and its last exchange has been waited for.
            unsafe { self.packer.pack(comm, bucket.pieces(), packed)? };
            let (whole, part) = regions(comm, bucket, packed);
            let call = collective::Call::new(
                &ReduceScatter(Op::Average),
                whole,
                part,
                DataType::from(packed.dtype),
            );
            comm.submit(&self.packer.numbered(self.packer.progress.sent_buckets, call))?;
            self.packer.progress.sent_buckets += 1;
        }
        Ok(())
    }

    /// Waits for the communicator, and copies this rank's part of the latest bucket to the gradients.
    fn take_part(&self, comm: &Communicator) -> Result<()> {
        let list = &self.packer.list;
        list.queue.follow(comm.queue())?;
        let Some(bucket) = self.buckets[..self.packer.progress.sent_buckets].last() else {
            return Ok(());
        };
        // SAFETY: the staging buffer holds that bucket, whose exchange has been waited for.
        unsafe {
            self.packer.copy(
                list,
                bucket.pieces_of(comm.rank()),
                Way::From,
                self.staged(bucket, self.types[0]),
            )?
        };
        comm.queue().follow(&list.queue)
    }

    fn end_step(&mut self, comm: &Communicator, rate: Scalar<'_>, max_norm: f32) -> Result<()> {
        self.send(comm)?;
        self.take_part(comm)?;
        self.sum_squares()?;
        // That also has the communicator's queue follow the sum.
        self.packer.exchange_uses(comm, self.buckets.len())?;
        let (kind, squares) = (AllReduce(Op::Sum.into()), View::from(&self.squares));
        comm.submit(
            &self
                .packer
                .numbered(self.buckets.len() + 1, collective::Call::typed(&kind, squares, squares)),
        )?;
        let Packer { scale, skips, list, .. } = &self.packer;
        let settled = self
            .packer
            .settle(comm, true)
            .and_then(|()| self.unscaler.launch(&self.squares, scale.as_deref(), skips, max_norm));
        settled.and(comm.queue().follow(&list.queue))?;
        self.optimizer.step(
            Gradients::of_list(&self.own_gradients, skips).unscaled_by(&self.unscaler.factor),
            rate,
        )?;
        self.gather_weights(comm)
    }

    fn sum_squares(&self) -> Result<()> {
        let mut call = Call::on(&self.own_gradients.queue);
        call.add("gradients", Place::List(&self.own_gradients), Access::Read)?;
        let (partials, squares) =
            (call.scratch(&self.partials), call.scratch::<_, f64>(&self.squares));
        // SAFETY: the call holds all of it, and there is a partial result for the most runs.
        unsafe {
            self.stages
                .run(&call, Job::new(self.own_gradients.tiles(), partials, squares, Form::PLAIN))
        }
    }

    /// No rank's own pieces are written.
    fn gather_weights(&self, comm: &Communicator) -> Result<()> {
        let (packer, weights) = (&self.packer, &self.weights);
        weights.queue.follow(comm.queue())?;
        for (number, bucket) in (self.buckets.len() + 2..).zip(self.buckets.iter().rev()) {
            let (packed, all, own) = (
                self.staged(bucket, self.types[1]),
                bucket.pieces(),
                bucket.pieces_of(comm.rank()),
            );
            let (whole, part) = regions(comm, bucket, packed);
            let call = packer.numbered(
                number,
                collective::Call::new(&AllGather, part, whole, DataType::from(packed.dtype)),
            );
            // SAFETY: the staging buffer holds any bucket, and each queue follows the other's use of it.
            unsafe {
                packer.copy(weights, own.clone(), Way::Into, packed)?;
                comm.queue().follow(&weights.queue)?;
                // No backward pass runs beside it.
                comm.submit(&collective::Call { max_blocks: u32::MAX, ..call })?;
                packer.settle(comm, false)?;
                let unpack = |pieces| packer.unpack_unless_void(weights, pieces, packed);
                let unpacked =
                    [all.start..own.start, own.end..all.end].into_iter().try_for_each(unpack);
                unpacked.and(comm.queue().follow(&weights.queue))?;
            }
        }
        Ok(())
    }

    fn staged(&self, bucket: &Bucket, dtype: FloatType) -> Packed<'_> {
        Packed { buffer: &self.staging, dtype, start: bucket.place.start, residual: None }
    }
}

debug_with_queue!(ShardedOptimizer, weights.queue);

/// All of a staged bucket, and this rank's part.
fn regions<'a>(
    comm: &Communicator,
    bucket: &Bucket,
    packed: Packed<'a>,
) -> (Region<'a>, Region<'a>) {
    let whole = View::from(packed.buffer).region.part(0, bucket.place.len() * packed.dtype.bytes());
    let part_bytes = whole.bytes / comm.world_size();
    (whole, whole.part(comm.rank() * part_bytes, part_bytes))
}
