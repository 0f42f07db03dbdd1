//! The frame parser, on good and bad bytes.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::bootstrap::MAX_PART_BYTES;
use crate::bootstrap::fault::Fault;
use crate::bootstrap::hello::{Hello, VERSION};
use crate::bootstrap::unix::wire::{
    MAX_BODY_BYTES, MAX_HELLO_BYTES, Malformed, Message, Parsed, parse,
};

fn messages() -> impl Strategy<Value = Message> {
    let (rank, bytes) = (any::<usize>, any::<[u8; 32]>);
    let text = || vec(any::<char>(), 0..20).prop_map(String::from_iter);
    let here = || (0..1000usize, 0..=64usize).prop_map(|(start, len)| start..start + len);
    let timeout = || any::<u64>().prop_map(Duration::from_nanos);
    let faults = prop_oneof![
        (text(), rank(), text(), rank(), text()).prop_map(
            |(setting, rank, value, peer, peer_value)| {
                Fault::Differ { setting, rank, value, peer, peer_value }
            }
        ),
        rank().prop_map(|rank| Fault::Duplicate { rank }),
        (rank(), here()).prop_map(|(rank, here)| Fault::OutOfRange { rank, here }),
        (vec(rank(), 0..=64), timeout())
            .prop_map(|(ranks, timeout)| Fault::Absent { ranks, timeout }),
        rank().prop_map(|rank| Fault::Lost { rank }),
    ];
    prop_oneof![
        bytes().prop_map(|nonce| Message::Challenge { nonce }),
        (bytes(), bytes()).prop_map(|(nonce, mac)| Message::Answer { nonce, mac }),
        bytes().prop_map(|mac| Message::Proof { mac }),
        (rank(), rank(), here(), vec((text(), text()), 0..8)).prop_map(
            |(rank, world, here, settings)| {
                Message::Hello(Hello { version: VERSION.into(), rank, world, here, settings })
            }
        ),
        rank().prop_map(|root| Message::Admitted { root }),
        timeout().prop_map(|timeout| Message::Overdue { timeout }),
        faults.prop_map(Message::Failed),
        Just(Message::Welcome),
        (vec(any::<u8>(), 0..=MAX_PART_BYTES), any::<bool>())
            .prop_map(|(bytes, has_fd)| Message::Part { bytes, has_fd }),
    ]
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// Whatever is accepted has one spelling, and nothing asks for more than a frame.
fn check_any(frame: &[u8]) {
    match parse(frame) {
        Ok(Parsed::Whole(Message::Hello(hello))) if hello.version != VERSION => {}
        Ok(Parsed::Whole(message)) => assert_eq!(message.encode(), frame),
        Ok(Parsed::Needs(bytes)) => assert!((1..=MAX_BODY_BYTES).contains(&bytes)),
        Err(Malformed) => {}
    }
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn a_message_comes_back(message in messages()) {
        prop_assert_eq!(parse(&message.encode()), Ok(Parsed::Whole(message)));
    }

    #[test]
    fn a_cut_frame_asks_for_no_more_than_its_rest(message in messages(), cut: Index) {
        let frame = message.encode();
        let cut = cut.index(frame.len());
        let end = if cut < 4 { 4 } else { frame.len() };
        prop_assert_eq!(parse(&frame[..cut]), Ok(Parsed::Needs(end - cut)));
    }

    #[test]
    fn a_body_of_the_wrong_length_is_refused(message in messages(), cut: Index, extra: u8) {
        let body = &message.encode()[4..];
        prop_assert_eq!(parse(&framed(&body[..cut.index(body.len())])), Err(Malformed));
        prop_assert_eq!(parse(&framed(&[body, &[extra]].concat())), Err(Malformed));
    }

    #[test]
    fn arbitrary_bytes_are_harmless(tag in 0..12u8, bytes in vec(any::<u8>(), 0..80)) {
        check_any(&bytes);
        check_any(&framed(&[&[tag], &bytes[..]].concat()));
    }

    #[test]
    fn a_damaged_frame_is_harmless(message in messages(), at: Index, byte: u8) {
        let mut frame = message.encode();
        *at.get_mut(&mut frame) = byte;
        check_any(&frame);
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header(bytes in MAX_BODY_BYTES as u32 + 1..) {
        prop_assert_eq!(parse(&bytes.to_le_bytes()), Err(Malformed));
    }

    #[test]
    fn another_versions_hello_is_read_whatever_follows(rest in vec(any::<u8>(), 0..200)) {
        let body = [&[4][..], &3u64.to_le_bytes(), b"9.9", &5u64.to_le_bytes(), &rest].concat();
        let hello = Hello { version: "9.9".into(), rank: 5, ..Hello::default() };
        prop_assert_eq!(parse(&framed(&body)), Ok(Parsed::Whole(Message::Hello(hello))));
    }
}

#[test]
fn sizes_are_bounded() {
    let is_read = |message: Message| parse(&message.encode()).is_ok();
    let part = |len| Message::Part { bytes: vec![0; len], has_fd: false };
    assert!(is_read(part(MAX_PART_BYTES)) && !is_read(part(MAX_PART_BYTES + 1)));
    assert_eq!(parse(&(MAX_BODY_BYTES as u32).to_le_bytes()), Ok(Parsed::Needs(MAX_BODY_BYTES)));

    let hello = |len| {
        let settings = vec![(String::new(), "x".repeat(len))];
        Message::Hello(Hello { version: VERSION.into(), settings, ..Hello::default() })
    };
    // From 128 bytes on, the length of a text takes two.
    let most = MAX_HELLO_BYTES - hello(128).encode().len() + 128;
    assert!(is_read(hello(most)) && !is_read(hello(most + 1)));

    let (value, peer_value) = ("x".repeat(MAX_HELLO_BYTES), "y".repeat(MAX_HELLO_BYTES));
    let setting = "library version".into();
    assert!(is_read(Message::Failed(Fault::Differ {
        setting,
        rank: 0,
        value,
        peer: 1,
        peer_value
    })));
}

#[test]
fn what_other_versions_read_keeps_its_layout() {
    let number = |n: u64| n.to_le_bytes();
    let (setting, value, peer_value) = ("s".into(), "a".into(), "b".into());
    let differ = Fault::Differ { setting, rank: 2, value, peer: 3, peer_value };
    let (one, two, three) = (number(1), number(2), number(3));
    let layouts: [(_, &[&[u8]]); _] = [
        (Message::Challenge { nonce: [7; 32] }, &[&[1], &[7; 32]]),
        (Message::Answer { nonce: [7; 32], mac: [8; 32] }, &[&[2], &[7; 32], &[8; 32]]),
        (Message::Proof { mac: [8; 32] }, &[&[3], &[8; 32]]),
        (Message::Admitted { root: 2 }, &[&[5], &two]),
        (Message::Overdue { timeout: Duration::from_nanos(3) }, &[&[6], &three]),
        (Message::Failed(differ), &[&[7, 1], &one, b"s", &two, &one, b"a", &three, &one, b"b"]),
    ];
    for (message, fields) in layouts {
        assert_eq!(message.encode(), framed(&fields.concat()), "{message:?}");
    }
}
