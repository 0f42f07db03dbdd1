//! Reducing a whole buffer to one value.

use rankfold_kernels::local::train::reduce::{Form, Product, Range, Squares, Sum};

use super::call::{Access, Call, MAX_LEN, check_max_len};
use super::debug_with_queue;
use super::stages::{Job, Stages, max_runs};
use crate::{Buffer, Element, Queue, Result, View, ViewMut};

/// What a buffer is reduced to, in `f32`. It is NaN if any value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Statistic {
    /// 0 for no values.
    Sum,
    /// 1 for no values.
    Product,
    /// -0 is below +0. Infinity for no values.
    Min,
    /// Minus infinity for no values.
    Max,
    /// The largest magnitude. 0 for no values.
    MaxAbs,
}

/// What a sum of squares does with the value that is in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Update {
    /// Replaces it.
    Overwrite,
    /// Adds to it, so that several calls give one norm.
    Accumulate,
}

/// Reductions of buffers up to a given length, on one queue.
///
/// The order of a sum or a product depends on the buffer's length alone.
///
/// ```
/// use rankfold::train::{Reducer, Statistic};
/// use rankfold::{Device, Queue};
///
/// let queue = Queue::new(&Device::auto()?)?;
/// let (values, mut result) = (queue.upload(&[1.0f32, -4.0, 2.0])?, queue.zeros(1)?);
/// Reducer::new(&queue, values.len())?.reduce(&values, &mut result, Statistic::MaxAbs)?;
/// assert_eq!(result.to_vec()?, [4.0]);
/// # Ok::<(), rankfold::Error>(())
/// ```
pub struct Reducer {
    queue: Queue,
    max_len: usize,
    partials: Buffer<u64>,
    sum: Stages,
    product: Stages,
    range: Stages,
    squares: Stages,
}

impl Reducer {
    /// Its scratch is 8 bytes for each 2048 elements, and 64 KiB at most.
    pub fn new(queue: &Queue, max_len: usize) -> Result<Self> {
        check_max_len(max_len, MAX_LEN)?;
        let device = queue.device();
        Ok(Self {
            queue: queue.clone(),
            max_len,
            partials: queue.zeros(max_runs(max_len))?,
            sum: Stages::load::<Sum>(device)?,
            product: Stages::load::<Product>(device)?,
            range: Stages::load::<Range>(device)?,
            squares: Stages::load::<Squares>(device)?,
        })
    }

    /// Reduces `values` into the one element of `result`.
    pub fn reduce<'v, 'r, T: Element>(
        &mut self,
        values: impl Into<View<'v, T>>,
        result: impl Into<ViewMut<'r, f32>>,
        statistic: Statistic,
    ) -> Result<()> {
        let (stages, form) = match statistic {
            Statistic::Sum => (&self.sum, Form::PLAIN),
            Statistic::Product => (&self.product, Form::PLAIN),
            Statistic::Min => (&self.range, Form::MIN),
            Statistic::Max => (&self.range, Form::MAX),
            Statistic::MaxAbs => (&self.range, Form::MAGNITUDE),
        };
        self.run(values.into(), result.into(), stages, form)
    }

    /// Sums the squares of `values`, in `f64`, into the one element of `result`.
    pub fn sum_squares<'v, 'r, T: Element>(
        &mut self,
        values: impl Into<View<'v, T>>,
        result: impl Into<ViewMut<'r, f64>>,
        update: Update,
    ) -> Result<()> {
        self.run(values.into(), result.into(), &self.squares, update.form())
    }

    /// `R` is the type that the stages store.
    fn run<T: Element, R: bytemuck::Pod>(
        &self,
        values: View<'_, T>,
        result: ViewMut<'_, R>,
        stages: &Stages,
        form: Form,
    ) -> Result<()> {
        let mut call = Call::on(&self.queue);
        let tiles = call.tiles("values", values, self.max_len, Access::Read)?;
        let result = call.output::<R, R>("result", result, 1)?;
        let job = Job::new(tiles, call.scratch(&self.partials), result, form);
        // SAFETY: the call holds all of it, and the scratch serves any length that it let pass.
        unsafe { stages.run(&call, job) }
    }
}

impl Update {
    pub(super) fn form(self) -> Form {
        if self == Self::Accumulate { Form::ADDED } else { Form::PLAIN }
    }
}

debug_with_queue!(Reducer, queue);
