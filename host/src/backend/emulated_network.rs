//! The emulator's stand-in for NCCL, between processes that pose as several machines.
//!
//! Each group of steps is a launch of one thread, which moves bytes over Unix sockets. Like NCCL, it
//! compares nothing, waits for as long as a peer stays away, and sends wrong bytes once it is
//! aborted. The first step from one rank to another holds the host until both have come. Unlike NCCL, it
//! reduces in rank order, and all messages of a group progress together.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rankfold_kernels::number::Folded;
use rankfold_kernels::reduce_op::ReduceOp;
use rankfold_kernels::span::Span;
use rankfold_kernels::{Global, Pack, Thread};

use super::network::{NcclFailure, Network, NetworkComm, Operator, Step, StepKind, UniqueId};
use super::{KernelCall, Stream};
use crate::{Error, Result, Shape};

const PAUSE: Duration = Duration::from_millis(1);
const PACK: usize = Pack::BYTES as usize;

/// NCCL's codes.
const INTERNAL_ERROR: i32 = 3;
const REMOTE_ERROR: i32 = 6;

/// The bytes of an id that are in use.
const ID_BYTES: usize = 16;

pub(crate) struct EmulatedNetwork;

struct Sockets {
    rank: usize,
    /// By peer, this rank included.
    to: Vec<UnixStream>,
    from: Vec<UnixStream>,
    is_broken: AtomicBool,
    is_aborted: AtomicBool,
}

struct EmulatedComm {
    sockets: Arc<Sockets>,
    /// Each is a peer, and whether this rank sends to it or receives from it.
    connected: HashSet<(usize, bool)>,
    connecting: Vec<(usize, bool)>,
    steps: Arc<[Step]>,
}

#[derive(Clone)]
struct Group(Arc<Sockets>, Arc<[Step]>);

impl Network for EmulatedNetwork {
    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = [0; 128];
        getrandom::fill(&mut id[..ID_BYTES]).map_err(failed)?;
        Ok(UniqueId(id))
    }

    fn connect(
        &self,
        _: &dyn Stream,
        id: UniqueId,
        (rank, world): (usize, usize),
        gives_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn NetworkComm>> {
        let id: u128 = bytemuck::pod_read_unaligned(&id.0[..ID_BYTES]);
        let address = |rank| SocketAddr::from_abstract_name(format!("emulated-nccl-{id:x}-{rank}"));
        let connect = || -> io::Result<Sockets> {
            let listener = UnixListener::bind_addr(&address(rank)?)?;
            listener.set_nonblocking(true)?;
            let (mut to, mut from) = (Vec::new(), Vec::new());
            for peer in 0..world {
                let socket = retry(|| UnixStream::connect_addr(&address(peer)?), gives_up)?;
                to.push_mut(socket).write_all(&(rank as u32).to_be_bytes())?;
            }
            for _ in 0..world {
                let (mut socket, mut peer) = (retry(|| listener.accept(), gives_up)?.0, [0; 4]);
                socket.set_nonblocking(true)?;
                retry(|| socket.read_exact(&mut peer), gives_up)?;
                from.push((peer, socket));
            }
            to.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
            from.sort_by_key(|(peer, _)| *peer);
            let from = from.into_iter().map(|(_, socket)| socket).collect();
            Ok(Sockets { rank, to, from, is_broken: false.into(), is_aborted: false.into() })
        };
        let (sockets, connected) = (Arc::new(connect().map_err(failed)?), HashSet::new());
        Ok(Box::new(EmulatedComm { sockets, connected, connecting: Vec::new(), steps: [].into() }))
    }
}

impl NetworkComm for EmulatedComm {
    unsafe fn begin_enqueue(&mut self, _: &dyn Stream, steps: &[Step]) -> Result<(), NcclFailure> {
        let rank = self.sockets.rank;
        for (peer, sends) in
            (0..self.sockets.to.len()).flat_map(|peer| [(peer, true), (peer, false)])
        {
            let (sender, receiver) = if sends { (rank, peer) } else { (peer, rank) };
            let is_used = steps.iter().any(|step| step.wire_bytes(sender, receiver, sends) > 0);
            if is_used && self.connected.insert((peer, sends)) {
                self.sockets
                    .of(peer, sends)
                    .write_all(&[0])
                    .map_err(|_| NcclFailure::Code(REMOTE_ERROR))?;
                self.connecting.push((peer, sends));
            }
        }
        self.steps = steps.into();
        Ok(())
    }

