"""Hypothesis strategies for correlations, and their results from the reference's padding."""

from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from jobs import Job, distinct, jobs

import anypad


def valid(padded, kernel, axes, dilations):
    """Each window times the kernel, by NumPy's own view of windows."""
    taps = kernel.shape[kernel.ndim - len(axes) :]
    sizes = [(n - 1) * step + 1 for n, step in zip(taps, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, sizes, axes)
    windows = windows[(..., *[slice(None, None, step) for step in dilations])]
    leading = kernel.shape[: -len(axes)]
    shape = [1] * padded.ndim
    for axis, length in zip(
        sorted({*range(padded.ndim)} - {*axes})[::-1], leading[::-1], strict=False
    ):
        shape[axis] = length
    return (windows * kernel.reshape(*shape, *taps)).sum(tuple(range(-len(axes), 0)))


class Filtering(NamedTuple):
    job: Job
    axes: list
    dilations: list
    kernels: list  # Several make it separable.

    def run(self, x, kernels=None, **options):
        kernels, job = self.kernels if kernels is None else kernels, self.job
        return anypad.correlate(
            x,
            kernels if len(kernels) > 1 else kernels[0],
            [job.modes[axis] for axis in self.axes],
            axes=self.axes,
            padding=[job.widths[axis] for axis in self.axes],
            dilation=self.dilations,
            separable=len(kernels) > 1,
            **options,
        )

    def expected(self, x, kernels=None):
        kernel, *others = self.kernels if kernels is None else kernels
        for other in others:
            kernel = np.multiply.outer(kernel, other)
        return valid(self.job.expected(x), kernel, self.axes, self.dilations)


@st.composite
def filterings(draw, names, *, ranks=(1, 4), sizes=(1, 5), widest=4, dtype="float64"):
    job = draw(jobs(names, ranks=ranks, sizes=sizes, widths=(0, widest)))
    assume(0 not in job.padded_shape)
    is_used = [
        any(pair) or sides[0][0] in ("grid", "circular") or draw(st.booleans())
        for pair, sides in zip(job.widths, job.sides, strict=True)
    ]
    axes = draw(st.permutations([axis for axis, used in enumerate(is_used) if used] or [0]))
    dilations = [draw(st.sampled_from([1, 1, 2, 3])) for _ in axes]
    taps = []
    for axis, step in zip(axes, dilations, strict=True):
        most = (job.padded_shape[axis] - 1) // step + 1
        usual = min(most, sum(job.widths[axis]) // step + 1)
        taps.append(draw(st.just(usual) | st.integers(1, most)))
    if len(axes) > 1 and draw(st.integers(0, 3)) == 3:
        shapes = [(n,) for n in taps]
    else:
        others = [n for axis, n in enumerate(job.shape) if axis not in axes]
        leading = [draw(st.sampled_from([n if n > 1 else 2, 1])) for n in others]
        shapes = [(*leading[draw(st.integers(0, len(others))) :], *taps)]
    kernels = [distinct(shape, job.seed + 2 + i, dtype) for i, shape in enumerate(shapes)]
    return Filtering(job, axes, dilations, [kernel * (abs(kernel) > 0.3) for kernel in kernels])
