"""PyTorch's gradient, optimizer and codec operations on one GPU.

Usage: torch_peers.py eager|compile
Prints CSV rows: peer,op,variant,timing,elements,microseconds,gb_per_s

timing "eager" is the steady-state time per call issued from Python, host cost included; "graph"
is the same call replayed from a CUDA graph, so device time alone. gb_per_s counts the fewest
bytes that the operation has to move, not the bytes that PyTorch moves.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Code = tuple[Tensor, Tensor, Tensor]  # codes, lowest value, step
Function = Callable[..., Any]

torch.manual_seed(0)

BLOCK = [
    (768,),
    (768,),
    (768, 2304),
    (2304,),
    (768, 768),
    (768,),
    (768,),
    (768,),
    (768, 3072),
    (3072,),
    (3072, 768),
    (768,),
]
GPT2_SMALL = [(50257, 768), (1024, 768)] + 12 * BLOCK + [(768,), (768,)]
ROTATE = 8  # input buffers per size, so that reads do not come from L2


def elapsed_us(fn: Function, calls: int) -> float:
    samples: list[float] = []
    for _ in range(7):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        fn()
        start.record()
        for _ in range(calls):
            fn()
        stop.record()
        stop.synchronize()
        samples.append(1e3 * start.elapsed_time(stop) / calls)
    return statistics.median(samples)


def bench(
    op: str,
    variant: str,
    elements: int,
    bytes_per_element: int,
    fn: Function,
    timings: Iterable[str] = ("eager", "graph"),
) -> None:
    for _ in range(3):
        fn()
    for timing in timings:
        if timing == "eager":
            us = elapsed_us(fn, ROTATE)
        else:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(ROTATE):
                    fn()
            us = elapsed_us(graph.replay, 2) / ROTATE
        rate = elements * bytes_per_element / us / 1e3
        print(f"torch,{op},{variant},{timing},{elements},{us:.1f},{rate:.0f}", flush=True)


def rotating(fn: Function, inputs: Iterable[Any]) -> Function:
    cycle = itertools.cycle(inputs)
    return lambda: fn(next(cycle))


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def gpt2_ops() -> None:
    params = [torch.nn.Parameter(0.02 * torch.randn(s, device="cuda")) for s in GPT2_SMALL]
    for p in params:
        p.grad = torch.randn_like(p)
    grads = [p.grad for p in params]
    sizes = [g.numel() for g in grads]
    n = sum(sizes)
    assert (len(grads), n) == (148, 124_439_808)

    flat_grads = [g.view(-1) for g in grads]
    for dtype, name, width in (torch.float32, "f32", 8), (torch.float16, "f32_to_f16", 6):
        bucket = torch.empty(n, dtype=dtype, device="cuda")
        views = list(bucket.split(sizes))
        bench(f"pack_{name}", "loop", n, width, partial(copy_each, views, flat_grads))
        bench(f"pack_{name}", "foreach", n, width, partial(torch._foreach_copy_, views, flat_grads))
        if dtype == torch.float32:
            bench("pack_f32", "cat", n, width, partial(torch.cat, flat_grads, out=bucket))
            bench(
                "unpack_f32", "foreach", n, width, partial(torch._foreach_copy_, flat_grads, views)
            )
            bench(
                "unpack_f32",
                "split_with_sizes_copy",
                n,
                width,
                partial(torch.split_with_sizes_copy, bucket, sizes, out=flat_grads),
            )
            bench("grad_norm", "flat_bucket", n, 4, partial(torch.linalg.vector_norm, bucket))
        assert torch.equal(bucket, torch.cat(flat_grads).to(dtype))

    for variant, foreach in ("loop", False), ("foreach", True):
        bench(
            "grad_norm",
            variant,
            n,
            4,
            partial(torch.nn.utils.get_total_norm, grads, foreach=foreach),
        )
        bench(
            "clip_grad_norm",
            variant,
            n,
            12,
            partial(torch.nn.utils.clip_grad_norm_, params, 1.0, foreach=foreach),
        )

    forms = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    for variant, form in forms.items():
        bench("adamw", variant, n, 28, torch.optim.AdamW(params, lr=1e-4, **form).step, ["eager"])
        bench(
            "adamw",
            variant,
            n,
            28,
            torch.optim.AdamW(params, lr=1e-4, capturable=True, **form).step,
            ["graph"],
        )
        bench("sgd", variant, n, 12, torch.optim.SGD(params, lr=1e-4, **form).step)
        bench(
            "sgd_momentum",
            variant,
            n,
            20,
            torch.optim.SGD(params, lr=1e-4, momentum=0.9, **form).step,
        )


class MixedModel:
    """GPT-2 small's tensors in bf16, with f32 master weights and a GradScaler's state."""

    def __init__(self) -> None:
        self.weights = [(0.002 * torch.randn(s, device="cuda")).bfloat16() for s in GPT2_SMALL]
        self.grads = [1024 * weight for weight in self.weights]
        self.masters = [weight.float() for weight in self.weights]
        self.scale = torch.full((), 1024.0, device="cuda")
        self.streak = torch.zeros((), dtype=torch.int32, device="cuda")

    def update_scale(self, found_inf: Tensor) -> None:
        torch._amp_update_scale_(self.scale, self.streak, found_inf, 2.0, 0.5, 2000)

    def check_and_time(self, op: str, variant: str, step: Function) -> None:
        start = [weight.float() for weight in self.weights]
        norm = torch.nn.utils.get_total_norm(start)
        step()
        for weight, x in zip(self.weights, start, strict=True):
            expected = x * (1 - 1e-6) - 1e-4 * x / (x.abs() + 1e-8 * norm)
            torch.testing.assert_close(weight.float(), expected, rtol=2**-7, atol=1e-7)
        bench(op, variant, sum(x.numel() for x in start), 30, step, ["graph"])


def mixed_step() -> None:
    """The fewest passes of PyTorch's calls: fused AdamW divides by the scale and clips in one."""
    model = MixedModel()
    wide = [torch.empty_like(master) for master in model.masters]
    for master, grad in zip(model.masters, wide, strict=True):
        master.grad = grad
    optimizer: Any = torch.optim.AdamW(model.masters, lr=1e-4, fused=True, capturable=True)

    def step() -> None:
        norms = torch._foreach_norm(model.grads, 2, dtype=torch.float32)
        norm = torch.linalg.vector_norm(torch.stack(norms)) / model.scale
        optimizer.found_inf = (~norm.isfinite()).float()
        optimizer.grad_scale = model.scale * norm.clamp_min(1.0)
        torch._foreach_copy_(wide, model.grads)
        optimizer.step()
        torch._foreach_copy_(model.weights, model.masters)
        model.update_scale(optimizer.found_inf)

    model.check_and_time("mixed_step", "fused", step)


