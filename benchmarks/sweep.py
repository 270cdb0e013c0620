"""Seeded random shapes, and sizes far from the usual: the gains must not depend on the table."""

import math
import random
import tracemalloc

import numpy as np
import torch

import anypad
from benchmarks.cases import MODES, PEERS, Case, backward_calls, forward_calls
from benchmarks.timing import duration, fastest, header, race, row, summary, times

DTYPES = ["uint8", "float16", "float32", "float32", "float64", "complex128"]
JOBS = 72


def random_job(rng: random.Random) -> tuple[Case, str, np.ndarray]:
    kind = rng.choice(["signal", "small planes", "planes", "volume", "channels-last"])
    rank, sizes = {
        "signal": (1, (20, 50_000)),
        "small planes": (2, (3, 32)),
        "planes": (2, (33, 700)),
        "volume": (3, (5, 120)),
        "channels-last": (2, (5, 200)),
    }[kind]
    space = [round(math.exp(rng.uniform(*map(math.log, sizes)))) for _ in range(rank)]
    widths = tuple((rng.randint(0, min(n - 1, 4)), rng.randint(1, min(n - 1, 4))) for n in space)
    lines = max(1, round(10 ** rng.uniform(4.5, 6.5) / math.prod(space)))
    channels = min(lines, rng.choice([3, 7, 16, 64, 10**9]))
    case = Case(kind, (lines // channels, channels, *space), widths)
    x = case.data(rng.choice(DTYPES))
    if kind == "channels-last":
        x = torch.from_numpy(x).to(memory_format=torch.channels_last).numpy()
    return case, rng.choice(list(MODES)), x


def sweep() -> None:
    rng = random.Random(0)
    ratios: dict[str, dict[str, float]] = {"arrays": {}, "tensors": {}, "backward": {}}
    for _ in range(JOBS):
        case, mode, x = random_job(rng)
        name = f"{case.name} {case.shape} by {case.widths}, {x.dtype}, {mode}"
        # JAX has one memory order, and no 64-bit dtypes by default.
        with_jax = x.flags.c_contiguous and x.itemsize <= 4
        results = race(forward_calls(case, mode, x, with_jax=with_jax), 5)
        peer = results[fastest(results, PEERS)]
        ratios["arrays"][name] = peer / results["array"]
        ratios["tensors"][name] = peer / results["tensor"]
        if x.dtype.kind in "fc":
            results = race(backward_calls(case, mode, torch.from_numpy(x), with_jax=with_jax), 5)
            ratios["backward"][name] = results[fastest(results, PEERS)] / results["tensor"]
    header(
        f"{JOBS} random jobs, against the fastest peer",
        "Measure",
        "Geometric mean (range)",
        "Worst job",
    )
    for measure, found in ratios.items():
        row(measure, summary(found.values()), min(found, key=found.__getitem__))


def scaling() -> None:
    header(
        "Growth, circular",
        "Job",
        "Output",
        "Time",
        "Per GB",
        "Memory beyond the output",
        "Against `numpy.pad`",
    )
    for case in [
        Case("early CNN", (32, 64, 56, 56), (1, 1)),
        Case("ten times that", (320, 64, 56, 56), (1, 1)),
        Case("a width 1000 times the axis", (256, 50), (50_000,)),
        Case("1-D, 10^8 cells", (10**8,), (1000,)),
    ]:
        grow(case)


def grow(case: Case) -> None:
    x, pairs = case.data(), case.pairs
    tracemalloc.start()
    size = anypad.pad(x, pairs, "wrap").nbytes
    extra = tracemalloc.get_traced_memory()[1] - size
    tracemalloc.stop()
    calls = {"ours": lambda: anypad.pad(x, pairs, "wrap"), "peer": lambda: np.pad(x, pairs, "wrap")}
    ours, peer = race(calls, 5).values()
    cells = duration(ours), duration(ours / size * 1e9), f"{extra / 1e3:.0f} kB", times(peer / ours)
    row(case.name, f"{size / 1e6:.0f} MB", *cells)
