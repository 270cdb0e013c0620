"""Pools against PyTorch's, and against a loop over their windows."""

import itertools

import numpy as np
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from layers import geometries, layer_of, noise
from torch.testing import assert_close

import anypad
from anypad import nn


def test_padding_never_wins_a_maximum():
    assert nn.MaxPool1d(2, 2, "same")(torch.tensor([[-4.0, -2.0, -7.0]])).tolist() == [[-2, -7]]
    mixed = nn.MaxPool2d(2, 1, "causal", padding_mode=(None, "antisymmetric"))
    assert mixed(torch.tensor([[[-4.0, -2.0]]])).tolist() == [[[4, -2]]]
    ties = nn.MaxPool2d(2, 1, "causal", dilation=2, return_indices=True)
    assert ties(torch.zeros(1, 1, 3, dtype=torch.uint8))[1].tolist() == [[[0, 1, 0]]]


@given(geometries(st.integers(0, 2)), st.booleans(), st.booleans(), st.booleans())
def test_pytorchs_arguments_give_pytorchs_results(geometry, is_max, ceil_mode, flag):
    sizes, options = geometry
    halves = [k // 2 for k in options["kernel_size"]]
    options |= {"ceil_mode": ceil_mode, "padding": list(map(min, options["padding"], halves))}
    if not is_max:
        del options["dilation"]
    options["return_indices" if is_max else "count_include_pad"] = flag
    kind, x = "MaxPool" if is_max else "AvgPool", noise(2, 3, *sizes)
    assert_close(*[layer_of(kind, len(sizes), library=n, **options)(x) for n in (nn, torch.nn)])


def windows_of(x, options, modes, ceil_mode):
    """The output's shape, and each window's cells: NaN where they are absent."""
    kernels, strides = options["kernel_size"], options["stride"]
    dilations = options.get("dilation", [1] * x.ndim)
    pairs = anypad.conv_padding(
        x.shape, kernels, options["padding"], stride=strides, dilation=dilations
    )
    padded = anypad.pad(x, pairs, [anypad.Constant(np.nan) if m is None else m for m in modes])
    slices = []
    for n, k, s, d, pair in zip(x.shape, kernels, strides, dilations, pairs, strict=True):
        room = n + sum(pair) - d * (k - 1) - 1
        count = room // s + 1
        count += ceil_mode and room % s > 0 and count * s < n + pair[0]
        slices.append([slice(i * s, i * s + d * (k - 1) + 1, d) for i in range(count)])
    return tuple(map(len, slices)), [padded[index] for index in itertools.product(*slices)]


@examples(1.5)
@given(geometries(), st.booleans(), st.sampled_from(["max", "mean", "mean of real"]), st.data())
def test_pools_reduce_their_windows(geometry, ceil_mode, kind, data):
    sizes, options = geometry
    modes = [data.draw(st.sampled_from([None, "circular", "reflect"])) for _ in sizes]
    x, common = noise(1, *sizes), {"ceil_mode": ceil_mode, "padding_mode": modes}
    if kind == "max":
        y, indices = layer_of("MaxPool", len(sizes), return_indices=True, **options, **common)(x)
        assert_close(x.flatten()[indices][y.isfinite()], y[y.isfinite()])
    else:
        del options["dilation"]
        counts_all = kind == "mean" or None not in modes
        y = layer_of("AvgPool", len(sizes), count_include_pad=counts_all, **options, **common)(x)

    def reduce(cells):
        real = cells[~np.isnan(cells)]
        if kind == "max":
            return real.max(initial=-np.inf)
        return real.sum() / (cells.size if counts_all else max(1, real.size))

    shape, windows = windows_of(x.detach().numpy()[0], options, modes, ceil_mode)
    assert_close(y[0], torch.tensor([reduce(cells) for cells in windows]).view(shape))


def test_ceil_mode_never_gives_fewer_outputs():
    pool = nn.MaxPool1d(3, 1, [(0, 3)], ceil_mode=True, padding_mode="circular")
    assert pool(torch.arange(1.0, 6)[None]).tolist() == [[3, 4, 5, 5, 5, 3]]


@pytest.mark.parametrize(("rank", "size"), [(1, 1), (2, 1), (3, 1), (2, 2)])
@pytest.mark.parametrize("padding", ["same", 1])
def test_a_window_of_padding_alone_sends_no_gradient(rank, size, padding):
    x = noise(1, 3, *[size] * rank)
    y = layer_of("MaxPool", rank, 2, 1, padding, dilation=size + 1)(x)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.isinf().any() and gradient.sum() == y.isfinite().sum()


def test_errors():
    with pytest.raises(ValueError, match="count as data"):
        nn.AvgPool1d(3, padding=1, count_include_pad=False, padding_mode="reflect")
    for mode in ("zeros", "mean", anypad.Pole(-1, sign=-1)):
        with pytest.raises(ValueError, match="no index"):
            nn.MaxPool2d(3, padding=1, return_indices=True, padding_mode=(mode, "circular"))
    with pytest.raises(ValueError, match="unknown mode 'partial'"):
        nn.MaxPool1d(3, padding_mode="partial")
