//! What a `Comm` computes and refuses, and how it is made and fails.

use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use rankfold::cudarc::{Coder, Comm, Id, ReduceOp, RmsNorm};
use rankfold::{Codec, Op, bf16};
use rankfold_tests::backend::{Backend, builder, claim_gpus};
use rankfold_tests::data::normal;

use super::{assert_refused, download, pair, untracked_context, upload};

#[test]
fn gpu_views_at_an_offset_leave_their_neighbours_alone() {
    let _alone = claim_gpus();
    let context = CudaContext::new(0).unwrap();
    let ranks = Comm::from_devices([(); 2].map(|()| context.new_stream().unwrap()).into()).unwrap();
    let ramp = |step: usize| (0..1000).map(|i| (i * step) as f32).collect::<Vec<_>>();
    let inputs = [0, 1].map(|rank| upload(&ranks[rank].stream(), &ramp(1 + rank)));
    let mut outputs = [0, 1].map(|rank| upload(&ranks[rank].stream(), &[-1.0f32; 1000]));
    for ((comm, input), output) in ranks.iter().zip(&inputs).zip(&mut outputs) {
        comm.all_reduce(&input.slice(1..900), &mut output.slice_mut(3..), &ReduceOp::Sum).unwrap();
    }
    let expected = [&[-1.0; 3], &ramp(3)[1..900], &[-1.0; 98]].concat();
    for (comm, output) in ranks.iter().zip(&outputs) {
        assert_eq!(download(comm, output), expected);
    }
}

#[test]
fn gpu_threads_join_by_an_id_and_through_an_all_gather() {
    let _alone = claim_gpus();
    let (context, id) = (CudaContext::new(0).unwrap(), Id::new().unwrap());
    let streams = [(); 2].map(|()| context.new_stream().unwrap());
    let mut buffers = [0, 1].map(|rank| upload(&streams[rank], &[1.0 + rank as f32; 100]));
    let (said, all_spoke) = (Mutex::new([Vec::new(), Vec::new()]), Barrier::new(2));
    let rank = |rank: usize, buffer| {
        let all_gather = |bytes: &[u8]| {
            said.lock().unwrap()[rank] = bytes.to_vec();
            all_spoke.wait();
            Ok::<_, String>(said.lock().unwrap().concat())
        };
        let stream = || streams[rank].clone();
        let groups = [
            Comm::from_rank(stream(), rank, 2, Id::uninit(*id.internal())).unwrap(),
            Comm::join_through(&builder(), stream(), rank, 2, all_gather).unwrap(),
        ];
        let buffer: &mut cudarc::driver::CudaSlice<f32> = buffer;
        for comm in &groups {
            comm.all_reduce_in_place(buffer, &ReduceOp::Sum).unwrap();
        }
        groups[1].synchronize().unwrap();
        groups
    };
    let [first, second] = &mut buffers;
    let groups = thread::scope(|scope| {
        let other = scope.spawn(|| rank(1, second));
        [rank(0, first), other.join().unwrap()]
    });
    for (groups, buffer) in groups.iter().zip(&buffers) {
        assert_eq!(download(&groups[0], buffer), [6.0; 100]);
    }
}

#[test]
fn gpu_norm_and_codecs_have_the_bits_of_the_typed_calls() {
    const ROW: usize = 1024;
    const LEN: usize = 3 * ROW;
    let _alone = claim_gpus();
    let mut rng = fastrand::Rng::with_seed(3);
    let [residual, weight, bias] = [LEN, ROW, ROW].map(|len| normal::<bf16>(&mut rng, len, 1.0));
    let inputs = [(); 2].map(|()| normal::<bf16>(&mut rng, LEN, 1.0));
    // The input, the output, the two residuals, the weight and the bias.
    let tensors = |rank: usize| [&inputs[rank], &residual, &residual, &residual, &weight, &bias];
    let encoded = Op::Sum.encoded(Codec::Q6);

    let mut typed = Backend::Gpu.group(2);
    let mut expected =
        [0, 1].map(|rank| tensors(rank).map(|each| typed[rank].queue().upload(each).unwrap()));
    for (comm, [x, y, old, new, weight, bias]) in typed.iter_mut().zip(&mut expected) {
        let norm = rankfold::RmsNorm::new(ROW, &*weight, 1e-5);
        let full = norm.bias(&*bias).weight_offset(1.0);
        comm.all_reduce_rms_norm((&*x, &mut *y), (&*old, &mut *new), &full, Op::Sum).unwrap();
        comm.all_reduce_rms_norm(&mut *x, &mut *old, &norm, Op::Sum).unwrap();
        comm.all_reduce_in_place(y, encoded).unwrap();
    }
    let expected = expected.map(|tensors| tensors.map(|each| each.to_vec().unwrap()));

    let ranks = pair(&CudaContext::new(0).unwrap());
    let mut actual =
        [0, 1].map(|rank| tensors(rank).map(|each| upload(&ranks[rank].stream(), each)));
    for (comm, [x, y, old, new, weight, bias]) in ranks.iter().zip(&mut actual) {
        let norm = RmsNorm::new(weight, 1e-5);
        let full = norm.bias(bias).weight_offset(1.0);
        comm.all_reduce_rms_norm(x, y, old, new, &full, &ReduceOp::Sum).unwrap();
        comm.all_reduce_rms_norm_in_place(x, old, &norm, Op::Sum).unwrap();
        comm.all_reduce_in_place_with(y, encoded).unwrap();
    }
    for rank in 0..2 {
        assert!(actual[rank].each_ref().map(|each| download(&ranks[rank], each)) == expected[rank]);
    }

    let (comm, bytes) = (&ranks[0], Codec::Q4.encode(&inputs[0]));
    let coder = Coder::new(comm.stream()).unwrap();
    let mut values = upload(&comm.stream(), &inputs[0]);
    let mut packed = upload(&comm.stream(), &vec![0u8; bytes.len()]);
    assert_refused(coder.encode(Codec::Q8, &values, &mut packed), "`encoded` has");
    coder.encode(Codec::Q4, &values, &mut packed).unwrap();
    coder.decode(Codec::Q4, &packed, &mut values).unwrap();
    assert!(download(comm, &packed) == bytes);
    assert!(download(comm, &values) == Codec::Q4.decode::<bf16>(&bytes, LEN).unwrap());
}

