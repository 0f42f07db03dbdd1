//! The collectives, sends and receives, and the operators that they take.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};

use rankfold::raw::{self, DataType, Factor, Message};
use rankfold::{Communicator, Op, c_interface};

use crate::communicator::{Comm, Handle};
use crate::group::{self, run_grouped};
use crate::result::{Code, Failure, Out, Result, run};
use crate::{lock, platform};

/// In the order of `ncclRedOp_t`.
const BUILT_IN: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];

/// A communicator's pre-multiplied sums.
#[derive(Default)]
pub struct Operators {
    made: c_int,
    live: HashMap<c_int, (DataType, Factor)>,
}

#[derive(Clone, Copy)]
enum Operator {
    BuiltIn(Op),
    PreMultiplied(Factor),
}

/// The arguments that every call has, checked.
struct Target<'a> {
    comm: &'a Comm,
    stream: usize,
    data_type: DataType,
}

// Addresses and streams are taken as integers of a pointer's size.
const _: () = assert!(size_of::<*const c_void>() == size_of::<u64>());

export! {
    fn ncclAllReduce(input: u64, output: u64, len: usize, data_type: c_int, op: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclAllReduce", comm, stream, data_type, |on| {
            let operator = on.operator(op)?;
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe {
                match operator {
                    Operator::BuiltIn(op) => raw::all_reduce(comm, input, output, len, data_type, op),
                    Operator::PreMultiplied(factor) => raw::all_reduce_premultiplied(comm, input, output, len, data_type, factor),
                }
            })
        })
    }

    fn ncclReduceScatter(input: u64, output: u64, len: usize, data_type: c_int, op: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclReduceScatter", comm, stream, data_type, |on| {
            let operator = on.operator(op)?;
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe {
                match operator {
                    Operator::BuiltIn(op) => raw::reduce_scatter(comm, input, output, len, data_type, op),
                    Operator::PreMultiplied(factor) => raw::reduce_scatter_premultiplied(comm, input, output, len, data_type, factor),
                }
            })
        })
    }

    fn ncclReduce(input: u64, output: u64, len: usize, data_type: c_int, op: c_int, root: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclReduce", comm, stream, data_type, |on| {
            let (operator, root) = (on.operator(op)?, on.rank("root", root)?);
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe {
                match operator {
                    Operator::BuiltIn(op) => raw::reduce(comm, input, output, len, data_type, op, root),
                    Operator::PreMultiplied(factor) => raw::reduce_premultiplied(comm, input, output, len, data_type, factor, root),
                }
            })
        })
    }

    fn ncclBroadcast(input: u64, output: u64, len: usize, data_type: c_int, root: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclBroadcast", comm, stream, data_type, |on| on.broadcast((input, output), len, root))
    }

    fn ncclBcast(buffer: u64, len: usize, data_type: c_int, root: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclBcast", comm, stream, data_type, |on| on.broadcast((buffer, buffer), len, root))
    }

    fn ncclAllGather(input: u64, output: u64, len: usize, data_type: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclAllGather", comm, stream, data_type, |on| {
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe { raw::all_gather(comm, input, output, len, data_type) })
        })
    }

    fn ncclAlltoAll(input: u64, output: u64, len: usize, data_type: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclAlltoAll", comm, stream, data_type, |on| {
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe { raw::all_to_all(comm, input, output, len, data_type) })
        })
    }

    fn ncclGather(input: u64, output: u64, len: usize, data_type: c_int, root: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclGather", comm, stream, data_type, |on| {
            let root = on.rank("root", root)?;
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe { raw::gather(comm, input, output, len, data_type, root) })
        })
    }

    fn ncclScatter(input: u64, output: u64, len: usize, data_type: c_int, root: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclScatter", comm, stream, data_type, |on| {
            let root = on.rank("root", root)?;
            // SAFETY: the caller vouches for the buffers.
            on.call(move |comm, data_type| unsafe { raw::scatter(comm, input, output, len, data_type, root) })
        })
    }

    fn ncclSend(input: u64, len: usize, data_type: c_int, peer: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclSend", comm, stream, data_type, |on| {
            on.message(Message::send(input, len, on.data_type, on.rank("peer", peer)?))
        })
    }

    fn ncclRecv(output: u64, len: usize, data_type: c_int, peer: c_int, comm: Handle, stream: usize) -> Code {
        enqueue("ncclRecv", comm, stream, data_type, |on| {
            on.message(Message::recv(output, len, on.data_type, on.rank("peer", peer)?))
        })
    }

    fn ncclRedOpCreatePreMulSum(op: Out<c_int>, scalar: *const u8, data_type: c_int, residence: c_int, comm: Handle) -> Code {
        run("ncclRedOpCreatePreMulSum", || {
            let (comm, data_type, _) = (comm.get()?, checked_type(data_type)?, op.check("op")?);
            let factor = match residence {
                _ if scalar.is_null() => return Err(Failure::null("scalar")),
                0 => Factor::Device(scalar.addr() as u64),
                1 => {
                    let mut bytes = [0; 8];
                    // SAFETY: the caller vouches for one element, which has 8 bytes at most.
                    unsafe { scalar.copy_to(bytes.as_mut_ptr(), c_interface::bytes_of(data_type)) };
                    Factor::Bits(u64::from_le_bytes(bytes))
                }
                _ => return Err(Failure::argument("residence", residence, "0 or 1")),
            };
            let Operators { made, live } = &mut *lock(&comm.operators);
            // A handle is not used again until all others have been.
            let handle = loop {
                *made = made.checked_add(1).unwrap_or(0).max(BUILT_IN.len() as c_int);
                if !live.contains_key(made) {
                    break *made;
                }
            };
            live.insert(handle, (data_type, factor));
            op.write("op", handle)
        })
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Code {
        run("ncclRedOpDestroy", || {
            let removed = lock(&comm.get()?.operators).live.remove(&op);
            removed.map(drop).ok_or_else(|| Failure::argument("op", op, "a live pre-multiplied sum of this communicator"))
        })
    }
}

