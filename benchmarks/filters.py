"""`correlate` beside SciPy, OpenCV, Numba, a copy, an FFT, PyTorch and the compilers."""

import itertools
import subprocess
import sys
import time
from functools import partial

import cv2
import jax
import numba
import numpy as np
import scipy.ndimage
import scipy.signal
import torch
import torch.nn.functional as F

import anypad
from anypad import Circular, Dirichlet, Neumann, Pole, Robin, Statistic, correlate
from benchmarks.timing import duration, header, race, row, summary, times

RANDOM = np.random.default_rng(0)
SEVEN = scipy.ndimage.generate_binary_structure(3, 1).astype("f4")
SEVEN[1, 1, 1] = -6


def cells(*shape: int) -> np.ndarray:
    return RANDOM.random(shape, "f4")


def text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def name_of(kernel: np.ndarray) -> str:
    return f"{np.count_nonzero(kernel)} points" if kernel.ndim == 3 else text(kernel.shape)


def filters() -> None:
    beside_scipy()
    beside_opencv()
    beside_numba()
    beside_an_fft()
    at_new_sizes()


def filter_modes() -> None:
    beside_a_copy()
    memory()


def beside_scipy() -> None:
    header("Circular, float32", "Array", "Kernel", "SciPy", "Ours", "Speed")
    volumes = itertools.product([(128,) * 3, (256,) * 3], [SEVEN, cells(3, 3, 3)])
    planes = itertools.product([(2048, 2048), (8, 64, 56, 56)], [cells(n, n) for n in (3, 5, 7)])
    ratios = []
    for shape, kernel in [*volumes, *planes]:
        x, axes = cells(*shape), range(-kernel.ndim, 0)
        peer, ours = race(
            {
                "peer": partial(scipy.ndimage.correlate, x, kernel, mode="wrap", axes=[*axes]),
                "ours": partial(correlate, x, kernel, "wrap"),
            },
            5,
        ).values()
        ratios.append(peer / ours)
        row(text(shape), name_of(kernel), duration(peer), duration(ours), times(peer / ours))
    row("Geometric mean", "", "", "", summary(ratios))


def beside_opencv() -> None:
    header("Reflect, float32", "Array", "Kernel", "OpenCV", "Ours", "Speed")
    cv2.setNumThreads(anypad.get_num_threads())
    plane, line = cells(2048, 2048), cells(11)
    cases = [(plane, cells(n, n)) for n in (3, 5, 7)]
    for x, kernel in [*cases, (plane, line), (cells(1080, 1920, 3), cells(5, 5))]:
        if kernel is line:
            peer = partial(cv2.sepFilter2D, x, -1, line, line)
            ours = partial(correlate, x, [line, line], "reflect", separable=True)
        else:
            peer = partial(cv2.filter2D, x, -1, kernel)
            ours = partial(correlate, x, kernel, "reflect", axes=(0, 1))
        theirs, own = race({"peer": peer, "ours": ours}).values()
        name = "11x11, separable" if kernel is line else name_of(kernel)
        row(text(x.shape), name, duration(theirs), duration(own), times(theirs / own))


def beside_a_copy() -> None:
    header(
        "7 points on 256x256x256 with out=: time over a copy's",
        *("Mode of every axis", "Ours", "numpy.copyto, one thread", "Tensor.copy_"),
    )
    x, out = cells(256, 256, 256), cells(256, 256, 256)
    faces = [cells(1, 256, 256), cells(256, 1, 256), cells(256, 256, 1)]
    modes = {
        **{name: name for name in ("constant", "circular", "reflect", "replicate")},
        **{name: name for name in ("antisymmetric", "extrapolate", "linear_ramp")},
        "Dirichlet": Dirichlet(1.0),
        "Neumann": Neumann(1.0),
        "Robin": Robin(1, 2, 3.0),
        "Circular with an offset": Circular(offset=1.0),
        "Circular with a factor": Circular(0.5),
        "Dirichlet with profiles": [*map(Dirichlet, faces)],
        "Mean of 4 cells": Statistic("mean", 4),
        "Mean of the whole axis": "mean",
        "Pole": ["replicate", Pole(2), "circular"],
    }
    for name, mode in modes.items():
        ours, *copies = race(
            {
                "ours": partial(correlate, x, SEVEN, mode, out=out),
                "numpy": partial(np.copyto, out, x),
                "torch": partial(torch.from_numpy(out).copy_, torch.from_numpy(x)),
            }
        ).values()
        row(name, duration(ours), *[f"{ours / copy:.2f} ({duration(copy)})" for copy in copies])


