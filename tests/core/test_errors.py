"""Bad arguments get the same error on every library, and it says what would work."""

import dataclasses

import numpy as np
import pytest
import torch

import anypad
from anypad import Dirichlet, Neumann, Pole, Sides, Statistic, pad, pad_adjoint, unpad

M = np.arange(8.0).reshape(2, 4)
BYTES = np.array([7], "uint8")

CASES = [
    (M, lambda x: pad(x, (1, 1, 2, 2)), ValueError, r"\{-1: \(1, 1\), -2: \(2, 2\)\}"),
    (M, lambda x: pad(x, (1, 2), axes=(0, 1)), ValueError, r"\[\(1, 1\), \(2, 2\)\]"),
    (M, lambda x: pad(x, [(1, 2)]), ValueError, "1 pairs, but the array has 2 axes"),
    (M, lambda x: pad(x, [(1, 2, 3), (0, 0)]), ValueError, "pair"),
    (M, lambda x: pad(x, 1.0), TypeError, "must be an integer"),
    (M, lambda x: pad(x, True), TypeError, "must be an integer"),
    (M, lambda x: pad(x, None), TypeError, "must be an integer"),
    (M, lambda x: pad(x, {0: 1}, axes=0), ValueError, "leave out axes"),
    (M, lambda x: pad(x, {2: 1}), ValueError, "axis 2, but the array has 2"),
    (M, lambda x: pad(x, {1: 1, -1: 2}), ValueError, "axis 1 twice"),
    (M, lambda x: pad(x, 1, axes=(0, 0)), ValueError, "twice"),
    (M, lambda x: pad(x, (-2, -1)), ValueError, "axis 0, of length 2, the length -1"),
    (M, lambda x: pad(x, 2**62), ValueError, "64 bits"),
    (M, lambda x: pad(x, 1, "reflekt"), ValueError, "Did you mean 'reflect'"),
    (M, lambda x: pad(x, 1, None), TypeError, "must be a name"),
    (M, lambda x: pad(x, 1, [("wrap", "edge"), "wrap"]), TypeError, "Sides"),
    (M, lambda x: pad(x, 1, ["wrap"]), ValueError, "1 entries, but there are 2 axes"),
    (M, lambda x: pad(x, {0: 1}, ["wrap"]), ValueError, "cannot be a sequence"),
    (M, lambda x: pad(x, 1, {0: "wrap"}), ValueError, "no entry for axis 1"),
    (M, lambda x: pad(x, 1, [1, 2]), ValueError, "colour"),
    (M, lambda x: pad(x, 1, "zeros", value=1), ValueError, "value= is the fill"),
    (M, lambda x: pad(x, 1, "wrap", value=0), ValueError, "value= is the fill"),
    (M, lambda x: pad(x, 1, value=(1, 2)), ValueError, r"Sides\(1, 2\)"),
    (M, lambda x: pad(x, 1, value="a"), TypeError, "numeric"),
    (M, lambda x: pad(x, 1, value=1j), ValueError, "real numbers"),
    (M, lambda x: pad(x, 1, value=np.ones(4)), ValueError, r"a\[None, :\] runs along"),
    (M, lambda x: pad(x, {0: 1}, value=np.ones(3)), ValueError, "axis 1 must be 1 or 4"),
    (M, lambda x: pad(x, {0: 1}, value=np.ones((2, 4))), ValueError, "axis 0 must be 1"),
    (M, lambda x: pad(x, 3, Dirichlet(0)), ValueError, "at most 2"),
    (M, lambda x: pad(x, 3, Neumann(0)), ValueError, "at most 2"),
    (M, lambda x: pad(x, {0: 3}, Pole(1)), ValueError, "at most 2"),
    (M, lambda x: pad(x, {0: 2}, Pole(1, on_grid=True)), ValueError, "at most 1"),
    (M, lambda x: pad(x, 1, [Pole(1), "reflect"]), ValueError, "'circular' or unpadded"),
    (M, lambda x: pad(x, {0: 1}, Pole(0)), ValueError, "which is its longitude_axis"),
    (M, lambda x: pad(x, 1, Dirichlet), TypeError, r"as in Dirichlet\("),
    (M, lambda x: unpad(anypad.pad_to(x, (4, 4)), 1), TypeError, "Unpack it first"),
    (M[:, :3], lambda x: pad(x, {0: 1}, Pole(1)), ValueError, "even number"),
    (M, lambda x: pad_adjoint(x, {1: 1}, "median"), ValueError, "not linear"),
    (M, lambda x: pad_adjoint(x, 2), ValueError, "has only 2"),
    (M > 2, lambda x: pad_adjoint(x, 0), TypeError, "Convert"),
    (M, lambda x: unpad(x, (-1, 0)), ValueError, "0 or more"),
    (M, lambda x: anypad.pad_with_circular(x, (1, 1)), ValueError, "pair per axis"),
    ([7.0], lambda x: anypad.pad_with_reflection(x, [(1, 0)]), ValueError, "axis 0 has length 1"),
    ([7.0], lambda x: pad(x, 1, "antireflect"), ValueError, "length 2 or more"),
    ([7.0], lambda x: pad(x, 1, "extrapolate"), ValueError, "length 2 or more"),
    (np.zeros((0, 2)), lambda x: pad(x, 1, "reflect"), ValueError, "axis 0 has length 0"),
    (np.zeros(0), lambda x: pad(x, (0, 1), "wrap"), ValueError, "Use 'constant'"),
    (BYTES, lambda x: pad(x, 1, 300), ValueError, "0 to 255"),
    (BYTES, lambda x: pad(x, 0, -1), ValueError, "0 to 255"),
    (BYTES, lambda x: pad(x, 1, value=np.array([256])), ValueError, "0 to 255"),
    (BYTES, lambda x: pad(x, 1, anypad.LinearRamp(0.5)), ValueError, "whole numbers"),
    (BYTES, lambda x: pad(x, 1, "antisymmetric"), TypeError, "Convert the array to a float"),
    ([3, 5], lambda x: pad(x, 1, 2.75), ValueError, "whole numbers"),
    ([3, 5], lambda x: pad(x, 1, np.nan), ValueError, "whole numbers"),
    ([3, 5], lambda x: pad(x, 1, value=np.array([np.nan])), ValueError, "whole numbers"),
    ([3, 5], lambda x: pad(x, 1, 2**63), ValueError, "whole numbers"),
    ([True], lambda x: pad(x, 1, 2), ValueError, "0 to 1"),
    ([True], lambda x: pad(x, 1, "maximum"), TypeError, "Convert"),
    (M.astype("float32"), lambda x: pad(x, 1, 1e39), ValueError, "does not fit in float32"),
    (M, lambda x: pad(x, 1, 10**400), ValueError, "does not fit in float64"),
]


