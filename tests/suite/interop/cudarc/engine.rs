// An engine's use of `cudarc::nccl`. It is compiled once for each meaning of `nccl`.

use std::ffi::c_char;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};
use nccl::result::{NcclError, NcclStatus};
use nccl::safe::{Comm, Id};
use nccl::{NcclType, ReduceOp, group_end, group_start};
use rankfold::{bf16, f16};

use super::{Results, WORLD};

const LEN: usize = 3000;

/// `barrier` waits for all ranks, and returns the bytes that rank 0 gave it.
pub fn run(
    stream: Arc<CudaStream>,
    rank: usize,
    mut barrier: impl FnMut(&[u8]) -> Vec<u8>,
) -> Result<Results, NcclError> {
    let own = if rank == 0 { Id::new()? } else { Id::uninit([0; 128]) };
    let id: [c_char; 128] = bytemuck::pod_read_unaligned(&barrier(bytemuck::bytes_of(own.internal())));
    let id = if rank == 0 { own } else { Id::uninit(id) };
    let comm = Comm::from_rank(stream.clone(), rank, WORLD, id)
        .inspect_err(|error| eprintln!("{:?}", error.0))?;
    assert_eq!((comm.rank(), comm.world_size(), comm.ordinal()), (rank, WORLD, 0));
    assert!(comm.stream() == stream && comm.context() == stream.context());

    // Two such values have the same sum, product and mean however a library rounds on the way.
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    let mut draw = || (0.5 + 3.0 * rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
    let values: Vec<f32> = (0..LEN).map(|_| draw()).collect();
    let mut results = Results::new();
    reduce(&comm, &values, |x| x, &mut results)?;
    reduce(&comm, &values, f16::from_f32, &mut results)?;
    reduce(&comm, &values, bf16::from_f32, &mut results)?;
    reduce(&comm, &values, f64::from, &mut results)?;
    reduce(&comm, &values, |x| (x * 3.0) as i8, &mut results)?;
    reduce(&comm, &values, |x| x.to_bits() >> 2, &mut results)?;
    reduce(&comm, &values, |x| (x * 1e9) as i64, &mut results)?;
    copy(&comm, &values, |x| x.to_bits() as u8, &mut results)?;
    copy(&comm, &values, |x| -i64::from(x.to_bits()), &mut results)?;
    // NCCL's drop aborts, and could cut off what a peer has yet to receive.
    barrier(&[]);
    Ok(results)
}

/// Never called: two ranks of NCCL cannot share a process and a GPU.
#[expect(dead_code, reason = "it only has to compile")]
fn in_one_process(streams: Vec<Arc<CudaStream>>) -> Result<Vec<Comm>, NcclError> {
    Comm::from_devices(streams)
}

fn reduce<T: NcclType + DeviceRepr + ValidAsZeroBits + Pod>(
    comm: &Comm,
    values: &[f32],
    convert: fn(f32) -> T,
    results: &mut Results,
) -> Result<(), NcclError> {
    let (mut input, mut output) = buffers(comm, values, convert, LEN);
    let ops = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];
    for (op, name) in ops.iter().zip(["sum", "product", "max", "min", "average"]) {
        assert!(comm.all_reduce(&input, &mut output, op)? == NcclStatus::Success);
        record(comm, name, &output, results);
    }
    comm.reduce_scatter(&input, &mut output.slice_mut(1..1 + LEN / WORLD), &ReduceOp::Sum)?;
    record(comm, "reduce-scatter", &output, results);
    group_start()?;
    comm.all_reduce_in_place(&mut input.slice_mut(3..LEN - 2), &ReduceOp::Sum)?;
    group_end()?;
    record(comm, "in place", &input, results);
    comm.reduce(&input, (comm.rank() == 1).then_some(&mut output), &ReduceOp::Max, 1)?;
    record(comm, "reduce", &output, results);
    comm.reduce_in_place(&mut output, &ReduceOp::Min, 0)?;
    record(comm, "reduce in place", &output, results);
    Ok(())
}

fn copy<T: NcclType + DeviceRepr + ValidAsZeroBits + Pod>(
    comm: &Comm,
    values: &[f32],
    convert: fn(f32) -> T,
    results: &mut Results,
) -> Result<(), NcclError> {
    let (mut input, mut output) = buffers(comm, values, convert, WORLD * LEN);
    // The output is longer than it need be.
    comm.all_gather(&input.slice(1..), &mut output)?;
    record(comm, "all-gather", &output, results);
    comm.broadcast((comm.rank() == 1).then_some(&input), &mut output.slice_mut(5..LEN), 1)?;
    record(comm, "broadcast", &output, results);
    comm.broadcast_in_place(&mut input, 0)?;
    record(comm, "broadcast in place", &input, results);
    match comm.rank() {
        0 => comm.recv(&mut input, 1).map(drop)?,
        _ => comm.send(&output.slice(7..7 + LEN), 0)?,
    }
    record(comm, "receive", &input, results);
    let (mut group, peer) = (comm.group(), 1 - comm.rank() as i32);
    group.send(input.slice(2..), peer)?;
    group.recv(output.slice_mut(2..LEN), peer)?;
    drop(group);
    record(comm, "group", &output, results);
    assert_eq!(i64::as_nccl_type() as u32, 4);
    Ok(())
}

fn buffers<T: DeviceRepr + ValidAsZeroBits>(
    comm: &Comm,
    values: &[f32],
    convert: fn(f32) -> T,
    output_len: usize,
) -> (CudaSlice<T>, CudaSlice<T>) {
    let values: Vec<T> = values.iter().copied().map(convert).collect();
    (comm.stream().clone_htod(&values).unwrap(), comm.stream().alloc_zeros(output_len).unwrap())
}

fn record<T: DeviceRepr + Pod>(
    comm: &Comm,
    name: &str,
    buffer: &CudaSlice<T>,
    results: &mut Results,
) {
    let values = comm.stream().clone_dtoh(buffer).unwrap();
    comm.stream().synchronize().unwrap();
    let name = format!("{name} of {}", std::any::type_name::<T>());
    results.push((name, bytemuck::cast_slice(&values).to_vec()));
}
