//! All-to-all, gather and scatter. They copy any type, bit for bit.

use std::ops::Range;

use bytemuck::Pod;

use crate::collective::{AllToAll, Call, SendRecv};
use crate::runtime::ElementType;
use crate::{Communicator, InOut, Result, View, ViewMut};

impl Communicator {
    /// Gives rank `j` part `j` of every rank's input, in rank order. `values` is one buffer for input
    /// and output, or an equally long pair, and has an equal part for each rank.
    ///
    /// ```
    /// use rankfold::{Communicator, Device};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let (mut a, mut b) = (ranks[0].queue().upload(&[1u8, 2])?, ranks[1].queue().upload(&[3u8, 4])?);
    /// ranks[0].all_to_all(&mut a)?;
    /// ranks[1].all_to_all(&mut b)?;
    /// assert_eq!((a.to_vec()?, b.to_vec()?), (vec![1, 3], vec![2, 4]));
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn all_to_all<'a, T: Pod>(&mut self, values: impl Into<InOut<'a, T>>) -> Result<()> {
        let (input, output) = values.into().views();
        self.submit(&Call::typed(&AllToAll::Whole, input, output))
    }

    /// Sends the elements `sent[j]` of `input` to rank `j`, and puts what that sends here into the
    /// elements `received[j]` of `output`. Ranges may be empty and lie in any order, and those that are
    /// sent may overlap. The rest of `output` stays as it is.
    ///
    /// The parts travel as [messages](Self::send), so each rank must first have received all that was
    /// sent to it before this call. A rank that gets a part of another length than it expects gives
    /// [`Error::Mismatch`](crate::Error::Mismatch), and the others do at their next collective.
    pub fn all_to_all_uneven<'i, 'o, T: Pod>(
        &mut self,
        input: impl Into<View<'i, T>>,
        sent: &[Range<usize>],
        output: impl Into<ViewMut<'o, T>>,
        received: &[Range<usize>],
    ) -> Result<()> {
        let (input, output) = ((input.into().region, sent), (output.into().0.region, received));
        let kind =
            SendRecv::uneven_all_to_all(self.world_size(), ElementType::of::<T>(), input, output)?;
        self.submit(&Call::bare(&kind, self.queue()))
    }

    /// Gives rank `root` what [`all_gather`](Self::all_gather) would. The other ranks' `output` is not
    /// touched, and may be empty.
    pub fn gather<'i, 'o, T: Pod>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        root: usize,
    ) -> Result<()> {
        self.submit(&Call::typed(
            &AllToAll::Gather { root },
            input.into(),
            self.on_root(output.into().0, root)?,
        ))
    }

    /// Gives rank `j` part `j` of the `input` of rank `root`, which has one as long as `output` for each
    /// rank. The other ranks' `input` is not read, and may be empty.
    pub fn scatter<'i, 'o, T: Pod>(
        &mut self,
        input: impl Into<View<'i, T>>,
        output: impl Into<ViewMut<'o, T>>,
        root: usize,
    ) -> Result<()> {
        self.submit(&Call::typed(
            &AllToAll::Scatter { root },
            self.on_root(input.into(), root)?,
            output.into().0,
        ))
    }
}
