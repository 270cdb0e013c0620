"""Each wall holds its condition, and a solver that uses it converges at second order."""

import numpy as np
import pytest
import torch
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import Dirichlet, Neumann, Robin, Sides, fill_halo, pad, pad_adjoint

A = np.array([3.0, 5.0, 9.0])


@pytest.mark.parametrize(
    ("width", "mode", "expected"),
    [
        (2, Dirichlet(3, on_grid=True), [-3, 1, 3, 5, 9, 1, 3]),
        (1, Neumann(2, on_grid=True), [1, 3, 5, 9, 9]),
        (1, Robin(2, 3, 4), [2.5, 3, 5, 9, 5.5]),
        (1, Robin(2, 4, 2, on_grid=True), [3, 3, 5, 9, -3]),
    ],
)
def test_known_values(asarray, width, mode, expected):
    assert_close(pad(asarray(A), width, mode), np.array(expected, float), 1e-15)


def exact(x):
    return np.exp(x) + np.sin(3 * x)


def slope(x):
    return np.exp(x) + 3 * np.cos(3 * x)


# Each takes the wall's position, which way is outward, the spacing and the kind of grid.
WALLS = {
    "dirichlet": lambda x, outward, h, on_grid: Dirichlet(exact(x), on_grid=on_grid),
    "neumann": lambda x, outward, h, on_grid: Neumann(slope(x), h, on_grid=on_grid),
    "robin": lambda x, outward, h, on_grid: Robin(
        2, 0.5, 2 * exact(x) + 0.5 * outward * slope(x), h, on_grid=on_grid
    ),
}


def solver_error(wall, n, on_grid, grid_of_wall):
    """Solves u - u'' = f on [0, 1] in n cells. The pad is affine, so it gives the matrix."""
    x = np.linspace(0, 1, n + 1) if on_grid else (np.arange(n) + 0.5) / n
    mode = Sides(*[WALLS[wall](end, 2 * end - 1, 1 / n, grid_of_wall) for end in (0, 1)])

    def apply(u):
        return u - np.diff(pad(u, 1, mode, axes=-1), 2) * n * n

    shift = apply(np.zeros_like(x))
    u = np.linalg.solve((apply(np.eye(len(x))) - shift).T, 10 * np.sin(3 * x) - shift)
    return np.abs(u - exact(x)).max()


def order_of(wall, on_grid, grid_of_wall):
    return -np.diff(np.log2([solver_error(wall, n, on_grid, grid_of_wall) for n in (64, 128, 256)]))


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("wall", WALLS)
def test_a_solver_converges_at_second_order(wall, on_grid):
    np.testing.assert_allclose(order_of(wall, on_grid, on_grid), 2, atol=0.1)
    assert order_of(wall, on_grid, not on_grid).max() < 1.2  # So the test tells the grids apart.


@pytest.mark.parametrize("on_grid", [False, True])
def test_robin_has_the_other_walls_as_its_limits(on_grid):
    x = distinct(6)
    outward = Sides(Neumann(-2, 0.5, on_grid=on_grid), Neumann(2, 0.5, on_grid=on_grid))
    assert_close(pad(x, 3, Robin(0, 4, 8, 0.5, on_grid=on_grid)), pad(x, 3, outward))
    assert_close(pad(x, 3, Robin(4, 0, 8, 0.5)), pad(x, 3, Dirichlet(2)))


@pytest.mark.parametrize("on_grid", [False, True])
def test_an_impedance_wall_has_complex_weights(asarray, engine, on_grid):
    x, y, mode = (
        distinct(4, 0, "c16"),
        distinct(6, 1, "c16"),
        Robin(-2j, 1, 0, 0.1, on_grid=on_grid),
    )
    padded = np.asarray(pad(x, 1, mode))
    inside = padded[-3] if on_grid else padded[-2]
    on_wall = padded[-2] if on_grid else (padded[-1] + inside) / 2
    assert abs(-2j * on_wall + (padded[-1] - inside) / (0.2 if on_grid else 0.1)) < 1e-12
    assert_close(pad(asarray(x), 1, mode), padded)
    assert_close(pad_adjoint(asarray(y), 1, mode), pad(np.eye(4) + 0j, {1: 1}, mode).conj() @ y)


def test_the_gradients_of_an_impedance_wall_and_its_value():
    leaves = [torch.tensor(distinct(s, 0, "c16"), requires_grad=True) for s in [(3, 2), (1, 2)]]
    assert torch.autograd.gradcheck(lambda x, v: pad(x, {0: 2}, Robin(1j, 2, v)), leaves)


def test_a_wall_whose_value_changes_at_each_step(mutable):
    buffer, air = mutable(distinct((6, 3))), mutable(np.zeros((1, 3)))
    for step in range(4):
        air[...] = step
        expected = pad(np.array(buffer[1:-1].tolist()), {0: 1}, Robin(2, 3, step, 0.1))
        assert_same(fill_halo(buffer, {0: 1}, Robin(2, 3, air, 0.1)), expected)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Robin(0, 0, 1), ValueError, "zero divisor"),
        (lambda: Robin(1, 0, 1, on_grid=True), ValueError, "use Dirichlet"),
        (lambda: Robin(-2, 1, 0), ValueError, "ghost cell 1 has a zero divisor"),
        (lambda: pad(A, 2, Robin(-2, 0.3, 0, 0.1)), ValueError, "ghost cell 2 has a zero divisor"),
        (lambda: Robin("1", 1, 0), TypeError, "number"),
        (lambda: Robin(np.nan, 1, 0), ValueError, "finite"),
        (lambda: Robin(1, 1, 0, -1), ValueError, "spacing must be positive"),
        (lambda: Dirichlet(1, True), TypeError, "positional"),
        (lambda: Neumann(1, on_grid="no"), TypeError, "on_grid"),
        (lambda: pad(A, 3, Dirichlet(0, on_grid=True)), ValueError, "at most 2"),
        (lambda: pad(A, 1, Robin(1j, 1, 0)), TypeError, "needs complex data"),
        (lambda: pad([1, 2], 1, Robin(1, 1, 0)), TypeError, "float dtype"),
    ],
)
def test_errors(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_a_zero_divisor_beyond_the_width_does_no_harm(engine):
    assert np.isfinite(pad(A, 1, Robin(-2, 0.3, 0, 0.1))).all()
