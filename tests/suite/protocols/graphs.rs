//! Capturing calls and replaying them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankfold::{Error, Op, Schedule};
use rankfold_tests::backend::builder;
use rankfold_tests::data::Type;
use rankfold_tests::on_both;
use rankfold_tests::script::{self, ALGORITHMS, Script, Step};

on_both! {
    fn replays_give_fresh_sums_among_plain_calls(backend) {
        for calls in 1..=3 {
            let devices = backend.scheduled(calls as u64, Schedule::Starve(calls - 1)).devices(4);
            let mut ranks = builder().workspace_bytes(256 << 10).for_devices(&devices).unwrap();
            // One chunk, two chunks, and a ragged one.
            let step = |i: usize| Step::new(Type::ALL[i], [2048, 40_000, 77][i], ALGORITHMS[i % 2]);
            let mut script = Script::new(&ranks, &(0..calls).map(step).collect::<Vec<_>>(), 1);
            let graphs: Vec<_> = ranks.iter_mut().map(|comm| script.capture(comm)).collect();
            for replay in 0..5 {
                script.refresh();
                for (comm, graph) in ranks.iter_mut().zip(&graphs) {
                    // One rank answers the others' replays with plain calls.
                    if comm.rank() == replay { script.enqueue(comm) } else { graph.replay().unwrap() }
                }
                script.check();
                if replay % 2 == 1 {
                    script::run(&mut ranks, &[step(0)], replay as u64);
                }
            }
        }
    }

    fn capture_runs_nothing_and_keeps_what_it_uses_alive(backend) {
        let mut kept = Vec::new();
        for mut comm in backend.group(2) {
            let queue = comm.queue().clone();
            let (input, mut output) = (queue.upload(&[1.5f32; 64]).unwrap(), queue.zeros(64).unwrap());
            let unused = queue.zeros::<f32>(64).unwrap();
            let graph = queue.capture(|| {
                drop(unused);
                comm.all_reduce(&input, &mut output, Op::Sum)
            });
            drop((comm, input));
            assert_eq!(output.to_vec().unwrap(), [0.0; 64]);
            // On a GPU, this would take the place of a freed input.
            kept.push((graph.unwrap(), output, queue.upload(&[9.0f32; 64]).unwrap()));
        }
        kept.iter().for_each(|(graph, ..)| graph.replay().unwrap());
        kept.iter().for_each(|(_, output, _)| assert_eq!(output.to_vec().unwrap(), [3.0; 64]));
    }

    fn what_cannot_be_captured_is_refused_and_the_capture_goes_on(backend) {
        let mut comm = backend.group(1).remove(0);
        let queue = comm.queue().clone();
        let (input, mut output) = (queue.upload(&[2.0f32]).unwrap(), queue.zeros(1).unwrap());
        let earlier = queue.capture(|| Ok(())).unwrap();
        let graph = queue.capture(|| {
            let refused = [
                queue.synchronize(),
                queue.zeros::<f32>(1).map(drop),
                input.to_vec().map(drop),
                output.write(&[1.0]),
                queue.capture(|| Ok(())).map(drop),
                earlier.replay(),
                comm.reset(),
            ];
            assert!(refused.iter().all(|r| matches!(r, Err(Error::Capturing { .. }))), "{refused:?}");
            comm.all_reduce(&input, &mut output, Op::Sum)
        });
        graph.unwrap().replay().unwrap();
        assert_eq!(output.to_vec().unwrap(), [2.0]);
    }

    fn another_thread_s_work_is_refused_during_a_capture_and_stays_out_of_the_graph(backend) {
        let mut comm = backend.group(1).remove(0);
        let queue = comm.queue().clone();
        let (input, mut output) = (queue.upload(&[2.0f32]).unwrap(), queue.zeros::<f32>(1).unwrap());
        let steps = rankfold::Steps::new(&queue).unwrap();
        let graph = queue.capture(|| {
            let work = || [steps.place(&mut output, 0, &input), comm.all_reduce(&input, &mut output, Op::Sum)];
            let refused = std::thread::scope(|scope| scope.spawn(work).join().unwrap());
            assert!(refused.iter().all(|r| matches!(r, Err(Error::Capturing { .. }))), "{refused:?}");
            Ok(())
        });
        graph.unwrap().replay().unwrap();
        assert_eq!(output.to_vec().unwrap(), [0.0]);
    }

    fn an_error_or_a_panic_ends_the_capture(backend) {
        let mut comm = backend.group(1).remove(0);
        let queue = comm.queue().clone();
        let (input, mut output) = (queue.upload(&[2.0f32]).unwrap(), queue.zeros(2).unwrap());
        let failed = queue.capture(|| comm.all_reduce(&input, &mut output, Op::Sum));
        assert!(matches!(failed, Err(Error::Length { .. })));
        assert!(catch_unwind(AssertUnwindSafe(|| queue.capture(|| panic!("on purpose")))).is_err());
        assert_eq!(input.to_vec().unwrap(), [2.0]);
    }
}
