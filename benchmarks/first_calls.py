"""Calls that are all different, as a data loader's or a solver's are. No cache of calls helps."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from anypad import Dirichlet, HEALPix, Robin, fill_halo, pad, pad_to, window
from anypad._api import calls
from benchmarks.timing import duration, fastest, header, race, row, seconds, times

COUNT = 4000  # More than the cache of prepared calls holds, so none is found again.
RNG = np.random.default_rng(0)


class Job(NamedTuple):
    name: str
    inputs: Sequence[tuple[Any, ...]]
    ours: Callable[..., Any]
    peers: dict[str, Callable[..., Any]]


def signals() -> list[Job]:
    samples = RNG.random(2000, np.float32)
    pairs = RNG.permutation([*itertools.product(range(300, 2001), (64, 128, 200))])[:COUNT]
    arrays = [(samples[:n], width) for n, width in pairs.tolist()]
    tensors = [(torch.from_numpy(x)[None], width) for x, width in arrays]
    return [
        Job(
            "Signals, reflect",
            arrays,
            lambda x, width: pad(x, width, "reflect"),
            {"`numpy.pad`": lambda x, width: np.pad(x, width, "reflect")},
        ),
        Job(
            "Signals as tensors",
            tensors,
            lambda x, width: pad(x, width, "reflect", axes=-1),
            {"`F.pad`": lambda x, width: F.pad(x, (width, width), "reflect")},
        ),
    ]


def images() -> list[Job]:
    pixels = RNG.integers(0, 256, 232 * 232 * 3, np.uint8)
    sizes = RNG.permutation([*itertools.product(range(168, 232), repeat=2)])[:COUNT].tolist()
    arrays = [(pixels[: h * w * 3].reshape(h, w, 3), 256 - h, 256 - w) for h, w in sizes]
    tensors = [(torch.from_numpy(x).view(3, *x.shape[:2]), h, w) for x, h, w in arrays]
    jobs = []
    for mode, border in [("constant", cv2.BORDER_CONSTANT), ("reflect", cv2.BORDER_REFLECT_101)]:
        peers = {
            "OpenCV": lambda x, h, w, b=border: cv2.copyMakeBorder(x, 0, h, 0, w, b),
            "`numpy.pad`": lambda x, h, w, m=mode: np.pad(x, ((0, h), (0, w), (0, 0)), m),
        }
        jobs += [
            Job(
                f"Images, {mode}",
                arrays,
                lambda x, h, w, m=mode: pad(x, ((0, h), (0, w), (0, 0)), m),
                peers,
            ),
            Job(
                f"Images by `pad_to`, {mode}",
                arrays,
                lambda x, h, w, m=mode: pad_to(x, 256, mode=m, axes=(0, 1))[0],
                peers,
            ),
            Job(
                f"Images as tensors, {mode}",
                tensors,
                lambda x, h, w, m=mode: pad(x, ((0, 0), (0, h), (0, w)), m),
                {"`F.pad`": lambda x, h, w, m=mode: F.pad(x, (0, w, 0, h), m)},
            ),
        ]
    return jobs


def walls_by_hand(grid: np.ndarray, value: float) -> np.ndarray:
    grid[0, 1:-1] = 2 * value - grid[1, 1:-1]
    grid[-1, 1:-1] = 2 * value - grid[-2, 1:-1]
    grid[:, 0] = 2 * value - grid[:, 1]
    grid[:, -1] = 2 * value - grid[:, -2]
    return grid


def profile_by_hand(grid: np.ndarray, profile: np.ndarray) -> np.ndarray:
    grid[0, 1:-1] = 2 * profile[0] - grid[1, 1:-1]
    grid[-1, 1:-1] = 2 * profile[0] - grid[-2, 1:-1]
    grid[:, 0] = -grid[:, 1]
    grid[:, -1] = -grid[:, -2]
    return grid


def robin_by_hand(grid: np.ndarray, a: float, value: float) -> np.ndarray:
    """For b = 2 and a spacing of 1."""
    weight, offset = (4 - a) / (4 + a), 2 * value / (4 + a)
    grid[0, 1:-1] = weight * grid[1, 1:-1] + offset
    grid[-1, 1:-1] = weight * grid[-2, 1:-1] + offset
    grid[:, 0] = weight * grid[:, 1] + offset
    grid[:, -1] = weight * grid[:, -2] + offset
    return grid


def walls() -> list[Job]:
    grid, cold = RNG.random((66, 66)), Dirichlet(0)
    return [
        Job(
            "`fill_halo`, a new wall value",
            [(grid, value) for value in RNG.random(COUNT).tolist()],
            lambda grid, value: fill_halo(grid, 1, Dirichlet(value)),
            {"By hand": walls_by_hand},
        ),
        Job(
            "`fill_halo`, a new wall profile",
            [(grid, profile) for profile in RNG.random((COUNT, 1, 64))],
            lambda grid, profile: fill_halo(grid, 1, [Dirichlet(profile), cold]),
            {"By hand": profile_by_hand},
        ),
        Job(
            "`fill_halo`, Robin with a new value",
            [(grid, value) for value in RNG.random(COUNT).tolist()],
            lambda grid, value: fill_halo(grid, 1, Robin(1.0, 2.0, value)),
            {"By hand": lambda grid, value: robin_by_hand(grid, 1.0, value)},
        ),
        Job(
            "`fill_halo`, Robin with a new `a`",
            [(grid, a) for a in RNG.random(COUNT).tolist()],
            lambda grid, a: fill_halo(grid, 1, Robin(a, 2.0, 3.0)),
            {"By hand": lambda grid, a: robin_by_hand(grid, a, 3.0)},
        ),
    ]


def slice_and_pad(x: np.ndarray, start: list[int], *, always: bool) -> np.ndarray:
    """Right for these boxes, which hang over an edge by less than half their size."""
    inside = x[tuple(slice(max(first, 0), first + 32) for first in start)]
    if not always and inside.shape == (32, 32, 32):
        return inside.copy()
    widths = [(max(-first, 0), max(first + 32 - 256, 0)) for first in start]
    return np.pad(inside, widths, "reflect")


def patches() -> list[Job]:
    volume = RNG.random((256, 256, 256), np.float32)
    inputs = [(volume, start) for start in RNG.integers(-15, 240, (COUNT, 3)).tolist()]
    peers = {
        "Slicing and `numpy.pad`": lambda x, start: slice_and_pad(x, start, always=True),
        "The same, or `copy` inside": lambda x, start: slice_and_pad(x, start, always=False),
    }
    return [
        Job("`window`", inputs, lambda x, start: window(x, start, 32, "reflect"), {name: peer})
        for name, peer in peers.items()
    ]


def feature_maps() -> list[Job]:
    cells = torch.rand(8 * 72 * 72)
    sizes = RNG.permutation([*itertools.product(range(8, 72), repeat=2)])[:COUNT].tolist()
    inputs = [(cells[: 8 * h * w].view(1, 8, h, w),) for h, w in sizes]
    return [
        Job(
            f"Feature maps, {mode}",
            inputs,
            lambda x, mode=mode: pad(x, 2, mode, axes=(2, 3)),
            {"`F.pad`": lambda x, mode=mode: F.pad(x, (2, 2, 2, 2), mode)},
        )
        for mode in ("constant", "reflect")
    ]


def computed() -> list[Job]:
    """NumPy's own modes need no plan. A wall and a sphere are planned at each new size."""
    cells = RNG.random(12 * 84 * 84)
    sizes = RNG.permutation([*itertools.product(range(20, 84), repeat=2)])[:COUNT].tolist()
    grids = [(cells[: h * w].reshape(h, w),) for h, w in sizes]
    numpys = {
        "linear_ramp": partial(np.pad, mode="linear_ramp"),
        "mean": partial(np.pad, mode="mean"),
        "maximum": partial(np.pad, mode="maximum"),
        "antireflect": partial(np.pad, mode="reflect", reflect_type="odd"),
    }
    jobs = [
        Job(
            f"Grids, {mode}",
            grids,
            partial(pad, widths=3, mode=mode),
            {"`numpy.pad`": partial(peer, pad_width=3)},
        )
        for mode, peer in numpys.items()
    ]
    by_hand = {"`numpy.pad`, then by hand": lambda x: walls_by_hand(np.pad(x, 1), 2.0)}
    return [*jobs, Job("Grids, a wall", grids, lambda x: pad(x, 1, Dirichlet(2.0)), by_hand)]