#[test]
fn gpu_bad_calls_are_refused_and_enqueue_nothing() {
    let _alone = claim_gpus();
    let (context, sum) = (CudaContext::new(0).unwrap(), &ReduceOp::Sum);
    let ranks = pair(&context);
    let (comm, stream) = (&ranks[0], ranks[0].stream());
    let (mut four, mut five) = (upload(&stream, &[1.0f32; 4]), upload(&stream, &[0.0f32; 5]));
    let mut integers = upload(&stream, &[0i64; 4]);
    let mut peers = upload(&ranks[1].stream(), &[2.0f32; 4]);

    assert_refused(comm.recv(&mut integers, 2), "`peer` is 2");
    assert_refused(comm.all_reduce(&five, &mut four, sum), "`recvbuff` has 4 elements, but 5");
    assert_refused(comm.all_gather(&four, &mut five), "`recvbuff` has 5 elements, but 8");
    assert_refused(comm.reduce_scatter(&five, &mut four, sum), "`sendbuff` has 5 elements, but 8");
    assert_refused(comm.broadcast(Some(&four), &mut five, 0), "`sendbuff` has 4 elements, but 5");
    assert_refused(
        comm.broadcast(Some(&four).filter(|_| false), &mut five, 0),
        "`sendbuff` is None",
    );
    assert_refused(comm.broadcast_in_place(&mut four, -1), "`root` is -1");
    assert_refused(comm.broadcast(Some(&five), &mut four, 2), "`root` is 2");

    let on = |streams: [_; 2]| Comm::from_devices(streams.into());
    assert_refused(on([stream.clone(), stream.clone()]), "for ranks 0 and 1");
    assert_refused(
        on([context.default_stream(), context.per_thread_stream()]),
        "for ranks 0 and 1",
    );
    assert_refused(Comm::from_devices(Vec::new()), "1 to 64 ranks");
    assert_refused(Comm::from_rank(stream.clone(), 0, 2, Id::uninit([0; 128])), "all zeros");
    {
        let untracked = CudaContext::new(0).unwrap().default_stream();
        let mut buffer = upload(&untracked, &[0.0f32; 4]);
        assert_refused(comm.all_reduce_in_place(&mut buffer, sum), "of another `CudaContext`");
    }
    {
        let foreign = CudaContext::new_non_primary(0, 0).unwrap().default_stream();
        let mut buffer = upload(&foreign, &[0.0f32; 4]);
        assert_refused(comm.all_reduce_in_place(&mut buffer, sum), "`buff` is on another context");
        assert_refused(Comm::from_devices(vec![foreign.clone()]), "another device or context");
        drop(buffer);
        foreign.synchronize().unwrap();
    }

    context.bind_to_thread().unwrap();
    comm.all_reduce_in_place(&mut four, sum).unwrap();
    ranks[1].all_reduce_in_place(&mut peers, sum).unwrap();
    assert_eq!(download(comm, &four), [3.0; 4]);
    assert_eq!(download(&ranks[1], &peers), [3.0; 4]);
}

#[test]
fn gpu_timeout_and_abort_are_reported() {
    let _alone = claim_gpus();
    let context = untracked_context();
    let ranks = pair(&context);
    let mut buffer = upload(&ranks[0].stream(), &[1.0f32; 4]);
    ranks[0].all_reduce_in_place(&mut buffer, &ReduceOp::Sum).unwrap();
    ranks[0].check().unwrap();
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            ranks[0].abort();
        });
        assert_refused(ranks[0].synchronize(), "rank 0 was aborted");
    });
    assert!(start.elapsed() < Duration::from_secs(5));

    let impatient = builder().timeout(Duration::from_millis(500)).trap_on_failure(false);
    let ranks = Comm::for_streams(&impatient, ranks.iter().map(Comm::stream).collect()).unwrap();
    ranks[0].all_reduce_in_place(&mut buffer, &ReduceOp::Sum).unwrap();
    ranks[0].stream().synchronize().unwrap();
    assert_refused(ranks[0].check(), "for rank 1 and gave up");
    assert_refused(ranks[0].synchronize(), "for rank 1 and gave up");
    assert_refused(ranks[0].all_reduce_in_place(&mut buffer, &ReduceOp::Sum), "gave up");
}
