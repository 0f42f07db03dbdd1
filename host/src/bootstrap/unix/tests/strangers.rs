//! Connections and roots that do not belong to a group.

use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use super::{LONG, SHORT, assert_all_say, credentials, eventually, hello, join, taken};
use crate::bootstrap::id::random;
use crate::bootstrap::unix::handshake::{Credentials, socket_name};
use crate::bootstrap::unix::pending::MAX_PENDING;
use crate::bootstrap::unix::socket::{Broken, Connection, Listener};
use crate::bootstrap::unix::wire::Message;
use crate::bootstrap::{Id, Key, UnixBootstrap};

/// Runs `visit` while a root waits for rank 1, which then joins while the visit's result lives.
fn during_a_join<T>(visit: impl FnOnce(&Credentials) -> T) {
    let id = Id::new().unwrap();
    thread::scope(|scope| {
        let root = scope.spawn(|| join(&id, 0, 2));
        let credentials = credentials(&id);
        connect(&credentials);
        let _visitors = visit(&credentials);
        let start = Instant::now();
        join(&id, 1, 2).unwrap();
        root.join().unwrap().unwrap();
        assert!(start.elapsed() < Duration::from_secs(2));
    });
}

fn connect(credentials: &Credentials) -> UnixStream {
    let address = SocketAddr::from_abstract_name(&credentials.name).unwrap();
    eventually(|| UnixStream::connect_addr(&address).ok())
}

/// The root hangs up, and has sent a challenge at most.
fn assert_dropped(mut stranger: UnixStream) {
    stranger.set_read_timeout(Some(LONG)).unwrap();
    let mut heard = Vec::new();
    if let Err(error) = stranger.read_to_end(&mut heard) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    assert!(heard.len() <= Message::Challenge { nonce: [0; 32] }.encode().len());
}

#[test]
fn garbage_is_dropped() {
    let unproved = Message::Hello(hello(1, 2)).encode();
    let guess = Message::Answer { nonce: [0; 32], mac: [0; 32] }.encode();
    during_a_join(|credentials| {
        for bytes in [&b"GET / HTTP/1.1\r\n"[..], &[255; 4], &[0; 4], &unproved, &guess] {
            let mut stranger = connect(credentials);
            stranger.write_all(bytes).unwrap();
            assert_dropped(stranger);
        }
    });
}

#[test]
fn silent_and_slow_strangers_are_bounded_and_delay_nobody() {
    during_a_join(|credentials| {
        let oldest = connect(credentials);
        let mut strangers: Vec<_> = (0..MAX_PENDING).map(|_| connect(credentials)).collect();
        for slow in strangers.iter_mut().step_by(2) {
            slow.write_all(&[65, 0, 0, 0, 2]).unwrap();
        }
        assert_dropped(oldest);
        strangers
    });
}

#[test]
fn a_wrong_secret_does_not_get_in() {
    during_a_join(|credentials| {
        let wrong = Credentials { secret: [0; 32], ..credentials.clone() };
        assert!(matches!(wrong.call(Instant::now() + LONG), Err(Broken::Peer)));
    });
}

#[test]
fn another_user_is_neither_member_nor_root() {
    let uid = Some(rustix::process::geteuid().as_raw() ^ 1);
    during_a_join(|credentials| {
        let picky = Credentials { uid, ..credentials.clone() };
        assert!(matches!(picky.call(Instant::now() + LONG), Err(Broken::Peer)));
    });
    let (id, listener) = taken();
    let picky = Credentials { uid, ..credentials(&id) };
    let _caller = connect(&picky);
    let caller = eventually(|| listener.accept().unwrap());
    assert!(matches!(picky.challenge(&caller), Err(Broken::Peer)));
}

#[test]
fn a_proof_that_is_passed_on_does_not_get_in() {
    during_a_join(|credentials| {
        let (name, deadline) = (socket_name(&random().unwrap()), Instant::now() + LONG);
        let listener = Listener::bind(&name).unwrap().unwrap();
        let misled = Credentials { name, ..credentials.clone() };
        thread::scope(|scope| {
            scope.spawn(|| assert!(misled.call(deadline).is_err()));
            let mut member = eventually(|| listener.accept().unwrap());
            let own_name = socket_name(&random().unwrap());
            let mut root = Connection::open(&own_name, &credentials.name).unwrap().unwrap();
            member.send_now(&root.receive(deadline).unwrap().0).unwrap();
            root.send_now(&member.receive(deadline).unwrap().0).unwrap();
            assert!(matches!(root.receive(deadline), Err(Broken::Peer)));
        });
    });
}

#[test]
fn a_root_without_the_secret_hears_no_hello() {
    let (id, listener) = taken();
    thread::scope(|scope| {
        let rank = scope.spawn(|| UnixBootstrap::join(Key::Id(&id), hello(0, 2), SHORT));
        let (mut member, deadline) =
            (eventually(|| listener.accept().unwrap()), Instant::now() + LONG);
        member.send_now(&Message::Challenge { nonce: [0; 32] }).unwrap();
        let (Message::Answer { mac, .. }, _) = member.receive(deadline).unwrap() else { panic!() };
        member.send_now(&Message::Proof { mac }).unwrap();
        assert!(matches!(member.receive(deadline), Err(Broken::Peer)));
        assert_all_say(vec![rank.join().unwrap()], "is not of this group");
    });
}