@numba.njit(parallel=True, fastmath=True)
def laplacian(u: np.ndarray, out: np.ndarray) -> None:
    for z in numba.prange(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                around = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1] + u[z + 1, y, x + 1]
                around += u[z + 1, y + 2, x + 1] + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2]
                out[z, y, x] = around - np.float32(6) * u[z + 1, y + 1, x + 1]


def beside_numba() -> None:
    header("7 points, circular, with out=", "Array", "fill_halo and Numba", "Ours", "Speed")
    for size in (32, 64, 128, 256):
        x, out = cells(size, size, size), cells(size, size, size)
        grid = anypad.pad(x, 1)

        def by_hand(grid: np.ndarray = grid, out: np.ndarray = out) -> None:
            laplacian(anypad.fill_halo(grid, 1, "wrap"), out)

        ours = partial(correlate, x, SEVEN, "wrap", out=out)
        peer, own = race({"peer": by_hand, "ours": ours}, 21).values()
        row(text(x.shape), duration(peer), duration(own), times(peer / own))


def beside_an_fft() -> None:
    header("Circular, float32: time over an FFT's", "Array", "Kernel", "FFT", "Ours", "Ratio")
    cases = {(1 << 22,): (501, 1001), (2048, 2048): (21, 25), (128,) * 3: (7, 9)}
    for shape, size in [(shape, size) for shape, sizes in cases.items() for size in sizes]:
        x, kernel = cells(*shape), cells(*[size] * len(shape))
        spectrum = scipy.fft.rfftn(kernel, shape)

        def by_fft(x: np.ndarray = x, spectrum: np.ndarray = spectrum) -> None:
            with scipy.fft.set_workers(anypad.get_num_threads()):
                scipy.fft.irfftn(scipy.fft.rfftn(x) * spectrum, x.shape)

        peer, ours = race(
            {"peer": by_fft, "ours": partial(correlate, x, kernel, "wrap")}, 3
        ).values()
        row(text(shape), text(kernel.shape), duration(peer), duration(ours), f"{ours / peer:.2f}")


def at_new_sizes() -> None:
    header("3x3, reflect, on small arrays", "Array", "Calls", "SciPy", "Ours", "Speed")
    kernel = cells(3, 3)
    functions = partial(scipy.ndimage.correlate, mode="mirror"), partial(correlate, mode="reflect")
    for side in (16, 100, 400):
        shapes = itertools.product(range(side, side + 14), repeat=2)
        new = [cells(*shape) for shape in shapes]
        for name, arrays in {"Each of a new size": new, "Repeated": new[:1] * len(new)}.items():
            spent = []
            for function in functions:
                start = time.perf_counter()
                for x in arrays:
                    function(x, kernel)
                spent.append((time.perf_counter() - start) / len(arrays))
            row(f"About {side}x{side}", name, *map(duration, spent), times(spent[0] / spent[1]))


MEMORY = """
import re, numpy as np
from anypad import *
def peak():
    return int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1e3
x, out = np.ones({shape}, "f4"), np.ones({shape}, "f4")
before = peak()
correlate(x, np.ones((3, 3, 3)), {mode}, out=out)
print(peak() - before)
"""


def memory() -> None:
    modes = "'wrap'", "Dirichlet(1.0)", "['edge', Pole(-1), 'wrap']", "'mean'"
    header("27 points: peak memory beyond the result, in MB", "Array", *modes)
    for shape in (128,) * 3, (640,) * 3, (8192, 32, 32, 32):
        codes = [MEMORY.format(shape=shape, mode=mode) for mode in modes]
        sizes = [float(subprocess.check_output([sys.executable, "-c", code])) for code in codes]
        row(text(shape), *[f"{size:.1f}" for size in sizes])


