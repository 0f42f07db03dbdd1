//! What a caller learns of a failure: its class, and the events in the log.

use std::fs;
use std::time::Duration;

use rankfold::{Emulator, ErrorKind, Link, Op};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::children::Children;
use tracing::Level;

#[test]
fn errors_fall_into_the_classes_that_a_caller_acts_on() {
    let devices = Backend::EMULATOR.devices(2);
    let mut ranks = builder().timeout(Duration::from_millis(5)).for_devices(&devices).unwrap();
    let (comm, apart) = (&mut ranks[0], Emulator::builder().gpus(2).peer_access(false).build());
    let mut values = comm.queue().zeros::<f32>(4).unwrap();
    let errors = [
        comm.broadcast(&mut values, 2).unwrap_err(),
        comm.queue().zeros::<f32>(1 << 40).unwrap_err(),
        builder().link(Link::Peer).for_devices(apart.devices()).unwrap_err(),
        comm.barrier().and_then(|()| comm.queue().synchronize()).unwrap_err(),
    ];
    let kinds = [ErrorKind::Argument, ErrorKind::Driver, ErrorKind::Setup, ErrorKind::Peer];
    assert_eq!(errors.map(|error| error.kind()), kinds);
}

/// A subscriber is global, so this takes a process of its own.
#[test]
fn a_subscriber_sees_the_fallback_the_link_each_plan_and_every_failure() {
    Children::new(1).run(|_| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_max_level(Level::DEBUG);
        tracing::subscriber::set_global_default(
            subscriber.with_writer(file.reopen().unwrap()).finish(),
        )
        .unwrap();

        let apart = Emulator::builder().gpus(2).peer_access(false).build();
        let settings = builder().timeout(Duration::from_millis(5));
        let comm = &mut settings.for_devices(apart.devices()).unwrap()[0];
        let mut values = comm.queue().zeros::<f32>(3).unwrap();
        comm.broadcast(&mut values, 7).unwrap_err();
        comm.all_reduce_in_place(&mut values, Op::Max).unwrap();
        comm.queue().synchronize().unwrap_err();

        let log = fs::read_to_string(file.path()).unwrap();
        for (level, event) in [
            ("WARN", "host memory, because emulated GPU 0 has no peer access"),
            ("INFO", "made a trial exchange"),
            ("INFO", "the link is host memory"),
            ("ERROR", "`root` is 7"),
            ("DEBUG", "all-reduce of 3 × f32 (max): one-shot"),
            ("ERROR", "rank 0 waited 5ms for rank 1"),
        ] {
            let is_it = |line: &str| line.contains(level) && line.contains(event);
            assert!(log.lines().any(is_it), "no {level} {event:?} in\n{log}");
        }
    });
}
