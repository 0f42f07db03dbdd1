"""Ordinary PyTorch programs on four ranks, each checked against one process.

    LD_PRELOAD=DIR/libnccl.so.2 python3 torch_programs.py [PROGRAM...]

With `--cpu` they run on gloo, which checks the programs themselves. Ranks meet through files.
"""

import argparse
import copy
import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

WORLD, WIDTH, BATCH, STEPS = 4, 64, 32, 3
PATIENCE_S = 180
# A second to see that a peer has died, the trap's delay, and its turns on a shared GPU.
KILL_LIMIT_S = 25


@dataclass
class Rank:
    number: int
    device: Any
    folder: str
    groups_made: int = 0

    def join(self, is_eager: bool = True, world: int = WORLD) -> None:
        """An eager group splits its communicator for each subgroup."""
        self.groups_made += 1
        is_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=dist.FileStore(f"{self.folder}/store{self.groups_made}", world),
            rank=self.number,
            world_size=world,
            device_id=self.device if is_gpu and is_eager else None,
        )

    def model(self) -> Any:
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(WORLD)
        ]
        return nn.Sequential(*blocks).to(self.device)

    def batch(self, step: int, part: int = 0, parts: int = 1) -> Any:
        """The inputs and the targets."""
        both = torch.randn(2, BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
        return both.chunk(parts, dim=1)[part].to(self.device)

    def updates(self, model: Any, part: int = 0, parts: int = 1) -> list[Any]:
        """Trains on that part of each batch, and gives the change of each parameter."""

        def values() -> list[Any]:
            whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
            return [p.detach().clone() for p in whole]

        before, optimizer = values(), torch.optim.SGD(model.parameters(), lr=1.0)
        for step in range(STEPS):
            inputs, targets = self.batch(step, part, parts)
            mse_loss(model(inputs).float(), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [new - old for new, old in zip(values(), before, strict=True)]

    def sum_of(self, value: int, group: Any = None) -> int:
        tensor = torch.tensor([value], device=self.device)
        dist.all_reduce(tensor, group=group)
        return int(tensor.item())


def assert_near(actual: list[Any], expected: list[Any], tolerance: float) -> None:
    for found, wanted in zip(actual, expected, strict=True):
        error = float((found - wanted).norm() / wanted.norm())
        assert error < tolerance, f"a tensor is off by {error:.2g} of its norm"


def ddp(me: Rank) -> None:
    me.join()
    model = DistributedDataParallel(me.model(), bucket_cap_mb=0.05)
    assert_near(me.updates(model, me.number, WORLD), me.updates(me.model()), 1e-3)


def fsdp2(me: Rank) -> None:
    me.join()
    model, mesh = me.model(), init_device_mesh(me.device.type, (WORLD,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    # bf16 has 8 bits, and one rank's missing gradient would be half of the norm.
    assert_near(me.updates(model, me.number, WORLD), me.updates(me.model()), 0.03)


def mesh(me: Rank) -> None:
    me.join()
    model = me.model()
    grid = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    for block in model:
        parallelize_module(block, grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=grid["data"])
    assert_near(me.updates(model, me.number // 2, 2), me.updates(me.model()), 1e-3)


def pipeline(me: Rank) -> None:
    me.join(is_eager=False)
    whole, (inputs, targets), micro_batches = me.model(), me.batch(0), 8
    block = copy.deepcopy(whole[me.number])
    schedule = Schedule1F1B(
        PipelineStage(block, me.number, WORLD, me.device), micro_batches, loss_fn=mse_loss
    )
    schedule.step(*[inputs][: me.number == 0], target=targets if me.number == WORLD - 1 else None)
    mse_loss(whole(inputs), targets).backward()
    gradients = [[p.grad for p in each.parameters()] for each in (block, whole[me.number])]
    assert_near(gradients[0], gradients[1], 1e-3)

    # Outside a batch, each pair that sends gets a communicator of its own.
    token = torch.zeros(1, device=me.device)
    if me.number > 0:
        dist.recv(token, me.number - 1)
    if me.number < WORLD - 1:
        dist.send(token + 1, me.number + 1)
    assert token.item() == me.number


def graphs(me: Rank) -> None:
    me.join()
    own = torch.zeros(1000, device=me.device)
    gathered, graph = torch.zeros(WORLD, 1000, device=me.device), torch.cuda.CUDAGraph()
    assert me.sum_of(1) == WORLD
    with torch.cuda.graph(graph):
        total = 2 * own
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, total + own, async_op=True).wait()
    for step in range(STEPS):
        own.fill_(step + me.number)
        graph.replay()
        assert me.sum_of(step) == WORLD * step
        inputs = step + torch.arange(WORLD, device=me.device).float()
        assert_close(gathered, (2 * inputs.sum() + inputs)[:, None].expand_as(gathered))


def subgroups(me: Rank) -> None:
    """They are made by splits, and then by joins in a second process group."""
    for is_eager in (True, False):
        me.join(is_eager)
        for members in ([0, 2], [1, 2, 3], [3]):
            group = dist.new_group(members)
            if me.number in members:
                assert me.sum_of(1 << me.number, group) == sum(1 << rank for rank in members)
        assert me.sum_of(1 << me.number) == 15
        dist.destroy_process_group()
    me.join()
    assert me.sum_of(me.number) == 6


def kill(me: Rank) -> None:
    me.join()
    assert me.sum_of(1) == WORLD
    if me.number == WORLD - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        total = me.sum_of(1)
    except RuntimeError as error:
        took = time.monotonic() - start
        print(f"rank {me.number}, after {took:.1f} s: {str(error).splitlines()[0]}", flush=True)
        # Its CUDA context is gone, and PyTorch's watchdog would end the process later.
        os._exit(int(took > KILL_LIMIT_S))
    raise AssertionError(f"the sum was {total}")


PROGRAMS: dict[str, Callable[[Rank], None]] = {
    program.__name__: program for program in (ddp, fsdp2, mesh, pipeline, graphs, subgroups, kill)
}


def be_rank(name: str, number: int, folder: str, on_cpu: bool) -> None:
    device = torch.device("cpu" if on_cpu else f"cuda:{number % torch.cuda.device_count()}")
    if not on_cpu:
        assert hasattr(ctypes.CDLL(None), "rankfoldVersion"), "rankfold is not preloaded"
        torch.cuda.set_device(device)
    PROGRAMS[name](Rank(number, device, folder))
    dist.destroy_process_group()


def passes(name: str, on_cpu: bool) -> bool:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + PATIENCE_S
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=be_rank, args=(name, number, folder, on_cpu))
            for number in range(WORLD)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
    is_right = codes == [0] * (WORLD - 1) + [-signal.SIGKILL if name == "kill" else 0]
    print(name, "passed" if is_right else f"FAILED, with the exit codes {codes}", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks PyTorch programs on four ranks.")
    parser.add_argument("programs", nargs="*", help=f"all unless named: {', '.join(PROGRAMS)}")
    parser.add_argument("--cpu", action="store_true", help="run on gloo, which has no graphs")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no such programs: {sorted(unknown)}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    names = options.programs or [name for name in PROGRAMS if name != "graphs" or not options.cpu]
    return int(not all([passes(name, options.cpu) for name in names]))


if __name__ == "__main__":
    sys.exit(main())
