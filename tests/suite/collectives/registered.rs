//! Registered buffers: ranks that disagree or stay away, and how long the memory lives.

use std::time::Duration;

use rankfold::{Algorithm, Buffer, Communicator, Emulator, Error, Link, Op, Reduction, Result};
use rankfold::{Schedule, bf16, f16};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::Type;
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::Staller;
use rankfold_tests::on_both;
use rankfold_tests::script::{self, Registered, Step};
use rankfold_tests::table::Table;

use crate::failures::bad_input::assert_refused;
use crate::failures::timeouts::blame;

const PULL: Reduction = Op::Sum.using(Algorithm::Pull);
const SHORT: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(20);

fn group(
    backend: Backend,
    world: usize,
    way: &'static str,
    timeout: Duration,
) -> Vec<Communicator> {
    let settings = builder().link(Link::Peer).timeout(timeout).workspace_bytes(256 << 10);
    settings.tuning(Table::registered(way).tuning()).for_devices(&backend.devices(world)).unwrap()
}

fn filled(comm: &Communicator, len: usize, value: f32) -> Buffer<f32> {
    let mut buffer = comm.registered_zeros(len).unwrap();
    buffer.write(&vec![value; len]).unwrap();
    buffer
}

fn outcomes(ranks: &[Communicator]) -> Vec<Result<()>> {
    ranks.iter().map(|comm| comm.queue().synchronize()).collect()
}

/// Resets, and passes the peer barrier of several channels more than once, so that a stale header
/// would show.
fn assert_recovers(ranks: &mut [Communicator]) {
    Communicator::reset_all(ranks).unwrap();
    let step = Step { registered: Registered::Both, ..Step::new(Type::F32, 3000, Algorithm::Pull) };
    script::run(
        ranks,
        &[step, step.varied(2), Step { registered: Registered::Neither, ..step }],
        1,
    );
}

/// Of two ranks, one passes a buffer from `registered_zeros` and one does not.
pub fn assert_buffers_are_ordinary(ranks: &mut [Communicator]) {
    let (mut a, mut b) = (
        ranks[0].registered_zeros(3000).unwrap(),
        ranks[1].queue().upload(&[2.0f32; 3000]).unwrap(),
    );
    assert_eq!(a.to_vec().unwrap(), [0.0f32; 3000]);
    a.write(&[1.0; 3000]).unwrap();
    ranks[0].all_reduce_in_place(&mut a, PULL).unwrap();
    ranks[1].all_reduce_in_place(&mut b, PULL).unwrap();
    assert_eq!([a, b].map(|buffer| buffer.to_vec().unwrap()), [[3.0; 3000]; 2]);
}

/// One rank's side of a pull of `f32`.
#[derive(Clone, Copy, Debug)]
struct Terms {
    len: usize,
    offset: usize,
    op: Op,
    in_place: bool,
    registered: bool,
}

const USUAL: Terms = Terms { len: 64, offset: 0, op: Op::Sum, in_place: false, registered: true };

/// Makes each rank's call, and checks after a reset that the output is poisoned, and that nothing
/// else was written.
fn disagree(ranks: &mut [Communicator], terms: &[Terms]) -> Vec<Result<()>> {
    let buffers = |(comm, terms): (&Communicator, &Terms)| {
        let place = |()| match terms.registered {
            true => Guarded::<f32>::registered(comm, terms.len, terms.offset),
            false => Guarded::at(comm.queue(), terms.len, terms.offset),
        };
        [(); 2].map(place)
    };
    let mut buffers: Vec<_> = ranks.iter().zip(terms).map(buffers).collect();
    for ((comm, terms), [input, output]) in ranks.iter_mut().zip(terms).zip(&mut buffers) {
        let reduction = terms.op.using(Algorithm::Pull);
        match terms.in_place {
            true => comm.all_reduce_in_place(input.view_mut(), reduction).unwrap(),
            false => comm.all_reduce(input.view(), output.view_mut(), reduction).unwrap(),
        }
    }
    let outcomes = outcomes(ranks);
    assert_recovers(ranks);
    for ([input, output], terms) in buffers.iter().zip(terms) {
        let (written, other) = if terms.in_place { (input, output) } else { (output, input) };
        assert!(written.is_poisoned(0..terms.len) && other.is_untouched(), "{terms:?}");
    }
    outcomes
}