    fn finish_enqueue(
        &mut self,
        stream: &dyn Stream,
        gives_up: &dyn Fn() -> bool,
    ) -> Result<(), NcclFailure> {
        let gives_up = || {
            // Asking lets the emulator run this rank's earlier work, as a GPU does meanwhile.
            stream.is_idle();
            gives_up()
        };
        let connecting = std::mem::take(&mut self.connecting);
        let sockets = || connecting.iter().map(|&(peer, sends)| self.sockets.of(peer, sends));
        let hear_from_all = || {
            sockets().try_for_each(|mut socket| retry(|| socket.read_exact(&mut [0]), &gives_up))
        };
        // As in NCCL, a rank confirms its connections only once it has made all those of its group.
        hear_from_all()
            .and_then(|()| sockets().try_for_each(|mut socket| socket.write_all(&[0])))
            .and_then(|()| hear_from_all())
            .map_err(|_| NcclFailure::GaveUp)?;
        let group = Group(Arc::clone(&self.sockets), Arc::clone(&self.steps));
        // SAFETY: the caller of `begin_enqueue` has vouched for the memory.
        unsafe { stream.launch(&group, Shape::new(1, 1)) }
            .map_err(|_| NcclFailure::Code(INTERNAL_ERROR))
    }

    fn async_error(&self) -> Option<NcclFailure> {
        self.sockets.is_broken.load(Relaxed).then_some(NcclFailure::Code(REMOTE_ERROR))
    }

    fn close(self: Box<Self>, _: &dyn Fn() -> bool) {}

    fn abort(self: Box<Self>) {
        self.sockets.is_aborted.store(true, Relaxed);
    }
}

impl KernelCall for Group {
    fn name(&self) -> &'static str {
        "emulated_nccl"
    }

    #[cfg(feature = "cuda")]
    fn for_driver(&self) -> (super::Symbol, *const std::ffi::c_void) {
        unreachable!("a real GPU has the real NCCL")
    }

    unsafe fn for_emulator(&self) -> Arc<dyn Fn(Thread<'_>) + Send + Sync> {
        let group = self.clone();
        Arc::new(move |t| group.run(t))
    }
}

impl Group {
    fn run(&self, t: Thread<'_>) {
        let Self(sockets, steps) = self;
        let peers = || 0..sockets.to.len();
        let (mut outgoing, mut incoming) = (vec![Vec::new(); peers().len()], Vec::new());
        for peer in peers() {
            steps.iter().for_each(|step| outgoing[peer].extend(step.sent(t, sockets.rank, peer)));
            let bytes = steps.iter().map(|step| step.wire_bytes(peer, sockets.rank, false)).sum();
            incoming.push(vec![0; bytes]);
        }
        if !sockets.exchange(t, &outgoing, &mut incoming) {
            return;
        }
        for step in steps.iter() {
            let take = |peer: usize| {
                incoming[peer].drain(..step.wire_bytes(peer, sockets.rank, false)).collect()
            };
            step.finish(t, peers().map(take).collect());
        }
    }
}

impl Sockets {
    fn of(&self, peer: usize, sends: bool) -> &UnixStream {
        if sends { &self.to[peer] } else { &self.from[peer] }
    }

    /// Whether it has ended without an abort.
    fn exchange(&self, t: Thread<'_>, outgoing: &[Vec<u8>], incoming: &mut [Vec<u8>]) -> bool {
        let mut unsent = Vec::from_iter(outgoing.iter().map(Vec::as_slice));
        let mut unfilled = Vec::from_iter(incoming.iter_mut().map(Vec::as_mut_slice));
        let moved = |outcome: io::Result<usize>| match outcome {
            Ok(bytes @ 1..) => bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            _ => {
                self.is_broken.store(true, Relaxed);
                0
            }
        };
        while !self.is_aborted.load(Relaxed) {
            for (mut socket, rest) in
                self.to.iter().zip(&mut unsent).filter(|each| !each.1.is_empty())
            {
                _ = rest.split_off(..moved(socket.write(rest)));
            }
            for (mut socket, rest) in
                self.from.iter().zip(&mut unfilled).filter(|each| !each.1.is_empty())
            {
                let bytes = moved(socket.read(rest));
                _ = rest.split_off_mut(..bytes);
            }
            if unsent.iter().all(|rest| rest.is_empty())
                && unfilled.iter().all(|rest| rest.is_empty())
            {
                return true;
            }
            t.idle(t.clock_ns() + PAUSE.as_nanos() as u64);
        }
        for (socket, rest) in self.to.iter().zip(unsent).filter(|each| !each.1.is_empty()) {
            let (socket, zeros) = (socket.try_clone(), vec![0; rest.len()]);
            std::thread::spawn(move || {
                let mut socket = socket?;
                socket.set_nonblocking(false).and_then(|()| socket.write_all(&zeros))
            });
        }
        false
    }
}

