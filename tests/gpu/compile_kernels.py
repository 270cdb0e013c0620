"""Compiles the launches of a few calls for the GPU named by the argument, which need not exist."""

import math
import random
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


def compile_only(kernel, launch, dtype, device):
    engine._compiled(kernel, dtype, device, *launch.form)
    return lambda *arrays: None


engine._launcher = compile_only

for x, modes in [
    (torch.empty(2, 8, 9, 10), [1.5, "reflect", "circular"]),
    (torch.empty(8, 9, 10, dtype=torch.bfloat16).permute(2, 0, 1), "replicate"),
    (torch.empty(2**31 + 8, dtype=torch.float16)[:: 2**30], "symmetric"),
]:
    axes = range(-min(3, x.ndim), 0)
    anypad.pad(x, (1, 2), modes, axes=axes)
    anypad.pad_adjoint(x, (1, 0), modes, axes=axes)

# These need only two more kernels, whatever their sizes, widths, modes and addresses.
rng = random.Random(0)
for _ in range(100):
    shape = rng.randint(3, 17), rng.choice([16, 19]), rng.randint(33, 300), rng.randint(33, 300)
    x = torch.empty(2 + math.prod(shape))[rng.randint(0, 1) :][: math.prod(shape)].view(shape)
    widths = [(rng.randint(0, 16), rng.randint(1, 16)) for _ in "hw"]
    modes = [rng.choice(["reflect", "circular", "edge"]), rng.choice(["symmetric", rng.random()])]
    anypad.pad_adjoint(anypad.pad(x, widths, modes, axes=(2, 3)), widths, modes, axes=(2, 3))
