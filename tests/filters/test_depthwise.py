"""Depthwise layers run as `correlate` where that is quicker, and behave as they do elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from libraries import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from anypad import Dirichlet, HEALPix, conv_padding, nn, pad
from anypad._backends.native_filters import NativeFilter
from anypad._backends.torch import compiled


@pytest.fixture
def filter_runs(monkeypatch):
    runs, run = [], NativeFilter.run
    monkeypatch.setattr(NativeFilter, "run", lambda *given: runs.append(run(*given)))
    return runs


def depthwise(shape, mode, **options):
    options = {"kernel_size": 3, "padding": "same", "groups": shape[1], **options}
    return getattr(nn, f"Conv{len(shape) - 2}d")(shape[1], shape[1], padding_mode=mode, **options)


def results(function, layer, x):
    y = function(x)
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return y, *torch.autograd.grad(y.square().sum(), leaves)


@pytest.mark.parametrize(
    ("shape", "mode", "options", "is_filter"),
    [
        ((2, 3, 4, 5, 6), "circular", {}, True),
        ((2, 1, 4, 5, 6), [Dirichlet(1.0), "reflect", "zeros"], {"bias": False}, True),
        ((2, 3, 40), "replicate", {"kernel_size": 4, "padding": "causal", "dilation": 50}, True),
        ((2, 3, 5, 40), "reflect", {"kernel_size": (2, 5), "dilation": 2}, True),
        ((12, 2, 4, 4), HEALPix(-4), {"dtype": torch.float64}, True),
        ((2, 3, 40, 8), "reflect", {}, False),
        ((2, 3, 5, 40), "reflect", {"stride": 2}, False),
        ((2, 4, 5, 40), "reflect", {"groups": 2}, False),
        ((2, 3, 5, 40), "zeros", {}, False),
    ],
)
def test_a_layer_equals_a_pad_and_a_convolution(filter_runs, shape, mode, options, is_filter):
    layer, rank = depthwise(shape, mode, **options), len(shape) - 2
    x = torch.rand(shape, dtype=layer.weight.dtype, requires_grad=True)
    steps = {"stride": layer.stride, "dilation": layer.dilation}
    widths = conv_padding(shape[2:], layer.kernel_size, layer.padding, **steps)

    def by_hand(x):
        padded, convolve = pad(x, widths, mode, axes=range(-rank, 0)), getattr(F, f"conv{rank}d")
        return convolve(padded, layer.weight, layer.bias, groups=layer.groups, **steps)

    for pair in zip(results(layer, layer, x), results(by_hand, layer, x), strict=True):
        assert_close(*pair, 1e-5)
    assert len(filter_runs) == 3 * is_filter


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_input_may_change_and_a_counter_sees_a_convolution(is_frozen):
    layer, x = depthwise((1, 2, 3, 4, 5), "wrap"), torch.rand(1, 2, 3, 4, 5, requires_grad=True)
    layer.requires_grad_(not is_frozen)

    def residual(x):
        h = 2 * x
        h += layer(h)
        return h

    def counted(x):  # The counter is active in only the first of the checkpoint's two runs.
        with FlopCounterMode(display=False) as counter:
            y = checkpoint(residual, x, use_reentrant=False)
        assert counter.get_total_flops() == 2 * 27 * x.numel()
        return y

    expected = results(lambda x: 2 * x + layer(2 * x), layer, x)
    for function in residual, counted:
        for pair in zip(results(function, layer, x), expected, strict=True):
            assert_close(*pair, 1e-5)


def test_a_function_mode_sees_a_convolution():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.conv1d else result

    layer, x = depthwise((1, 2, 40), "wrap"), torch.rand(1, 2, 40, requires_grad=True)
    with Doubling():
        doubled = layer(x)
    assert_close(doubled, 2 * layer(x), 1e-6)
    with torch.device("cpu"):  # That is a mode too, and a checkpoint's second run must match.
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, torch.autograd.grad(layer(x).sum(), x)[0], 1e-6)


def test_weights_with_the_channels_last_decide_the_layout():
    layer = depthwise((1, 4, 3, 40), "wrap").to(memory_format=torch.channels_last)
    assert layer(torch.rand(1, 4, 3, 40)).stride(1) == 1


def test_autocast_keeps_its_dtype():
    with torch.autocast("cpu"):
        assert depthwise((1, 2, 40), "wrap")(torch.rand(1, 2, 40)).dtype == torch.bfloat16


@pytest.mark.slow
def test_a_compiled_layer_of_three_dimensions_is_a_filter_too(filter_runs, monkeypatch):
    monkeypatch.setattr(compiled, "MIN_PRODUCTS", 0)
    layer, x = depthwise((1, 2, 3, 4, 5), "wrap"), torch.rand(1, 2, 3, 4, 5, requires_grad=True)
    found = results(torch.compile(layer, backend="aot_eager", fullgraph=True), layer, x)
    assert len(filter_runs) == 3
    for pair in zip(found, results(layer, layer, x), strict=True):
        assert_close(*pair, 1e-5)
