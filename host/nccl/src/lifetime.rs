//! Making communicators, and ending them.

use std::ffi::c_int;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{process, slice, thread};

use rankfold::{Communicator, Id, c_interface};

use crate::communicator::{Comm, Handle};
use crate::group::{self, SetUp, run_grouped};
use crate::platform;
use crate::result::{Code, Failure, Out, Result, print, run, run_to_code};
use crate::settings::{self, Config, Settings};

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

const NO_COLOUR: c_int = -1;

/// How long an abort lets pending calls go on, because cudarc ends every communicator by one.
const ABORT_GRACE: Duration = Duration::from_millis(500);

/// How long it then waits for their kernels, which the caller's own may hold up.
const ABORT_WAIT: Duration = Duration::from_secs(5);

export! {
    fn ncclGetUniqueId(id: Out<UniqueId>) -> Code {
        run("ncclGetUniqueId", || {
            id.check("uniqueId")?;
            let made = if settings::wants_several_machines()? { platform::id_for_machines()? } else { Id::new()? };
            id.write("uniqueId", UniqueId(made.to_bytes()))
        })
    }

    fn ncclCommInitRank(comm: Out<Handle>, world: c_int, id: UniqueId, rank: c_int) -> Code {
        // SAFETY: there is no configuration.
        run_grouped("ncclCommInitRank", || unsafe { join(&comm, world, Ok(id), rank, std::ptr::null()) })
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, world: c_int, id: UniqueId, rank: c_int, config: *const Config) -> Code {
        // SAFETY: the caller vouches for the configuration.
        run_grouped("ncclCommInitRankConfig", || unsafe { join(&comm, world, Ok(id), rank, config) })
    }

    // All ranks have the same ids, and one is enough.
    fn ncclCommInitRankScalable(
        comm: Out<Handle>, world: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId, config: *const Config,
    ) -> Code {
        // SAFETY: the caller vouches for that many ids, and for the configuration.
        run_grouped("ncclCommInitRankScalable", || unsafe {
            let first = count("nId", id_count).and_then(|_| ids.as_ref().copied().ok_or_else(|| Failure::null("commIds")));
            join(&comm, world, first, rank, config)
        })
    }

    fn ncclCommInitAll(comms: Out<Handle>, world: c_int, ordinals: *const c_int) -> Code {
        run("ncclCommInitAll", || {
            let (_, world) = (comms.check("comm")?, count("ndev", world)?);
            // SAFETY: the caller vouches for that many ordinals.
            let listed = (!ordinals.is_null()).then(|| unsafe { slice::from_raw_parts(ordinals, world) });
            // SAFETY: there is no configuration.
            let settings = Settings { is_blocking: true, ..unsafe { Settings::read(std::ptr::null())? } };
            let on_gpu = |rank: usize| {
                let ordinal = listed.map_or(rank as c_int, |listed| listed[rank]);
                let ordinal = usize::try_from(ordinal).map_err(|_| Failure::argument("a device", ordinal, "0 or more"))?;
                Comm::new(ordinal, platform::device(ordinal)?, settings.clone())
            };
            let made = (0..world).map(on_gpu).collect::<Result<Vec<_>>>()?;
            let queues = Vec::from_iter(made.iter().map(|comm| comm.rank.queue().clone()));
            for (rank, (comm, joined)) in made.iter().zip(settings.builder.for_queues(&queues)?).enumerate() {
                adopt(comm, joined);
                comms.write_at("comm", rank, Handle::of(comm))?;
            }
            Ok(())
        })
    }

    fn ncclCommSplit(comm: Handle, colour: c_int, key: c_int, part: Out<Handle>, config: *const Config) -> Code {
        // SAFETY: the caller vouches for the configuration.
        run_grouped("ncclCommSplit", || unsafe { split(comm.get()?, colour, key, &part, config) })
    }

    fn ncclCommFinalize(comm: Handle) -> Code {
        run_to_code("ncclCommFinalize", || {
            if comm == Handle::NULL {
                return Ok(Code::Success);
            }
            let comm = begin_to_finalize(comm)?;
            if comm.settings.is_blocking { settle(&comm) } else { comm.state() }
        })
    }

    fn ncclCommDestroy(comm: Handle) -> Code {
        run("ncclCommDestroy", || if comm == Handle::NULL { Ok(()) } else { destroy(comm) })
    }

    fn ncclCommAbort(comm: Handle) -> Code {
        run("ncclCommAbort", || if comm == Handle::NULL { Ok(()) } else { comm.remove().map(|comm| abort(&comm)) })
    }
}

/// # Safety
/// As for [`Settings::read`].
unsafe fn join(
    out: &Out<Handle>,
    world: c_int,
    id: Result<UniqueId>,
    rank: c_int,
    config: *const Config,
) -> Result<Code> {
    out.write("comm", Handle::NULL)?;
    let (world, id) = (count("nranks", world)?, Id::from_bytes(id?.0));
    let rank = usize::try_from(rank)
        .ok()
        .filter(|&rank| rank < world)
        .ok_or_else(|| Failure::argument("rank", rank, format_args!("from 0 to {}", world - 1)))?;
    // SAFETY: the caller has the same duty.
    let (mut settings, ordinal) =
        (unsafe { Settings::read(config)? }, platform::current_ordinal()?);
    let device = platform::device(ordinal)?;
    if c_interface::is_for_machines(&id, &device)? {
        settings.builder = platform::with_nccl(settings.builder)?;
    }
    let comm = Comm::new(ordinal, device, settings)?;
    let theirs = Arc::clone(&comm);
    let work = move || {
        let joined = theirs.settings.builder.join(theirs.rank.queue(), rank, world, &id)?;
        adopt(&theirs, joined);
        Ok(())
    };
    start(SetUp::new(vec![Arc::clone(&comm)], work), Handle::of(&comm), out)
}

