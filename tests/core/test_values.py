"""Small inputs with known results, on every library."""

import numpy as np
import pytest
from libraries import assert_same, to_numpy

import anypad
from anypad import (
    Circular,
    Dirichlet,
    LinearRamp,
    Neumann,
    Pole,
    Sides,
    Statistic,
    pad,
    pad_adjoint,
)

A = [3.0, 5.0, 9.0]
M = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
FIVE = [1.0, 2.0, 3.0, 4.0, 5.0]
GLOBE = np.arange(1.0, 13.0).reshape(3, 4)
COLUMN = np.array([[10.0], [20.0]])

CASES = [
    (pad, [1.0, 2.0, 3.0], ([(1, 2)], 0.0), [0, 1, 2, 3, 0, 0]),
    (
        anypad.pad_with_constant,
        [[1.0, 2.0], [3.0, 4.0]],
        ([(0, 1), (1, 0)], 0.0),
        [[0, 1, 2], [0, 3, 4], [0, 0, 0]],
    ),
    (
        anypad.pad_with_constant,
        M,
        ([(1, 1), (2, 1)], 0.0),
        [[0, 0, 0, 0, 0, 0], [0, 0, 1, 2, 3, 0], [0, 0, 4, 5, 6, 0], [0, 0, 0, 0, 0, 0]],
    ),
    (anypad.pad_with_reflection, FIVE, ([(2, 2)],), [3, 2, 1, 2, 3, 4, 5, 4, 3]),
    (anypad.pad_with_replication, FIVE, ([(2, 2)],), [1, 1, 1, 2, 3, 4, 5, 5, 5]),
    (anypad.pad_with_circular, A, ([(2, 0)],), [5, 9, 3, 5, 9]),
    (pad_adjoint, np.ones(7), (2, "constant"), [1, 1, 1]),
    (pad_adjoint, np.ones(7), (2, "reflect"), [2, 3, 2]),
    (pad_adjoint, np.ones(7), (2, "replicate"), [3, 1, 3]),
    (pad_adjoint, [1, 2, 4], ((-1, 1), "replicate"), [0, 1, 6]),
    (anypad.unpad, FIVE, ((1, 2),), [2, 3]),
    (pad, A, ((3, 4), "reflect"), [5, 9, 5, 3, 5, 9, 5, 3, 5, 9]),
    (pad, A, ((1, 5), "circular"), [9, 3, 5, 9, 3, 5, 9, 3, 5]),
    (pad, A, (2, "symmetric"), [5, 3, 3, 5, 9, 9, 5]),
    (pad, A, ((-1, 1), "circular"), [5, 9, 3]),
    (pad, A, ((-5, 4), "circular"), [9, 3]),
    (
        pad,
        M,
        (1, ["zeros", "circular"]),
        [[0, 0, 0, 0, 0], [3, 1, 2, 3, 1], [6, 4, 5, 6, 4], [0, 0, 0, 0, 0]],
    ),
    (pad, M, ({-1: (1, 2)}, Sides("replicate", 8.0)), [[1, 1, 2, 3, 8, 8], [4, 4, 5, 6, 8, 8]]),
    (pad, [[5]], ({1: 1, 0: (1, 0)}, {1: 2, 0: 1}), [[2, 1, 2], [2, 5, 2]]),
    (pad, [True, False, False], (1, "replicate"), [True, True, False, False, False]),
    (pad, [7], ((1, 0), 2**60 + 3), [1152921504606846979, 7]),
    (pad, np.array([7], "uint64"), ((1, 0), 2**64 - 1), [2**64 - 1, 7]),
    (pad, np.zeros((0, 2)), ([(0, 0), (1, 2)], "reflect"), np.zeros((0, 5))),
    (pad, np.zeros((0, 2)), (1, [4.0, "reflect"]), np.full((2, 4), 4)),
    (pad, A, (2, "antireflect"), [-3, 1, 3, 5, 9, 13, 15]),
    (pad, A, (1, Sides(Dirichlet(1), Neumann(2))), [-1, 3, 5, 9, 11]),
    (pad, np.array([2], "uint8"), ((3, 0), LinearRamp(8)), [8, 6, 4, 2]),
    (pad, M, ({1: (0, 1)}, anypad.Constant(COLUMN)), [[1, 2, 3, 10], [4, 5, 6, 20]]),
    (pad, [1.0, 2.0, np.inf], ((2, 0), Statistic("maximum", 2)), [2, 2, 1, 2, np.inf]),
    (pad, [1.0, np.nan, 0.0], ((1, 0), "median"), [np.nan, 1, np.nan, 0]),
]