impl Step {
    fn bytes(&self) -> usize {
        self.len * self.number.bytes() as usize
    }

    fn operator(&self) -> Option<Operator> {
        match self.kind {
            StepKind::AllReduce(op) | StepKind::ReduceScatter(op) | StepKind::Reduce(op, _) => {
                Some(op)
            }
            _ => None,
        }
    }

    /// What goes from `sender` to `receiver`, one of which is this rank. In a reduction, a pack for any
    /// factor comes first.
    fn wire_bytes(&self, sender: usize, receiver: usize, is_sender: bool) -> usize {
        let travels = match self.kind {
            StepKind::AllReduce(_) | StepKind::ReduceScatter(_) | StepKind::AllGather => true,
            StepKind::Reduce(_, root) => receiver == root,
            StepKind::Broadcast(root) => sender == root,
            StepKind::Send(peer) => is_sender && receiver == peer,
            StepKind::Recv(peer) => !is_sender && sender == peer,
        };
        usize::from(travels) * (self.operator().map_or(0, |_| PACK) + self.bytes())
    }

    fn sent(&self, t: Thread<'_>, rank: usize, peer: usize) -> Vec<u8> {
        if self.wire_bytes(rank, peer, true) == 0 {
            return Vec::new();
        }
        let mut factor = match self.operator() {
            Some(Operator::Factor(bits)) => bits.to_le_bytes().into(),
            Some(Operator::FactorAt(address)) => load(t, address, self.number.bytes() as usize),
            _ => Vec::new(),
        };
        factor.resize(self.operator().map_or(0, |_| PACK), 0);
        let part = if let StepKind::ReduceScatter(_) = self.kind { peer } else { 0 };
        [factor, load(t, self.input + (part * self.bytes()) as u64, self.bytes())].concat()
    }

    /// Writes the output from what each rank has sent.
    fn finish(&self, t: Thread<'_>, parts: Vec<Vec<u8>>) {
        let Some(operator) = self.operator().filter(|_| !parts[0].is_empty()) else {
            return store(t, self.output, &parts.concat());
        };
        let (op, has_factor) =
            if let Operator::Plain(op) = operator { (op, false) } else { (ReduceOp::Sum, true) };
        let reduce = |offset: usize| {
            let mut folded = Folded::default();
            for (rank, part) in parts.iter().enumerate() {
                let factor = has_factor.then(|| self.number.factor(pack_of(part)));
                self.number.take(op, &mut folded, pack_of(&part[offset..]), factor, rank == 0);
            }
            self.number.finish(op, folded, parts.len() as u32).0
        };
        let words = Vec::from_iter((PACK..parts[0].len()).step_by(PACK).map(reduce));
        store(t, self.output, &bytemuck::cast_slice(&words)[..self.bytes()]);
    }
}

/// The first bytes, filled up with zeros.
fn pack_of(bytes: &[u8]) -> Pack {
    Pack(bytemuck::cast(std::array::from_fn::<_, PACK, _>(|at| {
        bytes.get(at).copied().unwrap_or(0)
    })))
}

fn load(t: Thread<'_>, address: u64, bytes: usize) -> Vec<u8> {
    let span = Span { start: Global::new(address), bytes: bytes as u64 };
    // SAFETY: the emulator checks every access.
    let pack = |index| unsafe { span.window(index).load_any(t, 0).0 };
    let words = Vec::from_iter((0..span.bytes.div_ceil(Pack::BYTES)).map(pack));
    bytemuck::cast_slice(&words)[..bytes].to_vec()
}

fn store(t: Thread<'_>, address: u64, bytes: &[u8]) {
    let span = Span { start: Global::new(address), bytes: bytes.len() as u64 };
    for (index, pack) in (0..).zip(bytes.chunks(PACK)) {
        // SAFETY: the emulator checks every access.
        unsafe { span.window(index).store_any(t, 0, pack_of(pack)) };
    }
}

fn retry<T>(
    mut attempt: impl FnMut() -> io::Result<T>,
    gives_up: &dyn Fn() -> bool,
) -> io::Result<T> {
    loop {
        match attempt() {
            Ok(done) => return Ok(done),
            Err(_) if gives_up() => {
                return Err(io::Error::other("the other machines did not answer in time"));
            }
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Join { cause: format!("the emulated network failed: {error}") }
}
