"""`pad_matrix` and `correlate_matrix`, against the reference and systems written by hand."""

import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from filterings import filterings
from hypothesis import given
from hypothesis import strategies as st
from jobs import LINEAR, distinct, grid_jobs, jobs
from libraries import assert_close

import anypad
from anypad import (
    Circular,
    Dirichlet,
    Linear,
    Neumann,
    Pole,
    Reflect,
    Robin,
    Sides,
    correlate_matrix,
    pad,
    pad_matrix,
)

SECOND = [1, -2, 1]
FIVE_POINT = [[0, 1, 0], [1, -4, 1], [0, 1, 0]]


def assert_gives(system, x, expected):
    matrix, b = system
    assert type(matrix) is sp.csr_array and matrix.shape == (expected.size, x.size)
    assert matrix.indices.dtype == np.int32 and np.all(matrix.data != 0)
    assert sp.csr_array(
        (matrix.data, matrix.indices, matrix.indptr), matrix.shape
    ).has_canonical_format
    assert type(b) is np.ndarray and b.dtype == matrix.dtype and b.flags.writeable
    assert_close(matrix @ x.ravel() + b, expected.ravel())


def test_a_second_difference_between_walls():
    matrix, b = correlate_matrix((3,), SECOND, Dirichlet(5))
    assert matrix.toarray().tolist() == [[-3, 1, 0], [1, -2, 1], [0, 1, -3]]
    assert b.tolist() == [10, 0, 10]


@given(jobs(LINEAR) | grid_jobs(LINEAR))
def test_any_linear_pad(job):
    x = job.data()
    assert_gives(pad_matrix(job.shape, job.widths, job.modes), x, job.expected(x))


@given(filterings(LINEAR).filter(lambda case: len(case.kernels) == 1))
def test_any_linear_correlation(case):
    job, x = case.job, case.job.data()
    system = correlate_matrix(
        job.shape,
        case.kernels[0],
        [job.modes[axis] for axis in case.axes],
        axes=case.axes,
        padding=[job.widths[axis] for axis in case.axes],
        dilation=case.dilations,
    )
    assert_gives(system, x, case.expected(x))


PROFILE = 1 + abs(distinct((4, 1), 5))
WITH_ARRAYS = [
    [Dirichlet(distinct((1, 6))), Robin(PROFILE, 2, distinct((4, 1)), PROFILE / 3)],
    [Circular(offset=3), Robin(PROFILE, 2, distinct((4, 1)), degree=3)],
    [Reflect(np.array([[1, -1] * 3])), Neumann(PROFILE, PROFILE)],
    [Pole(1, sign=-1), "wrap"],
    ["edge", Circular(PROFILE, 2)],
    ["edge", Circular(1j)],
    [Linear([[1j, 2], [0, 1]]), Robin(1j, 2, 3)],
    [Sides(2j, "edge"), "wrap"],
    [Dirichlet([[1, 2, 3, 4, 5, 6j]]), "wrap"],
]


@pytest.mark.parametrize("modes", WITH_ARRAYS, ids=range(len(WITH_ARRAYS)))
def test_operands_that_are_arrays_or_complex(modes):
    system = pad_matrix((4, 6), 2, modes)
    x = distinct((4, 6), dtype=system[1].dtype)
    assert_gives(system, x, pad(x, 2, modes))
    assert (x.dtype == np.complex128) == ("j" in repr(modes))


def test_a_complex_kernel_or_value_makes_a_complex_system():
    assert correlate_matrix(2, [1j, 1], padding="valid")[0].toarray().tolist() == [[1j, 1]]
    assert pad_matrix(1, 1, value=2j)[1].tolist() == [2j, 0, 2j]


def test_a_laplacian_equals_a_sum_of_kronecker_products():
    def line(n, ends):
        matrix = sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)).tolil()
        matrix[0, 0] = matrix[-1, -1] = ends
        return matrix

    matrix, b = correlate_matrix((4, 5), FIVE_POINT, [Dirichlet(0), Neumann(0)])
    assert (matrix != sp.kronsum(line(5, -1), line(4, -3))).nnz == 0 and not b.any()


@given(st.sampled_from([anypad.HEALPix(0), anypad.CubedSphere(0, "fv3")]), st.integers(1, 3))
def test_diffusion_on_a_sphere_keeps_its_heat(grid, n):
    matrix, _ = correlate_matrix((grid.faces, n, n), FIVE_POINT, grid)
    assert abs(matrix - matrix.T).max() == 0 and not matrix.sum(0).any()


def test_memory_follows_the_nonzeros():
    tracemalloc.start()
    matrix, _ = correlate_matrix((300, 300), FIVE_POINT, Robin(1, 2, 3, degree=4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * matrix.nnz


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad_matrix((3,), 1, "median"), ValueError, "'median' is not linear"),
        (lambda: correlate_matrix(3, SECOND, Sides(0, "maximum")), ValueError, "not linear"),
        (lambda: pad_matrix(np.zeros((3, 3)), 1), TypeError, "each length of shape"),
        (lambda: pad_matrix((3, -1), 1), ValueError, "no negative length"),
        (lambda: pad_matrix(3, 1, "nonesuch"), ValueError, "nonesuch"),
        (lambda: correlate_matrix(3, FIVE_POINT), ValueError, "only 1 axes"),
        (lambda: correlate_matrix(3, ["a"]), TypeError, "must hold numbers"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_without_scipy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.delitem(sys.modules, "anypad._engines.sparse", raising=False)
    monkeypatch.delattr("anypad._engines.sparse", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"anypad\[scipy\]"):
        pad_matrix(3, 1)
