//! What an `ncclComm_t` stands for, and the calls that ask about one.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use rankfold::c_interface::Rank;
use rankfold::{Device, Error};

use crate::calls::Operators;
use crate::result::{Code, Failure, Out, Result, run};
use crate::settings::Settings;

/// `ncclComm_t`. It is a number that is never used again, so a dead one is always refused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

pub struct Comm {
    pub rank: Rank,
    pub device: Device,
    pub ordinal: usize,
    pub settings: Settings,
    pub operators: Mutex<Operators>,
    /// The joins and splits that it is part of and that have yet to end.
    pub set_ups: AtomicUsize,
    /// Of one of those.
    pub failure: OnceLock<Failure>,
    pub is_finalizing: AtomicBool,
    /// How that has ended.
    finalized: OnceLock<Result>,
    /// Whether a result code has told the caller that a call has failed.
    pub has_reported: AtomicBool,
}

static LIVE: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

export! {
    fn ncclCommCount(comm: Handle, count: Out<c_int>) -> Code {
        run("ncclCommCount", || count.write("count", comm.get()?.rank_and_world()?.1 as c_int))
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) -> Code {
        run("ncclCommUserRank", || rank.write("rank", comm.get()?.rank_and_world()?.0 as c_int))
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) -> Code {
        run("ncclCommCuDevice", || device.write("device", comm.get()?.ordinal as c_int))
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Code>) -> Code {
        const NAME: &str = "ncclCommGetAsyncError";
        run(NAME, || {
            let (comm, _) = (comm.get()?, state.check("asyncError")?);
            let code = match comm.state() {
                Ok(Code::InProgress) if comm.settings.is_blocking => Code::Success,
                state => state.unwrap_or_else(|failure| failure.record(NAME)),
            };
            state.write("asyncError", code)
        })
    }
}

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn of(comm: &Arc<Comm>) -> Self {
        // Like a pointer, it is aligned and far from 0.
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 32);
        let handle = Self(NEXT.fetch_add(64, SeqCst));
        LIVE.write().unwrap_or_else(PoisonError::into_inner).insert(handle, Arc::clone(comm));
        handle
    }

    #[inline]
    pub fn get(self) -> Result<Arc<Comm>> {
        LIVE.read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&self)
            .cloned()
            .ok_or_else(|| self.dead())
    }

    /// Only the first call gets it.
    pub fn remove(self) -> Result<Arc<Comm>> {
        LIVE.write()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&self)
            .ok_or_else(|| self.dead())
    }

    fn dead(self) -> Failure {
        let actual = if self == Self::NULL { "null" } else { "destroyed, aborted or never made" };
        Failure::argument("comm", actual, "a live communicator of this library")
    }
}

impl Comm {
    /// It is yet to join.
    pub fn new(ordinal: usize, device: Device, settings: Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            rank: Rank::new(&device)?,
            device,
            ordinal,
            settings,
            operators: Mutex::default(),
            set_ups: 0.into(),
            failure: OnceLock::new(),
            is_finalizing: false.into(),
            finalized: OnceLock::new(),
            has_reported: false.into(),
        }))
    }

    /// Checks that it takes calls. One that blocks may be in a split, or be yet to join in this group.
    #[inline]
    pub fn expect_usable(&self) -> Result {
        if self.is_finalizing.load(SeqCst) {
            return Err(Failure::usage("the communicator has been finalized"));
        }
        if !self.settings.is_blocking && self.set_ups.load(SeqCst) > 0 {
            return Err(Failure::argument(
                "comm",
                "still in progress",
                "polled with ncclCommGetAsyncError first",
            ));
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether its work has ended, is in progress or has failed. Only finalizing asks the driver.
    pub fn state(&self) -> Result<Code> {
        if self.set_ups.load(SeqCst) > 0 {
            // A split can wait behind a call that has failed.
            let has_joined = self.rank.rank_and_world().is_ok();
            return if has_joined { self.report(self.rank.check()) } else { Ok(()) }
                .map(|()| Code::InProgress);
        }
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        if !self.is_finalizing.load(SeqCst) {
            return self.report(self.rank.check()).map(|()| Code::Success);
        }
        match self.finalized.get().or_else(|| self.try_to_finalize()) {
            Some(Ok(())) => Ok(Code::Success),
            Some(Err(failure)) => {
                self.has_reported.store(true, SeqCst);
                Err(failure.clone())
            }
            None => Ok(Code::InProgress),
        }
    }

    /// Passes on the outcome of a call, for the caller to get.
    #[inline]
    pub fn report(&self, outcome: rankfold::Result<()>) -> Result {
        if outcome.is_err() && self.rank.check().is_err() {
            self.has_reported.store(true, SeqCst);
        }
        Ok(outcome?)
    }

    /// Whether a call of a live communicator on its GPU has failed. That holds its stream,
    /// and so whatever is behind it, until it is aborted.
    pub fn may_be_held_up(&self) -> bool {
        let has_failed =
            |comm: &Self| comm.rank.rank_and_world().is_ok() && comm.rank.check().is_err();
        let live = LIVE.read().unwrap_or_else(PoisonError::into_inner);
        live.values().any(|other| other.ordinal == self.ordinal && has_failed(other))
    }

    fn try_to_finalize(&self) -> Option<&Result> {
        // Idle comes first, so that the status covers every call.
        let outcome = match (self.rank.is_idle(), self.rank.check()) {
            (Ok(false), Ok(())) => return None,
            (Err(error), Ok(())) => Err(error),
            // NCCL's root does not wait for the others to receive a small broadcast, so a program can end
            // without a matching call there. PyTorch's does when it finds that the models differ.
            (Ok(false), Err(Error::RankLost { .. })) if self.rank.only_broadcasts_remain() => {
                return Some(self.finalized.get_or_init(|| {
                    self.rank.abort();
                    Ok(())
                }));
            }
            (_, outcome) => outcome,
        };
        Some(self.finalized.get_or_init(|| Ok(outcome?)))
    }

    fn rank_and_world(&self) -> Result<(usize, usize)> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let pending =
            |_| Failure::argument("comm", "yet to join", "used once its set-up has ended");
        self.rank.rank_and_world().map_err(pending)
    }
}
