"""The default path of each library on a device."""

import sys

import jax
import numpy as np
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, LINEAR, distinct, jobs
from numpy.testing import assert_allclose, assert_array_equal

from anypad import (
    Dirichlet,
    correlate,
    fill_halo,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)

VALUES = distinct((3, 4, 6))


@examples(0.4)
@given(jobs(EVERY), jobs(LINEAR))
def test_any_job_and_adjoint(arrays, job, linear):
    x, y, arguments = job.data(), linear.upstream(), (linear.widths, linear.modes)
    found = arrays.get(pad(arrays.put(x), job.widths, job.modes))
    assert_allclose(found, job.expected(x), atol=1e-9, strict=True)
    found = arrays.get(pad_adjoint(arrays.put(y), *arguments))
    assert_allclose(found, pad_adjoint(y, *arguments), atol=1e-9, strict=True)


@examples(0.2)
@given(jobs(COPYING), st.sampled_from(["uint8", "int64", "float16", "complex64"]))
def test_any_dtype(arrays, job, dtype):
    x = job.data(dtype)
    found = arrays.get(pad(arrays.put(x), job.widths, job.modes))
    assert_array_equal(found, job.expected(x), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: window(x, (-2, 3, 5), 3, ["antireflect", "circular", "mean"]),
        lambda x: unpad(*pad_to(x, multiple_of=(4, 4, 4), mode="symmetric")),
        lambda x: pad_batch([x, x[1:], x[:2, :3]], value=2)[0],
        lambda x: pad_batch([x, x[1:]], mode="edge")[1],
        lambda x: pad(x, {0: 1}, Dirichlet(x[:1])),
        lambda x: pad(x, {0: 1}, value=VALUES[0, 0]),
        lambda x: correlate(x, [[1, 0, 2], [3, 4, 5]], [Dirichlet(1), "wrap"]),
        lambda x: correlate(x, x[:, :2, :3], "reflect", axes=(1, 2)),
        lambda x: correlate(x, VALUES[0, :, :3], "edge", axes=2),
    ],
)
def test_the_other_functions_and_array_fills(arrays, call):
    assert_allclose(arrays.get(call(arrays.put(VALUES))), call(VALUES), atol=1e-12, strict=True)


def test_writing_in_place(mutable_arrays):
    put, get, modes = mutable_arrays.put, mutable_arrays.get, ["reflect", Dirichlet(1), "wrap"]
    expected, out = pad(VALUES, 2, modes), put(np.zeros((7, 8, 10)))
    assert pad(put(VALUES), 2, modes, out=out) is out
    assert_allclose(get(out), expected)
    assert_allclose(get(fill_halo(put(pad(VALUES, 2)), 2, modes)), expected)
    with pytest.raises(ValueError, match="overlaps"):
        pad(unpad(out, 2), 2, modes, out=out)


def test_cupy_keeps_the_order_of_the_axes(cupy_arrays):
    y = pad(cupy_arrays.put(VALUES).transpose(2, 0, 1), 1, "wrap")
    assert y.strides == pad(VALUES.transpose(2, 0, 1), 1, "wrap").strides


def test_cupy_refuses_an_array_on_another_device(cupy_arrays, device, monkeypatch):
    x = cupy_arrays.put(VALUES)
    pad(x, 1)  # What is remembered of this call must not serve the next.
    other = sys.modules["cupy"].cuda.device.Device(1)
    monkeypatch.setattr(sys.modules["cupy"].cuda, "Device", lambda: other)
    with pytest.raises(ValueError, match="not CuPy's current device"):
        pad(x, 1)


@pytest.mark.parametrize("mode", ["constant", "reflect", "circular"])
def test_a_jitted_gradient(jax_arrays, mode):
    x = distinct((4, 96, 96))
    gradient = jax.jit(jax.grad(lambda x: (pad(x, 2, mode) ** 2).sum()))(jax_arrays.put(x))
    assert_allclose(jax_arrays.get(gradient), pad_adjoint(2 * pad(x, 2, mode), 2, mode))
