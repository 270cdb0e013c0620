"""pad_to, pad_batch and the rules of convolution padding."""

import numpy as np
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import distinct
from libraries import assert_same, to_numpy

from anypad import conv_output_size, conv_padding, pad_batch, pad_to, unpad


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"size": (4, 5)}, {-2: (0, 1), -1: (0, 0)}),
        ({"multiple_of": 4, "axes": (1, 0)}, {1: (0, 3), 0: (0, 1)}),
        ({"size": 9, "multiple_of": 4, "axes": -1, "side": "both"}, {-1: (3, 4)}),
        ({"size": [3, 7], "side": "before"}, {-2: (0, 0), -1: (2, 0)}),
    ],
)
def test_pad_to(asarray, options, widths):
    x = distinct((3, 5))
    padded, found = pad_to(asarray(x), mode="reflect", **options)
    assert found == widths
    pairs = [widths.get(axis, widths.get(axis - 2, (0, 0))) for axis in range(2)]
    assert_same(padded, np.pad(x, pairs, "reflect"))
    assert_same(unpad(padded, found), x)


def test_lists():
    assert pad_to([3.0, 5.0, 9.0], multiple_of=4)[0].tolist() == [3, 5, 9, 0]
    assert pad_batch([[4], [6, 7, 8]], 4, side="before")[0].tolist() == [[0, 0, 0, 4], [0, 6, 7, 8]]
    assert_same(pad_batch([[], [1]])[0], np.array([[0], [1]]))


@examples(0.4)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3),
    st.sampled_from([None, 0]),
    st.sampled_from(["after", "before", "both"]),
    st.sampled_from([0, 7.5, "circular", "mean"]),
)
def test_a_batch_is_its_items_padded_to_one_size(asarray, shapes, axes, side, mode):
    items = [distinct((n, m if axes is None else 3), n) for n, m in shapes]
    size = np.max([x.shape for x in items], 0) if axes is None else max(map(len, items))
    options = {"multiple_of": (2, 1) if axes is None else 2, "side": side, "axes": axes}
    batch, mask = pad_batch(map(asarray, items), mode=mode, **options)
    assert type(batch) is type(mask) is type(asarray(items[0]))
    expected = np.stack([pad_to(x, size, mode=mode, **options)[0] for x in items])
    np.testing.assert_allclose(to_numpy(batch), expected, strict=True)
    is_data = np.stack([pad_to(x < 99, size, **options)[0] for x in items])
    assert_same(mask, is_data if axes is None else is_data[..., :1])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
def test_a_large_batch_with_strided_and_empty_items(mutable, dtype):
    items = [distinct((n, 33), n, dtype) for n in (3000, 1, 1777)]
    for extra in (items[0][:5], items[0][:0], items[0][::2]):
        given = [
            *map(mutable, items),
            mutable(items[0])[:: 2 if len(extra) > 5 else 1][: len(extra)],
        ]
        expected = [pad_to(x, 3000, axes=0, side="both", value=3)[0] for x in [*items, extra]]
        assert_same(pad_batch(given, axes=0, side="both", value=3)[0], np.stack(expected))


@pytest.mark.parametrize("mode", ["constant", "reflect", "median"])
def test_gradients(mode):
    items = [torch.tensor(distinct((n, 2), n), requires_grad=True) for n in (2, 5, 3)]
    options = {"mode": mode, "side": "both", "axes": 0}
    assert torch.autograd.gradcheck(lambda *items: pad_batch(items, **options)[0], items)
    assert torch.autograd.gradgradcheck(lambda *items: pad_batch(items, **options)[0], items)
    assert torch.autograd.gradcheck(lambda x: pad_to(x, 7, **options)[0], items[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pad_to(x), ValueError, "needs size"),
        (lambda x: pad_to(x, 8), ValueError, "axes="),
        (lambda x: pad_to(x, (8, 2)), ValueError, "length 3, which is more than size 2"),
        (lambda x: pad_to(x, (8, 8, 8)), ValueError, "3 entries"),
        (lambda x: pad_to(x, multiple_of=(0, 1)), ValueError, "at least 1"),
        (lambda x: pad_to(x, (4, 4), side="left"), ValueError, "'after', 'before' or 'both'"),
        (lambda x: pad_batch([]), ValueError, "empty"),
        (lambda x: pad_batch([x, x[0, :]]), ValueError, "item 1 has 1 axes"),
        (lambda x: pad_batch([x, x > 0]), TypeError, "item 1 has dtype"),
        (lambda x: pad_batch([x, x[:, :2]], axes=0), ValueError, "Add it to axes"),
        (lambda x: pad_batch([x, x], (2**40, 2**40)), ValueError, "64 bits"),
    ],
)
def test_errors(asarray, call, error, message):
    with pytest.raises(error, match=message):
        call(asarray(np.ones((2, 3))))


@pytest.mark.parametrize(
    ("arguments", "options", "pair", "size"),
    [
        ((6, 3, "same"), {"stride": 2}, (0, 1), 3),
        ((6, 3, "same_lower"), {"stride": 2}, (1, 0), 3),
        ((8, 1, "same"), {"stride": 3}, (0, 0), 3),
        ((6, 3, "centered"), {"stride": 2}, (1, 1), 3),
        ((6, 4, "centered"), {}, (1, 2), 6),
        ((4, 2, "causal"), {"dilation": 2}, (2, 0), 4),
        ((4, 3, "full"), {}, (2, 2), 6),
        ((28, 5, "valid"), {}, (0, 0), 24),
        (((5, 6), 3, (1, 2)), {}, ((1, 1), (2, 2)), (5, 8)),
        (((5, 6), 3, [(0, 1), 2]), {"stride": (1, 2)}, ((0, 1), (2, 2)), (4, 4)),
    ],
)
def test_rules(arguments, options, pair, size):
    assert conv_padding(*arguments, **options) == pair
    assert conv_output_size(*arguments, **options) == size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 5, "valid"), "would be empty"),
        ((4, 3, "half"), "The rules are"),
        ((4, 3, -1), "negative"),
        ((4, 0, 1), "at least 1"),
        (((4, 4), (3, 3, 3), 1), "2 entries"),
    ],
)
def test_bad_rules(arguments, message):
    with pytest.raises(ValueError, match=message):
        conv_output_size(*arguments)