def by_convolution(x: torch.Tensor, kernel: torch.Tensor, mode: str) -> torch.Tensor:
    padded = F.pad(x, [kernel.shape[0] // 2] * 2 * kernel.ndim, mode)
    return getattr(F, f"conv{kernel.ndim}d")(padded, kernel[None, None])


def tensor_filters() -> None:
    header(
        "One channel, forward and both gradients",
        *("Tensor", "Kernel", "Mode", "F.pad and a convolution", "Ours", "Speed"),
    )
    cases = [((1, 1, 128, 128, 128), 3), ((1, 1, 2048, 2048), 3), ((1, 1, 2048, 2048), 7)]
    for (shape, size), mode in itertools.product(
        [*cases, ((8, 1, 64, 64), 3)], ("circular", "reflect")
    ):
        leaves = [
            torch.rand(each, requires_grad=True) for each in (shape, [size] * (len(shape) - 2))
        ]
        upstream = torch.rand(shape)

        def step(function, mode=mode, leaves=leaves, upstream=upstream) -> None:  # noqa: ANN001
            torch.autograd.grad(function(*leaves, mode), leaves, upstream)

        peer, ours = race({f: partial(step, f) for f in (by_convolution, correlate)}, 5).values()
        row(
            text(shape),
            text(leaves[1].shape),
            mode,
            duration(peer),
            duration(ours),
            times(peer / ours),
        )


def by_slices(x: object, kernel: np.ndarray, pad: object) -> object:
    """A circular stencil as people write it, which a compiler fuses."""
    padded, taps = pad(x, kernel.shape[0] // 2), [*zip(*np.nonzero(kernel), strict=True)]
    views = [padded[tuple(slice(i, i + n) for i, n in zip(t, x.shape, strict=True))] for t in taps]
    return sum(float(kernel[tap]) * view for tap, view in zip(taps, views, strict=True))


def compiled_filters() -> None:
    header(
        "Circular, compiled: speed beside the library's pad and a sum of slices",
        *("Array", "Kernel", "jax.jit", "Its gradient", "torch.compile"),
    )
    planes = itertools.product([(64, 64), (256, 256), (2048, 2048)], [cells(3, 3), cells(7, 7)])
    for shape, kernel in [*planes, *[((n,) * 3, SEVEN) for n in (32, 128)]]:
        x = cells(*shape)
        on_jax = [
            partial(by_slices, kernel=kernel, pad=partial(jax.numpy.pad, mode="wrap")),
            partial(correlate, kernel=kernel, mode="wrap"),
        ]
        gradients = [jax.grad(lambda x, f=f: (f(x) ** 2).sum()) for f in on_jax]
        array, ratios = jax.numpy.asarray(x), []
        for pair in on_jax, gradients:
            jitted = [*map(jax.jit, pair)]
            peer, ours = race(
                {f: lambda f=f, x=array: f(x).block_until_ready() for f in jitted}
            ).values()
            ratios.append(peer / ours)

        taps = [(tap, float(kernel[tap])) for tap in np.ndindex(kernel.shape) if kernel[tap]]

        def in_pytorch(x: torch.Tensor, taps: list = taps, width: int = len(kernel) // 2) -> object:
            padded = F.pad(x[None], [width] * 2 * x.ndim, "circular")[0]
            boxes = [
                (tuple(slice(i, i + n) for i, n in zip(t, x.shape, strict=True)), w)
                for t, w in taps
            ]
            return sum(weight * padded[box] for box, weight in boxes)

        torch.compiler.reset()
        pair = in_pytorch, lambda x, kernel=kernel.tolist(): correlate(x, kernel, "wrap")  # noqa: B008
        compiled = [torch.compile(f, dynamic=False) for f in pair]
        peer, ours = race({f: partial(f, torch.from_numpy(x)) for f in compiled}).values()
        row(text(shape), name_of(kernel), *map(times, [*ratios, peer / ours]))
