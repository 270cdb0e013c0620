"""Jobs beside the main table: tiny calls, images, other layouts, halos and a training step."""

from functools import partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr

import anypad
from anypad import nn
from benchmarks.cases import CASES, MODES, PEERS, Case, backward_calls, forward_calls
from benchmarks.timing import Contenders, duration, fastest, header, race, row, threads, times

BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "reflect": cv2.BORDER_REFLECT_101,
    "circular": cv2.BORDER_WRAP,
}


def versus(ours: str, peers: list[str], calls: Contenders) -> str:
    results = race({name: calls[name] for name in [ours, *peers]})
    return f"{times(results[fastest(results, peers)] / results[ours])} ({duration(results[ours])})"


def compare(mode: str) -> dict[str, str]:
    found = {}
    tiny = Case("tiny", (1, 1, 16, 16), (1, 1))
    calls = forward_calls(tiny, mode, tiny.data())
    found["Tiny array | `numpy.pad`"] = versus("array", ["NumPy"], calls)
    found["Tiny tensor | `F.pad`"] = versus("tensor", ["PyTorch"], calls)

    for height, width, border in [(512, 512, 16), (2160, 3840, 32)]:
        found[f"uint8 image, {height} x {width} | OpenCV"] = image(height, width, border, mode)

    audio = Case("audio", (16, 160_000), (200,))
    calls = forward_calls(audio, mode, audio.data())
    found["Audio | fastest peer"] = versus("tensor", list(PEERS), calls)

    early = Case("early CNN", (32, 64, 56, 56), (1, 1))
    x = torch.from_numpy(early.data())
    variants = {"Channels-last": x.to(memory_format=torch.channels_last), "bfloat16": x.bfloat16()}
    for name, tensor in variants.items():
        found[f"{name}, forward | `F.pad`"] = tensor_forward(early, tensor, mode)
        calls = backward_calls(early, mode, tensor, with_jax=False)
        found[f"{name}, backward | `F.pad`"] = versus("tensor", ["PyTorch"], calls)

    field = Case("field", (256, 256, 256), (1, 1, 1)).data()
    grid = anypad.pad(field, 1)
    calls = {
        "ours": lambda: anypad.fill_halo(grid, 1, mode),
        "anew": lambda: np.pad(field, 1, MODES[mode]),
    }
    found["`fill_halo`, 256^3 | `numpy.pad`"] = versus("ours", ["anew"], calls)
    return found


def image(height: int, width: int, border: int, mode: str) -> str:
    pixels = Case("image", (height, width, 3), ()).data("uint8")
    calls = {
        "ours": lambda: anypad.pad(pixels, border, mode, axes=(0, 1)),
        "OpenCV": lambda: cv2.copyMakeBorder(pixels, *[border] * 4, BORDERS[mode]),
    }
    assert np.array_equal(calls["ours"](), calls["OpenCV"]())
    return versus("ours", ["OpenCV"], calls)


def tensor_forward(case: Case, x: torch.Tensor, mode: str) -> str:
    pairs, flat = case.pairs, case.flat
    calls = {"ours": lambda: anypad.pad(x, pairs, mode), "peer": lambda: F.pad(x, flat, mode)}
    return versus("ours", ["peer"], calls)


def beyond() -> None:
    header("Other jobs: speed against the peer (our time)", "Job", "Peer", *MODES)
    columns = [compare(mode) for mode in MODES]
    for job in columns[0]:
        row(job, *[column[job] for column in columns])


def datasets() -> None:
    header("A Dataset, against `Dataset.pad`", "Variables", "Constant", "Circular")
    grid = {"lat": np.arange(-75.0, 90, 30), "lon": np.arange(0.0, 360, 45)}
    field = tuple(grid), np.ones((6, 8)), {"units": "K"}, {"dtype": "int16", "_FillValue": -1}
    for count in (3, 30, 300, 3000):
        x = xr.Dataset({f"v{number}": field for number in range(count)}, grid)
        cells = []
        for mode in ("constant", "wrap"):
            calls = {
                "ours": partial(anypad.pad, x, 1, mode),
                "peer": partial(x.pad, lat=1, lon=1, mode=mode),
            }
            cells.append(versus("ours", ["peer"], calls))
        row(count, *cells)


class Tagged(np.ndarray):
    pass


def wrapped() -> None:
    header("A repeated call on 18 x 36 cells", "Array", "Circular", "A wall")
    plain = Case("grid", (18, 36), ()).data()
    grid = {"lat": np.arange(-85.0, 90, 10), "lon": np.arange(0.0, 360, 10)}
    arrays = {
        "Plain": plain,
        "A subclass": plain.view(Tagged),
        "Masked": np.ma.masked_less(plain, 10),
        "A `DataArray`": xr.DataArray(plain, dims=tuple(grid)),
        "The same, with coordinates": xr.DataArray(plain, grid),
    }
    for name, x in arrays.items():
        modes = {"circular": "circular", "wall": anypad.Dirichlet(1.0)}
        results = race({key: partial(anypad.pad, x, 1, mode) for key, mode in modes.items()})
        row(name, *map(duration, results.values()))


def both_passes(case: Case) -> str:
    x, pairs, flat = torch.from_numpy(case.data()).requires_grad_(), case.pairs, case.flat
    upstream = torch.rand_like(F.pad(x, flat))
    calls = {
        "ours": lambda: torch.autograd.grad(anypad.pad(x, pairs), x, upstream),
        "peer": lambda: torch.autograd.grad(F.pad(x, flat), x, upstream),
    }
    return versus("ours", ["peer"], calls)


def constant() -> None:
    header("Constant padding, forward and backward, against `F.pad`", "Case", "Speed (our time)")
    small = [Case("tiny", (1, 1, 16, 16), (1, 1)), Case("small", (8, 16, 32, 32), (1, 1))]
    for case in small + CASES:
        row(case.name, both_passes(case))


def step_of(layer: torch.nn.Module | None) -> object:
    """Three blocks of pad, depthwise convolution and ReLU, forward and backward."""
    torch.manual_seed(0)
    x = torch.rand(8, 64, 56, 56, requires_grad=True)
    convolutions = [torch.nn.Conv2d(64, 64, 3, padding=0 if layer else 1, groups=64) for _ in "abc"]

    def step() -> None:
        y = x
        for convolution in convolutions:
            y = convolution(layer(y) if layer else y).relu()
        y.square().mean().backward()

    return step


def training() -> None:
    header(
        "Inside a training step",
        "Pad layer",
        "Threads",
        "Without pads",
        "PyTorch's",
        "Ours",
        "Speed",
    )
    for name in ("ZeroPad2d", "ReflectionPad2d", "CircularPad2d"):
        for count in (torch.get_num_threads(), 1):
            layers = {
                "none": None,
                "peer": getattr(torch.nn, name)(1),
                "ours": getattr(nn, name)(1),
            }
            with threads(count):
                results = race({key: step_of(layer) for key, layer in layers.items()}, 15)
            speed = times(results["peer"] / results["ours"])
            row(name, count, *map(duration, results.values()), speed)
