//! All-reduce, reduce, all-gather, reduce-scatter, broadcast and barrier.

use bytemuck::Pod;

use crate::collective::{AllGather, AllReduce, Barrier, Broadcast, Call, Reduce, ReduceScatter};
use crate::{Communicator, Error, InOut, Number, Op, Reduction, Result, View, ViewMut};

impl Communicator {
    /// Combines the `input` of all ranks, element by element, into each rank's `output`. All ranks
    /// get the same bits.
    ///
    /// Any length works, at any address. Buffers that start and end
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
    pub fn all_reduce<'i, 'o, T: Number>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        self.submit(&Call::typed(&AllReduce(reduction.into()), input.into(), output.into().0))
    }

    /// [`all_reduce`](Self::all_reduce) with the result written over the input.
    pub fn all_reduce_in_place<'a, T: Number>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T>>,
        reduction: impl Into<Reduction>,
    ) -> Result<()> {
        let buffer = buffer.into().0;
        self.queue().expect_same("buffer", buffer.region.queue)?;
        self.submit(&Call::typed(&AllReduce(reduction.into()), buffer, buffer))
    }

    /// Gives rank `root` what [`all_reduce`](Self::all_reduce) would, with the same bits. `values` is
    /// one buffer for input and output, or an equally long pair. The other ranks' output is not touched,
    /// and may be empty.
    pub fn reduce<'a, T: Number>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        op: Op,
        root: usize,
    ) -> Result<()> {
        let (input, output) = values.into().views();
        self.submit(&Call::typed(&Reduce { op, root }, input, self.on_root(output, root)?))
    }

    /// Copies the `input` of all ranks, in rank order and bit for bit, into each rank's `output`,
    /// which is as many times as long as there are ranks.
    ///
    /// ```
    /// use rankfold::{Communicator, Device};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (a, mut all_a) = (ranks[0].queue().upload(&[1u8, 2])?, ranks[0].queue().zeros(4)?);
    /// let (b, mut all_b) = (ranks[1].queue().upload(&[3u8, 4])?, ranks[1].queue().zeros(4)?);
    /// ranks[0].all_gather(&a, &mut all_a)?;
    /// ranks[1].all_gather(&b, &mut all_b)?;
    /// assert_eq!(all_a.to_vec()?, [1, 2, 3, 4]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn all_gather<'i, 'o, T: Pod>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
    ) -> Result<()> {
        self.submit(&Call::typed(&AllGather, input.into(), output.into().0))
    }

    /// [`all_gather`](Self::all_gather) with this rank's part of `buffer` as the input.
    pub fn all_gather_in_place<'a, T: Pod>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let buffer = buffer.into().0;
        self.submit(&Call::typed(&AllGather, self.own_part(buffer)?, buffer))
    }

    /// Gives each rank its part of what [`all_reduce`](Self::all_reduce) would, with the same bits.
    /// `input` is as many times as long as `output` as there are ranks.
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Op};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (a, mut part_a) = (ranks[0].queue().upload(&[1.0f32, 2.0])?, ranks[0].queue().zeros(1)?);
    /// let (b, mut part_b) = (ranks[1].queue().upload(&[4.0f32, 8.0])?, ranks[1].queue().zeros(1)?);
    /// ranks[0].reduce_scatter(&a, &mut part_a, Op::Sum)?;
    /// ranks[1].reduce_scatter(&b, &mut part_b, Op::Sum)?;
    /// assert_eq!((part_a.to_vec()?, part_b.to_vec()?), (vec![5.0], vec![10.0]));
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn reduce_scatter<'i, 'o, T: Number>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        op: Op,
    ) -> Result<()> {
        self.submit(&Call::typed(&ReduceScatter(op), input.into(), output.into().0))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) into this rank's part of `buffer`. The other parts
    /// stay as they are.
    pub fn reduce_scatter_in_place<'a, T: Number>(
        &mut self,
        buffer: impl Into<ViewMut<'a, T>>,
        op: Op,
    ) -> Result<()> {
        let buffer = buffer.into().0;
        self.submit(&Call::typed(&ReduceScatter(op), buffer, self.own_part(buffer)?))
    }

    /// Copies the input of rank `root`, bit for bit, into every rank's output. `values` is one
    /// buffer for both, or an equally long pair; only the root's input is read.
    ///
    /// ```
    /// use rankfold::{Communicator, Device};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (mut a, mut b) = (ranks[0].queue().zeros::<u64>(2)?, ranks[1].queue().upload(&[7u64, 9])?);
    /// ranks[0].broadcast(&mut a, 1)?;
    /// ranks[1].broadcast(&mut b, 1)?;
    /// assert_eq!(a.to_vec()?, [7, 9]);
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn broadcast<'a, T: Pod>(
        &mut self,
        values: impl Into<InOut<'a, T>>,
        root: usize,
    ) -> Result<()> {
        let (input, output) = values.into().views();
        self.submit(&Call::typed(&Broadcast { root }, input, output))
    }

    /// Holds back this queue's later work until every rank's queue has reached its own barrier.
    /// Like the other collectives it only enqueues; [synchronize](crate::Queue::synchronize) to
    /// wait.
    pub fn barrier(&mut self) -> Result<()> {
        self.submit(&Call::bare(&Barrier, self.queue()))
    }

    /// `view` on rank `root`, and nothing of it on the others.
    pub(super) fn on_root<'a, T: Pod>(
        &self,
        view: View<'a, T>,
        root: usize,
    ) -> Result<View<'a, T>> {
        if self.rank() == root { Ok(view) } else { view.slice(..0) }
    }

    fn own_part<'a, T: Pod>(&self, buffer: View<'a, T>) -> Result<View<'a, T>> {
        self.queue().expect_same("buffer", buffer.region.queue)?;
        let (len, world) = (buffer.len(), self.world_size());
        if !len.is_multiple_of(world) {
            let expected = format!("equal parts for {world} ranks");
            return Err(Error::invalid("buffer", format!("{len} values long"), expected));
        }
        buffer.slice(self.rank() * (len / world)..)?.slice(..len / world)
    }
}
