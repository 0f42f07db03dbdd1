//! The bootstrap of a group that one call makes whole.

use std::os::fd::BorrowedFd;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Bootstrap, Part};
use crate::{Error, Result, lock};

/// Set-up has one participant. Later the ranks may move to threads, which a barrier brings
/// together.
pub(crate) struct InProcess {
    world: usize,
    arrivals: Mutex<Arrivals>,
    released: Condvar,
}

#[derive(Default)]
struct Arrivals {
    /// One bit for each rank that waits in the barrier.
    ranks: u64,
    /// The number of barriers that all ranks have come to.
    generation: u64,
}

impl InProcess {
    pub fn new(world: usize) -> Self {
        Self { world, arrivals: Mutex::default(), released: Condvar::new() }
    }
}

impl Bootstrap for InProcess {
    fn first_rank(&self) -> usize {
        0
    }

    fn all_gather(&self, own: &[u8], _: Option<BorrowedFd<'_>>, _: Duration) -> Result<Vec<Part>> {
        Ok(vec![Part::of(own)])
    }

    fn barrier(&self, ranks: &[usize], timeout: Duration) -> Result<()> {
        let own = ranks.iter().fold(0u64, |bits, rank| bits | 1 << rank);
        let mut arrivals = lock(&self.arrivals);
        let generation = arrivals.generation;
        arrivals.ranks |= own;
        if arrivals.ranks.count_ones() as usize == self.world {
            *arrivals = Arrivals { ranks: 0, generation: generation + 1 };
            self.released.notify_all();
        }
        let is_waiting = |arrivals: &mut Arrivals| arrivals.generation == generation;
        let woken = self.released.wait_timeout_while(arrivals, timeout, is_waiting);
        let (mut arrivals, _) = woken.unwrap_or_else(PoisonError::into_inner);
        if is_waiting(&mut arrivals) {
            let peer = arrivals.ranks.trailing_ones() as usize;
            arrivals.ranks &= !own;
            return Err(Error::ResetTimeout { rank: ranks[0], peer, timeout });
        }
        Ok(())
    }
}