def new_spheres() -> float:
    """Seconds per call on HEALPix, when each has a size of its own."""
    faces = [(RNG.random((12, n, n), np.float32),) for n in range(8, 58)]
    calls.forget()
    return seconds(in_turn(lambda x: pad(x, 1, HEALPix(0), axes=(1, 2)), faces), len(faces))


def gradients() -> list[Job]:
    cells = torch.rand(8 * 100 * 100)
    sizes = RNG.permutation([*itertools.product(range(36, 100), repeat=2)])[:COUNT].tolist()
    inputs = [(cells[: 8 * h * w].view(1, 8, h, w).requires_grad_(),) for h, w in sizes]

    def both_passes(padded: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: torch.autograd.grad(y := padded(x), x, y.detach())[0]

    return [
        Job(
            "Larger feature maps, forward and backward",
            inputs,
            both_passes(lambda x: pad(x, 2, "reflect", axes=(2, 3))),
            {"`F.pad`": both_passes(lambda x: F.pad(x, (2, 2, 2, 2), "reflect"))},
        )
    ]


def in_turn(function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]]) -> Callable[[], Any]:
    turns = itertools.cycle(inputs)
    return lambda: function(*next(turns))


def first_calls() -> None:
    header(
        "Every call different", "Job", "Peer", "Its time", "Ours", "Speed", "Our first 100 calls"
    )
    jobs = signals, images, feature_maps, gradients, patches, computed, walls
    for job in [job for make in jobs for job in make()]:
        job.ours(*job.inputs[-1])  # It may import a library.
        calls.forget()
        start = seconds(in_turn(job.ours, job.inputs), 100) * 100
        for arguments, peer in itertools.product(job.inputs[:200], job.peers.values()):
            found = np.asarray(job.ours(*arguments)).copy()
            np.testing.assert_allclose(found, peer(*arguments), rtol=1e-6)
        contenders = {"ours": job.ours, **job.peers}
        results = race({name: in_turn(f, job.inputs) for name, f in contenders.items()}, 41)
        peer, ours = fastest(results, [*job.peers]), results["ours"]
        speed = times(results[peer] / ours)
        row(job.name, peer, duration(results[peer]), duration(ours), speed, duration(start))
    row("HEALPix", "None", "", duration(new_spheres()), "", "")
