//! The steps of ring and tree, as operations on one GPU.

use std::fmt;

use bytemuck::Pod;
use rankfold_kernels::local::copy::{self, SignalArgs};
use rankfold_kernels::local::fold::{self, MAX_LISTED};
use rankfold_kernels::{Global, Pack};

use crate::runtime::{Region, expect_len};
use crate::{Element, Error, Function, Op, Queue, Result, Shape, View, ViewMut};

const BLOCK: u32 = 128;

/// Both kernels go round if their grid is too small.
const MAX_GRID: u64 = 1 << 24;

/// An average divides by the number of rows as an `f32`.
const MAX_ROWS: usize = 1 << 24;

/// The steps that ring and tree are made of, loaded for one queue, for a transport of your own.
///
/// They compute as [`Op`] says. Any length works, at any address.
///
/// ```
/// use rankfold::{Device, Op, Queue, Steps};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let steps = Steps::new(&queue)?;
/// let (mut data, received) = (queue.upload(&[1.0f32, 2.0, 3.0])?, queue.upload(&[10.0f32])?);
/// steps.combine(&mut data, 1, &received, Op::Sum)?;
/// steps.place(&mut data, 2, &received)?;
/// assert_eq!(data.to_vec()?, [1.0, 12.0, 10.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Steps {
    queue: Queue,
    fold: Function<fold::Args>,
    copy: Function<copy::Args>,
    signal: Function<SignalArgs>,
}

impl Steps {
    /// Loads the kernels. That can wait for every kernel on the GPU, so do it before any collective
    /// is pending.
    pub fn new(queue: &Queue) -> Result<Self> {
        let device = queue.device();
        Ok(Self {
            queue: queue.clone(),
            fold: device.load_embedded::<fold::FoldBuffers>()?,
            copy: device.load_embedded::<copy::Fill>()?,
            signal: device.load_embedded::<copy::Signal>()?,
        })
    }

    /// Replaces the elements of `data` from `offset` on by the fold of them and `received`.
    pub fn combine<'d, 'r, T: Element>(
        &self,
        data: impl Into<ViewMut<'d, T>>,
        offset: usize,
        received: impl Into<View<'r, T>>,
        op: Op,
    ) -> Result<()> {
        let received = received.into();
        let part = self.part(data.into(), offset, received)?;
        self.enqueue_fold::<T>(&[part, received.region], None, part, op)
    }

    /// Copies the bits of `received` into `data`, from `offset` on.
    pub fn place<'d, 'r, T: Pod>(
        &self,
        data: impl Into<ViewMut<'d, T>>,
        offset: usize,
        received: impl Into<View<'r, T>>,
    ) -> Result<()> {
        let received = received.into();
        self.enqueue_copy(received.region, self.part(data.into(), offset, received)?)
    }

    /// Folds from 1 to 64 equally long `inputs`, in their order, into `output`.
    pub fn fold<'o, T: Element>(
        &self,
        inputs: &[View<'_, T>],
        output: impl Into<ViewMut<'o, T>>,
        op: Op,
    ) -> Result<()> {
        let output = output.into().0;
        if !(1..=MAX_LISTED).contains(&inputs.len()) {
            let actual = format!("{} buffers", inputs.len());
            return Err(Error::invalid("inputs", actual, format!("from 1 to {MAX_LISTED}")));
        }
        self.queue.expect_same("output", output.region.queue)?;
        let mut regions = [output.region; MAX_LISTED];
        for (region, input) in regions.iter_mut().zip(inputs) {
            self.queue.expect_same("inputs", input.region.queue)?;
            expect_len("inputs", input.len(), output.len())?;
            if input.region.overlaps_in_part(output.region) {
                return Err(Error::Overlap { first: "inputs", second: "output" });
            }
            *region = input.region;
        }
        self.enqueue_fold::<T>(&regions[..inputs.len()], None, output.region, op)
    }

