"""Robin's `a` and `b`, and the spacings, as operands: arrays, traced, and new at each call."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jobs import distinct
from libraries import assert_close

from anypad import (
    Circular,
    Dirichlet,
    Extrapolate,
    HEALPix,
    Linear,
    Neumann,
    Pole,
    Reflect,
    Robin,
    correlate,
    fill_halo,
    pad,
    pad_adjoint,
)
from anypad._api import requests

X = distinct((3, 5))
A, B, H = (0.5 + abs(distinct((3, 1), seed)) for seed in (1, 2, 3))
KINDS = pytest.mark.parametrize(
    "options", [{}, {"on_grid": True}, {"degree": 3}, {"on_grid": True, "degree": 2}], ids=str
)
WALLS = pytest.mark.parametrize(
    "wall",
    [
        lambda a, b, h, **more: Robin(a, b, 4, h, **more),
        lambda a, b, h, **more: Neumann(a, h, **more),
    ],
    ids=["robin", "neumann"],
)


@KINDS
@WALLS
def test_each_row_has_its_own(asarray, wall, options):
    rows = [wall(*numbers, **options) for numbers in np.hstack([A, B, H]).tolist()]
    mode, y = wall(A, B, H, **options), distinct((3, 9), 4)
    expected = [pad(row, 2, each) for row, each in zip(X, rows, strict=True)]
    assert_close(pad(asarray(X), {1: 2}, mode), np.stack(expected))
    sums = [pad_adjoint(row, 2, each) for row, each in zip(y, rows, strict=True)]
    assert_close(pad_adjoint(asarray(y), {1: 2}, mode), np.stack(sums))
    filtered = [np.correlate(row, [1, 2, 3, 4, 5]) for row in expected]
    assert_close(correlate(asarray(X), [1, 2, 3, 4, 5], mode), np.stack(filtered))


@KINDS
@WALLS
@pytest.mark.parametrize("a", [A, np.zeros(())], ids=["profile", "zero"])
def test_gradients(wall, options, a):
    given = X, a, B, np.array(0.5)
    leaves = [torch.tensor(each, requires_grad=True) for each in given]

    def padded(x, *coefficients):
        return pad(x, 1, ["reflect", wall(*coefficients, **options)])

    assert torch.autograd.gradcheck(padded, leaves)
    wanted = torch.autograd.grad((padded(*leaves) ** 2).sum(), leaves, materialize_grads=True)
    found = jax.jit(jax.grad(lambda each: (padded(*each) ** 2).sum()))([*map(jnp.asarray, given)])
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair)


@KINDS
def test_new_numbers_are_not_planned(mutable, options):
    buffer = mutable(distinct((7, 7)))
    expected = [
        pad(np.array(buffer.tolist())[2:-2, 2:-2], 2, Robin(a, 2, 3, 1, **options))
        for a in (7, 0, 5)
    ]
    fill_halo(buffer, 2, Robin(0.25, 4.0, 6.0, 0.5, **options))
    with mock.patch.object(requests, "make_plan", side_effect=AssertionError):
        for a, wanted in zip((7.0, 0.0, 5.0), expected, strict=True):
            assert_close(fill_halo(buffer, 2, Robin(a, 2.0, 3.0, 1.0, **options)), wanted)


def test_an_offset_along_the_wall_adds_a_times_itself_to_its_value():
    """The field is y + x, and its Robin walls hold it, so the corners are exact."""
    y, x = np.meshgrid(np.arange(-1.0, 4), np.arange(-1, 4) + 0.5, indexing="ij", sparse=True)
    for a in 2.0, np.full((3, 1), 2.0):
        modes = [Circular(offset=3), Robin(a, 1.0, 2 * y[1:-1] - 1)]
        assert_close(pad((y + x)[1:-1, 1:-1], [(1, 1), (1, 0)], modes), (y + x)[:, :-1])


@pytest.mark.parametrize(
    "side",
    [
        *("replicate", "reflect", "circular", "antireflect", "extrapolate", "mean"),
        *(Dirichlet(7), Dirichlet(7, degree=2), Neumann(0), Linear([[2, -1], [3, -2]])),
        [Pole(2), "circular"],
        HEALPix(0),
        HEALPix(0, corners=7),
    ],
    ids=str,
)
def test_a_field_at_the_air_s_temperature_stays_there_in_the_corners(asarray, side):
    transfer = 1 + abs(distinct((12, 4, 4, 1)))
    modes = [*(side if isinstance(side, list) else [side] * 2), Robin(transfer, 2, 7 * transfer)]
    y = pad(asarray(np.full((12, 4, 4, 3), 7.0)), 2, modes, axes=(1, 2, 3))
    assert_close(y, np.full((12, 8, 8, 7), 7.0))


@pytest.mark.parametrize(
    ("side", "plain"),
    [
        ("antisymmetric", "symmetric"),
        (Reflect(-1), "reflect"),
        ([Pole(2, sign=-1), "circular"], [Pole(2), "circular"]),
        (HEALPix(0), HEALPix(0)),
        (Extrapolate(2), Extrapolate(2)),
    ],
    ids=str,
)
def test_coefficients_go_with_the_value_but_take_no_sign(side, plain):
    x, value = distinct((12, 4, 4, 3)), distinct((12, 4, 4, 1), 1)
    a, b = (100 + distinct(value.shape, seed) for seed in (2, 3))
    across = {"widths": 2, "axes": (1, 2)}
    wall = Robin(
        *[pad(each, mode=plain, **across) for each in (a, b)], pad(value, mode=side, **across)
    )
    modes = [*(side if isinstance(side, list) else [side] * 2), Robin(a, b, value)]
    assert_close(pad(x, 2, modes, axes=(1, 2, 3)), pad(pad(x, mode=side, **across), {3: 2}, wall))


def test_a_coefficient_that_half_precision_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="too small"):
        pad(torch.ones(3, 2).half(), {1: 1}, Robin(torch.full((3, 1), 1e-7), 1e-9, 0))


@pytest.mark.parametrize(
    ("make", "small", "dtype"),
    [
        (Circular, 1e-50, "f4"),
        (Circular, 1e-40j, "c8"),
        (Circular, 1e-9, "f2"),
        (Circular, 1e-310, "f8"),
        (lambda n: Circular(np.full((3, 1), n)), 1e-40, "f4"),
        (lambda n: Robin(n, 2 * n, 0), 1e-50, "f4"),
        (lambda n: Robin(n, 2 * n, 0), 1e-40, "f2"),
        (lambda n: Robin(n, 0, 0, 2 * n), 1e-30, "f4"),
        (lambda n: Robin(1 / n, 2.0, 0, 3 / n), 1e-30, "f4"),
        (lambda n: Robin(3.0, n, 0, on_grid=True), 1e-50, "f4"),
        (lambda n: Robin(np.full((3, 1), n), n, 0), 1e-50, "f4"),
        (lambda n: Robin(np.full((3, 1), n), n, 0), 1e-9, "f2"),
        (lambda n: Robin([[n]] * 3, n, 0), 1e-9, "f2"),
    ],
)
def test_a_divisor_that_the_dtype_cannot_hold_is_refused(mutable, make, small, dtype):
    x = mutable(X.astype(dtype))
    for _ in "planned", "cached":
        with pytest.raises(ValueError, match=r"too small|zero or infinite"):
            pad(x, {1: 1}, make(small))
        pad(x, {1: 1}, make(0.5))


@pytest.mark.parametrize(("a", "b", "sign"), [(1.0, 1e-50, -1), (1e-50, 1.0, 1), (1e30, 1.0, -1)])
def test_an_extreme_coefficient_is_taken_if_the_divisor_is_sound(asarray, a, b, sign):
    x = X.astype("f4")
    for given in a, np.full((3, 1), a):
        assert_close(pad(asarray(x), {1: 1}, Robin(given, b, 0))[:, 0], sign * x[:, 0], 1e-6)


@pytest.mark.slow
def test_a_learned_coefficient_compiles():
    a, x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True), torch.tensor(X)

    def loss(x, a):
        return pad(x, 1, Robin(a, 1.0, 3.0, 0.5)).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(*[torch.autograd.grad(each(x, a), a)[0] for each in (compiled, loss)])


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (Robin(-2 * B, B, 0), "ghost cell 1 has a zero divisor"),
        (Robin(1, 0 * B, 0, on_grid=True), "zero divisor"),
        (Robin(A * np.nan, 1, 0), "finite"),
        (Neumann(1, -H), "spacing must be positive"),
        (Robin(np.ones((4, 1)), 1, 0), "length"),
    ],
)
def test_errors(mode, message):
    pad(X, {1: 1}, Robin(A, B, 0))  # A call that is cached checks its operands too.
    with pytest.raises(ValueError, match=message):
        pad(X, {1: 1}, mode)
