//! Keeping the values of largest magnitude, and expanding them again.

use rankfold_kernels::Global;
use rankfold_kernels::local::train::expand;
use rankfold_kernels::local::train::select::{self, Args, BINS, MARK_BYTES, PASSES, SCAN_BLOCK};
use rankfold_kernels::local::train::sources::Sources;
use rankfold_kernels::local::train::tiles::BLOCK;

use super::call::{Access, Call, check_max_len, tile_count};
use super::debug_with_queue;
use super::scalar::check_from_zero;
use super::stages::runs;
use crate::runtime::IndexStatus;
use crate::{Buffer, Function, Queue, Result, Shape, View, ViewMut};

/// Selection by magnitude from buffers up to a given length, on one queue.
///
/// ```
/// use rankfold::train::Selector;
/// use rankfold::{Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let mut selector = Selector::new(&queue, 4)?;
/// let mut dense = queue.upload(&[1.0f32, -4.0, 2.0, 3.0])?;
/// let (mut values, mut indices, mut counts) = (queue.zeros(2)?, queue.zeros(2)?, queue.zeros(2)?);
/// selector.select(&dense, 0.0, &mut values, &mut indices, &mut counts)?;
/// selector.expand(&values, &indices, counts.slice(1..)?, &mut dense)?;
/// assert_eq!(dense.to_vec()?, [0.0, -4.0, 0.0, 3.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Selector {
    queue: Queue,
    max_len: usize,
    search: Buffer<u32>,
    histogram: Buffer<u32>,
    marks: Buffer<u8>,
    tallies: Buffer<u64>,
    /// The queue's, which outlives every launch on it.
    status: Global<u32>,
    count: [Function<Args>; 2],
    pick: Function<Args>,
    tally: Function<Args>,
    scan: Function<Args>,
    write: Function<Args>,
    expand: Function<expand::Args>,
}

/// Values and as many indices.
pub(super) type Sparse<'a> = (View<'a, f32>, View<'a, u32>);

impl Selector {
    /// `max_len` is below 2^32. The scratch is a byte for each four elements, and 24 KiB at most
    /// beside that.
    pub fn new(queue: &Queue, max_len: usize) -> Result<Self> {
        check_max_len(max_len, u32::MAX as usize)?;
        let (device, search) = (queue.device(), queue.zeros(4)?);
        let word = IndexStatus(queue.stream().host_words()?);
        let status = Global::new(queue.state().index_status.get_or_insert(word).0.address());
        Ok(Self {
            queue: queue.clone(),
            max_len,
            search,
            histogram: queue.zeros(BINS as usize)?,
            marks: queue.zeros((tile_count(max_len) * MARK_BYTES) as usize)?,
            tallies: queue.zeros(tile_count(max_len).min(select::MAX_RUNS) as usize)?,
            status,
            count: [
                device.load_embedded::<select::Histogram>()?,
                device.load_embedded::<select::MarkedHistogram>()?,
            ],
            pick: device.load_embedded::<select::Pick>()?,
            tally: device.load_embedded::<select::Tally>()?,
            scan: device.load_embedded::<select::Scan>()?,
            write: device.load_embedded::<select::Write>()?,
            expand: device.load_embedded::<expand::Expand>()?,
        })
    }

    /// Of the elements of `input` that reach `threshold` in magnitude, keeps the largest: as many
    /// as `values` and `indices` hold. A threshold of 0 gives the exact top k.
    ///
    /// NaN ranks above infinity, and of equal magnitudes the first are kept. The kept elements are
    /// written bit for bit in the order of their indices, and any slots after them stay as they
    /// were. The two `counts` are the elements that reach the threshold, and those that are kept.
    pub fn select<'x, 'v, 'i, 'c>(
        &mut self,
        input: impl Into<View<'x, f32>>,
        threshold: f32,
        values: impl Into<ViewMut<'v, f32>>,
        indices: impl Into<ViewMut<'i, u32>>,
        counts: impl Into<ViewMut<'c, u32>>,
    ) -> Result<()> {
        let kept = (values.into().0, indices.into().0);
        self.select_into(input.into(), threshold, kept, counts.into(), None)
    }

