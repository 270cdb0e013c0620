"""Convolutions and their transposes: known values, PyTorch, XLA and laws."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from effort import examples
from hypothesis import assume, given
from hypothesis import strategies as st
from layers import RULES, geometries, layer_of, noise
from torch.testing import assert_close

import anypad
from anypad import Dirichlet, Pole, Sides, nn

LINEAR = ["zeros", "circular", "reflect", "symmetric", "extrapolate", Sides("edge", "mean")]


def with_kernel(layer, *kernel):
    layer.weight.data = torch.tensor([[kernel]], dtype=torch.float32)
    return lambda *x: layer(torch.tensor([x], dtype=torch.float32))[0].tolist()


def test_known_values():
    def conv(kind=nn.Conv1d, **options):
        return kind(1, 1, 3, bias=False, **options)

    assert with_kernel(conv(stride=2, padding="same"), 1, 1, 1)(1, 2, 3, 4, 5, 6) == [6, 12, 11]
    dilated = conv(dilation=4, padding="same", padding_mode="circular")
    assert with_kernel(dilated, 1, 10, 100)(3, 5, 9) == [539, 953, 395]
    assert with_kernel(conv(padding="same", padding_mode="partial"), 1, 1, 1)(3, 5, 9) == [
        12,
        17,
        21,
    ]
    transposed = conv(nn.ConvTranspose1d, stride=2, padding="centered", padding_mode="circular")
    assert with_kernel(transposed, 1, 2, 3)(1, 10) == [2, 13, 20, 31]


@given(geometries(st.integers(0, 2)), st.sampled_from(["zeros", "reflect", "circular"]), st.data())
def test_pytorchs_arguments_give_pytorchs_results(geometry, mode, data):
    sizes, options = geometry
    kind = "Conv" if mode != "zeros" else data.draw(st.sampled_from(["Conv", "ConvTranspose"]))
    options |= {"groups": data.draw(st.sampled_from([1, 2])), "padding_mode": mode}
    if kind == "ConvTranspose":
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in options["stride"]]
    ours, theirs = (layer_of(kind, len(sizes), 2, 4, library=n, **options) for n in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    x = noise(*data.draw(st.sampled_from([(2,), (3, 2)])), *sizes)
    results = [layer(x) for layer in (ours, theirs)]
    assert_close(*results)
    upstream = noise(*results[0].shape)
    gradients = [
        torch.autograd.grad(y, [x, *layer.parameters()], upstream)
        for y, layer in zip(results, (ours, theirs), strict=True)
    ]
    assert_close(*gradients)


@examples(0.3)
@given(geometries(), st.sampled_from(["same", "same_lower"]))
def test_same_is_xlas(geometry, rule):
    sizes, options = geometry
    layer = layer_of("Conv", len(sizes), 2, 3, bias=False, **options | {"padding": rule})
    x = noise(1, 2, *sizes)
    operands = x.detach().numpy(), layer.weight.detach().numpy()
    expected = jax.lax.conv_general_dilated(
        *operands, options["stride"], rule.upper(), rhs_dilation=options["dilation"]
    )
    np.testing.assert_allclose(layer(x).detach(), expected, atol=1e-5)


def by_definition(layer, x, modes):
    pairs = anypad.conv_padding(
        x.shape[2:], layer.kernel_size, layer.padding, stride=layer.stride, dilation=layer.dilation
    )
    convolve = getattr(F, f"conv{len(pairs)}d")

    def valid(x, weight, modes):
        padded = anypad.pad(x, pairs, modes, axes=range(2, x.ndim))
        return convolve(padded, weight, None, layer.stride, 0, layer.dilation)

    y = valid(x, layer.weight, ["zeros" if mode == "partial" else mode for mode in modes])
    real = ["zeros" if mode == "partial" else "edge" for mode in modes]
    share = valid(x * 0 + 1, torch.ones_like(layer.weight), real).detach() / layer.weight[0].numel()
    return y / share.where(share > 0, torch.inf) + layer.bias.view(-1, *[1] * len(pairs))


@given(geometries(), st.data())
def test_a_convolution_pads_then_convolves(geometry, data):
    sizes, options = geometry
    choices = data.draw(st.sampled_from([[*LINEAR, "partial"], [*LINEAR, "maximum", Sides(2, 0)]]))
    modes = [data.draw(st.sampled_from(choices)) for _ in sizes]
    layer, x = (
        layer_of("Conv", len(sizes), 2, 3, padding_mode=modes, **options),
        noise(2, 2, *sizes),
    )
    x = x.tanh() if data.draw(st.booleans()) else x  # The layer then pads again to go backward.
    results = layer(x), by_definition(layer, x, modes)
    assert_close(*results)
    upstream = noise(*results[0].shape)
    assert_close(*[torch.autograd.grad(y, [x, *layer.parameters()], upstream) for y in results])


@given(geometries(), st.data())
def test_the_transpose_is_the_gradient(geometry, data):
    sizes, options = geometry
    assume("causal" not in options["padding"])
    options["padding_mode"] = [data.draw(st.sampled_from(LINEAR)) for _ in sizes]
    forward = layer_of("Conv", len(sizes), 2, 4, groups=2, **options)
    backward = layer_of("ConvTranspose", len(sizes), 4, 2, groups=2, **options)
    backward.weight = forward.weight
    x = noise(2, 2, *sizes)
    y = forward(x)
    upstream = noise(*y.shape)
    expected = torch.autograd.grad(y, x, upstream)[0] + backward.bias.view(2, *[1] * len(sizes))
    assert_close(backward(upstream, output_size=x.shape), expected)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(4, 2, 1), (3, 1, 2), (2, 3, 1), (5, 3, 2)]
)
def test_a_causal_transposed_convolution_reads_no_later_input(kernel, stride, dilation):
    options = {"stride": stride, "dilation": dilation}
    layer, x = layer_of("ConvTranspose", 1, 1, 1, kernel, padding="causal", **options), noise(1, 6)
    whole = F.conv_transpose1d(F.pad(x, (0, 1)), layer.weight, layer.bias, **options)
    for count in range(1, 7):
        assert_close(layer(x[:, :count]), whole[:, : count * stride])
    length = max(5 * stride + 1, 6 * stride - 1)
    assert_close(layer(x, output_size=[length]), whole[:, :length])


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_mode_that_would_fold_the_future_back_is_refused(mode):
    with pytest.raises(ValueError, match="onto earlier outputs"):
        nn.ConvTranspose1d(1, 1, 4, 2, "causal", padding_mode=mode)


@given(geometries(st.sampled_from(RULES[1:5])), st.sampled_from(["Conv", "ConvTranspose"]))
def test_a_circular_convolution_commutes_with_a_roll(geometry, kind):
    sizes, options = geometry
    assume(len(sizes) < 3)
    layer = layer_of(kind, len(sizes), 1, 2, padding_mode="circular", **options)
    axes, strides, ones = tuple(range(-len(sizes), 0)), options["stride"], [1] * len(sizes)
    x = noise(1, *[size * stride for size, stride in zip(sizes, strides, strict=True)])
    before, after = (strides, ones) if kind == "Conv" else (ones, strides)
    assert_close(layer(x.roll(before, axes)), layer(x).roll(after, axes))


@pytest.mark.parametrize("mode", [[Pole(-1), "circular"], ("partial", Dirichlet(1))])
def test_higher_derivatives(mode):
    layer = layer_of("Conv", 2, 1, 2, 2, padding="same", padding_mode=mode)

    def convolve(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x.tanh())

    operands = noise(1, 3, 4), noise(2, 1, 2, 2)
    assert torch.autograd.gradcheck(convolve, operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolve, operands)


@pytest.mark.parametrize("mode", ["zeros", "circular", ("reflect", Dirichlet(1))])
@pytest.mark.parametrize("padding", [1, "causal"])
@pytest.mark.parametrize(
    "activation", [torch.relu, torch.tanh, torch.sigmoid, F.leaky_relu_, F.elu_]
)
def test_an_input_that_is_kept_anyway_is_saved_in_place_of_its_copy(mode, padding, activation):
    layer, saved = nn.Conv2d(2, 2, 3, 1, padding, padding_mode=mode), []
    x = activation(noise(1, 2, 5, 5).float())
    assert x.grad_fn._saved_result.data_ptr() == x.data_ptr()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    assert {t.data_ptr() for t in saved} == {x.data_ptr(), layer.weight.data_ptr()}


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(1, 1, 3, 2, "same"),
        nn.Conv2d(1, 1, 3, 2, [(0, 1), (1, 2)], padding_mode="partial"),
        nn.ConvTranspose2d(1, 1, 3, 2, "centered"),
        nn.MaxPool2d(3, 2, "same"),
        nn.AvgPool2d(3, 1, "same"),
    ],
)
def test_zeros_that_pytorch_can_add_make_no_copy(layer, monkeypatch):
    monkeypatch.delattr(anypad._api.calls, "_entries")
    assert layer(torch.ones(1, 1, 7, 5)).ndim == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv2d(1, 1, 3, padding="half"), "The rules are"),
        (lambda: nn.Conv1d(1, 1, 3, padding=(1, 2)), r"\[\(before, after\)\]"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode=["wrap"]), "each of the 2 spatial axes"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode=[1, 2]), "colour"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode=[Pole(3), "wrap"]), "count from the end"),
        (lambda: nn.Conv1d(1, 1, 5)(torch.ones(1, 4)), "would be empty"),
        (lambda: nn.Conv2d(1, 1, 1)(torch.ones(1, 4)), "3 axes, or 4"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, 2, "same", 1), "no output_padding"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, 2, 1, 2), "below the stride"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, padding_mode="median"), "no transpose"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, padding_mode=Dirichlet(1)), "no transpose"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, padding_mode="partial"), "no transpose"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, 2, "same")(torch.ones(1, 4), [9]), "that works is 8"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, 1, 2)(torch.ones(1, 1)), "would be empty"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
