//! Groups that form and exchange, and the ways in which they fail.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{FdFlags, fcntl_getfd};

use super::{LONG, SHORT, assert_all_say, credentials, each, eventually, hello, join, taken};
use crate::bootstrap::unix::Wait;
use crate::bootstrap::unix::member::Member;
use crate::bootstrap::unix::root::LINGER;
use crate::bootstrap::unix::socket::Connection;
use crate::bootstrap::unix::wire::Message;
use crate::bootstrap::{Bootstrap, Hello, Id, Key, MAX_PART_BYTES, UnixBootstrap};
use crate::{Error, Result};

/// Joins ranks of which the first is the root.
fn connect(ranks: &[(Hello, Duration)]) -> Vec<Result<UnixBootstrap>> {
    let credentials = credentials(&Id::new().unwrap());
    each(ranks.iter().enumerate(), |(index, (hello, timeout))| {
        if index > 0 {
            eventually(|| credentials.call(Instant::now() + LONG).ok());
        }
        UnixBootstrap::connect(&credentials, hello, *timeout)
    })
}

/// Three ranks in rank order.
fn trio(root: usize) -> Vec<UnixBootstrap> {
    let ranks = [0, 1, 2].map(|step| (hello((root + step) % 3, 3), LONG));
    let mut bootstraps: Vec<_> = connect(&ranks).into_iter().map(Result::unwrap).collect();
    bootstraps.rotate_right(root);
    bootstraps
}

/// Each of the three ranks is the root once.
fn assert_refused(hellos: [Hello; 3], text: &str) {
    each(0..3, |root| {
        let ranks = [0, 1, 2].map(|step| (hellos[(root + step) % 3].clone(), LONG));
        assert_all_say(connect(&ranks), text);
    });
}

#[test]
fn ranks_swap_bytes_and_descriptors() {
    let id = Id::new().unwrap();
    each(8..16, |rank| {
        let hello = Hello { here: 8..16, ..hello(rank, 24) };
        let bootstrap = UnixBootstrap::join(Key::Id(&id), hello, LONG).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[rank as u8]).unwrap();
        for round in 0..20 {
            let bytes = |rank: usize| vec![rank as u8; rank * round * 7 % (MAX_PART_BYTES + 1)];
            let has_fd = |rank: usize| !(rank + round).is_multiple_of(3);
            let parts =
                bootstrap.all_gather(&bytes(rank), has_fd(rank).then(|| file.as_fd()), LONG);
            assert_eq!(parts.as_ref().unwrap().len(), 8);
            for (part, peer) in parts.unwrap().into_iter().zip(8..) {
                assert_eq!((part.bytes, part.fd.is_some()), (bytes(peer), has_fd(peer)));
                let Some(fd) = part.fd else { continue };
                assert!(fcntl_getfd(&fd).unwrap().contains(FdFlags::CLOEXEC));
                let mut owner = [0];
                File::from(fd).read_exact_at(&mut owner, 0).unwrap();
                assert_eq!(owner, [peer as u8]);
            }
        }
    });
}

#[test]
fn the_smallest_and_the_largest_group_work() {
    for world in [1, 2, 64] {
        let id = Id::new().unwrap();
        each(0..world, |rank| {
            let bootstrap = join(&id, rank, world).unwrap();
            let parts = bootstrap.all_gather(&[rank as u8; MAX_PART_BYTES], None, Duration::MAX);
            assert!(parts.unwrap().iter().map(|part| part.bytes[0] as usize).eq(0..world));
        });
    }
}

#[test]
fn one_id_forms_group_after_group_even_after_failures() {
    let id = Id::new().unwrap();
    each(0..4, |rank| {
        for round in 0..100u8 {
            let mut hello = hello(rank, 4);
            let is_bad = round % 3 == 1;
            hello.settings.push(("round".into(), format!("{round} {}", is_bad && rank == 2)));
            match UnixBootstrap::join(Key::Id(&id), hello, LONG) {
                Err(Error::RanksDiffer { .. }) if is_bad => {}
                Ok(bootstrap) if !is_bad => drop(bootstrap.all_gather(&[], None, LONG).unwrap()),
                other => panic!("round {round}: {other:?}"),
            }
        }
    });
}

#[test]
fn every_rank_hears_of_a_difference() {
    let with = |odd: Hello| [hello(0, 3), hello(1, 3), odd];
    let set = |value: &str| Hello { settings: vec![("link".into(), value.into())], ..hello(2, 3) };
    assert_refused(with(set("host")), "has peer, but rank 2 has host");
    assert_refused(with(set("host")), "differ in link");
    assert_refused(with(set("\x1b[2J\n")), r"rank 2 has \u{1b}[2J\n");
    assert_refused(with(Hello { settings: Vec::new(), ..hello(2, 3) }), "rank 2 has unset");
    assert_refused(with(Hello { world: 4, ..hello(2, 3) }), "has 3, but rank 2 has 4");
    assert_refused(with(Hello { version: "9.9".into(), ..hello(2, 3) }), "rank 2 has 9.9");
    let ranks = [hello(0, 3), hello(1, 3), Hello { here: 1..3, ..hello(2, 3) }].map(|c| (c, LONG));
    assert_all_say(connect(&ranks), "has 0..3, but rank 2 has 1..3");
}