@pytest.mark.parametrize(("function", "x", "arguments", "expected"), CASES)
def test_case(asarray, function, x, arguments, expected):
    given = asarray(x)
    result = function(given, *arguments)
    assert type(result) is type(given)
    assert_same(result, np.array(expected, np.asarray(x).dtype))


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["constant", "zeros", "ZEROS", 0, anypad.Constant(0)], [0, 0, 0]),
        (["replicate", "edge", "nearest", "replication"], [2, 2, 2]),
        (["reflect", "reflection", "mirror", "Reflect"], [20, 7, 3]),
        (["symmetric"], [7, 3, 2]),
        (["circular", "wrap", "periodic"], [3, 7, 20]),
        (["antireflect"], [-16, -3, 1]),
        (["antisymmetric"], [-7, -3, -2]),
        (["extrapolate"], [-1, 0, 1]),
        ([Dirichlet(1)], [-5, -1, 0]),
        ([Neumann(2), Neumann(4, spacing=0.5)], [-3, -3, 0]),
        (["linear_ramp", LinearRamp()], [0, 2 / 3, 4 / 3]),
        (["mean", Statistic("mean")], [8, 8, 8]),
        (["median"], [5, 5, 5]),
        (["minimum"], [2, 2, 2]),
        (["maximum"], [20, 20, 20]),
    ],
)
def test_three_cells_before(asarray, spellings, expected):
    for mode in spellings:
        padded = pad(asarray([2.0, 3.0, 7.0, 20.0]), (3, 0), mode)
        is_missing = hasattr(padded, "dims") and str(mode).lower() == "constant"
        border = [np.nan] * 3 if is_missing else expected
        np.testing.assert_allclose(to_numpy(padded), [*border, 2, 3, 7, 20], rtol=0, atol=1e-9)


def test_a_last_cell_that_repeats_the_first(asarray):
    on_grid = Circular(on_grid=True)
    assert_same(pad(asarray([0, 1, 2, 3, 0]), 1, on_grid), np.array([3, 0, 1, 2, 3, 0, 1]))
    globe = np.array(GLOBE, float)
    closed, modes = pad(globe, {1: (0, 1)}, "circular"), [Pole(1, sign=-1), on_grid]
    for before, after in (0, 0), (6, 3):
        expected = pad(globe, [(2, 1), (before, after + 1)], [modes[0], "circular"])
        assert_same(pad(asarray(closed), [(2, 1), (before, after)], modes), expected)
    with pytest.raises(ValueError, match="length 2 or more"):
        pad(asarray([1.0]), 1, on_grid)


def test_poles(asarray):
    between = np.array([[2.0, 3, 4, 1, 2, 3], [10, 11, 12, 9, 10, 11]])
    padded = pad(asarray(GLOBE), 1, [Pole(1), "circular"])
    assert_same(padded[::4, ...], between)
    on_grid = pad(asarray(GLOBE), 1, [Pole(1, on_grid=True), "circular"])
    assert_same(on_grid[0, ...], np.array([6.0, 7, 8, 5, 6, 7]))
    assert_same(pad(asarray(GLOBE.T), 1, ["circular", Pole(0)])[:, ::4], between.T)


def test_far_infinities_leave_near_cells_finite(asarray):
    padded = pad(asarray([1.0, 2.0, 4.0, np.inf]), (5, 0), "antireflect")
    assert_same(padded[3:5], np.array([-2.0, 0.0]))


@pytest.mark.parametrize(
    ("widths", "axes", "expected"),
    [
        (2, None, [(2, 2), (2, 2), (2, 2)]),
        ((1, 2), None, [(1, 2), (1, 2), (1, 2)]),
        (np.int8(1), -1, [(0, 0), (0, 0), (1, 1)]),
        (np.array([[1, 2], [0, 3]], "uint8"), np.array([2, 0]), [(0, 3), (0, 0), (1, 2)]),
        ([1, (0, 2), np.array([3, 0])], None, [(1, 1), (0, 2), (3, 0)]),
        ({-1: 2, np.int64(0): (1, 0)}, None, [(1, 0), (0, 0), (2, 2)]),
        ((1, 1), (0, 1), [(1, 1), (1, 1), (0, 0)]),
        ((1, 2), range(3), [(1, 2), (1, 2), (1, 2)]),
        (3, (), [(0, 0), (0, 0), (0, 0)]),
    ],
)
def test_forms_of_widths(asarray, widths, axes, expected):
    x = np.arange(24).reshape(2, 3, 4)
    assert_same(pad(asarray(x), widths, "wrap", axes=axes), np.pad(x, expected, "wrap"))


def test_a_sequence_of_modes_follows_the_order_of_axes(asarray):
    result = pad(asarray(M), 1, ["circular", "constant"], value=7, axes=(1, 0))
    assert_same(result, pad(np.array(M), 1, [7, "circular"]))


def test_value_leaves_zeros_alone(asarray):
    assert_same(pad(asarray([5]), 1, Sides("zeros", "constant"), value=7), np.array([0, 5, 7]))