    /// Folds the rows of `input`, which are as long as `output`, into that. There are from 1 to
    /// 2^24 of them.
    pub fn fold_rows<'i, 'o, T: Element>(
        &self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        op: Op,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into().0);
        self.check_apart(("input", input.region), ("output", output.region))?;
        let rows = input.len().checked_div(output.len()).unwrap_or(1);
        if rows * output.len() != input.len() || !(1..=MAX_ROWS).contains(&rows) {
            let expected = format!("from 1 to 2^24 rows of {}", output.len());
            return Err(Error::invalid("input", format!("{} values long", input.len()), expected));
        }
        self.enqueue_fold::<T>(&[input.region], Some(rows), output.region, op)
    }

    /// Copies `from` into `to`, and then sets `flag`, which is one word, to `value`. It does so
    /// even if there is nothing to copy.
    ///
    /// The host or any GPU that reads `value` with acquire ordering sees all of `to`. For memory of
    /// theirs, see [`ViewMut::from_remote_parts`].
    pub fn copy_and_signal<'f, 't, 's, T: Pod>(
        &self,
        from: impl Into<View<'f, T>>,
        to: impl Into<ViewMut<'t, T>>,
        flag: impl Into<ViewMut<'s, u32>>,
        value: u32,
    ) -> Result<()> {
        let (from, to, flag) = (from.into(), to.into().0, flag.into().0);
        self.check_apart(("from", from.region), ("to", to.region))?;
        self.check_apart(("flag", flag.region), ("to", to.region))?;
        expect_len("to", to.len(), from.len())?;
        expect_len("flag", flag.len(), 1)?;
        self.enqueue_copy(from.region, to.region)?;
        let args = SignalArgs { flag: Global::new(flag.region.address), value };
        // SAFETY: a view's memory is live.
        unsafe {
            self.queue.enqueue(&self.signal, Shape::new(1, 1), &args, || flag.region.keep_alive())
        }
    }

    /// The part of `data` that `received` is for.
    fn part<'d, T: Pod>(
        &self,
        data: ViewMut<'d, T>,
        offset: usize,
        received: View<'_, T>,
    ) -> Result<Region<'d>> {
        let Some(end) = offset.checked_add(received.len()).filter(|&end| end <= data.len()) else {
            let expected = format!("such that {} values fit into {}", received.len(), data.len());
            return Err(Error::invalid("offset", offset, expected));
        };
        let part = data.slice(offset..end)?.0.region;
        self.check_apart(("received", received.region), ("data", part))?;
        Ok(part)
    }

    fn check_apart(
        &self,
        (first, a): (&'static str, Region<'_>),
        (second, b): (&'static str, Region<'_>),
    ) -> Result<()> {
        self.queue.expect_same(first, a.queue)?;
        self.queue.expect_same(second, b.queue)?;
        if a.overlaps(b) { Err(Error::Overlap { first, second }) } else { Ok(()) }
    }

    /// The regions have passed the checks. With `rows`, the one input holds that many.
    fn enqueue_fold<T: Element>(
        &self,
        inputs: &[Region<'_>],
        rows: Option<usize>,
        output: Region<'_>,
        op: Op,
    ) -> Result<()> {
        if output.bytes == 0 {
            return Ok(());
        }
        let args = fold::Args {
            listed: std::array::from_fn(|i| {
                Global::new(inputs.get(i).map_or(0, |input| input.address))
            }),
            stride_bytes: rows.map_or(0, |_| output.bytes as u64),
            output: output.span(),
            sources: rows.unwrap_or(inputs.len()) as u32,
            dtype: T::DTYPE,
            op: op.on_device(),
        };
        let uses =
            || inputs.iter().filter_map(|input| input.keep_alive()).chain(output.keep_alive());
        // SAFETY: the checks are the conditions of `Args`.
        unsafe { self.queue.enqueue(&self.fold, shape(output, 1), &args, uses) }
    }

    /// Fills `to` with `from` and then zeros. They are on this queue, and disjoint.
    pub(super) fn enqueue_copy(&self, from: Region<'_>, to: Region<'_>) -> Result<()> {
        if to.bytes == 0 {
            return Ok(());
        }
        let args = copy::Args { from: from.span(), to: to.span() };
        let uses = || from.keep_alive().into_iter().chain(to.keep_alive());
        // SAFETY: the regions are live and disjoint.
        unsafe { self.queue.enqueue(&self.copy, shape(to, copy::BATCH), &args, uses) }
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").field("queue", &self.queue).finish_non_exhaustive()
    }
}

/// A thread for each `packs` of the output.
fn shape(output: Region<'_>, packs: usize) -> Shape {
    let grid = (output.bytes as u64).div_ceil(Pack::BYTES * packs as u64 * u64::from(BLOCK));
    Shape::new(grid.min(MAX_GRID) as u32, BLOCK)
}