    /// Fills `output` with +0, and with the first `kept` of `values` at their `indices`. `kept` is
    /// one element on the device, such as the second of a selection's counts.
    ///
    /// Those indices must ascend strictly and lie within `output`. If they do not, or if there are
    /// fewer than `kept`, the output is unspecified, nothing else is written, and the queue's next
    /// wait gives [`Error::BadIndices`](crate::Error::BadIndices).
    pub fn expand<'v, 'i, 'k, 'o>(
        &self,
        values: impl Into<View<'v, f32>>,
        indices: impl Into<View<'i, u32>>,
        kept: impl Into<View<'k, u32>>,
        output: impl Into<ViewMut<'o, f32>>,
    ) -> Result<()> {
        let sparse = (values.into(), indices.into());
        // SAFETY: there is no other source.
        unsafe { self.average(sparse, Some(kept.into()), output.into(), Sources::ONE) }
    }

    /// The caller may write to the kept values and indices. `residual` gets what is dropped, if all
    /// of the input is finite.
    pub(super) fn select_into(
        &mut self,
        input: View<'_, f32>,
        threshold: f32,
        (values, indices): Sparse<'_>,
        counts: ViewMut<'_, u32>,
        residual: Option<ViewMut<'_, f32>>,
    ) -> Result<()> {
        check_from_zero("threshold", threshold)?;
        let mut call = Call::on(&self.queue);
        let (runs, run_count) =
            runs(call.tiles("input", input, self.max_len, Access::Read)?, select::MAX_RUNS);
        let mut args = Args {
            runs,
            search: call.scratch(&self.search),
            histogram: call.scratch(&self.histogram),
            marks: call.scratch(&self.marks),
            tallies: call.scratch(&self.tallies),
            values: call.sized("values", values, values.len(), Access::Write)?,
            indices: call.sized("indices", indices, values.len(), Access::Write)?,
            counts: call.output("counts", counts, 2)?,
            residual: call.optional_output("residual", residual, input.len())?,
            capacity: values.len().min(input.len()) as u32,
            threshold: threshold.abs().to_bits(),
            run_count,
            pass: 0,
        };
        let shape = |grid, block| Shape::new(grid, block).shared_bytes(select::SHARED_BYTES);
        let (by_run, single) = (shape(run_count, BLOCK), shape(1, SCAN_BLOCK));
        // SAFETY: the call holds all of it, and the scratch serves any length that it let pass.
        unsafe {
            for pass in 0..PASSES {
                args.pass = pass;
                call.launch(&self.count[usize::from(pass == PASSES - 1)], by_run, &args)?;
                call.launch(&self.pick, single, &args)?;
                if args.capacity == 0 {
                    return Ok(());
                }
            }
            call.launch(&self.tally, by_run, &args)?;
            call.launch(&self.scan, single, &args)?;
            call.launch(&self.write, by_run, &args)
        }
    }

    /// Without `kept`, all entries count and none is checked.
    ///
    /// # Safety
    /// The buffer that holds the values and the indices also holds the other sources, of which
    /// there are 64 at most.
    pub(super) unsafe fn average(
        &self,
        (values, indices): Sparse<'_>,
        kept: Option<View<'_, u32>>,
        output: ViewMut<'_, f32>,
        sources: Sources,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let args = expand::Args {
            output: call.tiles("output", output.0, self.max_len, Access::Write)?,
            values: call.input("values", values, values.len())?,
            indices: call.input("indices", indices, values.len())?,
            kept: kept.map_or(Ok(Global::new(0)), |kept| call.input("kept", kept, 1))?,
            status: self.status,
            sources,
            capacity: values.len().min(u32::MAX as usize) as u32,
        };
        // Even an empty output has a count to check.
        let grid = args.output.count.max(1);
        let shape = Shape::new(grid, BLOCK).shared_bytes(expand::SHARED_BYTES);
        // SAFETY: the call holds all of it but the status word, which the queue does.
        unsafe { call.launch(&self.expand, shape, &args) }
    }
}

debug_with_queue!(Selector, queue);
