"""Random jobs against the per-cell reference, and the laws that tie the functions together."""

import numpy as np
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, LINEAR, WEIGHTED, jobs, relaid
from libraries import assert_close, assert_same, to_numpy

import anypad


def check_pad(job, x, given):
    result = anypad.pad(given, job.widths, job.modes)
    assert type(result) is type(given)
    assert_close(result, job.expected(x))
    return result


@examples(0.6)
@given(jobs(EVERY), st.sampled_from(["float64", "complex128"]))
def test_every_library_equals_the_reference(asarray, job, dtype):
    x = job.data(dtype)
    given = asarray(x)
    result = check_pad(job, x, given)
    assert getattr(result, "device", None) == getattr(given, "device", None)


@examples(2)
@given(jobs(EVERY))
def test_every_engine_equals_the_reference(mutable, engine, job):
    check_pad(job, job.data(), mutable(job.data()))


@examples(2)
@given(jobs(COPYING, ranks=(0, 4), sizes=(0, 4), widths=(-2, 5)), st.data())
def test_any_strides_in_and_out(engine, job, data):
    x = data.draw(relaid(job.data("int16")))
    expected = job.expected(x)
    result = anypad.pad(x, job.widths, job.modes)
    assert_same(result, expected)
    assert not np.shares_memory(result, x)
    out = data.draw(relaid(np.full_like(expected, -1)))
    assert anypad.pad(x, job.widths, job.modes, out=out) is out
    assert_same(out, expected)


def check_transpose(job, convert, dtype):
    x, y = job.data(dtype), job.upstream(dtype)
    linear_part = job.expected(x) - job.expected(0 * x)
    sums = to_numpy(anypad.pad_adjoint(convert(y), job.widths, job.modes))
    assert (sums.shape, sums.dtype) == (x.shape, x.dtype)
    np.testing.assert_allclose(np.vdot(x, sums), np.vdot(linear_part, y), rtol=1e-9, atol=1e-9)


@examples(0.6)
@given(jobs(LINEAR), st.sampled_from(["float64", "complex128"]))
def test_adjoint_is_the_transpose_in_every_library(asarray, job, dtype):
    check_transpose(job, asarray, dtype)


@examples(1.5)
@given(jobs(LINEAR) | jobs(COPYING))
def test_adjoint_is_the_transpose_in_every_engine(mutable, engine, job):
    check_transpose(job, mutable, "float64")


@examples(1.5)
@given(jobs(EVERY, widths=(0, 7)), st.sampled_from(["float32", "float64"]), st.data())
def test_fill_halo_restores_what_pad_made(engine, job, dtype, data):
    x = job.data(dtype)
    padded = anypad.pad(x, job.widths, job.modes)
    assert_same(anypad.unpad(padded, job.widths), x)
    buffer = data.draw(relaid(np.full_like(padded, np.nan)))
    anypad.unpad(buffer, job.widths)[...] = x
    assert anypad.fill_halo(buffer, job.widths, job.modes) is buffer
    assert_close(buffer, padded, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(job=jobs(COPYING + WEIGHTED))
def test_the_engines_give_the_same_bits(setting, dtype, job):
    results = []
    for engine in ("native", "portable"):
        setting("engine", engine)
        results.append(anypad.pad(job.data(dtype), job.widths, job.modes))
    assert_same(*results)
