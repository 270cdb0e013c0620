"""`Linear`, `Extrapolate` and walls with a degree."""

from dataclasses import replace

import numpy as np
import pytest
from jobs import distinct
from libraries import assert_close
from scipy.sparse.linalg import spsolve
from test_walls import WALLS, exact

from anypad import Dirichlet, Extrapolate, Linear, Neumann, Robin, Sides, correlate_matrix, pad


@pytest.mark.parametrize(
    ("x", "widths", "mode", "expected"),
    [
        ([1, 4, 9], 2, Extrapolate(2), [1, 0, 1, 4, 9, 16, 25]),
        ([0.25, 2.25], (2, 0), Dirichlet(0, degree=2), [2.25, 0.25, 0.25, 2.25]),
        ([1, 2, 4], (1, 0), Linear([[3, -3, 1]]), [1, 1, 2, 4]),
        ([1, 2, 4], 2, Linear([[0, 1], [2]], 10), [12, 12, 1, 2, 4, 12, 18]),
    ],
)
def test_known_values(asarray, engine, x, widths, mode, expected):
    assert_close(pad(asarray(np.array(x, float)), widths, mode), np.array(expected, float), 1e-14)


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("degree", [1, 2, 3, 6])
def test_a_polynomial_is_continued_exactly(engine, degree, on_grid):
    u, h = np.polynomial.Polynomial(distinct(degree + 1)), 0.125
    du, x = u.deriv(), (np.arange(-3, 11 + on_grid) + 0.5 * (not on_grid)) * h
    options = {"on_grid": on_grid, "degree": degree}
    for before, after in [
        (Dirichlet(u(0), **options), Neumann(du(1), h, **options)),
        (Neumann(du(0), h, **options), Dirichlet(u(1), **options)),
        [Robin(2, 3, 2 * u(end) + 3 * (2 * end - 1) * du(end), h, **options) for end in (0, 1)],
        (Extrapolate(degree), Extrapolate(degree)),
    ]:
        assert_close(pad(u(x[3:-3]), 3, Sides(before, after)), u(x), 1e-10)


def solver_error(wall, n, on_grid, degree):
    """Solves u - u'' = f on [0, 1], with a stencil of the fourth order."""
    x = np.linspace(0, 1, n + 1) if on_grid else (np.arange(n) + 0.5) / n
    sides = [
        replace(WALLS[wall](end, 2 * end - 1, 1 / n, on_grid), degree=degree) for end in (0, 1)
    ]
    kernel = np.array([0, 0, 1, 0, 0]) - np.array([-1, 16, -30, 16, -1]) / 12 * n * n
    matrix, b = correlate_matrix(x.shape, kernel, Sides(*sides))
    u, free = exact(x), slice(1, -1) if on_grid and wall == "dirichlet" else slice(None)
    u[free] = 0  # On such a wall, the edge cells are known.
    u[free] = spsolve(matrix[free, free], (10 * np.sin(3 * x) - b - matrix @ u)[free])
    return np.abs(u - exact(x)).max()


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("wall", WALLS)
def test_a_solver_converges_at_fourth_order(wall, on_grid):
    def order(degree):
        return -np.diff(np.log2([solver_error(wall, n, on_grid, degree) for n in (32, 64, 128)]))

    assert order(4).mean() > 3.7
    assert order(None).max() < 2.2


def test_the_lowest_degrees_are_the_named_modes():
    x = distinct(5)
    assert_close(pad(x, 3, Extrapolate(0)), pad(x, 3, "replicate"))
    assert_close(pad(x, 3, Extrapolate()), pad(x, 3, "extrapolate"))


def test_a_quadratic_field_is_exact_in_the_corners():
    y, x = np.meshgrid(*[np.arange(-2, 7) + 0.5] * 2, indexing="ij", sparse=True)

    def u(y, x):
        return (y * y + 1) * (x * x - x + 2)

    below, left = (Dirichlet(p, degree=2) for p in (u(0, x[:, 2:-2]), u(y[2:-2], 0)))
    assert_close(pad(u(y, x)[2:-2, 2:-2], (2, 0), [below, left]), u(y, x)[:-2, :-2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad([1.0, 2], 2, Linear([[1]])), ValueError, "at most 1"),
        (lambda: pad([1.0, 2], 1, Linear([[1, 2, 3]])), ValueError, "length 3 or more"),
        (lambda: pad([1.0, 2], 1, Extrapolate(2)), ValueError, "length 3 or more"),
        (
            lambda: pad([1.0, 2], 1, Dirichlet(0, on_grid=True, degree=2)),
            ValueError,
            "length 3 or more",
        ),
        (lambda: pad([1, 2], 1, Linear([[1, 1]])), TypeError, "float"),
        (lambda: pad([1.0], 1, Linear([[1j]])), TypeError, "complex"),
        (lambda: Linear([2, -1]), TypeError, "not a row"),
        (lambda: Linear([]), ValueError, "from 1 to"),
        (lambda: Linear([[np.inf]]), ValueError, "finite"),
        (lambda: Extrapolate(17), ValueError, "degree"),
        (lambda: Extrapolate(1.5), TypeError, "degree"),
        (lambda: Neumann(0, degree=0), ValueError, "degree"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
