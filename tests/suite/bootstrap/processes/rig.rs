//! What a child needs to become a rank.

use std::convert::Infallible;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rankfold::{Communicator, CommunicatorBuilder, Device, Id, Queue, Result};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::children::Child;
use rankfold_tests::data::Type;
use rankfold_tests::method::Method;
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::script::Step;

/// For joins that should succeed, however slowly the processes start.
pub fn patient() -> CommunicatorBuilder {
    builder().join_timeout(Duration::from_secs(60))
}

pub fn queue(backend: Backend, me: &Child) -> Queue {
    let device = match backend {
        Backend::Emulator(_, schedule) => Backend::Emulator(me.rank as u64, schedule).device(),
        _ => Device::cuda(me.rank % Device::cuda_count().unwrap()).unwrap(),
    };
    Queue::new(&device).unwrap()
}

/// A new id, the same for all children. It waits for them.
pub fn shared_id(me: &Child) -> Id {
    let ids = me.all_gather(&Id::new().unwrap().to_bytes());
    Id::from_bytes(ids[0][..].try_into().unwrap())
}

/// All children join by an id.
pub fn join(builder: &CommunicatorBuilder, queue: &Queue, me: &Child) -> Result<Communicator> {
    builder.join(queue, me.rank, me.world, &shared_id(me))
}

/// All children join through the parent.
pub fn join_through(
    builder: &CommunicatorBuilder,
    queue: &Queue,
    me: &Child,
) -> Result<Communicator> {
    let all_gather = |bytes: &[u8]| Ok::<_, Infallible>(me.all_gather(bytes).concat());
    builder.join_through(queue, me.rank, me.world, all_gather)
}

/// Runs `join` on the child `root` first, and on the others once that listens.
pub fn root_first<R>(me: &Child, root: usize, join: impl FnOnce() -> R) -> R {
    thread::scope(|scope| {
        if me.rank == root {
            scope.spawn(|| {
                await_our_socket();
                me.barrier();
            });
        } else {
            me.barrier();
        }
        join()
    })
}

/// Waits until this process has bound a socket in order to join.
pub fn await_our_socket() {
    let is_ours = |address: SocketAddr| {
        address.as_abstract_name().is_some_and(|name| name.starts_with(b"rankfold"))
    };
    let start = Instant::now();
    while !sockets().into_iter().flatten().any(is_ours) {
        assert!(start.elapsed() < Duration::from_secs(30), "no socket is ours: {:?}", sockets());
        thread::sleep(Duration::from_millis(2));
    }
}

/// Each open descriptor, and what it stands for.
pub fn descriptors() -> Vec<(RawFd, String)> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let target = fs::read_link(entry.path()).ok()?;
        Some((entry.file_name().to_str()?.parse().ok()?, target.display().to_string()))
    };
    fs::read_dir("/proc/self/fd").unwrap().filter_map(describe).collect()
}

/// The address of each open socket. It is an error for one that is not a Unix socket.
pub fn sockets() -> Vec<io::Result<SocketAddr>> {
    let address = |(number, _): (RawFd, String)| {
        // SAFETY: it is only duplicated, which fails if another thread has closed it since.
        let copy = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?;
        Some(UnixStream::from(copy).local_addr())
    };
    let all = descriptors().into_iter().filter(|(_, target)| target.starts_with("socket:"));
    all.filter_map(address).collect()
}

/// Uses each protocol, and checks the results. It waits for all children first.
pub fn assert_healthy(comm: &mut Communicator, me: &Child) {
    let steps = [0, 1, 2, 0].map(|method| Step::new(Type::F32, 300, Method::EXACT[method]));
    let mut script = RankScript::new(comm, &steps);
    script.refresh(Data::Random, comm.world_size() as u64);
    me.barrier();
    script.call(comm).unwrap();
    script.check();
}

/// Repeats the script until it fails, and has `victim` killed while it does so too. A call that
/// ends well must be right. It gives the error, and how long the last call took.
pub fn call_until_killed(
    comm: &mut Communicator,
    script: &mut RankScript,
    me: &Child,
    victim: usize,
) -> (rankfold::Error, Duration) {
    me.barrier();
    thread::scope(|scope| {
        let mut round = 0;
        loop {
            script.refresh(Data::Integers, round);
            let start = Instant::now();
            let enqueued = script.enqueue(comm);
            if round == 2 && me.rank == victim {
                scope.spawn(|| me.kill(victim));
            }
            if let Err(error) = enqueued.and_then(|()| comm.queue().synchronize()) {
                // The victim may be one round ahead.
                assert!(round > 0, "a call failed before the kill: {error}");
                return (error, start.elapsed());
            }
            script.check();
            round += 1;
        }
    })
}

/// Asserts that the outcome is an error that matches the pattern, and gives its text.
macro_rules! assert_error {
    ($outcome:expr, $pattern:pat $(if $guard:expr)?) => {
        match $outcome.map(drop) {
            Err(error) if matches!(&error, $pattern $(if $guard)?) => error.to_string(),
            other => panic!("expected {}, not {other:?}", stringify!($pattern $(if $guard)?)),
        }
    };
}
pub(crate) use assert_error;
