"""Several fields on one grid, for `map_overlap`: unlike in dtype, axes and modes."""

from typing import NamedTuple

import numpy as np
import reference
from hypothesis import strategies as st
from jobs import COPYING, WALLS, Job, distinct, sides
from stencils import Smear


class Coupled(NamedTuple):
    """A function that reads every cell of each field's halo, and returns each kind of result."""

    widths: dict

    def __call__(self, blocks):
        u, k, n = (Smear(self.widths[name])(blocks[name]) for name in "ukn")
        product = u * k + n
        return {"product": product, "stacked": product[None, None, ...], "positive": u > 0}


class Fields(NamedTuple):
    """`u` and `n` have the whole grid. `k` may lack axes, or have length 1."""

    jobs: dict

    @property
    def widths(self):
        return self.jobs["u"].widths

    @property
    def modes(self):
        lacking = ["edge"] * (len(self.widths) - len(self.jobs["k"].shape))
        modes = {name: job.modes for name, job in self.jobs.items()}
        return modes | {"k": lacking + modes["k"]}

    @property
    def function(self):
        return Coupled({name: job.widths for name, job in self.jobs.items()})

    def data(self):
        dtypes = {"n": "int32", "k": "float64", "u": "float64"}
        return {name: self.jobs[name].data(dtype) for name, dtype in dtypes.items()}

    def expected(self):
        padded = {
            name: reference.pad(x, self.jobs[name].widths, self.jobs[name].sides)
            for name, x in self.data().items()
        }
        return self.function(padded)

    def upstream(self):
        return distinct(self.jobs["u"].shape, 7)


@st.composite
def beside(draw, job):
    """Fields of which the first has this job."""

    def other(shape, widths, names, seed):
        modes = [
            [draw(sides(names, size, width)) for width in pair]
            for size, pair in zip(shape, widths, strict=True)
        ]
        return Job(tuple(shape), widths, modes, job.seed + seed)

    first = draw(st.sampled_from([0, 0, *range(len(job.shape) + 1)]))
    shape = [size if draw(st.integers(0, 2)) else 1 for size in job.shape[first:]]
    is_own = np.equal(shape, job.shape[first:])
    widths = [pair if own else (0, 0) for pair, own in zip(job.widths[first:], is_own, strict=True)]
    k, n = other(shape, widths, COPYING + WALLS, 1), other(job.shape, job.widths, COPYING, 2)
    return Fields({"u": job, "k": k, "n": n})
