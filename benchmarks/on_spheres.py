"""Grids of faces, beside a copy and beside one gather with a precomputed index."""

import itertools
from functools import partial

import torch

import anypad
from anypad import CubedSphere, HEALPix
from benchmarks.timing import duration, header, race, row, times

CHANNELS = 64
GRIDS = {"HEALPix": (HEALPix, 12), "Cube": (CubedSphere, 6)}


def gather(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The peer blends no corners, and gets the layout that suits it: (channels, pixels)."""
    return x.gather(1, index.expand(len(x), -1))


def step(function: partial[torch.Tensor], x: torch.Tensor, upstream: torch.Tensor) -> None:
    torch.autograd.grad(function(x), x, upstream)


def spheres() -> None:
    columns = "With `out=`", "Time over a copy's", "Forward and backward", "Speed over a gather"
    header(f"One sphere of {CHANNELS} channels, float32", "Grid", "n", "Width", *columns)
    for name, n, width in itertools.product(GRIDS, (64, 256), (1, 3)):
        grid, faces = GRIDS[name]
        pad = partial(anypad.pad, widths=width, mode=grid(-4), axes=(-2, -1))
        x = torch.rand(faces, CHANNELS, n, n)
        out, same = pad(x), torch.empty_like(x)
        forward = race({"ours": partial(pad, x, out=out), "copy": partial(same.copy_, x)}, 21)

        pixels = torch.arange(faces * n * n).view(faces, 1, n, n)
        peer = partial(gather, index=pad(pixels, mode=grid(-4, corners=0)).flatten())
        flat, upstream = (each.transpose(0, 1).flatten(1) for each in (x, out))
        both = race(
            {
                "ours": partial(step, pad, x.requires_grad_(), out),
                "gather": partial(step, peer, flat.requires_grad_(), upstream),
            }
        )
        row(
            *(name, n, width),
            *(duration(forward["ours"]), times(forward["ours"] / forward["copy"])),
            *(duration(both["ours"]), times(both["gather"] / both["ours"])),
        )
