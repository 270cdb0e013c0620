"""Each kind of step means the same on every engine."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import LINEAR, distinct, grid_jobs, jobs, relaid
from libraries import assert_close, assert_same

from anypad import Dirichlet, HEALPix, Pole, fill_halo, pad, pad_adjoint
from anypad._api.explaining import steps_of
from anypad._backends.numpy.backend import NUMPY
from anypad._engines.native import programs
from anypad._engines.portable.functional import Functional
from anypad._engines.portable.held import Held
from anypad._spec.modes.base import Map, Run, Term, cell_at
from anypad._steps.kinds import Buffer, Copy, Read, Segment, Track, Transposed, X, Y


@dataclass(frozen=True)
class Stencil(Map):
    """Cell k is the sum of `(a + b * k) * x[depth]`, with one (a, b) for each depth."""

    rows: tuple

    def terms(self, size, width, k):
        return tuple(Term(cell_at(d), a + b * k if b else a) for d, (a, b) in enumerate(self.rows))

    def matrix(self, size, before, after):
        weights = np.zeros((max(before, after), size))
        for depth, (a, b) in enumerate(self.rows):
            weights[:, depth] = a + b * np.arange(1, len(weights) + 1)
        return np.concatenate([weights[:before][::-1], np.eye(size), weights[:after, ::-1]])


STENCILS = {
    "a zero weight": Stencil(((2, 0), (0, 0), (-1, 0))),
    "only a zero weight": Stencil(((0, 0),)),
    "a weight that passes through zero": Stencil(((2, -1), (0.5, 0))),
    "four terms": Stencil(((4, 0), (-6, 1), (4, 0), (-1, 0.5))),
    "more terms than a native step has": Stencil(tuple((1 / d, 0) for d in range(1, 10))),
}


@pytest.mark.parametrize("mode", STENCILS.values(), ids=STENCILS)
def test_any_weighted_mode_on_every_library(asarray, engine, mode):
    rows, columns = mode.matrix(9, 3, 1), mode.matrix(10, 2, 4)
    x, y, widths = distinct((9, 10)), distinct((13, 16), 1), [(3, 1), (2, 4)]
    assert_close(pad(asarray(x), widths, mode), rows @ x @ columns.T)
    assert_close(pad_adjoint(asarray(y), widths, mode), rows.T @ y @ columns)


@pytest.mark.parametrize("name", ["a zero weight", "four terms"])
def test_the_native_engine_takes_such_modes(mutable, engine_runs, name):
    pad_adjoint(pad(mutable(distinct((9, 10))), 2, STENCILS[name]), 2, STENCILS[name])
    assert engine_runs == ["native"] * 2


def test_a_zero_weight_hides_an_infinite_cell_on_every_library(asarray, engine):
    x = np.array([1.0, np.inf, 5.0, 7.0])
    assert_same(pad(asarray(x), (1, 0), STENCILS["a zero weight"]), np.array([-3.0, *x]))
    x = np.array([np.inf, 4.0])
    found = pad(asarray(x), (3, 0), STENCILS["a weight that passes through zero"])
    assert_same(found, np.array([-np.inf, 2, np.inf, *x]))


@examples(2)
@given(jobs(LINEAR, sizes=(1, 5), widths=(-4, 7)), st.sampled_from(["f4", "f8", "c16"]))
def test_the_steps_of_any_call_on_each_engine(setting, job, dtype):
    x, y, results = job.data(dtype), job.upstream(dtype), []
    for engine, convert in [("portable", np.array), ("native", np.array), ("triton", torch.tensor)]:
        setting("engine", engine)
        options = job.widths, job.modes
        results.append((pad(convert(x), *options), pad_adjoint(convert(y), *options)))
    for expected, *others in zip(*results, strict=True):
        for found in others:
            assert_close(found, expected, 1e-5 if dtype == "f4" else 1e-12)


@examples(3)
@given(jobs(LINEAR, ranks=(2, 4), widths=(-2, 4)) | grid_jobs(LINEAR), st.data())
def test_a_job_cut_into_slices_gives_the_same_values(setting, monkeypatch, job, data):
    x, y, results = data.draw(relaid(job.data())), data.draw(relaid(job.upstream())), []
    for least in (2**40, 1):
        monkeypatch.setattr(programs, "_MIN_SLICE_BYTES", least)
        monkeypatch.setattr(programs, "_MIN_STRIDE_BYTES", least)
        setting("engine", "native")
        results.append((pad(x, job.widths, job.modes), pad_adjoint(y, job.widths, job.modes)))
    assert_same(results[0][0], results[1][0])
    assert_close(results[0][1], results[1][1], 1e-14)


def test_threads_share_the_slices_of_a_large_job(mutable, setting):
    x, signs = distinct((24, 5, 48, 48), 0, "f4"), np.resize([1, -1], (5, 1, 1))
    for mode in (HEALPix(0), [Pole(-1, sign=signs), "wrap"], Dirichlet(x[:, :, :1, :1])):
        results = []
        for engine in ("native", "portable"):
            setting("engine", engine)
            y = pad(mutable(x), 3, mode, axes=(2, 3))
            results.append(pad_adjoint(fill_halo(y, 4, mode, axes=(2, 3)), 3, mode, axes=(2, 3)))
        assert_close(*results, 1e-6)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
@pytest.mark.parametrize("flipped", [0, 1, 2])
def test_a_read_with_an_order_of_axes_and_a_flip(engine, order, flipped):
    x = distinct((3, 4, 5))
    expected = np.flip(x.transpose(order), flipped)
    length, box = expected.shape[flipped], tuple((0, n) for n in expected.shape)
    source = Buffer(X, "x", tuple((0, n) for n in x.shape))
    track = Track(flipped, (Segment((0, length), (Run(length - 1, -1, length),)),))
    step = Copy(Buffer(Y, "y", box), box, (Read(source, (track,), order),))

    def run(action, x, y, result):
        layouts = NUMPY.layout(x), NUMPY.layout(y)
        NUMPY.prepare_actions(x, NUMPY.engine(x), [action], layouts, NUMPY.layout(result))(x, y)

    y, sums = np.empty(expected.shape), np.ones(x.shape)
    run(step, x, y, y)
    run(Transposed(step), sums, y, sums)
    assert_same(y, expected)
    assert_same(sums, x + 1)

    functional = Functional(NUMPY.toolkit(x))
    functional.made[X] = Held(x, source.box)
    functional.run([step])
    assert_same(functional.made[Y].array, expected)
    assert_same(functional.add(Held(np.ones(x.shape), source.box), Transposed(step), y), x + 1)


def test_printed_steps(setting):
    globe, modes = np.ones((4, 6)), [Pole(1), "wrap"]
    assert steps_of(globe, [(-1, 2), (1, 7)], ["reflect", "wrap"]) == (
        "y[1:6, -1:13] = x[1:4 | 1:3 reversed, 5:6 | 0:6 | 0:6 ...]"
    )
    setting("engine", "portable")
    assert steps_of(globe, 1, modes).splitlines() == [
        "y[0:4, 0:6] = x[0:4, 0:6]",
        "y[-1:0, 0:6] = y[0:1, 3:6 | 0:3]",
        "y[4:5, 0:6] = y[3:4, 3:6 | 0:3]",
        "y[-1:5, -1:0] = y[-1:5, 5:6]",
        "y[-1:5, 6:7] = y[-1:5, 0:1]",
    ]
    assert steps_of(np.ones(6), (2, 0), Dirichlet(5), adjoint=True).splitlines() == [
        "x[0:4] = y[0:4]",
        "x[0:2 reversed] += -1 * y[-2:0]",
    ]
