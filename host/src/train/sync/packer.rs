//! A step's work on the gradients' own queue: accumulating, packing, and unpacking what counts.
//!
//! The tensors are touched only there. What travels belongs to the communicator's queue, which must
//! follow the gradients' after each use on that. So it is freed only after both queues are done with it.

use std::ops::Range;
use std::sync::Arc;

use rankfold_kernels::Global;
use rankfold_kernels::float::FloatType;
use rankfold_kernels::local::train::Skips;
use rankfold_kernels::local::train::exchange::{
    Args, Begin, BeginArgs, CheckFinite, PackTiles, STATE_WORDS, Settle, SettleArgs, Stage,
    UnpackTiles,
};
use rankfold_kernels::local::train::tiles::{BLOCK, Flat};

use super::GradientSyncBuilder;
use super::progress::{Mark, Progress};
use crate::collective::{self, AllReduce};
use crate::train::Elementwise;
use crate::train::call::{Access, Call, MAX_LEN, Place};
use crate::train::elementwise::{Factor, Way};
use crate::train::list::TensorList;
use crate::train::scaler::Scale;
use crate::{Buffer, Communicator, Error, Function, Op, Result, Shape, View};

pub(super) struct Packer {
    /// The gradients or their pieces, with their places in the packed layout.
    pub list: Arc<TensorList>,
    pub progress: Progress,
    /// Those of the gradients' plan.
    pub skips: Arc<Buffer<u32>>,
    pub scale: Option<Arc<Scale>>,
    /// A digest of the tensors, the buckets and the settings, which every call compares.
    context: u32,
    max_blocks: u32,
    state: Buffer<u32>,
    sums: Option<Buffer<f32>>,
    /// Whether this rank used each tensor, and then whether it abandons the step.
    uses: Buffer<f32>,
    /// Their sums over the ranks, on the communicator's queue.
    totals: Buffer<f32>,
    elementwise: Elementwise,
    begin: Function<BeginArgs>,
    settle: Function<SettleArgs>,
    pack: Function<Args>,
    check: Function<Args>,
    unpack: Function<Args>,
}

/// Where the tensors of a launch travel.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub buffer: &'a Buffer<u8>,
    pub dtype: FloatType,
    /// The place in the layout at which the buffer starts.
    pub start: usize,
    pub residual: Option<&'a Residual>,
}

/// What compression has dropped, laid out like the packed buffer.
pub(super) struct Residual {
    /// On the gradients' queue.
    pub kept: Buffer<f32>,
    /// The step's copy, on the communicator's queue. So a bucket that fails undoes those before it too.
    pub working: Buffer<f32>,
}

impl Packer {
    /// `skips` has a word for each number in the list, and one more.
    pub fn new(
        settings: &GradientSyncBuilder,
        comm: &Communicator,
        list: Arc<TensorList>,
        skips: &Arc<Buffer<u32>>,
        context: u32,
    ) -> Result<Self> {
        let (queue, device) = (&list.queue, list.queue.device());
        queue.watched_statuses()?;
        Ok(Self {
            progress: Progress::new(comm, queue, skips.len() - 1),
            skips: Arc::clone(skips),
            scale: settings.scale.clone(),
            context,
            max_blocks: settings.max_blocks.try_into().unwrap_or(u32::MAX),
            state: queue.zeros(STATE_WORDS)?,
            sums: settings.accumulation.then(|| queue.zeros(list.bucket_len)).transpose()?,
            uses: queue.zeros(skips.len())?,
            totals: comm.queue().zeros(skips.len())?,
            elementwise: Elementwise::new(queue)?,
            begin: device.load_embedded::<Begin>()?,
            settle: device.load_embedded::<Settle>()?,
            pack: device.load_embedded::<PackTiles>()?,
            check: device.load_embedded::<CheckFinite>()?,
            unpack: device.load_embedded::<UnpackTiles>()?,
            list,
        })
    }