@pytest.mark.parametrize(("x", "call", "error", "message"), CASES)
def test_error(asarray, x, call, error, message):
    with pytest.raises(error, match=message):
        call(asarray(x))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Pole(1, sign=2), ValueError),
        (lambda: Statistic("mode"), ValueError),
        (lambda: Statistic("mean", 0), ValueError),
        (lambda: Neumann(1, spacing=0), ValueError),
        (lambda: Neumann(1, spacing="1"), TypeError),
        (lambda: pad("text", 1), TypeError),
        (lambda: anypad.set_num_threads(0), ValueError),
        (lambda: setattr(Dirichlet(0), "value", 1), dataclasses.FrozenInstanceError),
        (lambda: setattr(Sides(0, 1), "after", 1), dataclasses.FrozenInstanceError),
    ],
)
def test_bad_construction(make, error):
    with pytest.raises(error):
        make()


def test_a_remembered_call_does_not_excuse_an_equal_but_wrong_argument(mutable):
    x = mutable([1.0])
    for right, wrong in [(1, 1.0), (1, True), ((1, 1), (1, 1.0)), ({0: 1}, {0.0: 1})]:
        pad(x, right)
        with pytest.raises(TypeError):
            pad(x, wrong)


@pytest.mark.parametrize("mode", ["constant", "reflect", "antireflect", "mean"])
def test_an_output_too_large_to_allocate_fails_at_once(mutable, engine, mode):
    with pytest.raises(MemoryError):
        pad(mutable([1.0, 2.0]), 10**15, mode)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pad(x[0].requires_grad_(), 10**12, "median"),
        lambda x: pad(x[0], 10**12, value=torch.ones((), requires_grad=True)),
        lambda x: torch.vmap(lambda row: pad(row, 10**12, "extrapolate"))(x),
        lambda x: torch.vmap(lambda row: pad_adjoint(row, -(10**12), "wrap"))(x),
    ],
)
def test_pytorchs_own_operations_raise_memory_error_too(call):
    with pytest.raises(MemoryError):
        call(torch.ones(2, 3))
