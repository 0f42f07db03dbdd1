//! Sends and receives, alone and in groups.

use std::fmt;

use bytemuck::Pod;

use crate::collective::{Call, Message, SendRecv};
use crate::runtime::ElementType;
use crate::{Communicator, Result, View, ViewMut};

/// Up to 1920 sends and receives of one rank that progress together, whatever their sizes and their
/// order. Nothing is enqueued before [`end`](Self::end).
///
/// ```
/// use rankfold::{Communicator, Device};
///
/// let device = Device::auto()?;
/// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
/// let mut received = Vec::new();
/// for comm in &mut ranks {
///     let (peer, own) = (1 - comm.rank(), comm.queue().upload(&[comm.rank() as u32; 1000])?);
///     let theirs = received.push_mut(comm.queue().zeros::<u32>(1000)?);
///     comm.group().send(&own, peer).recv(theirs, peer).end()?;
/// }
/// assert_eq!(received[0].to_vec()?, [1; 1000]);
/// # Ok::<(), rankfold::Error>(())
/// ```
#[must_use = "nothing is enqueued before `end`"]
pub struct Group<'a> {
    comm: &'a mut Communicator,
    messages: Vec<Message<'a>>,
}

impl Communicator {
    /// Sends `input` to rank `peer`, bit for bit. Only those two ranks take part. The messages from one
    /// to the other match its [receives](Self::recv) in order, and each must have the length and the
    /// type of its receive.
    ///
    /// A send may hold up the queue until its receive has started. So two ranks that send to each other
    /// first, or a ring of them, need a [`group`](Self::group). A small send may also end earlier, and
    /// then a [`Mismatch`](crate::Error::Mismatch) reaches this rank only at a later call.
    pub fn send<'a, T: Pod>(
        &'a mut self,
        input: impl Into<View<'a, T>>,
        peer: usize,
    ) -> Result<()> {
        self.group().send(input, peer).end()
    }

    /// Fills `output` with the next message from rank `peer`. It waits for that up to the
    /// [`point_to_point_timeout`](crate::CommunicatorBuilder::point_to_point_timeout).
    pub fn recv<'a, T: Pod>(
        &'a mut self,
        output: impl Into<ViewMut<'a, T>>,
        peer: usize,
    ) -> Result<()> {
        self.group().recv(output, peer).end()
    }

    /// Starts a group of sends and receives.
    pub fn group(&mut self) -> Group<'_> {
        Group { comm: self, messages: Vec::new() }
    }
}

impl<'a> Group<'a> {
    /// Adds a [`Communicator::send`]. One to this rank itself needs its receive in the same group.
    pub fn send<T: Pod>(self, input: impl Into<View<'a, T>>, peer: usize) -> Self {
        self.with(input.into(), peer, true)
    }

    /// Adds a [`Communicator::recv`].
    pub fn recv<T: Pod>(self, output: impl Into<ViewMut<'a, T>>, peer: usize) -> Self {
        self.with(output.into().0, peer, false)
    }

    /// Checks them all, and enqueues them as one launch. If that fails on the device, it poisons every
    /// receive's output.
    pub fn end(self) -> Result<()> {
        self.comm.submit(&Call::bare(&SendRecv::new(self.messages), self.comm.queue()))
    }

    fn with<T: Pod>(mut self, view: View<'a, T>, peer: usize, is_send: bool) -> Self {
        self.messages.push(Message {
            region: view.region,
            element: ElementType::of::<T>(),
            peer,
            is_send,
        });
        self
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("comm", &self.comm)
            .field("messages", &self.messages.len())
            .finish()
    }
}
