//! Frames and descriptors over abstract Unix sockets, with a deadline on every wait.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::wire::{self, Message, Parsed};
use crate::{Error, Result};

/// How long past its deadline a rank waits for a outcome, or takes to hand one out.
pub(super) const GRACE: Duration = Duration::from_millis(500);

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

/// Why a connection is of no more use.
#[derive(Debug)]
pub(super) enum Broken {
    /// The peer has closed it, or has sent what no rank would.
    Peer,
    /// The peer has let the deadline pass.
    Late,
    /// This process is at fault.
    Local(Error),
}

impl From<Error> for Broken {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

pub(super) struct Listener(OwnedFd);

impl Listener {
    /// Listens at `name`, unless another socket has it.
    pub fn bind(name: &str) -> Result<Option<Self>> {
        let socket = open()?;
        match net::bind(&socket, &address(name)?) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            outcome => outcome.map_err(failed("bind"))?,
        }
        net::listen(&socket, BACKLOG).map_err(failed("listen"))?;
        Ok(Some(Self(socket)))
    }

    /// Takes a waiting connection, if there is one.
    pub fn accept(&self) -> Result<Option<Connection>> {
        match net::accept_with(&self.0, FLAGS) {
            Ok(socket) => Ok(Some(Connection::over(socket))),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(errno) => Err(failed("accept")(errno)),
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A message, and the descriptor that came with it.
pub(super) type Delivery = (Message, Option<OwnedFd>);

pub(super) struct Connection {
    socket: OwnedFd,
    /// What has come of the next frame.
    frame: Vec<u8>,
    attached: Option<OwnedFd>,
}

impl Connection {
    /// Connects a socket named `from` to `to`, unless nothing accepts there now.
    pub fn open(from: &str, to: &str) -> Result<Option<Self>> {
        let socket = open()?;
        net::bind(&socket, &address(from)?).map_err(failed("bind"))?;
        match net::connect(&socket, &address(to)?) {
            Ok(()) => Ok(Some(Self::over(socket))),
            Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(errno) => Err(failed("connect")(errno)),
        }
    }

    fn over(socket: OwnedFd) -> Self {
        Self { socket, frame: Vec::new(), attached: None }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn peer_is_user(&self, uid: u32) -> bool {
        peer_uid(self.fd()) == Some(uid)
    }

    pub fn peer_is_named(&self, name: &str) -> bool {
        let peer = net::getpeername(&self.socket).ok().flatten();
        let peer = peer.and_then(|peer| SocketAddrUnix::try_from(peer).ok());
        peer.is_some_and(|peer| peer.abstract_name() == Some(name.as_bytes()))
    }

    /// Sends a message without waiting. A peer that keeps to the protocol always has room for it.
    pub fn send_now(&self, message: &Message) -> Result<(), Broken> {
        self.send(message, None, Instant::now())
    }

    pub fn send(
        &self,
        message: &Message,
        mut fd: Option<BorrowedFd<'_>>,
        deadline: Instant,
    ) -> Result<(), Broken> {
        let frame = message.encode();
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if fd.is_some() {
                control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
            }
            let flags = SendFlags::NOSIGNAL;
            match net::sendmsg(&self.socket, &[IoSlice::new(rest)], &mut control, flags) {
                Ok(sent) => (rest, fd) = (&rest[sent..], None),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if Instant::now() >= deadline => {
                    // The peer would take a later frame for the rest of this one.
                    let _ = net::shutdown(&self.socket, net::Shutdown::Write);
                    return Err(Broken::Late);
                }
                Err(Errno::AGAIN) => drop(wait([self.fd()], PollFlags::OUT, deadline)?),
                // A user's descriptors in flight count against the limit too, until they are read.
                Err(Errno::TOOMANYREFS) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(1));
                }
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => return Err(Broken::Peer),
                Err(errno) => return Err(failed("sendmsg")(errno).into()),
            }
        }
        Ok(())
    }

    pub fn receive(&mut self, deadline: Instant) -> Result<Delivery, Broken> {
        loop {
            match self.try_receive()? {
                Some(delivery) => return Ok(delivery),
                None if Instant::now() >= deadline => return Err(Broken::Late),
                None => drop(readable([self.fd()], deadline)?),
            }
        }
    }

    /// The next message, if all of it has come.
    pub fn try_receive(&mut self) -> Result<Option<Delivery>, Broken> {
        loop {
            match wire::parse(&self.frame).map_err(|_| Broken::Peer)? {
                Parsed::Needs(bytes) if self.read(bytes)? => {}
                Parsed::Needs(_) => return Ok(None),
                Parsed::Whole(message) => {
                    self.frame.clear();
                    let fd = self.attached.take();
                    return match (matches!(message, Message::Part { has_fd: true, .. }), &fd) {
                        (true, None) => Err(failed("recvmsg")(Errno::MFILE).into()),
                        (false, Some(_)) => Err(Broken::Peer),
                        _ => Ok(Some((message, fd))),
                    };
                }
            }
        }
    }

    /// Reads up to `bytes`, and says whether to try again. It never reads past a frame's end, so a
    /// descriptor stays with its frame.
    fn read(&mut self, bytes: usize) -> Result<bool, Broken> {
        let mut buffer = vec![0; bytes];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (into, flags) = (&mut [IoSliceMut::new(&mut buffer)], RecvFlags::CMSG_CLOEXEC);
        let received = match net::recvmsg(&self.socket, into, &mut control, flags) {
            Ok(received) if received.bytes > 0 => received,
            Ok(_) | Err(Errno::CONNRESET) => return Err(Broken::Peer),
            Err(Errno::INTR) => return Ok(true),
            Err(Errno::AGAIN) => return Ok(false),
            Err(errno) => return Err(failed("recvmsg")(errno).into()),
        };
        let mut fds = Vec::from_iter(self.attached.take());
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if fds.len() > 1 {
            return Err(Broken::Peer);
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(failed("recvmsg")(Errno::MFILE).into());
        }
        self.attached = fds.pop();
        self.frame.extend_from_slice(&buffer[..received.bytes]);
        Ok(true)
    }
}

/// Waits until a socket has news, a signal comes or the deadline passes, and says which have news.
pub(super) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    deadline: Instant,
) -> Result<Vec<bool>> {
    wait(sockets, PollFlags::IN, deadline)
}

