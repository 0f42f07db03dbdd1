"""A program on `cupy.cuda.nccl` with two ranks, which checks its results against NumPy.

LD_PRELOAD=DIR/libnccl.so.2 python3 cupy_program.py
"""

import ctypes
import multiprocessing
import sys
from typing import Any

import cupy
import numpy
from cupy.cuda import nccl

WORLD, LEN = 2, 1001
PATIENCE_S = 60


def be_rank(rank: int, unique_id: Any) -> None:
    cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
    comm, stream = nccl.NcclCommunicator(WORLD, unique_id, rank), cupy.cuda.Stream.null.ptr
    assert (comm.rank_id(), comm.size()) == (rank, WORLD)
    inputs = numpy.random.default_rng(0).standard_normal((WORLD, LEN), dtype=numpy.float32)
    own, kind = cupy.asarray(inputs[rank]), nccl.NCCL_FLOAT32
    total, other, gathered = cupy.zeros_like(own), cupy.zeros_like(own), cupy.asarray(0 * inputs)

    comm.allReduce(own.data.ptr, total.data.ptr, LEN, kind, nccl.NCCL_SUM, stream)
    comm.allGather(own.data.ptr, gathered.data.ptr, LEN, kind, stream)
    nccl.groupStart()
    comm.send(own.data.ptr, LEN, kind, 1 - rank, stream)
    comm.recv(other.data.ptr, LEN, kind, 1 - rank, stream)
    nccl.groupEnd()
    for found, wanted in [(total, inputs.sum(0)), (gathered, inputs), (other, inputs[1 - rank])]:
        numpy.testing.assert_array_equal(found.get(), wanted)
    comm.check_async_error()
    comm.destroy()


def main() -> int:
    assert hasattr(ctypes.CDLL(None), "rankfoldVersion"), "rankfold is not preloaded"
    context, unique_id = multiprocessing.get_context("spawn"), nccl.get_unique_id()
    assert bytes(byte % 256 for byte in unique_id).startswith(b"rankfold"), (
        "CuPy found another NCCL"
    )
    ranks = [context.Process(target=be_rank, args=(rank, unique_id)) for rank in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(PATIENCE_S)
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    print("CuPy's ranks ended with", codes)
    return int(codes != [0] * WORLD)


if __name__ == "__main__":
    sys.exit(main())