#[inline]
fn enqueue(
    function: &str,
    comm: Handle,
    stream: usize,
    data_type: c_int,
    call: impl FnOnce(Target<'_>) -> Result,
) -> Code {
    run_grouped(function, || {
        let (comm, data_type) = (comm.get()?, checked_type(data_type)?);
        comm.expect_usable()?;
        group::enlist(&comm);
        let stream = platform::stream(comm.ordinal, stream)?;
        call(Target { comm: &comm, stream, data_type }).map(|()| Code::Success)
    })
}

#[inline]
fn checked_type(code: c_int) -> Result<DataType> {
    DataType::from_nccl_code(code)
        .ok_or_else(|| Failure::argument("datatype", code, "from 0 to 11"))
}

// Each passes on its exported caller's word for the stream and the buffers.
impl Target<'_> {
    #[inline]
    fn call(
        &self,
        call: impl FnOnce(&mut Communicator, DataType) -> rankfold::Result<()> + 'static,
    ) -> Result {
        let data_type = self.data_type;
        // SAFETY: the caller vouches for the stream.
        self.comm
            .report(unsafe { self.comm.rank.call(self.stream, move |comm| call(comm, data_type)) })
    }

    fn broadcast(&self, buffers: (u64, u64), len: usize, root: c_int) -> Result {
        let root = self.rank("root", root)?;
        // SAFETY: the caller vouches for the stream and the buffers.
        self.comm.report(unsafe {
            self.comm.rank.broadcast(self.stream, buffers, len, self.data_type, root)
        })
    }

    fn message(&self, message: Message) -> Result {
        // SAFETY: the caller vouches for the stream and the buffer.
        self.comm.report(unsafe { self.comm.rank.message(self.stream, message) })
    }

    /// A rank that joins in this group checks the upper limit at its end.
    fn rank(&self, name: &str, number: c_int) -> Result<usize> {
        let world = self.comm.rank.rank_and_world().map_or(usize::MAX, |(_, world)| world);
        let expected =
            || Failure::argument(name, number, "the number of one of the communicator's ranks");
        usize::try_from(number).ok().filter(|&number| number < world).ok_or_else(expected)
    }

    #[inline]
    fn operator(&self, code: c_int) -> Result<Operator> {
        if let Some(&op) = usize::try_from(code).ok().and_then(|code| BUILT_IN.get(code)) {
            return Ok(Operator::BuiltIn(op));
        }
        match lock(&self.comm.operators).live.get(&code) {
            Some(&(data_type, factor)) if data_type == self.data_type => {
                Ok(Operator::PreMultiplied(factor))
            }
            Some((data_type, _)) => Err(Failure::argument(
                "datatype",
                self.data_type,
                format_args!("{data_type}, as the operator's is"),
            )),
            None => Err(Failure::argument(
                "op",
                code,
                "from 0 to 4, or a live pre-multiplied sum of this communicator",
            )),
        }
    }
}
