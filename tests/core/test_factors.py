"""Signs, factors and offsets: as numbers, as arrays, and as what a gradient flows to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from effort import slow
from jobs import distinct
from libraries import assert_close, assert_same
from torch.autograd import gradcheck, gradgradcheck

from anypad import (
    Circular,
    NorthFold,
    Pole,
    Reflect,
    Sides,
    Symmetric,
    fill_halo,
    pad,
    pad_adjoint,
    pad_batch,
    window,
)

A = np.array([3.0, 5.0, 9.0])
GLOBE = np.arange(1, 13).reshape(3, 4)
SIGNS = np.array([1, -1, -1]).reshape(3, 1, 1)
PHASES = np.exp(1j * np.array([0.3, -2, 1])).reshape(3, 1, 1) * [[[1]], [[0.5]], [[1.5]]]
# Each takes a sign or a factor, for an array of (3, 4, 6).
MODES = {
    "symmetric": (lambda s: Symmetric(s), SIGNS, [(9, 2), (1, 13)]),
    "reflect": (lambda s: [Reflect(s), Reflect(-s)], SIGNS, [(9, 2), (-1, 13)]),
    "pole": (lambda s: [Pole(-1, sign=s), "wrap"], SIGNS, [(2, 3), (1, 1)]),
    "fold": (lambda s: [Sides(1, NorthFold(-1, "T", "U", sign=s)), "wrap"], SIGNS, [(1, 2), 1]),
    "narrow": (lambda f: Circular(f), PHASES, [(1, 2), (2, 1)]),
    "wide": (lambda f: [Circular(f, 2), Circular(-1, f)], PHASES, [(9, 14), (7, -2)]),
}


def test_known_values(asarray):
    assert_same(pad(asarray(A), (1, 4), "antiperiodic"), np.array([-9.0, 3, 5, 9, -3, -5, -9, 3]))
    assert_same(pad(asarray(A), 1, Circular(offset=10)), np.array([-1.0, 3, 5, 9, 13]))
    assert_close(pad(asarray(A + 0j), 1, Circular(1j)), np.array([-9j, 3, 5, 9, 3j]))
    ones = asarray(np.ones(5, complex))
    assert_close(pad_adjoint(ones, 1, Circular(1j)), np.array([1 - 1j, 1, 1 + 1j]))
    for pivot, row in [("F", [12, 11, 10, 9]), ("T", [5, 8, 7, 6])]:
        assert_same(pad(asarray(GLOBE), {0: (0, 1)}, NorthFold(1, pivot)), np.vstack([GLOBE, row]))


@pytest.mark.parametrize("kind", [Circular, Symmetric, Reflect])
def test_the_defaults_are_the_strings(asarray, kind):
    assert_same(pad(asarray(GLOBE), 5, kind()), pad(GLOBE, 5, kind.__name__))
    assert_same(
        pad(np.array([*"abc"]), 5, kind(np.int8(1))), pad(np.array([*"abc"]), 5, kind.__name__)
    )


def by_channel(function, x, name):
    make, factors, widths = MODES[name]
    return np.stack([function(c, widths, make(f.item())) for c, f in zip(x, factors, strict=True)])


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("is_own", [False, True], ids=["numpy", "own"])
def test_one_factor_per_channel(asarray, engine, name, is_own):
    make, factors, widths = MODES[name]
    x = distinct((3, 4, 6), 0, "c16" if factors is PHASES else "f8")
    mode = make(asarray(factors.astype(x.dtype)) if is_own else factors)
    expected = by_channel(pad, x, name)
    assert_close(pad(asarray(x), widths, mode, axes=(1, 2)), expected)
    y = distinct(expected.shape, 1, x.dtype)
    sums = by_channel(pad_adjoint, y, name)
    assert_close(pad_adjoint(asarray(y), widths, mode, axes=(1, 2)), sums)
    assert_close(np.vdot(sums, x), np.vdot(y, expected - by_channel(pad, 0 * x, name)))


def test_winds_and_temperature_share_one_native_call(mutable, engine_runs):
    x, mode = distinct((3, 4, 6), 0, "f4"), [Pole(-1, sign=SIGNS), "wrap"]
    buffer = mutable(np.pad(x, [(0, 0), (2, 2), (2, 2)]))
    fill_halo(buffer, 2, mode, axes=(1, 2))
    pad_adjoint(buffer, 2, mode, axes=(1, 2))
    assert engine_runs == ["native"] * 2
    assert_same(buffer[0], pad(x[0], 2, [Pole(-1), "wrap"]))
    assert_same(buffer[1], pad(x[1], 2, [Pole(-1, sign=-1), "wrap"]))


def test_a_factor_may_change_at_each_call(mutable):
    x, profile = distinct((2, 3), 0, "c16"), mutable(np.ones((2, 1), complex))
    for step in range(1, 6):
        factor = profile[...] = 1j**step * 1.5 ** (step % 3)
        expected = np.hstack([x[:, 2:] / factor, x, x * factor, x[:, :1] * factor**2])
        for given in (factor, profile):
            assert_close(pad(mutable(x), {1: (1, 4)}, Circular(given)), expected)
    profile[0] = 0
    with pytest.raises(ValueError, match="not zero"):
        pad(mutable(x), {1: (1, 4)}, Circular(profile))


@pytest.mark.parametrize("factor", [np.exp(0.1j), 1 + 1e-9, -1, 1])
def test_a_window_many_periods_away(engine, factor):
    x, periods = A + 0j, 10**6 + 1
    power = np.clongdouble(factor) ** np.arange(periods + 1)
    expected = (power[-1] * x + 2 * power[:-1].sum()).astype(complex)
    assert_close(window(x, 3 * periods, 3, Circular(factor, 2)), expected)


@pytest.mark.parametrize("widths", [1, slow((4, 7)), (-1, 2)])
@pytest.mark.parametrize("function", [pad, pad_adjoint])
def test_gradcheck_with_a_complex_factor(engine, function, widths):
    x = distinct((2, 3), 0, "c16")
    x = pad(x, {1: widths}) + 1 if function is pad_adjoint else x
    factor, offset = PHASES[:2, 0], distinct((2, 1), 1, "c16")
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, factor, offset)]

    def call(x, factor=0.6 + 0.9j, offset=1j):
        return function(x, {1: widths}, Circular(factor, offset))

    for given in (leaves[:1], leaves, [leaves[0], leaves[1].detach()]):
        assert gradcheck(call, given, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(call, given, fast_mode=True)


def test_each_library_keeps_its_convention_for_complex_gradients():
    x, y, mode = distinct(3, 0, "c16"), distinct(9, 1, "c16"), Circular(0.6 + 0.9j)
    leaf = torch.tensor(x, requires_grad=True)
    pad(leaf, (2, 4), mode).backward(torch.tensor(y))
    assert_close(leaf.grad, pad_adjoint(y, (2, 4), mode))
    (found,) = jax.vjp(lambda x: pad(x, (2, 4), mode), jnp.asarray(x))[1](jnp.asarray(y))
    assert_close(found, pad_adjoint(y.conj(), (2, 4), mode).conj())


def test_a_factor_changed_before_the_backward_pass_does_not_count():
    for size in (3, 4, 5):
        x, factor = torch.ones(size, requires_grad=True), torch.tensor([2.0])
        y = pad(x, (0, 1), Circular(factor))
        factor[0] = 5
        assert torch.autograd.grad(y.sum(), x)[0][0] == 3


def test_a_batch_with_one_sign_per_channel(mutable):
    items, mode = [distinct((3, 2, n)) for n in (2, 5)], Symmetric(SIGNS)
    found, _ = pad_batch([*map(mutable, items)], axes=-1, mode=mode)
    assert_same(found[0], pad(items[0], {-1: (0, 3)}, mode))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Circular(0), ValueError, "not zero"),
        (lambda: Circular(np.array([[1.0], [0]])), ValueError, "not zero"),
        (lambda: Circular(np.inf), ValueError, "finite"),
        (lambda: Circular("2"), ValueError, "a number or an array"),
        (lambda: pad(A, 1, Circular(1j)), ValueError, "needs complex data"),
        (lambda: pad(GLOBE, 1, Circular(offset=1)), TypeError, "float dtype"),
        (lambda: Symmetric([1, 0]), ValueError, "1 or -1"),
        (lambda: pad(torch.ones(2), 1, Reflect(torch.tensor([2.0]))), ValueError, "1 or -1"),
        (lambda: pad(GLOBE * 1.0, {0: 1}, Reflect(np.ones((2, 2)))), ValueError, "the sign of"),
        (lambda: pad(GLOBE * 1.0, 1, [Pole(1), "antiperiodic"]), ValueError, "has a factor"),
        (lambda: pad(GLOBE, {0: 1}, NorthFold(1, "T")), ValueError, "after the data only"),
        (lambda: pad(GLOBE, {0: (0, 2)}, NorthFold(1, "T", "V")), ValueError, "at most 1"),
        (lambda: NorthFold(1, "U"), ValueError, "pivot must be"),
        (lambda: NorthFold(1, "T", "W"), ValueError, "point must be"),
    ],
)
def test_errors(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("pivot", "TF")
@pytest.mark.parametrize(
    ("point", "north", "east"), [("T", 0, 0), ("U", 0, 0.5), ("V", 0.5, 0), ("F", 0.5, 0.5)]
)
def test_the_fold_is_a_half_turn_about_its_pivot(pivot, point, north, east):
    """A field with that symmetry, sampled where the point lies on the C grid, simply goes on."""
    rows, columns = np.arange(8)[:, None] + north, np.arange(10) + east
    y, x = (rows - 4, columns) if pivot == "T" else (rows - 4.5, columns + 0.5)
    even = np.cos(0.3 * y + 0.2 * np.pi * x) + np.cos(0.7 * y - 0.4 * np.pi * x)
    odd = np.sin(0.3 * y + 0.2 * np.pi * x)
    mode = NorthFold(-1, pivot, point, sign=[[[1]], [[-1]]])
    assert_close(pad(np.stack([even, odd])[:, :5], {1: (0, 3)}, mode), np.stack([even, odd]))
