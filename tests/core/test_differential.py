"""Random jobs on awkward inputs, in every library, against the same job on plain float64."""

import numpy as np
import pytest
import torch
import xarray as xr
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, LINEAR, chunked, distinct, jobs, relaid, repeated
from libraries import CONVERTERS, assert_close, assert_same, to_numpy

from anypad import Constant, Dirichlet, LinearRamp, Neumann, Pole, pad, pad_adjoint

INTEGERS = ["u1", "u2", "u4", "u8", "i1", "i8"]
FLOATS = ["f2", "f4", "f8", "c8", "c16"]
ON_INTEGERS = [*COPYING, "mean", "median", "minimum", "maximum"]


@st.composite
def awkward(draw, library, x):
    """The values, in the library's most unusual memory, and as NumPy then sees them."""
    x = draw(repeated(x))
    if library in ("numpy", "dask", "xarray") and draw(st.booleans()):
        x = x.astype(x.dtype.newbyteorder())
    if 0 not in x.strides or x.size == 0:
        x = draw(relaid(x))
    if library == "numpy":
        return x, x
    if library in ("dask", "xarray"):
        data = draw(chunked(x)) if library == "dask" or draw(st.booleans()) else x
        return (data if library == "dask" else xr.DataArray(data)), x
    if library == "torch":  # It has zero strides, but no negative ones.
        source = x[(*[slice(None if step else 1) for step in x.strides], ...)]
        source = (
            source
            if min(source.strides, default=0) >= 0 and source.flags.writeable
            else source.copy()
        )
        return torch.from_numpy(source).expand(x.shape), x
    return CONVERTERS[library](x), x


def check(function, library, job, values, data):
    is_strict_half = library == "array_api_strict" and values.dtype == "f2"  # It has none.
    given, x = data.draw(awkward(library, values.astype("f4") if is_strict_half else values))
    result = function(given, job.widths, job.modes)
    assert (type(result), result.dtype) == (type(given), given.dtype)
    found = to_numpy(result)
    return x, found.astype(found.dtype.newbyteorder("="))


def wide(x):
    return np.array(x, np.result_type(x.dtype, np.float64).newbyteorder("="))


def assert_rounded(found, exact):
    assert_close(wide(found), exact, 100 * float(np.finfo(found.dtype).eps))


LIBRARIES = pytest.mark.parametrize("library", CONVERTERS)


@LIBRARIES
@examples(0.6)
@given(jobs(EVERY), st.sampled_from(FLOATS), st.data())
def test_pad_of_floats(library, job, dtype, data):
    x, found = check(pad, library, job, job.data(dtype), data)
    assert_rounded(found, job.expected(wide(x)))


@LIBRARIES
@examples(0.6)
@given(jobs(LINEAR) | jobs(COPYING), st.sampled_from(FLOATS), st.data())
def test_adjoint_of_floats(library, job, dtype, data):
    y, found = check(pad_adjoint, library, job, job.upstream(dtype), data)
    assert_rounded(found, pad_adjoint(wide(y), job.widths, job.modes))


@LIBRARIES
@examples(0.6)
@given(jobs(ON_INTEGERS), st.sampled_from(INTEGERS), st.data())
def test_pad_of_integers(library, job, dtype, data):
    x, found = check(pad, library, job, job.data(dtype), data)
    assert_same(found, pad(np.array(x, "i8"), job.widths, job.modes).astype(dtype))


@LIBRARIES
@examples(0.6)
@given(jobs(COPYING), st.sampled_from(INTEGERS), st.data())
def test_adjoint_of_integers(library, job, dtype, data):
    y, found = check(pad_adjoint, library, job, job.upstream(dtype), data)
    assert_same(found, pad_adjoint(wide(y), job.widths, job.modes).astype("i8").astype(dtype))


@LIBRARIES
@examples(0.4)
@given(
    jobs(COPYING, ranks=(2, 3), sizes=(1, 4), widths=(0, 1)),
    st.sampled_from([Constant, Dirichlet, Neumann, LinearRamp]),
    st.sampled_from(["f8", "f4", "u2"]),
    st.data(),
)
def test_fills_of_the_same_library(library, job, make, dtype, data):
    axis = data.draw(st.integers(0, len(job.shape) - 1))
    shape = [1 if a == axis or data.draw(st.booleans()) else n for a, n in enumerate(job.shape)]
    fill, plain_fill = data.draw(awkward(library, distinct(shape, 7, dtype)))
    given, x = data.draw(awkward(library, job.data()))

    def call(x, fill):
        return to_numpy(pad(x, job.widths, [*job.modes[:axis], make(fill), *job.modes[axis + 1 :]]))

    assert_close(wide(call(given, fill)), call(wide(x), wide(plain_fill)))


def test_known_values():
    swapped = np.array([1.5 + 1j, 200.25, 3.1, 4.7], ">c8")
    np.testing.assert_allclose(pad_adjoint(swapped, 1, "wrap"), [204.95, 4.6 + 1j], rtol=1e-6)
    assert pad_adjoint(torch.ones(5, dtype=torch.uint16), 1, "wrap").tolist() == [2, 1, 2]


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0, 0)])
def test_a_pole_on_an_empty_array(asarray, shape):
    x, job = asarray(np.ones((*shape, 2))), ({2: 1, 1: (0, 2)}, {2: Pole(1), 1: "wrap"})
    job = job if shape[1] else ({2: 1}, Pole(1))
    assert pad_adjoint(pad(x, *job), *job).shape == x.shape


@pytest.mark.parametrize("mode", ["replicate", "circular", "mean"])
def test_a_long_sum_keeps_its_digits(asarray, engine, mode):
    y = asarray(np.full((1001, 1001), 0.1, "f4"))
    np.testing.assert_allclose(to_numpy(pad_adjoint(y, (1000, 0), mode)), [[100200.1]], rtol=3e-6)
    column = asarray(np.full((300_001, 2), 0.1, "f4"))
    sums = pad_adjoint(column, {0: (300_000, 0)}, mode)
    np.testing.assert_allclose(to_numpy(sums), [[30000.1] * 2], rtol=3e-6)


def test_a_long_mean_keeps_its_digits(asarray):
    column = asarray(np.full((300_001, 2), 0.1, "f4"))
    np.testing.assert_allclose(to_numpy(pad(column, {0: 1}, "mean"))[0], [0.1] * 2, rtol=3e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_sum_goes_on_past_the_last_odd_float(isa, dtype):
    y = torch.ones(1, dtype=dtype).expand(40_000_000)
    assert pad_adjoint(y, (0, len(y) - 1), "edge").item() == torch.tensor(4e7, dtype=dtype).item()