#[test]
fn every_rank_hears_of_a_wrong_rank_before_its_timeout() {
    let start = Instant::now();
    each([(0, "rank 0 joined twice"), (3, "rank 3 is out of range")], |(rank, text)| {
        assert_refused([hello(0, 3), hello(1, 3), hello(rank, 3)], text);
    });
    assert!(start.elapsed() < 2 * LINGER);
}

#[test]
fn a_late_rank_hears_of_a_difference() {
    let id = Id::new().unwrap();
    let outcomes = each([(0, 2), (1, 3), (2, 3)], |(rank, world)| {
        thread::sleep(if rank == 2 { SHORT } else { Duration::ZERO });
        join(&id, rank, world)
    });
    assert_all_say(outcomes, "world size: rank 0 has 2, but rank 1 has 3");
}

#[test]
fn the_first_timeout_names_the_absent_to_all() {
    let second = Duration::from_secs(1);
    each([[second, LONG], [LONG, second]], |[root, member]| {
        let outcomes = connect(&[(hello(1, 4), root), (hello(3, 4), member)]);
        assert_all_say(outcomes, "ranks 0, 2 did not come within 1s");
    });
}

#[test]
fn a_rank_alone_is_told_of_several_machines() {
    let alone = |id: Id| vec![UnixBootstrap::join(Key::Id(&id), hello(1, 2), Duration::ZERO)];
    let id = Id::new().unwrap();
    assert_all_say(alone(id), "rank 0 did not come within 0ns. Ranks on several machines");
    assert_all_say(alone(Id::of(&id.secret().unwrap(), &[0; 16])), "made on another machine");
}

#[test]
fn a_member_that_dies_in_a_join_is_named() {
    let id = Id::new().unwrap();
    let outcomes = each([0, 2], |rank| {
        if rank == 2 {
            let wait = Wait::from_now(LONG);
            eventually(|| Member::call(&credentials(&id), &hello(1, 3), wait).unwrap());
        }
        join(&id, rank, 3)
    });
    assert_all_say(outcomes, "rank 1 has left");
}

/// Rank 0 of two joins a root that gets as far as its hello, and then does `last`.
fn connect_to_failing_root(last: impl Fn(&Id, Connection)) -> Result<UnixBootstrap> {
    let (id, listener) = taken();
    thread::scope(|scope| {
        let rank = scope.spawn(|| join(&id, 0, 2));
        let (mut member, credentials) =
            (eventually(|| listener.accept().unwrap()), credentials(&id));
        let (nonce, deadline) = (credentials.challenge(&member).unwrap(), Instant::now() + LONG);
        let (answer, _) = member.receive(deadline).unwrap();
        credentials.verify(&member, &nonce, &answer).unwrap();
        member.receive(deadline).unwrap();
        drop(listener);
        last(&id, member);
        rank.join().unwrap()
    })
}

#[test]
fn a_root_that_dies_in_a_join_is_named() {
    let outcome = connect_to_failing_root(|_, member| {
        member.send_now(&Message::Admitted { root: 1 }).unwrap()
    });
    assert_all_say(vec![outcome], "rank 1 has left");
}

#[test]
fn a_rank_that_catches_a_closing_root_tries_again() {
    connect_to_failing_root(|id, member| {
        drop(member);
        join(id, 1, 2).unwrap();
    })
    .unwrap();
}

#[test]
fn a_rank_that_leaves_is_named_in_every_later_exchange() {
    for root in 0..3 {
        let mut bootstraps = trio(root);
        bootstraps.remove(1);
        for _ in 0..2 {
            let outcomes = each(&mut bootstraps, |bootstrap| bootstrap.all_gather(&[], None, LONG));
            assert_all_say(outcomes, "rank 1 has left");
        }
    }
}

#[test]
fn a_rank_that_misses_an_exchange_is_named_to_itself_too() {
    each(0..3, |root| {
        let mut bootstraps = trio(root);
        let late = bootstraps.remove(1);
        let mut outcomes =
            each(&mut bootstraps, |bootstrap| bootstrap.all_gather(&[], None, SHORT));
        outcomes.push(late.all_gather(&[], None, LONG));
        assert_all_say(outcomes, "rank 1 did not come within 300ms");
    });
}

#[test]
fn a_root_that_comes_just_too_late_still_serves() {
    each(trio(0).into_iter().enumerate(), |(rank, bootstrap)| {
        thread::sleep(Duration::from_millis(if rank == 0 { 20 } else { 0 }));
        bootstrap.all_gather(&[], None, if rank == 0 { LONG } else { Duration::ZERO }).unwrap();
        bootstrap.all_gather(&[], None, LONG).unwrap();
    });
}

#[test]
fn bad_arguments_are_refused() {
    let id = Id::new().unwrap();
    let refusal = |hello| vec![UnixBootstrap::join(Key::Id(&id), hello, LONG)];
    assert_all_say(refusal(hello(0, 0)), "1 to 64 ranks");
    assert_all_say(refusal(hello(0, 65)), "1 to 64 ranks");
    assert_all_say(refusal(Hello { world: 1, ..hello(0, 2) }), "`here`");
    let settings = vec![("long".into(), "x".repeat(8 << 10))];
    assert_all_say(refusal(Hello { settings, ..hello(0, 2) }), "`settings`");

    let bootstraps = trio(0);
    assert_all_say(vec![bootstraps[2].all_gather(&[0; MAX_PART_BYTES + 1], None, LONG)], "`bytes`");
    assert_all_say(vec![bootstraps[0].all_gather(&[], None, LONG)], "rank 2 has left");
}