/// # Safety
/// As for [`Settings::read`].
unsafe fn split(
    whole: Arc<Comm>,
    colour: c_int,
    key: c_int,
    out: &Out<Handle>,
    config: *const Config,
) -> Result<Code> {
    out.write("newcomm", Handle::NULL)?;
    whole.expect_usable()?;
    let colour = match colour {
        NO_COLOUR => None,
        0.. => Some(colour.unsigned_abs()),
        _ => return Err(Failure::argument("color", colour, "0 or more, or NCCL_SPLIT_NOCOLOR")),
    };
    // SAFETY: the caller has the same duty.
    let given = (!config.is_null()).then(|| unsafe { Settings::read(config) }).transpose()?;
    let mut settings = given.unwrap_or_else(|| whole.settings.clone());
    settings.builder = platform::with_loaded_nccl(settings.builder);
    let part = Comm::new(whole.ordinal, whole.device.clone(), settings)?;
    let (comms, handle) = (
        vec![Arc::clone(&whole), Arc::clone(&part)],
        colour.map_or(Handle::NULL, |_| Handle::of(&part)),
    );
    let work = move || {
        whole
            .rank
            .split(colour, key, &part.settings.builder, &part.rank)?
            .into_iter()
            .for_each(|joined| adopt(&part, joined));
        Ok(())
    };
    start(SetUp::new(comms, work), handle, out)
}

/// Gives the caller its handle first, so that another thread can abort it.
fn start(set_up: SetUp, handle: Handle, out: &Out<Handle>) -> Result<Code> {
    out.write("comm", handle)?;
    set_up.start().inspect_err(|_| _ = (handle.remove(), out.write("comm", Handle::NULL)))
}

fn adopt(comm: &Comm, joined: Communicator) {
    if settings::prints_communicators() {
        print(&format!(
            "[{}] NCCL INFO rankfold {} is in use in place of NCCL: rank {} of {}{} on {}, over {} memory",
            process::id(),
            env!("CARGO_PKG_VERSION"),
            joined.rank(),
            joined.world_size(),
            comm.settings.name.as_ref().map_or(String::new(), |name| format!(" in {name:?}")),
            comm.device,
            joined.link(),
        ));
    }
    comm.rank.resolve(Ok(joined));
}

fn destroy(handle: Handle) -> Result {
    let comm = begin_to_finalize(handle)?;
    let is_known_to_have_failed = comm.has_reported.load(SeqCst) || comm.failure.get().is_some();
    // The handle lives meanwhile, so that a watchdog can still abort it. A failure that only this finds
    // keeps its trap, because few callers look at this result.
    let outcome = if is_known_to_have_failed { Ok(()) } else { settle(&comm).map(drop) };
    let is_ours_to_end = handle.remove().is_ok();
    if is_ours_to_end && outcome.is_ok() {
        abort(&comm);
    }
    outcome
}

fn begin_to_finalize(handle: Handle) -> Result<Arc<Comm>> {
    let comm = handle.get()?;
    if comm.set_ups.load(SeqCst) > 0 && group::is_open() {
        return Err(Failure::usage(
            "the communicator's join or split may be waiting for the end of this group",
        ));
    }
    comm.is_finalizing.store(true, SeqCst);
    Ok(comm)
}

/// Waits until it is finalized. Each pending call and set-up has its deadline.
fn settle(comm: &Comm) -> Result<Code> {
    wait_until(Duration::MAX, || !matches!(comm.state(), Ok(Code::InProgress)));
    comm.state()
}

fn abort(comm: &Comm) {
    let is_busy = || matches!(comm.rank.is_idle(), Ok(false));
    let need_not_wait = || !is_busy() || comm.may_be_held_up();
    wait_until(ABORT_GRACE, || need_not_wait() || comm.rank.check().is_err());
    let is_news = !comm.has_reported.load(SeqCst)
        && !comm.is_finalizing.load(SeqCst)
        && comm.rank.rank_and_world().is_ok();
    if let Some(error) = comm.rank.check().err().filter(|_| is_news) {
        let _ = writeln!(
            io::stderr(),
            "rankfold: a communicator was aborted after a call had failed: {error}"
        );
    }
    if is_busy() || !comm.is_finalizing.load(SeqCst) {
        comm.rank.abort();
    }
    wait_until(ABORT_WAIT, need_not_wait);
}

fn wait_until(patience: Duration, has_ended: impl Fn() -> bool) {
    let start = Instant::now();
    while !has_ended() && start.elapsed() < patience {
        thread::sleep((start.elapsed() / 8).min(Duration::from_millis(2)));
    }
}

fn count(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value)
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| Failure::argument(name, value, "1 or more"))
}
