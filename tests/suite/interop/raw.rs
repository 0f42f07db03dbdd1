//! The collectives on bare addresses.

use bytemuck::Pod;
use rankfold::raw::{self, DataType};
use rankfold::{Buffer, Communicator, Op, RmsNorm, bf16, f16};
use rankfold_tests::data::{Float, any_bits, normal};
use rankfold_tests::on_both;

use crate::failures::bad_input::{assert_refused, assert_usable};

fn at<T: Pod>(buffer: &Buffer<T>, index: usize) -> u64 {
    buffer.address() + (index * size_of::<T>()) as u64
}

fn upload<T: Pod>(ranks: &[Communicator], values: &[Vec<T>]) -> Vec<Buffer<T>> {
    ranks.iter().zip(values).map(|(comm, values)| comm.queue().upload(values).unwrap()).collect()
}

fn reduce<T: Float>(ranks: &mut [Communicator], data_type: DataType, from: fn(f32) -> T) {
    let values = |row: [f32; 8]| row.map(from).to_vec();
    let inputs =
        [[1., 2., 3., 4., 0., 0., 0., 9.], [10., 20., 1., 40., 0., 0., 0., 9.]].map(values);
    let buffers = upload(ranks, &inputs);
    for (comm, buffer) in ranks.iter_mut().zip(&buffers) {
        let (start, own) = (at(buffer, 0), at(buffer, 2 * comm.rank()));
        // SAFETY: the ranges are within the buffer, which outlives the wait below.
        unsafe {
            raw::all_reduce(comm, at(buffer, 1), at(buffer, 5), 2, data_type, Op::Max).unwrap();
            raw::all_reduce(comm, at(buffer, 7), at(buffer, 7), 1, data_type, Op::Sum).unwrap();
            raw::reduce_scatter(comm, start, own, 2, data_type, Op::Sum).unwrap();
        }
    }
    assert_eq!(buffers[0].to_vec().unwrap(), values([11., 22., 3., 4., 0., 20., 3., 18.]));
    assert_eq!(buffers[1].to_vec().unwrap(), values([10., 20., 4., 44., 0., 20., 3., 18.]));
}

on_both! {
    fn reductions_work_in_place_and_at_an_offset(backend) {
        let mut ranks = backend.group(2);
        reduce(&mut ranks, DataType::F32, |x| x);
        reduce(&mut ranks, DataType::F16, f16::from_f32);
        reduce(&mut ranks, DataType::Bf16, bf16::from_f32);
    }

    fn copies_move_whole_elements_of_every_type(backend) {
        use DataType::*;
        let (mut ranks, mut rng) = (backend.group(2), fastrand::Rng::with_seed(1));
        let sizes = [1, 1, 2, 2, 4, 4, 4, 8, 8, 8];
        for (data_type, size) in [I8, U8, F16, Bf16, I32, U32, F32, I64, U64, F64].into_iter().zip(sizes) {
            // Two parts to gather, one to broadcast into, and one to leave alone.
            let part = 3 * size;
            let inputs = [(); 2].map(|()| any_bits::<u8>(&mut rng, 4 * part));
            let buffers = upload(&ranks, &inputs);
            for (comm, buffer) in ranks.iter_mut().zip(&buffers) {
                let (own, spare) = (at(buffer, comm.rank() * part), at(buffer, 2 * part));
                let source = if comm.rank() == 1 { own } else { 0 };
                // SAFETY: the ranges are within the buffer, which outlives the wait below.
                unsafe {
                    raw::all_gather(comm, own, at(buffer, 0), 3, data_type).unwrap();
                    raw::broadcast(comm, source, spare, 3, data_type, 1).unwrap();
                }
            }
            let (first, second) = (&inputs[0][..part], &inputs[1][part..2 * part]);
            for (buffer, input) in buffers.iter().zip(&inputs) {
                let expected = [first, second, second, &input[3 * part..]].concat();
                assert_eq!(buffer.to_vec().unwrap(), expected, "{data_type}");
            }
        }
    }

    fn the_fused_norm_has_the_bits_of_the_typed_call(backend) {
        const ROW: usize = 24;
        let (mut ranks, mut rng) = (backend.group(2), fastrand::Rng::with_seed(2));
        // A row each of input, output, residual, weight and bias.
        let inputs = [(); 2].map(|()| normal::<bf16>(&mut rng, 5 * ROW, 1.0));
        let (bare, mut typed) = (upload(&ranks, &inputs), upload(&ranks, &inputs));
        for ((comm, bare), typed) in ranks.iter_mut().zip(&bare).zip(&mut typed) {
            let [x, y, residual, weight, bias] = [0, 1, 2, 3, 4].map(|row| at(bare, row * ROW));
            let norm = raw::RmsNorm::new(ROW, weight, 1e-5).bias(bias).weight_offset(1.0);
            let (residual, data_type) = ((residual, residual), DataType::Bf16);
            // SAFETY: the rows are within the buffer, which outlives the wait below.
            unsafe { raw::all_reduce_rms_norm(comm, (x, y), residual, ROW, data_type, &norm, Op::Sum) }
                .unwrap();

            let (x, rest) = typed.slice_mut(..).unwrap().split_at(ROW).unwrap();
            let (y, rest) = rest.split_at(ROW).unwrap();
            let (residual, rest) = rest.split_at(ROW).unwrap();
            let (weight, bias) = rest.split_at(ROW).unwrap();
            let norm = RmsNorm::new(ROW, &weight, 1e-5).bias(&bias).weight_offset(1.0);
            comm.all_reduce_rms_norm((&x, y), residual, &norm, Op::Sum).unwrap();
        }
        for (bare, typed) in bare.iter().zip(&typed) {
            assert_eq!(bare.to_vec().unwrap(), typed.to_vec().unwrap());
        }
    }

    fn bad_addresses_and_types_are_refused(backend) {
        use DataType::{F32, F64};
        let mut ranks = backend.group(2);
        let buffer = ranks[0].queue().zeros::<f32>(8).unwrap();
        let (comm, a) = (&mut ranks[0], buffer.address());
        // SAFETY: no call gets as far as memory.
        unsafe {
            assert_refused(raw::all_reduce_rms_norm(comm, (a, a), (a + 16, a + 16), 1, F64, &raw::RmsNorm::new(1, a + 8, 1.0), Op::Sum), "`data type` is f64");
            assert_refused(raw::all_reduce(comm, 0, a, 2, F32, Op::Sum), "`input` is 0x0");
            assert_refused(raw::all_reduce(comm, a, a + 18, 2, F32, Op::Sum), "aligned to 4 bytes");
            assert_refused(raw::all_reduce(comm, a, u64::MAX - 3, 2, F32, Op::Sum), "`output` is 0xff");
            assert_refused(raw::all_reduce(comm, a, a + 4, 2, F32, Op::Sum), "overlap");
            assert_refused(raw::all_gather(comm, a + 8, a, 2, F32), "overlap");
            assert_refused(raw::all_gather(comm, a, a, usize::MAX / 2, F32), "`len` is");
            assert_refused(raw::broadcast(comm, 0, a, 2, F32, 0), "`input` is 0x0");
            assert_refused(raw::broadcast(comm, a, a, 2, F32, 2), "`root` is 2");
            ranks.iter_mut().for_each(|comm| raw::all_reduce(comm, 0, 0, 0, F32, Op::Sum).unwrap());
        }
        assert_usable(&mut ranks);
    }
}
