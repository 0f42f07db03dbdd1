//! Sums in which each rank's input counts by a factor of its own.

use crate::collective::{AllReduce, Call, Collective, Reduce, ReduceScatter};
use crate::{Communicator, Factor, InOut, Number, Op, Result, View, ViewMut};

impl Communicator {
    /// [`all_reduce`](Self::all_reduce) of each rank's input times its own `factor`. Products are taken
    /// in the type that is summed in, so a float is still rounded to `T` only once. `values` is one
    /// buffer for input and output, or an equally long pair.
    ///
    /// ```
    /// use rankfold::{Communicator, Device};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (mut a, mut b) = (ranks[0].queue().upload(&[8.0f32])?, ranks[1].queue().upload(&[4.0f32])?);
    /// ranks[0].all_reduce_premultiplied(&mut a, 0.25)?;
    /// ranks[1].all_reduce_premultiplied(&mut b, 0.75)?;
    /// assert_eq!(a.to_vec()?, [5.0]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn all_reduce_premultiplied<'a, 'f, T: Number>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        factor: impl Into<Factor<'f, T>>,
    ) -> Result<()> {
        self.premultiplied(&AllReduce(Op::Sum.into()), values.into().views(), factor.into())
    }

    /// The same for [`reduce`](Self::reduce).
    pub fn reduce_premultiplied<'a, 'f, T: Number>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        factor: impl Into<Factor<'f, T>>,
        root: usize,
    ) -> Result<()> {
        let (input, output) = values.into().views();
        self.premultiplied(
            &Reduce { op: Op::Sum, root },
            (input, self.on_root(output, root)?),
            factor.into(),
        )
    }

    /// The same for [`reduce_scatter`](Self::reduce_scatter).
    pub fn reduce_scatter_premultiplied<'i, 'o, 'f, T: Number>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        factor: impl Into<Factor<'f, T>>,
    ) -> Result<()> {
        self.premultiplied(&ReduceScatter(Op::Sum), (input.into(), output.into().0), factor.into())
    }

    fn premultiplied<T: Number>(
        &self,
        kind: &dyn Collective,
        (input, output): (View<'_, T>, View<'_, T>),
        factor: Factor<'_, T>,
    ) -> Result<()> {
        self.submit(&Call { factor: Some(factor.untyped()?), ..Call::typed(kind, input, output) })
    }
}
