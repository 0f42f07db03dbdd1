//! The plain all-reduce.

use rankfold_kernels::Pack;
use rankfold_kernels::codec::{Format, TILE_LEN, TILE_OCTETS};
use rankfold_kernels::comm::channel;
use rankfold_kernels::element::Dtype;
use rankfold_kernels::ops::relay::Route;
use rankfold_kernels::ops::{all_reduce, coded_two_shot, pull, raw_two_shot};

use super::channel_plan::{self, BLOCK, GPU_CHANNELS, GPU_RAW_CHANNELS};
use super::path::{Path, Registered, Request};
use super::plan::{self, Shots};
use super::reduction::{Form, Recipe};
use super::relay::Cut;
use super::transfer::{self, Transfer};
use crate::tuning::rules::{Ladder, Way};
use crate::view::Region;
use crate::{Communicator, Element, Reduction, Result, View, ViewMut};

/// The most output of one GPU's ranks that is worth keeping in an H100's cache for the next kernel.
const CACHED_BYTES: u64 = 32 << 20;

impl Communicator {
    /// Combines the `input` of all ranks, element by element, into each rank's `output`. All ranks
    /// get the same bits.
    ///
    /// Any length works, at any address, and length 0 enqueues nothing. Buffers that start and end
    /// on 16 bytes are fastest. Both must belong to this rank's queue and be equally long.
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Op};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let mut outputs = Vec::new();
    /// for (comm, values) in ranks.iter_mut().zip([[1.0f32, 8.0], [4.0, 2.0]]) {
    ///     let (input, mut output) = (comm.queue().upload(&values)?, comm.queue().zeros(2)?);
    ///     comm.all_reduce(&input, &mut output, Op::Max)?;
    ///     outputs.push(output);
    /// }
    /// // Wait for a rank only once all have made the call.
    /// assert_eq!(outputs[0].to_vec()?, [4.0, 8.0]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn all_reduce<'i, 'o, T: Element>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into().0);
        transfer::check_pair(self.queue(), input, output)?;
        self.reduce_all(input.region, output.region, T::DTYPE, reduction.into())
    }

    /// [`all_reduce`](Self::all_reduce) with the result written over the input.
    pub fn all_reduce_in_place<'a, T: Element>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        let buffer = buffer.into().0.region;
        self.queue().expect_same("buffer", buffer.queue)?;
        self.reduce_all(buffer, buffer, T::DTYPE, reduction.into())
    }

    pub(crate) fn reduce_all(
        &self,
        input: Region<'_>,
        output: Region<'_>,
        dtype: Dtype,
        reduction: Reduction,
    ) -> Result<()> {
        let Recipe { fold, form } = reduction.check(dtype)?;
        let path = self.choose(self.request(input, output, form), &self.kernels.rules.all_reduce);
        self.begin(("all-reduce", dtype, fold, path), input.bytes)?;
        self.enqueue_all_reduce(Transfer { input, output, dtype, fold }, path, false)
    }

    /// An all-reduce among the ranks of this machine, of regions that have passed the checks.
    #[cfg(feature = "nccl")]
    pub(crate) fn reduce_here(&self, call: Transfer<'_>, form: Form) -> Result<()> {
        let rules = &self.kernels.rules;
        let path = self.request(call.input, call.output, form).path(rules, &rules.all_reduce);
        self.enqueue_all_reduce(call, path, false)
    }

    #[inline]
    pub(super) fn choose(&self, request: Request, ways: &Ladder<Way>) -> Path {
        match self.machines() {
            Some(_) => Path::Across(request.form),
            None => request.path(&self.kernels.rules, ways),
        }
    }

    pub(super) fn request(&self, input: Region<'_>, output: Region<'_>, form: Form) -> Request {
        let registered = match (self.has_registered(input), self.has_registered(output)) {
            (false, _) => Registered::Neither,
            (true, _) if input.address == output.address => Registered::InPlace,
            (true, false) => Registered::Input,
            (true, true) => Registered::Both,
        };
        Request { form, world: self.team.world, bytes: input.bytes as u64, registered }
    }

    /// The regions are on this queue, equally long, and the same or disjoint. `path` is from their
    /// [`request`](Self::request). The launches below rest on that, and on their plans.
    pub(super) fn enqueue_all_reduce(
        &self,
        call: Transfer<'_>,
        path: Path,
        is_read_next: bool,
    ) -> Result<()> {
        let bytes = call.input.bytes as u64;
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the regions meet the conditions of every all-reduce kernel.
        unsafe {
            match path {
                Path::Mailbox(shots) => self.through_mailbox(call, shots),
                Path::Raw { pulls } => self.through_channels(call, pulls, is_read_next),
                Path::Coded(format) => self.in_tiles(call, format),
                Path::ZeroCopy { shots, staged } => self.without_copies(call, shots, staged),
                Path::Across(form) => {
                    self.machines().map_or(Ok(()), |machines| machines.all_reduce(self, call, form))
                }
                Path::Ring => {
                    self.relay(call, Route::RING, Cut::ring(bytes, call.dtype, self.team.world))
                }
                Path::Tree { group_size } => {
                    self.relay(call, Route::TREE, Cut::whole(bytes, group_size))
                }
            }
        }
    }

    unsafe fn through_mailbox(&self, call: Transfer<'_>, shots: Shots) -> Result<()> {
        let (input, output, Transfer { dtype, fold, .. }) =
            (call.input.span(), call.output.span(), call);
        let pieces = self.fabric().pieces(shots, input.bytes);
        let variant = self.kernels.all_reduce[shots as usize].pick(call.is_whole_sum());
        let shape = plan::all_reduce_shape(variant.room, pieces);
        let args = |team| all_reduce::Args { team, input, output, pieces, dtype, fold };
        // SAFETY: the caller vouches for the regions.
        unsafe { self.enqueue(variant, shape, args, || call.kept()) }
    }

    unsafe fn through_channels(
        &self,
        call: Transfer<'_>,
        pulls: bool,
        is_read_next: bool,
    ) -> Result<()> {
        let (input, output, Transfer { dtype, fold, .. }) =
            (call.input.span(), call.output.span(), call);
        let units = input.bytes.div_ceil(Pack::BYTES * u64::from(self.team.world));
        let schedule = self.fabric().schedule(self.step_counts(), units, 1, GPU_RAW_CHANNELS);
        let variant = self.kernels.raw.pick(call.is_whole_sum());
        let shape =
            channel_plan::shape(variant.room, schedule.channels, BLOCK, |_| channel::SHARED_BYTES);
        let fits_cache = input.bytes * u64::from(self.fabric().crowd) <= CACHED_BYTES;
        let (pulls, keeps_output) = (pulls.into(), (is_read_next && fits_cache).into());
        let args = |team| raw_two_shot::Args {
            team,
            schedule,
            input,
            output,
            dtype,
            fold,
            pulls,
            keeps_output,
        };
        // SAFETY: the caller vouches for the regions.
        unsafe { self.enqueue(variant, shape, args, || call.kept()) }
    }

    unsafe fn in_tiles(&self, call: Transfer<'_>, format: Format) -> Result<()> {
        use coded_two_shot::{Args, SHARED_BYTES};
        let (input, output, Transfer { dtype, fold, .. }) =
            (call.input.span(), call.output.span(), call);
        let tile_packs = u64::from(TILE_LEN) / dtype.per_pack() as u64;
        let units = input.bytes.div_ceil(Pack::BYTES * tile_packs * u64::from(self.team.world));
        let schedule = self.fabric().schedule(
            self.step_counts(),
            units,
            format.width.tile_bytes() / 16,
            GPU_CHANNELS,
        );
        let variant = &self.kernels.coded;
        let has_room = variant.room.max_grid(TILE_OCTETS, SHARED_BYTES) >= schedule.channels;
        let block = if has_room { TILE_OCTETS } else { BLOCK };
        let shape = channel_plan::shape(variant.room, schedule.channels, block, |_| SHARED_BYTES);
        let args = |team| Args { team, schedule, input, output, format, dtype, fold };
        // SAFETY: the caller vouches for the regions.
        unsafe { self.enqueue(variant, shape, args, || call.kept()) }
    }

    unsafe fn without_copies(&self, call: Transfer<'_>, shots: Shots, staged: bool) -> Result<()> {
        let (input, output, Transfer { dtype, fold, .. }) =
            (call.input.span(), call.output.span(), call);
        let (fabric, kernels) = (self.fabric(), &self.kernels);
        // Each share starts on a cache line.
        let units =
            input.bytes.div_ceil(Pack::BYTES * u64::from(fabric.width(shots))).next_multiple_of(8);
        let schedule = fabric.meetings(self.meeting_counts(), units, shots);
        let (variant, staged_packs) = match &kernels.pull_staged {
            Some(variant) if staged && call.is_whole_sum() => (variant, fabric.world.max(4)),
            _ => (kernels.pull.pick(call.is_whole_sum()), 0),
        };
        let block = channel_plan::pull_block(schedule, fabric.world, staged_packs);
        let shared_bytes = |block| pull::shared_bytes(block, staged_packs);
        let shape = channel_plan::shape(variant.room, schedule.channels, block, shared_bytes);
        let two_shot = (shots == Shots::Two).into();
        let args = |team| pull::Args { team, schedule, input, output, dtype, fold, two_shot };
        // SAFETY: the caller vouches for the regions. The group keeps registered buffers for as long
        // as a peer may use them, and only in two shots does a peer use the output.
        unsafe { self.enqueue(variant, shape, args, || call.kept()) }
    }
}