/// The rank that noticed, and the one whose call differed from its own.
#[track_caller]
fn mismatch(outcome: &Result<()>) -> (usize, usize) {
    let Err(Error::Mismatch { rank, peer, .. }) = outcome else { panic!("{outcome:?}") };
    (*rank, *peer)
}

on_both! {
    fn a_new_buffer_holds_zeros_even_where_an_old_one_was(backend) {
        let comm = backend.group(1).remove(0);
        for len in [1000, 0, 1000, 7] {
            let mut buffer = comm.registered_zeros::<u8>(len).unwrap();
            assert_eq!((buffer.to_vec().unwrap(), buffer.queue()), (vec![0; len], comm.queue()));
            buffer.write(&vec![0xFF; len]).unwrap();
        }
        assert_refused(comm.registered_zeros::<f32>(usize::MAX), "out of memory");
        assert_refused(
            comm.queue().capture(|| comm.registered_zeros::<f32>(1).map(drop)).map(drop),
            "cannot allocate",
        );
    }

    fn calls_that_differ_are_a_mismatch_and_touch_no_peer_s_buffer(backend) {
        let mut ranks = group(backend, 3, "one-shot", LONG);
        for odd in [
            Terms { len: 68, ..USUAL },
            Terms { len: 63, ..USUAL },
            Terms { offset: 1, ..USUAL },
            Terms { op: Op::Max, ..USUAL },
            Terms { op: Op::Average, ..USUAL },
            Terms { in_place: true, ..USUAL },
        ] {
            let outcomes = disagree(&mut ranks, &[USUAL, odd, USUAL]);
            assert_eq!([mismatch(&outcomes[0]), mismatch(&outcomes[2])], [(0, 1), (2, 1)], "{odd:?}");
            assert!(matches!(mismatch(&outcomes[1]), (1, 0 | 2)), "{odd:?}");
        }
    }

    fn types_that_differ_are_a_mismatch_that_lasts_until_a_reset(backend) {
        let mut ranks = group(backend, 2, "two-shot", LONG);
        let (mut a, mut b) =
            (ranks[0].registered_zeros::<f16>(8).unwrap(), ranks[1].registered_zeros::<bf16>(8).unwrap());
        ranks[0].all_reduce_in_place(&mut a, Op::Sum).unwrap();
        ranks[1].all_reduce_in_place(&mut b, Op::Sum).unwrap();
        assert_refused(b.to_vec(), "ranks 1 and 0 made different calls");
        assert_eq!(mismatch(&a.to_vec().map(drop)), (0, 1));
        assert_eq!(mismatch(&ranks[0].barrier()), (0, 1));
        assert_recovers(&mut ranks);
    }

    fn a_far_longer_or_an_ordinary_buffer_on_one_rank_fails_on_both(backend) {
        let mut ranks = group(backend, 2, "two-shot", SHORT);
        for odd in [Terms { len: 20_000, ..USUAL }, Terms { registered: false, ..USUAL }] {
            for outcome in disagree(&mut ranks, &[USUAL, odd]) {
                assert!(
                    matches!(outcome, Err(Error::Mismatch { .. })),
                    "{odd:?}: {outcome:?}"
                );
            }
        }
    }

    fn an_absent_rank_is_named_and_a_reset_recovers(backend) {
        let mut ranks = group(backend, 3, "two-shot", SHORT);
        for terms in [Terms { len: 5000, ..USUAL }, Terms { registered: false, ..USUAL }] {
            let outcomes = disagree(&mut ranks, &[terms; 2]);
            assert_eq!([blame(&outcomes[0]), blame(&outcomes[1])], [(0, 2), (1, 2)]);
        }
    }

    fn a_buffer_may_be_dropped_with_its_call_pending(backend) {
        let mut ranks = group(backend.scheduled(1, Schedule::Starve(1)), 2, "one-shot", LONG);
        let late = Staller::new(ranks[1].queue());
        let inputs: Vec<_> = ranks.iter().map(|comm| filled(comm, 3000, 2.0)).collect();
        let mut outputs: Vec<_> = ranks.iter().map(|comm| filled(comm, 3000, 0.0)).collect();
        late.stall(Duration::from_millis(5));
        for ((comm, input), output) in ranks.iter_mut().zip(inputs).zip(&mut outputs) {
            comm.all_reduce(&input, output, PULL).unwrap();
        }
        // These would take the places of the inputs, had those been freed.
        let _fresh: Vec<_> = ranks.iter().map(|comm| comm.registered_zeros::<f32>(3000).unwrap()).collect();
        drop(ranks);
        outputs.iter().for_each(|output| assert_eq!(output.to_vec().unwrap(), [4.0; 3000]));
    }

    /// The late rank finds the header of the one that gave up, with its addresses.
    fn a_buffer_dropped_after_a_timeout_outlives_a_late_peer(backend) {
        for drops_rank in [false, true] {
            let mut ranks = group(backend, 2, "two-shot", SHORT);
            let (mut late, mut early) = (ranks.remove(1), ranks.remove(0));
            let (mut a, mut b) = (filled(&early, 3000, 1.0), filled(&late, 3000, 2.0));
            early.all_reduce_in_place(&mut a, PULL).unwrap();
            assert_eq!(blame(&a.to_vec()), (0, 1));
            drop(a);
            let fresh = early.registered_zeros::<f32>(3000).unwrap();
            assert_eq!(blame(&fresh.to_vec()), (0, 1));
            let early = (!drops_rank).then_some(early);

            late.all_reduce_in_place(&mut b, PULL).unwrap();
            assert_eq!(blame(&b.to_vec()), (1, 0));
            match early {
                Some(early) => assert_recovers(&mut [early, late]),
                None => drop(late),
            }
            assert_eq!(fresh.to_vec().unwrap(), [0.0; 3000]);
        }
    }

    fn a_graph_keeps_the_buffers_that_peers_read(backend) {
        let mut kept = Vec::new();
        for mut comm in group(backend, 2, "one-shot", LONG) {
            let (queue, input, mut output) =
                (comm.queue().clone(), filled(&comm, 64, 1.5), filled(&comm, 64, 0.0));
            let graph = queue.capture(|| comm.all_reduce(&input, &mut output, PULL)).unwrap();
            drop(input);
            kept.push((graph, output, filled(&comm, 64, 9.0)));
        }
        kept.iter().for_each(|(graph, ..)| graph.replay().unwrap());
        kept.iter().for_each(|(_, output, _)| assert_eq!(output.to_vec().unwrap(), [3.0; 64]));
    }

    fn over_host_memory_a_registered_buffer_is_an_ordinary_one(backend) {
        let settings = builder().link(Link::Host).workspace_bytes(256 << 10);
        assert_buffers_are_ordinary(&mut settings.for_devices(&backend.devices(2)).unwrap());
    }

    fn a_buffer_registered_with_another_group_is_an_ordinary_one(backend) {
        let first = group(backend, 2, "two-shot", LONG);
        let queues: Vec<_> = first.iter().map(|comm| comm.queue().clone()).collect();
        let mut second = builder().for_queues(&queues).unwrap();
        let mut buffers = [filled(&first[0], 100, 1.0), queues[1].upload(&[2.0; 100]).unwrap()];
        for (comm, buffer) in second.iter_mut().zip(&mut buffers) {
            comm.all_reduce_in_place(buffer, PULL).unwrap();
        }
        assert_eq!(buffers.map(|buffer| buffer.to_vec().unwrap()), [[3.0; 100]; 2]);
    }
}

