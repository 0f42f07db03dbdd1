//! Ending a rank's waits from another thread.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::Communicator;
use crate::runtime::Status;

/// Aborts one rank, from any thread. It keeps nothing alive.
#[derive(Clone)]
pub struct AbortHandle(Weak<Status>);

impl Communicator {
    /// A handle for another thread, such as a watchdog that learns of a peer's death.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(self.status()))
    }
}

impl AbortHandle {
    /// Makes the rank give up now, as it would after its timeout. Its pending collectives end
    /// within milliseconds, and its queue's waits and its later calls give
    /// [`Error::Aborted`](crate::Error::Aborted) until it is [reset](Communicator::reset) or
    /// dropped.
    ///
    /// It never [traps](crate::CommunicatorBuilder::trap_on_failure). It does not tell the peers,
    /// and does nothing once the communicator's work is over.
    ///
    /// ```
    /// use rankfold::{Communicator, Device, Error};
    ///
    /// let device = Device::auto()?;
    /// let mut ranks = Communicator::for_devices(&[device.clone(), device])?;
    /// let handle = ranks[0].abort_handle();
    /// ranks[0].barrier()?; // rank 1 never comes
    /// std::thread::spawn(move || handle.abort());
    /// assert!(matches!(ranks[0].queue().synchronize(), Err(Error::Aborted { .. })));
    /// Communicator::reset_all(&mut ranks)?;
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn abort(&self) {
        if let Some(status) = self.0.upgrade() {
            status.abort();
        }
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
