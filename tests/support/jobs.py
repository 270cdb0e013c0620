"""Hypothesis strategies for padding jobs, in the reference's terms and in anypad's."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import reference
from hypothesis import strategies as st

import anypad

COPYING = ["constant", "replicate", "reflect", "symmetric", "circular"]
WALLS = ["dirichlet", "neumann", "robin"]
WEIGHTED = [
    *("antireflect", "antisymmetric", "extrapolate", "signed_reflect", "signed_symmetric"),
    *(*WALLS, "polynomial", "linear", "fitted"),
]
ACROSS = ["pole", "fold", "grid"]  # Each needs other axes to suit it.
LINEAR = [*COPYING, *WEIGHTED, "bloch", "linear_ramp", "mean", *ACROSS]
EVERY = [*LINEAR, "median", "minimum", "maximum"]
CLASSES = {
    "constant": anypad.Constant,
    "dirichlet": lambda *given: anypad.Dirichlet(*given[:-1], on_grid=given[-1]),
    "neumann": lambda *given: anypad.Neumann(*given[:-1], on_grid=given[-1]),
    "robin": lambda *given: anypad.Robin(*given[:-1], on_grid=given[-1]),
    "polynomial": anypad.Extrapolate,
    "linear": anypad.Linear,
    "fitted": lambda degree, wall: replace(to_mode(wall), degree=degree),
    "bloch": lambda factor, offset, on_grid=False: anypad.Circular(factor, offset, on_grid=on_grid),
    "signed_reflect": anypad.Reflect,
    "signed_symmetric": anypad.Symmetric,
    "linear_ramp": anypad.LinearRamp,
    "pole": lambda axis, on_grid, sign: anypad.Pole(axis, on_grid=on_grid, sign=sign),
    "fold": lambda *given: anypad.NorthFold(*given[:-1], sign=given[-1]),
    "grid": lambda layout, axis, corners, vector_axis: (
        anypad.HEALPix(axis, corners=corners)
        if layout == "healpix"
        else anypad.CubedSphere(axis, layout, corners=corners, vector_axis=vector_axis)
    ),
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
    shortest = 2 if name in ("reflect", "signed_reflect", "antireflect", "extrapolate") else 1
    if name in ("polynomial", "fitted"):  # Far from the edge they magnify rounding.
        return size > 1 and width <= 3
    return size >= shortest and (width <= size or name not in WALLS)


@st.composite
def sides(draw, names, size, width):
    name = draw(
        st.sampled_from([n for n in names if n not in ACROSS and is_possible(n, size, width)])
    )
    if name in reference.STATISTICS:
        return name, draw(st.none() | st.integers(1, 4))
    if name == "polynomial":
        return name, draw(st.integers(0, max(0, min(size - 1, 3))))
    if name == "linear":
        row = st.lists(st.sampled_from([1, -0.5, 0, 2]), min_size=1, max_size=max(1, min(size, 3)))
        return name, [draw(row) for _ in range(max(1, width))], draw(st.integers(0, 2))
    if name == "fitted":
        return name, draw(st.integers(1, max(1, min(size - 1, 3)))), draw(sides(WALLS, 2, 1))
    if name in WALLS:
        weights = draw(st.sampled_from([(2, 3), (0, 1), (1, 0.5)])) if name == "robin" else ()
        spacing = [] if name == "dirichlet" else [draw(st.sampled_from([1, 0.25]))]
        return (
            name,
            *weights,
            draw(st.integers(-3, 3)),
            *spacing,
            width < size and draw(st.booleans()),
        )
    if name == "bloch":
        factor, offset = draw(st.sampled_from([1, -1, 0.875, -1.25])), draw(st.integers(0, 3))
        return name, factor, offset, size > 1 and draw(st.booleans())
    if name.startswith("signed"):
        return name, draw(st.sampled_from([-1, 1]))
    return (name, draw(st.integers(0, 3))) if name in CLASSES else (name,)


@st.composite
def width_pairs(draw, size, least, most):
    before = draw(st.integers(max(least, -size - most), most))
    after = draw(st.integers(max(least, -size - before), most))
    return (0, 0) if draw(st.integers(0, 3)) == 3 else (before, after)


@st.composite
def grid_jobs(draw, names, *, ranks=(3, 5), least=-2, edges=(3, 1, 2, 4)):
    """A face grid on any axes. The others have other modes."""
    others = draw(st.integers(max(3, ranks[0]), ranks[1])) - 3
    face_axis, rows, columns, *rest = draw(st.permutations(range(3 + others)))
    layout = draw(st.sampled_from(["healpix", "healpix", "fv3", "belt", "opengl"]))
    vector_axis = rest.pop() if rest and layout != "healpix" and draw(st.booleans()) else None
    n, faces = draw(st.sampled_from(edges)), 12 if layout == "healpix" else 6
    grid = "grid", layout, face_axis, draw(st.sampled_from(["blend", "blend", 0, 2])), vector_axis
    sizes = {face_axis: faces * draw(st.sampled_from([1, 1, 2])), vector_axis: 2}
    sizes |= {rows: n, columns: n} | {axis: draw(st.integers(1, 3)) for axis in rest}
    pairs, modes = [], []
    for axis in range(3 + others):
        if axis in (rows, columns):
            pairs.append(draw(st.just((n, n)) | width_pairs(n, least, n)))
            modes.append([grid] * 2)
            continue
        pairs.append(draw(st.just((0, 0)) | width_pairs(sizes[axis], least, 2 * (axis in rest))))
        modes.append([draw(sides(names, sizes[axis], width)) for width in pairs[-1]])
    shape = tuple(sizes[axis] for axis in range(3 + others))
    return Job(shape, pairs, modes, draw(st.integers(0, 1000)))


@st.composite
def jobs(draw, names, *, ranks=(0, 3), sizes=(0, 5), widths=(-2, 7)):
    if "grid" in names and ranks[1] >= 3 and draw(st.integers(0, 11)) == 11:
        return draw(grid_jobs(names, ranks=ranks, least=min(widths[0], 0)))
    shape = draw(st.lists(st.integers(*sizes), min_size=ranks[0], max_size=ranks[1]))
    pairs, modes = [], []
    for size in shape:
        pairs.append(draw(width_pairs(size, *widths)))
        modes.append([draw(sides(names, size, width)) for width in pairs[-1]])
    if "pole" in names and len(shape) > 1 and min(shape) > 0 and draw(st.integers(0, 3)) == 3:
        latitudes, longitudes = draw(st.permutations(range(len(shape))))[:2]
        on_grid, sign = draw(st.booleans()), draw(st.sampled_from([1, -1]))
        shape[longitudes] += shape[longitudes] % 2
        modes[longitudes] = [("circular",)] * 2
        pairs[latitudes] = tuple(draw(st.integers(0, shape[latitudes] - on_grid)) for _ in "ab")
        modes[latitudes] = [("pole", longitudes, on_grid, sign)] * 2
        if "fold" in names and shape[latitudes] > 2 and draw(st.booleans()):
            pivot, point = draw(st.sampled_from("TF")), draw(st.sampled_from("TUVF"))
            (before, after), (_, skipped) = pairs[latitudes], reference.FOLDS[pivot][point]
            pairs[latitudes] = before, min(after, shape[latitudes] - skipped)
            modes[latitudes][1] = "fold", longitudes, pivot, point, sign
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