/// Turns a system call's failure into an error.
pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| {
        let remedy = match errno {
            Errno::MFILE | Errno::TOOMANYREFS => ": raise the limit with `ulimit -n`",
            _ => "",
        };
        Error::Join { cause: format!("{call} failed: {errno}{remedy}") }
    }
}

fn wait<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    events: PollFlags,
    deadline: Instant,
) -> Result<Vec<bool>> {
    let watch = |socket| PollFd::from_borrowed_fd(socket, events);
    let mut watched: Vec<_> = sockets.into_iter().map(watch).collect();
    let left = deadline.saturating_duration_since(Instant::now());
    let left = Timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ };
    match rustix::event::poll(&mut watched, Some(&left)) {
        Ok(_) | Err(Errno::INTR) => Ok(watched.iter().map(|fd| !fd.revents().is_empty()).collect()),
        Err(errno) => Err(failed("poll")(errno)),
    }
}

/// rustix's `socket_peercred` keeps the peer's pid in a type that cannot be 0, which is what the
/// kernel reports for a peer in another pid namespace.
fn peer_uid(socket: BorrowedFd<'_>) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut bytes = size_of_val(&peer) as libc::socklen_t;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: `socket` is open, and the kernel writes at most `bytes` to `peer`, which is its size.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut peer).cast(), &mut bytes)
    };
    (status == 0).then_some(peer.uid)
}

fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).map_err(failed("socket"))
}

fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed("naming a socket"))
}
