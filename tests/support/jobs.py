"""Hypothesis strategies for padding jobs, in the reference's terms and in anypad's."""

from typing import NamedTuple

import numpy as np
import reference
from hypothesis import strategies as st

import anypad

COPYING = ["constant", "replicate", "reflect", "symmetric", "circular"]
WEIGHTED = ["antireflect", "antisymmetric", "extrapolate", "dirichlet", "neumann"]
LINEAR = [*COPYING, *WEIGHTED, "linear_ramp", "mean", "pole"]
EVERY = [*LINEAR, "median", "minimum", "maximum"]
CLASSES = {
    "constant": anypad.Constant,
    "dirichlet": anypad.Dirichlet,
    "neumann": anypad.Neumann,
    "linear_ramp": anypad.LinearRamp,
    "pole": lambda axis, on_grid, sign: anypad.Pole(axis, on_grid=on_grid, sign=sign),
}


class Job(NamedTuple):
    shape: tuple
    widths: list
    sides: list
    seed: int

    @property
    def modes(self):
        return [anypad.Sides(*map(to_mode, pair)) for pair in self.sides]

    @property
    def padded_shape(self):
        return tuple(n + sum(pair) for n, pair in zip(self.shape, self.widths, strict=True))

    def data(self, dtype="float64"):
        return distinct(self.shape, self.seed, dtype)

    def upstream(self, dtype="float64"):
        return distinct(self.padded_shape, self.seed + 1, dtype)

    def expected(self, x):
        return reference.pad(x, self.widths, self.sides)


def to_mode(side):
    name, *arguments = side
    if name in reference.STATISTICS:
        return anypad.Statistic(name, *arguments)
    return CLASSES[name](*arguments) if name in CLASSES else name


def distinct(shape, seed=0, dtype="float64"):
    """Values with no pattern, so that a cell from the wrong place cannot pass for the right one."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind in "iub":
        return np.asarray(rng.integers(0, 2 if kind == "b" else 120, shape)).astype(dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def is_possible(name, size, width):
    if width <= 0 or name == "constant":
        return True
    shortest = 2 if name in ("reflect", "antireflect", "extrapolate") else 1
    return size >= shortest and (width <= size or name not in ("dirichlet", "neumann"))


@st.composite
def sides(draw, names, size, width):
    name = draw(st.sampled_from([n for n in names if n != "pole" and is_possible(n, size, width)]))
    if name in reference.STATISTICS:
        return name, draw(st.none() | st.integers(1, 4))
    if name == "neumann":
        return name, draw(st.integers(-3, 3)), draw(st.sampled_from([1, 0.25]))
    return (name, draw(st.integers(0, 3))) if name in CLASSES else (name,)


@st.composite
def jobs(draw, names, *, ranks=(0, 3), sizes=(0, 5), widths=(-2, 7)):
    shape = draw(st.lists(st.integers(*sizes), min_size=ranks[0], max_size=ranks[1]))
    pairs, modes = [], []
    for size in shape:
        before = draw(st.integers(*widths))
        after = draw(st.integers(max(widths[0], -size - before), widths[1]))
        pair = (0, 0) if draw(st.integers(0, 3)) == 3 else (before, after)
        pairs.append(pair)
        modes.append([draw(sides(names, size, width)) for width in pair])
    if "pole" in names and len(shape) > 1 and min(shape) > 0 and draw(st.integers(0, 3)) == 3:
        latitudes, longitudes = draw(st.permutations(range(len(shape))))[:2]
        on_grid, sign = draw(st.booleans()), draw(st.sampled_from([1, -1]))
        shape[longitudes] += shape[longitudes] % 2
        modes[longitudes] = [("circular",)] * 2
        pairs[latitudes] = tuple(draw(st.integers(0, shape[latitudes] - on_grid)) for _ in "ab")
        modes[latitudes] = [("pole", longitudes, on_grid, sign)] * 2
    return Job(tuple(shape), pairs, modes, draw(st.integers(0, 1000)))


@st.composite
def relaid(draw, x):
    """The same values in other memory: axes permuted, reversed or with gaps."""
    order = draw(st.permutations(range(x.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    room = np.zeros([x.shape[axis] * abs(steps[axis]) for axis in order], x.dtype)
    view = room.transpose(np.argsort(order))[(*[slice(None, None, s) for s in steps], ...)]
    view[...] = x
    return view


@st.composite
def repeated(draw, x):
    """`x`, or else its first cells broadcast along an axis, whose stride is then zero."""
    if x.size == 0 or x.ndim == 0 or draw(st.integers(0, 3)) < 3:
        return x
    return np.broadcast_to(x.take([0], draw(st.integers(0, x.ndim - 1))), x.shape)


@st.composite
def chunked(draw, x):
    """Chunks of any sizes, empty ones too."""
    import dask.array as da  # Here, since a machine with a GPU may have no Dask.

    cuts = [sorted(draw(st.lists(st.integers(0, size), max_size=3))) for size in x.shape]
    chunks = [np.diff([0, *cut, size]).tolist() for cut, size in zip(cuts, x.shape, strict=True)]
    return da.from_array(x, chunks=tuple(map(tuple, chunks)))
