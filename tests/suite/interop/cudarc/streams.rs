//! The order of calls: across streams, on the default streams, and in graphs.

use std::sync::{Barrier, Mutex, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::CudaContext;
use rankfold::cudarc::{Comm, ReduceOp};
use rankfold::{Device, Queue};
use rankfold_tests::backend::{builder, claim_gpus};

use super::{capture, download, pair, untracked_context, upload};
use crate::failures::bad_input::{assert_refused, assert_usable};

const SUM: &ReduceOp = &ReduceOp::Sum;
const LEN: usize = 256;

/// Long enough for work that nothing holds back to end.
const PAUSE: Duration = Duration::from_millis(50);

/// A collective whose peer is late holds up the first stream. Only cudarc's events hold up the
/// others.
#[test]
fn gpu_tracking_orders_calls_with_other_streams() {
    let _alone = claim_gpus();
    let context = CudaContext::new(0).unwrap();
    let (early, late, last) = (pair(&context), pair(&context), context.new_stream().unwrap());
    let filled = |comm: &Comm, value: f32| upload(&comm.stream(), &[value; LEN]);
    let (mut x, mut early_peer) = (filled(&early[0], 1.0), filled(&early[1], 2.0));
    let (mut y, mut late_peer) = (filled(&late[0], 0.0), filled(&late[1], 10.0));
    let mut z = upload(&last, &[0.0f32; LEN]);
    // The driver may load a kernel for its first copy, and would wait for the ranks to do that.
    last.memcpy_dtod(&y, &mut z).and_then(|()| last.synchronize()).unwrap();

    early[0].all_reduce_in_place(&mut x, SUM).unwrap();
    late[0].all_reduce(&x, &mut y, SUM).unwrap();
    late[1].all_reduce_in_place(&mut late_peer, SUM).unwrap();
    last.memcpy_dtod(&y, &mut z).unwrap();
    thread::sleep(PAUSE);
    early[1].all_reduce_in_place(&mut early_peer, SUM).unwrap();

    early.iter().chain(&late).for_each(|comm| comm.synchronize().unwrap());
    assert_eq!(download(&late[0], &z), [13.0; LEN]);
}

#[test]
fn gpu_default_streams_serve_a_comm_and_a_raw_queue() {
    let _alone = claim_gpus();
    let on_a_thread_of_its_own = || {
        let context = CudaContext::new(0).unwrap();
        for stream in [context.default_stream(), context.per_thread_stream()] {
            let ranks =
                Comm::for_streams(&builder(), vec![stream, context.new_stream().unwrap()]).unwrap();
            let mut buffers =
                [0, 1].map(|rank| upload(&ranks[rank].stream(), &[1.0 + rank as f32; LEN]));
            for (comm, buffer) in ranks.iter().zip(&mut buffers) {
                comm.all_reduce_in_place(buffer, SUM).unwrap();
            }
            for (comm, buffer) in ranks.iter().zip(&buffers) {
                assert_eq!(download(comm, buffer), [3.0; LEN]);
            }
        }

        let (device, made) = (Device::cuda(0).unwrap(), context.new_stream().unwrap());
        for handle in [0, 1, 2, made.cu_stream().expose_provenance()] {
            // SAFETY: the streams outlive their groups, whose ranks are idle when they are dropped.
            let adopt = |device| unsafe {
                Queue::from_raw_stream(device, ptr::with_exposed_provenance_mut(handle))
            };
            let queues = [adopt(&device).unwrap(), Queue::new(&device).unwrap()];
            let mut ranks = builder().for_queues(&queues).unwrap();
            assert_usable(&mut ranks);
            if handle == 2 {
                assert_refused(queues[0].capture(|| Ok(())).map(drop), "per-thread default stream");
            }
            queues.iter().for_each(|queue| queue.synchronize().unwrap());
        }
    };
    thread::spawn(on_a_thread_of_its_own).join().unwrap();
}

/// Rank 1 is late, so all of rank 0's calls are pending at once, each on another thread's stream.
#[test]
fn gpu_per_thread_stream_keeps_one_order_across_threads() {
    const THREADS: usize = 3;
    let _alone = claim_gpus();
    let on_a_thread_of_its_own = || {
        let context = untracked_context();
        let streams = vec![context.per_thread_stream(), context.new_stream().unwrap()];
        let ranks = Comm::for_streams(&builder(), streams).unwrap();
        let shared = Mutex::new(upload(&ranks[0].stream(), &[1.0f32; LEN]));
        let mut peers = upload(&ranks[1].stream(), &[2.0f32; LEN]);
        let (ready, (called, calls)) = (Barrier::new(THREADS), mpsc::channel());
        let finished = Mutex::new(());
        thread::scope(|scope| {
            let _unfinished = finished.lock();
            for _ in 0..THREADS {
                scope.spawn(|| {
                    // The driver makes and destroys a thread's stream while no rank is waiting.
                    let made = ranks[0].stream().synchronize();
                    ready.wait();
                    let outcome = ranks[0].all_reduce_in_place(&mut *shared.lock().unwrap(), SUM);
                    called.send((made, outcome)).unwrap();
                    drop(finished.lock());
                });
            }
            for _ in 0..THREADS {
                let (made, outcome) = calls.recv_timeout(Duration::from_secs(30)).unwrap();
                made.unwrap();
                outcome.unwrap();
            }
            scope.spawn(|| {
                thread::sleep(PAUSE);
                (0..THREADS)
                    .for_each(|_| _ = ranks[1].all_reduce_in_place(&mut peers, SUM).unwrap());
            });
            // This thread's own stream is empty, so only the `Comm` can make it wait.
            assert_eq!(download(&ranks[0], &shared.lock().unwrap()), [12.0; LEN]);
        });
        assert_eq!(download(&ranks[1], &peers), [12.0; LEN]);
    };
    thread::spawn(on_a_thread_of_its_own).join().unwrap();
}

#[test]
fn gpu_graph_can_be_launched_after_its_comm_is_dropped() {
    let _alone = claim_gpus();
    let context = untracked_context();
    let streams = [context.per_thread_stream(), context.new_stream().unwrap()];
    let ranks = Comm::for_streams(&builder(), streams.to_vec()).unwrap();
    let mut buffers = [0, 1].map(|rank| upload(&streams[rank], &[1.0 + rank as f32; LEN]));
    let graphs = [0, 1].map(|rank| {
        capture(&streams[rank], || {
            _ = ranks[rank].all_reduce_in_place(&mut buffers[rank], SUM).unwrap()
        })
    });
    // A launch on one rank matches a plain call on the other.
    graphs[0].launch().unwrap();
    ranks[1].all_reduce_in_place(&mut buffers[1], SUM).unwrap();
    ranks[0].all_reduce_in_place(&mut buffers[0], SUM).unwrap();
    graphs[1].launch().unwrap();
    ranks.iter().for_each(|comm| comm.synchronize().unwrap());
    drop(ranks);

    // Had the workspaces been freed, these would take their place.
    let queues: Vec<_> = streams
        .iter()
        .map(|stream| {
            // SAFETY: the stream outlives the queue, which never captures and has no part in a
            // graph.
            unsafe { Queue::from_raw_stream(&Device::cuda(0).unwrap(), stream.cu_stream().cast()) }
                .unwrap()
        })
        .collect();
    let sizes = || [1 << 10, 4 << 10, 16 << 10, 1 << 20, 2 << 20, 3 << 20, 4 << 20].into_iter();
    let successors: Vec<_> = queues
        .iter()
        .flat_map(|queue| sizes().map(|bytes| queue.zeros::<u8>(bytes).unwrap()))
        .collect();
    queues.iter().for_each(|queue| queue.synchronize().unwrap());

    for _ in 0..2 {
        graphs.iter().for_each(|graph| graph.launch().unwrap());
    }
    streams.iter().for_each(|stream| stream.synchronize().unwrap());
    for (stream, buffer) in streams.iter().zip(&buffers) {
        assert_eq!(stream.clone_dtoh(buffer).unwrap(), [24.0; LEN]);
    }
    assert!(successors.iter().all(|buffer| buffer.to_vec().unwrap().iter().all(|&byte| byte == 0)));
}