#[test]
fn dropped_buffers_give_their_memory_back() {
    // Room for a workspace and one such buffer, and not for two.
    const LEN: usize = 512 << 10;
    let emulator = Emulator::builder().gpus(2).memory_bytes(3 << 20).build();
    let settings = builder().timeout(SHORT).workspace_bytes(256 << 10);
    let mut ranks = settings.for_devices(emulator.devices()).unwrap();
    let call = |comm: &mut Communicator| {
        let mut buffer = comm.registered_zeros::<f32>(LEN).unwrap();
        comm.all_reduce_in_place(buffer.slice_mut(..8).unwrap(), PULL).unwrap();
    };
    for _ in 0..3 {
        ranks.iter_mut().for_each(call);
        outcomes(&ranks).into_iter().for_each(Result::unwrap);
    }

    call(&mut ranks[0]);
    assert_eq!(blame(&ranks[0].queue().synchronize()), (0, 1));
    assert_refused(ranks[0].registered_zeros::<f32>(LEN), "out of memory");
    Communicator::reset_all(&mut ranks).unwrap();
    ranks.iter_mut().for_each(call);

    let queues: Vec<_> = ranks.drain(..).map(|comm| comm.queue().clone()).collect();
    queues.iter().for_each(|queue| queue.synchronize().unwrap());
    queues.iter().for_each(|queue| assert!(queue.zeros::<u8>(3 << 20).is_ok()));
}