    /// `call` as the one with that `number` in a step, so that it does not pass for another of its length.
    pub fn numbered<'c>(&self, number: usize, call: collective::Call<'c>) -> collective::Call<'c> {
        collective::Call {
            context: self.context.wrapping_add(number as u32),
            max_blocks: self.max_blocks,
            ..call
        }
    }

    pub fn mark_unused(&mut self, tensor: usize) -> Result<()> {
        self.progress.resume()?;
        self.progress.mark(tensor, Mark::Unused)
    }

    pub fn accumulate(&mut self) -> Result<()> {
        self.progress.resume()?;
        let start = self
            .sums
            .as_ref()
            .ok_or_else(|| Error::invalid("accumulation", "off", "on"))?
            .address();
        if self.progress.has_ready() {
            return Err(Error::invalid(
                "the step",
                "being sent",
                "finished first: call `ready` only in the last micro-batch",
            ));
        }
        let sums = Flat { start, dtype: FloatType::F32 };
        let added = self.begin(Stage::Accumulate).and_then(|()| {
            self.pack_runs(0..self.list.tensors.len(), |_, args| Args { packed: sums, ..args })
        });
        self.progress.end_step();
        added
    }

    /// Enqueues the first launch of a micro-batch, unless that has been done. It can always be abandoned.
    pub fn begin(&mut self, stage: Stage) -> Result<()> {
        if std::mem::replace(&mut self.progress.has_launched, true) && stage != Stage::Abandon {
            return Ok(());
        }
        let mut call = Call::on(&self.list.queue);
        let args = BeginArgs {
            state: call.scratch(&self.state),
            abandons: self.abandons(&mut call),
            stage,
        };
        // SAFETY: the call holds both.
        unsafe { call.launch(&self.begin, Shape::new(1, 1), &args) }
    }

    /// # Safety
    /// `to` has a place for each of the `pieces`, which no pending exchange uses.
    pub unsafe fn pack(
        &self,
        comm: &Communicator,
        pieces: Range<usize>,
        to: Packed<'_>,
    ) -> Result<()> {
        self.pack_runs(pieces, |call, args| to.add_to(call, args))?;
        comm.queue().follow(&self.list.queue)
    }

    /// Tells all ranks which tensors any has used, and whether any abandons the step.
    pub fn exchange_uses(&self, comm: &Communicator, number: usize) -> Result<()> {
        {
            let mut call = Call::on(&self.list.queue);
            let tiles = call.tiles("uses", View::from(&self.uses), MAX_LEN, Access::Read)?;
            let totals = Flat {
                start: call.scratch::<_, f32>(&self.totals).address(),
                dtype: FloatType::F32,
            };
            // SAFETY: the call holds both, and they are equally long.
            unsafe { self.elementwise.map(&call, tiles, Way::Into(totals), Factor::None)? };
        }
        comm.queue().follow(&self.list.queue)?;
        let (kind, totals) = (AllReduce(Op::Sum.into()), View::from(&self.totals));
        comm.submit(&self.numbered(number, collective::Call::typed(&kind, totals, totals)))
    }

    /// Waits for the calls so far, and decides whether they count. `with_uses` also sets the skips.
    pub fn settle(&self, comm: &Communicator, with_uses: bool) -> Result<()> {
        self.list.queue.follow(comm.queue())?;
        let mut call = Call::on(&self.list.queue);
        let args = SettleArgs {
            state: call.scratch(&self.state),
            statuses: call.statuses()?,
            totals: if with_uses { call.scratch(&self.totals) } else { Global::new(0) },
            skips: call.skips(&self.skips),
            abandons: self.abandons(&mut call),
        };
        // SAFETY: the call holds all of it, and the totals are as many as the skips.
        unsafe { call.launch(&self.settle, Shape::new(1, BLOCK), &args) }
    }

    /// Replaces the gradients by their settled averages, or by NaN if those do not count.
    ///
    /// # Safety
    /// `from` has a place for every tensor.
    pub unsafe fn unpack_averages(&self, from: Packed<'_>) -> Result<()> {
        let (mut call, args) = self.launch_of(&self.list, 0..self.list.tensors.len())?;
        let args = Args { skips: call.skips(&self.skips), ..from.add_to(&mut call, args) };
        let checked = if from.residual.is_some() { args.tiles.count } else { 0 };
        // SAFETY: the call holds all of it.
        unsafe {
            call.launch(&self.check, Shape::new(checked, BLOCK), &args)?;
            call.launch(&self.unpack, Shape::new(args.tiles.count, BLOCK), &args)
        }
    }

    /// Unpacks pieces of another list on this queue, unless the calls were settled not to count.
    ///
    /// # Safety
    /// `from` has a place for each of them, and no residual.
    pub unsafe fn unpack_unless_void(
        &self,
        list: &Arc<TensorList>,
        pieces: Range<usize>,
        from: Packed<'_>,
    ) -> Result<()> {
        let (mut call, args) = self.launch_of(list, pieces)?;
        let args = Args { spares_tiles: 1, ..from.add_to(&mut call, args) };
        // SAFETY: the call holds all of it.
        unsafe { call.launch(&self.unpack, Shape::new(args.tiles.count, BLOCK), &args) }
    }

    /// Copies pieces of a list on this queue, in the `way` that takes their packed places.
    ///
    /// # Safety
    /// `packed` has a place for each of them, which no pending exchange uses.
    pub unsafe fn copy(
        &self,
        list: &Arc<TensorList>,
        pieces: Range<usize>,
        way: fn(Flat) -> Way,
        packed: Packed<'_>,
    ) -> Result<()> {
        let (mut call, args) = self.launch_of(list, pieces)?;
        let flat = packed.add_to(&mut call, args).packed;
        // SAFETY: the call holds both.
        unsafe { self.elementwise.map(&call, args.tiles, way(flat), Factor::None) }
    }

    /// A launch for each run of pieces that are used, or that are not. `complete` names where they go.
    fn pack_runs(
        &self,
        pieces: Range<usize>,
        complete: impl Fn(&mut Call<'_>, Args) -> Args,
    ) -> Result<()> {
        let (mut end, is_unused) = (pieces.start, |number| self.progress.is_unused(number));
        for run in
            self.list.tensors[pieces].chunk_by(|a, b| is_unused(a.number) == is_unused(b.number))
        {
            end += run.len();
            let (mut call, args) = self.launch_of(&self.list, end - run.len()..end)?;
            let args = Args {
                sums: self.sums.as_ref().map_or(Global::new(0), |sums| call.scratch(sums)),
                uses: call.scratch(&self.uses),
                spares_tiles: is_unused(run[0].number).into(),
                ..complete(&mut call, args)
            };
            // SAFETY: the call holds all of it. Both callers give a place for each piece.
            unsafe { call.launch(&self.pack, Shape::new(args.tiles.count, BLOCK), &args)? };
        }
        Ok(())
    }

    /// Its arguments have no packed buffer yet.
    fn launch_of<'a>(
        &'a self,
        list: &'a Arc<TensorList>,
        pieces: Range<usize>,
    ) -> Result<(Call<'a>, Args)> {
        let mut call = Call::on(&self.list.queue);
        call.add("tensors", Place::List(list), Access::Write)?;
        let (scale, none) = (Scale::as_scalar(self.scale.as_deref(), &mut call), Global::new(0));
        let args = Args {
            owners: list.owners_from(pieces.start),
            tiles: list.tiles_of(pieces),
            packed: Flat { start: 0, dtype: FloatType::F32 },
            state: call.scratch(&self.state),
            sums: none,
            residual: none,
            working_residual: none,
            scale,
            uses: none,
            skips: Skips::NONE,
            spares_tiles: 0,
        };
        Ok((call, args))
    }

    fn abandons(&self, call: &mut Call<'_>) -> Global<f32> {
        call.scratch(&self.uses).at(self.uses.len() as u64 - 1)
    }
}

impl Packed<'_> {
    fn add_to(self, call: &mut Call<'_>, args: Args) -> Args {
        let start = call
            .scratch::<_, u8>(self.buffer)
            .address()
            .wrapping_sub((self.start * self.dtype.bytes()) as u64);
        let args = Args { packed: Flat { start, dtype: self.dtype }, ..args };
        self.residual.map_or(args, |Residual { kept, working }| Args {
            residual: call.scratch(kept),
            working_residual: call.scratch(working),
            ..args
        })
    }
}
