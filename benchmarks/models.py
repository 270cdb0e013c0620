"""What converting a model's own code costs, and the time and memory of a run by tiles."""

import concurrent.futures
import copy
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from torch import nn
from torch.utils._pytree import tree_leaves

from anypad.nn import convert, run_tiled
from benchmarks.timing import duration, header, race, row, seconds, times

TILE = 512


def _public_models() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    import diffusers
    import transformers as library

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
        "block_out_channels": [32, 64, 128],
    }
    vae, image = diffusers.AutoencoderKL(**blocks), (3, 224, 224)
    tiny = library.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2])
    return {
        "ResNet-50": (library.ResNetModel(library.ResNetConfig()), image),
        "ConvNeXt-T": (library.ConvNextModel(library.ConvNextConfig()), image),
        "SegFormer-B0": (library.SegformerModel(library.SegformerConfig()), image),
        "MobileNet V2": (library.MobileNetV2Model(library.MobileNetV2Config()), image),
        "VAE encoder": (vae.encoder, (3, 128, 128)),
        "VAE decoder": (vae.decoder, (4, 32, 32)),
        "A ResNet of 16 channels": (library.ResNetModel(tiny), (3, 32, 32)),
    }


def _step(model: nn.Module, x: torch.Tensor, is_training: bool) -> Callable[[], object]:
    if not is_training:
        return torch.no_grad()(lambda: model(x))
    weights = list(model.parameters())
    return lambda: torch.autograd.grad(tree_leaves(model(x))[0].sum(), weights, allow_unused=True)


def functional() -> None:
    header(
        "Circular models: the time by default, over that with converted layers alone",
        *("Model", "Input", "Layers alone", "Forward", "Forward and backward"),
        *("convert itself", "First call"),
    )
    for (name, (model, shape)), batch in itertools.product(_public_models().items(), (1, 4)):
        shape = (batch, *shape)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):  # Or else the features may fade to subnormal numbers.
                nn.init.kaiming_normal_(layer.weight)
        rounds = 101 if batch == 1 else 15
        x, layers, whole = torch.rand(shape), copy.deepcopy(model.eval()), copy.deepcopy(model)
        convert(layers, "circular", functional=False)
        start = time.perf_counter()
        convert(whole, "circular")
        converting = time.perf_counter() - start
        first = seconds(_step(whole, x, is_training=False), 1)
        forward, training = (
            race({"layers": _step(layers, x, flag), "whole": _step(whole, x, flag)}, rounds)
            for flag in (False, True)
        )
        row(
            *(name, "x".join(map(str, shape)), duration(forward["layers"])),
            *[times(each["whole"] / each["layers"]) for each in (forward, training)],
            *map(duration, (converting, first)),
        )


class UNet(nn.Module):
    """Three levels, of 16 to 64 channels."""

    def __init__(self) -> None:
        super().__init__()

        def block(given: int, made: int) -> nn.Module:
            layers = [nn.Conv2d(given, made, 3, padding=1), nn.Conv2d(made, made, 3, padding=1)]
            return nn.Sequential(layers[0], nn.ReLU(True), layers[1], nn.ReLU(True))

        self.down = nn.ModuleList([block(1, 16), block(16, 32), block(32, 64)])
        self.rise = nn.ModuleList([nn.ConvTranspose2d(n, n // 2, 2, 2) for n in (64, 32)])
        self.up = nn.ModuleList([block(64, 32), block(32, 16)])
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for rise, block in zip(self.rise, self.up, strict=True):
            x = block(torch.cat([skips.pop(), rise(x)], 1))
        return self.head(x)


def _tiled_run(size: int, is_stored: bool) -> tuple[float, float, int]:
    """In a new process: all its seconds, those inside the model, and its peak memory in bytes."""
    model, shape, inside = UNet().eval(), (1, 1, size, size), [0.0]

    def clock(sign: int) -> Callable[..., None]:
        def hook(_: nn.Module, args: Any, *result: Any) -> None:
            inside[0] += 0 if args[0].is_meta else sign * time.perf_counter()

        return hook

    model.register_forward_pre_hook(clock(-1))
    model.register_forward_hook(clock(1))
    with tempfile.TemporaryDirectory() as folder:
        x, out = torch.rand(shape) if not is_stored else None, None
        if is_stored:
            options = {"shape": shape, "chunks": (1, 1, TILE, TILE), "dtype": "f4"}
            x, out = (zarr.create_array(Path(folder, name), **options) for name in ("x", "y"))
            for top in range(0, size, TILE):
                x[0, 0, top : top + TILE] = np.random.default_rng(top).random((TILE, size), "f4")
        start = time.perf_counter()
        run_tiled(model, x, TILE, out=out)
        total = time.perf_counter() - start
    # getrusage would count what the parent held.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return total, inside[0], int(peak) * 1024


def tiles() -> None:
    header(
        f"A U-Net by tiles of {TILE}, on its first call in a new process",
        *("Input", "From and to", "Time", "Over the model's own", "Peak memory"),
    )
    context = multiprocessing.get_context("spawn")
    for size, is_stored in [(2048, False), (8192, False), (8192, True)]:
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            total, inside, peak = pool.submit(_tiled_run, size, is_stored).result()
        place = "Zarr" if is_stored else "Tensors"
        row(
            f"{size}x{size}",
            place,
            duration(total),
            times(total / inside),
            f"{peak / 1e9:.2f} GB",
        )
