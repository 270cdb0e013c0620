"""Compiles the launches of a few calls for the GPU named by the argument, which need not exist."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import anypad
from anypad import _settings
from anypad._engines.triton import launches as engine

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
_settings.engine = "triton"
engine.takes = lambda x: True
engine._run = lambda kernel, launch, x, y: kernel.warmup(x, y, *launch.arguments, grid=(1,))

for x, modes in [
    (torch.empty(2, 8, 9, 10), [1.5, "reflect", "circular"]),
    (torch.empty(8, 9, 10, dtype=torch.bfloat16).permute(2, 0, 1), "replicate"),
    (torch.empty(2**31 + 8, dtype=torch.float16)[:: 2**30], "symmetric"),
]:
    axes = range(-min(3, x.ndim), 0)
    anypad.pad(x, (1, 2), modes, axes=axes)
    anypad.pad_adjoint(x, (1, 0), modes, axes=axes)
