"""What the modes that compute cost beside circular, and batches beside `pad_sequence`."""

import itertools
import random
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import anypad
from anypad import (
    Circular,
    Dirichlet,
    Extrapolate,
    Linear,
    LinearRamp,
    Neumann,
    NorthFold,
    Pole,
    Reflect,
    Robin,
    Sides,
    Symmetric,
)
from benchmarks.cases import Case
from benchmarks.timing import duration, header, race, row, times


def signed(signs: object) -> list[Reflect]:
    return [Reflect(-1), Reflect(signs), Reflect(signs)]


WITH_ARRAY = "Reflect with one sign per plane"
SIGNS = np.resize(np.float32([1, -1]), (128, 1, 1))
MODES = {
    "circular": "circular",
    "antireflect": "antireflect",
    "antisymmetric": "antisymmetric",
    "extrapolate": "extrapolate",
    "Dirichlet": Dirichlet(1.0),
    "Neumann": Neumann(1.0),
    "Pole, with two circular axes": ["circular", Pole(2), "circular"],
    "Pole with sign -1": ["circular", Pole(2, sign=-1), "circular"],
    "Dirichlet on the grid": Dirichlet(1.0, on_grid=True),
    "Neumann on the grid": Neumann(1.0, on_grid=True),
    "Robin": Robin(1, 2, 3.0),
    "Robin on the grid": Robin(1, 2, 3.0, on_grid=True),
    "Dirichlet of degree 4": Dirichlet(1.0, degree=4),
    "Robin of degree 4": Robin(1.0, 2.0, 3.0, degree=4),
    "Extrapolate(3)": Extrapolate(3),
    "Linear, of three cells": Linear([[3, -3, 1], [6, -8, 3]]),
    "antiperiodic": "antiperiodic",
    "Circular with a factor and an offset": Circular(0.9, 1.0),
    "Symmetric with sign -1": Symmetric(-1),
    WITH_ARRAY: signed(SIGNS),
    "NorthFold, with two circular axes": ["circular", Sides(0, NorthFold(2, "T")), "circular"],
    "LinearRamp": LinearRamp(),
    "mean": "mean",
}


def modes() -> None:
    x = Case("field", (128, 128, 128), ()).data()
    header("128^3 by 2: time over circular's", "Mode", "Array", "Tensor", "Adjoint of an array")
    jobs = [
        (anypad.pad, x, MODES),
        (anypad.pad, torch.from_numpy(x), MODES | {WITH_ARRAY: signed(torch.from_numpy(SIGNS))}),
        (anypad.pad_adjoint, anypad.pad(x, 2), MODES),
    ]
    columns = [
        race({name: partial(function, data, 2, mode) for name, mode in each.items()}, 21)
        for function, data, each in jobs
    ]
    for name in MODES:
        row(name, *[f"{times(c[name] / c['circular'])} ({duration(c[name])})" for c in columns])


def batches() -> None:
    rng = random.Random(0)
    steps = torch.rand(64, 500, 256)
    # Lengths change from call to call, as they do in a data loader.
    pool = [[item[: rng.randint(50, 500)] for item in steps] for _ in range(50)]
    ours, theirs = itertools.cycle(pool), itertools.cycle(pool)
    calls = {
        "pad_batch": lambda: anypad.pad_batch(next(ours), axes=0),
        "pad_sequence": lambda: pad_sequence(next(theirs), batch_first=True),
    }
    results = race(calls, 31)
    header("64 sequences of 50 to 500 steps by 256 features", *results, "Speed")
    row(*map(duration, results.values()), times(results["pad_sequence"] / results["pad_batch"]))
