"""Record PyTorch's GradScaler, clipping, AdamW and SGD over steps that include overflows.

Usage: python make_optimizers.py OUT_DIR   (needs torch and safetensors)
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

STEPS = 300
LENGTHS = [8, 5, 3]
RATE = 0.01
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
}


def train(
    make: Callable[..., torch.optim.Optimizer], start: Tensor, gradients: Tensor, used: Tensor
) -> tuple[Tensor, Tensor]:
    """The scale before each step, and the parameters after it."""
    params = [torch.nn.Parameter(part.clone()) for part in start.split(LENGTHS)]
    groups = [
        {"params": params[:1]},
        {"params": params[1:2], "lr": RATE / 2},
        {"params": params[2:], "weight_decay": 0.0},
    ]
    optimizer = make(groups, lr=RATE, weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=20)
    scales, history = [], []
    for plain, flags in zip(gradients, used, strict=True):
        scale = scaler.scale(torch.ones(()))
        for param, part, is_used in zip(params, plain.split(LENGTHS), flags, strict=True):
            param.grad = (part * scale).half().float() if is_used else None
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scale)
        history.append(torch.cat(params).detach())
    return torch.stack(scales), torch.stack(history)


if __name__ == "__main__":
    torch.manual_seed(0)
    start = (0.5 * torch.randn(sum(LENGTHS))).bfloat16().float()
    gradients = 0.2 * torch.randn(STEPS, sum(LENGTHS)) * (0.8 * torch.randn(STEPS, 1)).exp()
    used = torch.rand(STEPS, len(LENGTHS)) < torch.tensor([1.0, 0.7, 0.9])
    out = {"start": start, "gradients": gradients, "used": used.to(torch.uint8)}
    for name, make in OPTIMIZERS.items():
        out["scales"], out[name] = train(make, start, gradients, used)
    save_file(out, Path(sys.argv[1]) / "optimizers.safetensors")
