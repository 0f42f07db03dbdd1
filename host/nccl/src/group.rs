//! This thread's group, and the joins and splits that it holds back until its outermost end.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rankfold::c_interface;

use crate::communicator::Comm;
use crate::result::{Code, Failure, Result, run, run_to_code, without_panic};

/// A join or a split, which waits for other ranks.
pub struct SetUp {
    /// Any that is split, and then the new one. They are in progress until this is dropped.
    comms: Vec<Arc<Comm>>,
    work: Option<Box<dyn FnOnce() -> Result + Send>>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    /// The first of its calls that was refused, after which it makes none.
    failure: Option<Failure>,
    set_ups: Vec<SetUp>,
    /// Those that it has calls of.
    comms: Vec<Arc<Comm>>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

export! {
    fn ncclGroupStart() -> Code {
        run("ncclGroupStart", || {
            if GROUP.with_borrow_mut(|group| { group.depth += 1; group.depth }) == 1 {
                c_interface::start_group();
            }
            Ok(())
        })
    }

    fn ncclGroupEnd() -> Code {
        run_to_code("ncclGroupEnd", || end(None))
    }

    fn ncclGroupSimulateEnd(_estimate: *mut c_void) -> Code {
        let refusal = Failure::usage("rankfold does not estimate a group's time, and has made none of its calls");
        run_to_code("ncclGroupSimulateEnd", || end(Some(refusal.clone())).and(Err(refusal)))
    }
}

pub fn is_open() -> bool {
    GROUP.try_with(|group| group.borrow().depth > 0).unwrap_or(false)
}

/// Notes a call of `comm`, whose failure the end of any open group may report.
#[inline]
pub fn enlist(comm: &Arc<Comm>) {
    let _ = GROUP.try_with(|group| {
        let Group { depth, comms, .. } = &mut *group.borrow_mut();
        if *depth > 0 && !comms.iter().any(|known| Arc::ptr_eq(known, comm)) {
            comms.push(Arc::clone(comm));
        }
    });
}

/// Runs the body of a `function` that can be part of a group.
#[inline]
pub fn run_grouped(function: &str, body: impl FnOnce() -> Result<Code>) -> Code {
    run_to_code(function, || without_panic(body).inspect_err(|failure| fail(function, failure)))
}

#[cold]
fn fail(function: &str, Failure { code, message }: &Failure) {
    let _ = GROUP.try_with(|group| {
        let group = &mut *group.borrow_mut();
        if group.depth > 0 {
            group.failure.get_or_insert(Failure::new(
                *code,
                format_args!("{function} was refused, and so the whole group: {message}"),
            ));
        }
    });
}

fn end(refusal: Option<Failure>) -> Result<Code> {
    let ended = GROUP.with_borrow_mut(|group| {
        group.depth = group
            .depth
            .checked_sub(1)
            .ok_or_else(|| Failure::usage("this thread has no open group"))?;
        group.failure = group.failure.take().or(refusal);
        Ok::<_, Failure>((group.depth == 0).then(|| std::mem::take(group)))
    })?;
    let Some(Group { failure, set_ups, comms, .. }) = ended else { return Ok(Code::Success) };
    match failure.map_or_else(|| without_panic(|| run_together(set_ups)), Err) {
        Ok(code) => {
            let outcome = c_interface::end_group();
            comms.iter().for_each(|comm| _ = comm.report(outcome.clone()));
            Ok(outcome.map(|()| code)?)
        }
        Err(failure) => {
            c_interface::discard_group();
            Err(failure)
        }
    }
}

/// Each waits for its peers, which may be among the others, so each gets a thread.
fn run_together(set_ups: Vec<SetUp>) -> Result<Code> {
    let (mut code, mut outcome, mut blocking) = (Code::Success, Ok(()), Vec::new());
    for mut set_up in set_ups {
        let is_blocking = set_up.comms[0].settings.is_blocking;
        match thread::Builder::new().name("rankfold-join".into()).spawn(move || set_up.run()) {
            Ok(thread) if is_blocking => blocking.push(thread),
            Ok(_) => code = Code::InProgress,
            Err(error) => {
                outcome =
                    Err(Failure::new(Code::System, format_args!("pthread_create failed: {error}")))
            }
        }
    }
    let ended = blocking.into_iter().map(|thread| thread.join().expect("it catches its panics"));
    ended.fold(outcome, Result::and).map(|()| code)
}

impl SetUp {
    /// The first of `comms` says whether it blocks.
    pub fn new(comms: Vec<Arc<Comm>>, work: impl FnOnce() -> Result + Send + 'static) -> Self {
        comms.iter().for_each(|comm| _ = comm.set_ups.fetch_add(1, SeqCst));
        Self { comms, work: Some(Box::new(work)) }
    }

    /// Starts it now, or at the end of this thread's group.
    pub fn start(self) -> Result<Code> {
        let alone = GROUP.with_borrow_mut(|group| {
            group.set_ups.push(self);
            if group.depth == 0 { std::mem::take(&mut group.set_ups) } else { Vec::new() }
        });
        run_together(alone)
    }

    fn run(&mut self) -> Result {
        let outcome = self.work.take().map_or(Ok(()), without_panic);
        if let Err(failure) = &outcome {
            // A caller that blocks gets the failure now, and can go on with what it has split.
            let told_later =
                self.comms.iter().take(if self.comms[0].settings.is_blocking { 0 } else { 1 });
            told_later
                .chain(self.comms.last())
                .for_each(|comm| _ = comm.failure.set(failure.clone()));
        }
        outcome
    }
}

impl Drop for SetUp {
    fn drop(&mut self) {
        if self.work.is_some() {
            let made = self.comms.last().expect("it makes one");
            _ = made
                .failure
                .set(Failure::usage("the group that was to make this communicator has failed"));
        }
        self.comms.iter().for_each(|comm| _ = comm.set_ups.fetch_sub(1, SeqCst));
    }
}