def mixed_step_compiled() -> None:
    model = MixedModel()
    moments = [(torch.zeros_like(master), torch.zeros_like(master)) for master in model.masters]
    count = torch.zeros((), device="cuda")

    def update() -> Tensor:
        squares = torch.stack([grad.float().square().sum() for grad in model.grads]).sum()
        norm = squares.sqrt() / model.scale
        is_finite, factor = norm.isfinite(), 1 / (model.scale * norm.clamp_min(1.0))
        count.add_(is_finite)
        stride, correction = 1e-4 / (1 - 0.9**count), (1 - 0.999**count).rsqrt()
        tensors = zip(model.weights, model.grads, model.masters, moments, strict=True)
        for weight, scaled, master, (first, second) in tensors:
            grad = scaled.float() * factor
            first.copy_(torch.where(is_finite, 0.9 * first + 0.1 * grad, first))
            second.copy_(torch.where(is_finite, 0.999 * second + 0.001 * grad * grad, second))
            new = master * (1 - 1e-6) - stride * first / (second.sqrt() * correction + 1e-8)
            master.copy_(torch.where(is_finite, new, master))
            weight.copy_(master)
        return (~is_finite).float()

    compiled = torch.compile(update, dynamic=False, fullgraph=True)
    model.check_and_time("mixed_step_compiled", "compile", lambda: model.update_scale(compiled()))


def quantize_tensor(x: Tensor) -> Code:
    low, high = torch.aminmax(x)
    scale = (high - low).clamp_min(1e-30) / 255
    return ((x - low) / scale).round().clamp(0, 255).to(torch.uint8), low, scale


def quantize_block128(x: Tensor) -> Code:
    x = x.view(-1, 128)
    low, high = torch.aminmax(x, dim=1, keepdim=True)
    scale = (high - low).clamp_min(1e-30) / 255
    return ((x - low) / scale).round().clamp(0, 255).to(torch.uint8), low, scale


def dequantize(code: Code) -> Tensor:
    q, low, scale = code
    return q * scale + low


def codec_ops(variant: str, wrap: Callable[[Function], Function]) -> None:
    n = 1 << 24
    inputs = [torch.randn(n, device="cuda") for _ in range(ROTATE)]
    decode = wrap(dequantize)
    # A whole-tensor scale needs two passes over the input, a block scale only one.
    for name, quantize, width in ("tensor", quantize_tensor, 9), ("block128", quantize_block128, 5):
        encode = wrap(quantize)
        start = time.time()
        codes = [encode(x) for x in inputs]
        decoded, scale = decode(codes[0]), codes[0][2]
        assert ((decoded - inputs[0].view_as(decoded)).abs() <= 0.501 * scale).all()
        print(f"{variant} {name}: first calls took {time.time() - start:.1f} s", file=sys.stderr)
        bench(f"quantize_u8_minmax_{name}", variant, n, width, rotating(encode, inputs))
        bench(f"dequantize_u8_minmax_{name}", variant, n, 5, rotating(decode, codes))


def flat_ops() -> None:
    for n in 1 << 24, 1 << 28:
        pairs = [(x.half(), x) for x in (torch.randn(n, device="cuda") for _ in range(ROTATE))]
        bench("cast_f32_to_f16", "copy_", n, 6, rotating(lambda p: p[0].copy_(p[1]), pairs))
        bench("sum_f32", "sum", n, 4, rotating(lambda p: p[1].sum(), pairs))
    n = 1 << 24
    inputs = [torch.randn(n, device="cuda") for _ in range(ROTATE)]
    for variant, ordered in ("unsorted", False), ("sorted", True):
        bench(
            "topk_abs_1pct",
            variant,
            n,
            4,
            rotating(
                lambda x, ordered=ordered: torch.topk(x.abs(), n // 100, sorted=ordered), inputs
            ),
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["eager"]:
        flat_ops()
        codec_ops("eager", lambda fn: fn)
        gpt2_ops()
        mixed_step()
    elif sys.argv[1:] == ["compile"]:
        codec_ops("compile", lambda fn: torch.compile(fn, dynamic=False))
        mixed_step_compiled()
    else:
        sys.exit(__doc__)
