//! The streams of ranks that one thread made together. It may drive them all, so no two can be on streams
//! whose work runs in turn.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaStream;

use super::stream::take_turns;
use crate::api::grouped;
use crate::{Error, Id, Result, lock};

/// Each stream with its rank.
#[derive(Default)]
pub(super) struct Siblings(Mutex<Vec<(usize, Weak<CudaStream>)>>);

thread_local! {
    /// Of the joins that this thread has grouped.
    static JOINS: RefCell<Vec<(Id, Weak<Siblings>)>> = RefCell::default();
}

impl Siblings {
    /// Those of a rank that joins by `id`, which has others only within a group.
    pub fn of_join(id: Id) -> Arc<Self> {
        if !grouped::is_open() {
            return Arc::default();
        }
        JOINS.with_borrow_mut(|joins| {
            joins.retain(|(_, siblings)| siblings.strong_count() > 0);
            let known = joins
                .iter()
                .find(|(known, _)| *known == id)
                .and_then(|(_, siblings)| siblings.upgrade());
            known.unwrap_or_else(|| {
                let new = Arc::default();
                joins.push((id, Arc::downgrade(&new)));
                new
            })
        })
    }

    /// Checks and notes that `rank` uses `stream`.
    pub fn add(&self, rank: usize, stream: &Arc<CudaStream>) -> Result<()> {
        let (mut all, new) = (lock(&self.0), Arc::downgrade(stream));
        all.retain(|(known_rank, known)| {
            known.strong_count() > 0 && !(*known_rank == rank && known.ptr_eq(&new))
        });
        let clashes = |known: Arc<CudaStream>| {
            known.context().ordinal() == stream.context().ordinal() && take_turns(&known, stream)
        };
        if let Some((other, _)) =
            all.iter().find(|(other, known)| *other != rank && known.upgrade().is_some_and(clashes))
        {
            let actual =
                format!("one stream, or default streams of one GPU, for ranks {other} and {rank}");
            return Err(Error::invalid("streams", actual, "able to run at once"));
        }
        all.push((rank, new));
        Ok(())
    }
}
