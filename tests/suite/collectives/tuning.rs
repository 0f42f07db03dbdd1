//! The tuning table: its text, damage to it, and what it changes.

use std::fs;

use rankfold::{
    Algorithm, Communicator, Emulator, EmulatorBuilder, Error, Link, Op, Result, Tuning,
};
use rankfold_tests::backend::{builder, signature_bytes};
use rankfold_tests::data::Type;
use rankfold_tests::method::{Method, OPS};
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::property::{check, tables};
use rankfold_tests::script::{self, Collective, Registered, Step};
use rankfold_tests::table::{Table, WAYS, ZERO_COPY_WAYS};

const VERSION_1: &str = include_str!("../../data/tuning_v1.json");

#[track_caller]
fn assert_damaged(outcome: Result<Tuning>, expected: &str) {
    let Err(error @ Error::BadTuning { .. }) = outcome else { panic!("{expected:?}: {outcome:?}") };
    let message = error.to_string();
    assert!(message.starts_with("cannot use the tuning table: "), "{message:?}");
    assert!(message.contains(expected), "{message:?} does not say {expected:?}");
}

/// Four ranks, whose traffic shows the way that a call took.
struct Meter {
    emulator: Emulator,
    ranks: Vec<Communicator>,
}

impl Meter {
    fn new(tuning: Tuning) -> Self {
        Self::on(4, tuning)
    }

    fn on(gpus: usize, tuning: Tuning) -> Self {
        Self::of(Emulator::builder().gpus(gpus), tuning)
    }

    fn of(machine: EmulatorBuilder, tuning: Tuning) -> Self {
        let emulator = machine.resident_threads(1024).build();
        let devices: Vec<_> = emulator.devices().iter().cycle().take(4).cloned().collect();
        let ranks =
            builder().workspace_bytes(1 << 20).tuning(tuning).for_devices(&devices).unwrap();
        Self { emulator, ranks }
    }

    /// Checks the call's result, and returns the bytes that crossed between the ranks.
    fn bytes(&mut self, step: Step) -> usize {
        let before = self.emulator.peer_bytes();
        script::run(&mut self.ranks, &[step], 1);
        (self.emulator.peer_bytes() - before) as usize
    }

    /// The same in whole messages of `f32`: 12 in one shot, and 6 in two.
    fn messages(&mut self, step: Step) -> usize {
        self.bytes(step) / (4 * step.len)
    }

    /// Whether an all-gather sends flags beside its data.
    fn is_over_channels(&mut self, step: Step) -> bool {
        let zeros = |comm: &Communicator| {
            [1, 4].map(|parts| comm.queue().zeros::<u32>(parts * step.len).unwrap())
        };
        let mut buffers: Vec<_> = self.ranks.iter().map(zeros).collect();
        let before = self.emulator.peer_bytes();
        for (comm, [input, output]) in self.ranks.iter_mut().zip(&mut buffers) {
            comm.all_gather(&*input, output).unwrap();
        }
        self.ranks.iter().for_each(|comm| comm.queue().synchronize().unwrap());
        let beside =
            self.emulator.peer_bytes() - before - signature_bytes(4) - 48 * step.len as u64;
        assert!(beside < 1024, "{beside} bytes went beside the data");
        script::run(&mut self.ranks, &[step], 1);
        beside > 0
    }
}

fn sum(len: usize) -> Step {
    Step::new(Type::F32, len, Method::SUM)
}

fn gather(len: usize) -> Step {
    Step::of(Collective::AllGather { element_bytes: 4 }, len)
}

#[test]
fn a_table_survives_its_text_and_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let round_trip = |tuning: Tuning| {
        let path = folder.path().join("table.json");
        fs::write(&path, tuning.to_string()).unwrap();
        assert_eq!(tuning.to_string().parse::<Tuning>().unwrap(), tuning);
        assert_eq!(Tuning::load(&path).unwrap(), tuning);
    };
    round_trip(Tuning::default());
    round_trip(r#"{"groups":[],"rankfold_tuning":1}"#.parse().unwrap());
    check(50, tables(1 << 40), |table| {
        assert_eq!(table.tuning().to_string().replace([' ', '\n'], ""), table.text());
        round_trip(table.tuning());
    });
}

#[test]
fn a_file_of_version_1_still_loads_and_means_the_same() {
    let tuning: Tuning = VERSION_1.parse().unwrap();
    assert_eq!(VERSION_1.replace('\n', "\r\n\t").parse::<Tuning>().unwrap(), tuning);
    let mut meter = Meter::new(tuning);
    assert_eq!([1020, 1024].map(|len| meter.messages(sum(len))), [6, 12]);
    assert_eq!([1020, 1024].map(|len| meter.is_over_channels(gather(len))), [true, false]);
}

#[test]
fn a_byte_order_mark_changes_nothing() {
    let (marked, folder) = (format!("\u{FEFF}{VERSION_1}"), tempfile::tempdir().unwrap());
    let tuning: Tuning = VERSION_1.parse().unwrap();
    assert_eq!(marked.parse::<Tuning>().unwrap(), tuning);
    let utf_16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf_16, marked.into_bytes()] {
        fs::write(folder.path().join("table.json"), bytes).unwrap();
        assert_eq!(Tuning::load(folder.path().join("table.json")).unwrap(), tuning);
    }
}

#[test]
fn a_file_cut_short_at_any_byte_is_refused() {
    for len in 0..VERSION_1.trim_end().len() {
        assert_damaged(VERSION_1[..len].parse(), "EOF while parsing");
    }
}

#[test]
fn each_kind_of_damage_is_named() {
    let (version, rising) = (r#""rankfold_tuning":1"#, "must start at 0 and rise");
    for (good, bad, cause) in [
        (version, r#""rankfold_tuning":3,"news":[]"#, "it has version 3"),
        (version, r#""rankfold_tuning":0"#, "it has version 0"),
        (version, r#""rankfold_tuning":"1""#, "invalid type: string"),
        (version, r#""version":1"#, "missing field `rankfold_tuning`"),
        (version, r#""rankfold_tuning":1,"notes":1"#, "unknown field `notes`"),
        (r#""all_gather""#, r#""allgather""#, "unknown field `allgather`"),
        (r#""ranks":"#, r#""gpus":"#, "unknown field `gpus`"),
        (r#""registered":[[0,"workspace"]],"#, "", "missing field `registered`"),
        (r#""all_reduce_rms_norm""#, r#""all_reduce""#, "duplicate field `all_reduce`"),
        (r#""peer""#, r#""nvlink""#, "unknown variant `nvlink`"),
        // These would change the bits.
        (r#""raw""#, r#""ring""#, "unknown variant `ring`"),
        (r#""raw""#, r#""tree""#, "unknown variant `tree`"),
        (r#""mailbox""#, r#""raw""#, "unknown variant `raw`"),
        (r#""raw""#, r#""workspace""#, "at line 3"),
        ("[65536,", "[4096,", rising),
        ("[65536,", "[100,", rising),
        ("[[0,", "[[1,", rising),
        (r#"[[0,"raw"]]"#, "[]", rising),
        ("[4096,", "[-1,", "invalid value: integer `-1`"),
        ("[4096,", "[18446744073709551616,", "expected u64"),
        ("[3,4]", "[4,3]", "`ranks` is [4, 3]"),
        ("[3,4]", "[0,4]", "`ranks` is [0, 4]"),
        ("[1,64]", "[1,65]", "`ranks` is [1, 65]"),
        ("[3,4]", "[3]", "invalid length 1"),
        ("\n]}", "\n]}{}", "trailing characters"),
    ] {
        assert!(VERSION_1.contains(good), "{good}");
        assert_damaged(VERSION_1.replacen(good, bad, 1).parse(), cause);
    }
    assert_damaged("[".repeat(100_000).parse(), "at line 1");
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    };
    let padded =
        |len: usize| format!("{VERSION_1}{}", " ".repeat(len - VERSION_1.len())).into_bytes();
    for (path, cause) in [
        (folder.path().join("missing.json"), "No such file"),
        (folder.path().to_owned(), "Is a directory"),
        (write("empty.json", b""), "EOF"),
        (write("binary.json", &[0xFF; 16]), "UTF-8"),
        (write("large.json", &padded((1 << 20) + 1)), "larger than 1 MiB"),
    ] {
        assert_damaged(Tuning::load(&path), cause);
        assert_damaged(Tuning::load(&path), path.to_str().unwrap());
    }
    let largest = write("largest.json", &padded(1 << 20));
    assert_eq!(Tuning::load(largest).unwrap(), VERSION_1.parse().unwrap());
}

#[test]
fn each_list_sets_the_way_of_its_own_calls_from_its_size_on() {
    let table = Table {
        all_reduce: vec![(0, "one-shot"), (8192, "two-shot"), (16_384, "one-shot")],
        norm: vec![(0, "two-shot"), (8192, "one-shot")],
        registered: vec![(0, "two-shot"), (8192, "one-shot"), (12_288, "workspace")],
        all_gather: vec![(0, "mailbox"), (8192, "channels")],
    };
    let mut meter = Meter::new(table.tuning());
    assert_eq!([2044, 2048, 4092, 4096].map(|len| meter.messages(sum(len))), [12, 6, 6, 12]);
    let norm = |rows| Norm::new(1024, Form::Fused).of(sum(rows));
    assert_eq!([1, 2].map(|rows| meter.bytes(norm(rows)) / (4096 * rows)), [6, 12]);
    let registered = |len| Step { registered: Registered::Both, ..sum(len) };
    assert_eq!([2044, 2048, 3072, 4096].map(|len| meter.messages(registered(len))), [6, 12, 6, 12]);
    assert_eq!([2044, 2048].map(|len| meter.is_over_channels(gather(len))), [false, true]);
}

#[test]
fn rules_for_pcie_hold_only_there() {
    let text = Table::reducing("one-shot").text().replace(r#""peer","#, r#""peer","pcie":true,"#);
    let messages = |is_pcie| {
        let machine = Emulator::builder().gpus(4).pcie(is_pcie);
        Meter::of(machine, text.parse().unwrap()).messages(sum(1 << 18))
    };
    assert_eq!([true, false].map(messages), [12, 6]);
}

#[test]
fn a_broadcast_follows_its_own_list_or_else_that_of_the_all_gather() {
    let step = Step::of(Collective::Broadcast { element_bytes: 4, root: 1 }, 1024);
    let traffic = |text: String| Meter::new(text.parse().unwrap()).bytes(step);
    let [mailbox, channels] = ["mailbox", "channels"].map(|way| Table::gathering(way).text());
    let own = mailbox.replace("]]}", r#"]],"broadcast":[[0,"channels"]]}"#);
    let [mailbox, channels, own] = [mailbox, channels, own].map(traffic);
    assert!(mailbox != channels && own == channels, "{mailbox}, {channels}, {own}");
}

#[test]
fn each_way_is_the_algorithm_of_its_name_and_yields_to_a_named_one() {
    let named = [Method::EXACT[0], Method::EXACT[1], Method::EXACT[2], Algorithm::Pull.into()];
    for (way, method) in WAYS.into_iter().zip(named) {
        let mut meter = Meter::new(Table::reducing(way).tuning());
        let traffic = named.map(|method| meter.bytes(Step { method, ..sum(4096) }));
        assert_eq!(traffic.map(|bytes| bytes / 16_384), [12, 6, 6, 6], "{way}");
        // Channels send flags beside the data.
        assert!(traffic[1] < traffic[2].min(traffic[3]), "{traffic:?}");
        assert_eq!(meter.bytes(sum(4096)), meter.bytes(Step { method, ..sum(4096) }), "{way}");
    }
}

#[test]
fn the_first_rules_that_cover_a_group_hold_and_else_the_built_in_ones() {
    let traffic = |gpus, tuning| Meter::on(gpus, tuning).messages(sum(1024));
    let usual = [4, 2].map(|gpus| traffic(gpus, Tuning::default()));
    for (way, other, messages) in [("one-shot", "two-shot", 12), ("two-shot", "one-shot", 6)] {
        let text = Table::reducing(way).text();
        assert_eq!(traffic(4, text.replace("[1,64]", "[4,4]").parse().unwrap()), messages);
        for ranks in ["[1,3]", "[5,64]"] {
            assert_eq!(traffic(4, text.replace("[1,64]", ranks).parse().unwrap()), usual[0]);
        }
        assert_eq!(traffic(4, text.replace("peer", "host").parse().unwrap()), usual[0]);
        // Now two sets of rules are for separate GPUs, the second with another way.
        let unshared =
            Table::reducing(other).text().replacen(other, way, 1).replace("true", "false");
        assert_eq!(
            [4, 2].map(|gpus| traffic(gpus, unshared.parse().unwrap())),
            [messages, usual[1]]
        );
    }
}

on_both! {
    fn no_table_changes_a_bit(backend) {
        for (turn, (way, registered_way)) in WAYS.into_iter().zip(ZERO_COPY_WAYS).enumerate() {
            let table = Table { registered: vec![(0, registered_way)], ..Table::reducing(way) };
            for link in [Link::Peer, Link::Host] {
                let settings = builder().link(link).workspace_bytes(256 << 10).tuning(table.tuning());
                let mut steps: Vec<_> =
                    (0..5).map(|i| Step::new(Type::ALL[(i + turn) % 3], 1031, OPS[i]).varied(i)).collect();
                steps.extend(
                    [Registered::Input, Registered::Both].map(|registered| Step { registered, ..sum(1024) }),
                );
                steps.extend(
                    [Form::Fused, Form::Split]
                        .map(|form| Norm::new(576, form).of(Step::new(Type::Bf16, 3, Op::Sum))),
                );
                script::run(&mut settings.for_devices(&backend.devices(4)).unwrap(), &steps, 1);
            }
        }
    }
}
