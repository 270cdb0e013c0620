"""run_tiled gives what the model gives on the whole input, or refuses."""

import re

import dask.array
import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zarr
from hypothesis import assume, given
from hypothesis import strategies as st
from networks import Net, UNet, noise, seam
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import anypad
from anypad import HEALPix, Pole, Sides, Statistic
from anypad import nn as ours
from anypad.nn import convert, run_tiled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, shape, tile_size):
    """Returns the shapes that the model was really run on."""
    model, x, seen = model.double().eval(), noise(*shape), []
    with torch.no_grad():
        expected = model(x.clone())
    with model.register_forward_pre_hook(
        lambda _, args: None if args[0].is_meta else seen.append(args[0].shape)
    ):
        found = run_tiled(model, x, tile_size)
    assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert not any(y.requires_grad for y in tree_leaves(found))
    assert torch.equal(x, noise(*shape))
    return seen


def check_cut(model, shape, tile_size):
    seen = check(model, shape, tile_size)
    assert len(seen) > 1 and min(each.numel() for each in seen) < np.prod(shape)
    return seen


def conv(*arguments, **options):
    return nn.Conv2d(2, 2, *arguments, **options)


UPS = ["transposed", "nearest", "linear", "to size", "nearest to size", "corners"]


@pytest.mark.parametrize("up", UPS)
@pytest.mark.parametrize(
    ("shape", "tile_size"),
    [((2, 2, 203), 30), ((1, 2, 85, 102), (32, 41)), ((1, 2, 9, 71, 12), (9, 20, 12))],
    ids=["1-D", "2-D", "3-D"],
)
def test_u_nets(up, shape, tile_size):
    check_cut(UNet(len(shape) - 2, up), shape, tile_size)


def test_a_volume_cut_along_every_axis():
    layers = nn.Conv3d(2, 2, 3, 2, 1), nn.InstanceNorm3d(2), nn.ConvTranspose3d(2, 1, 4, 2, 1)
    assert len(check_cut(nn.Sequential(*layers), (1, 2, 21, 20, 23), 12)) == 2 * 8


def channels_last(x, first, norm, mix):
    y = mix(norm(first(x).permute(0, 2, 3, 1)))
    y += 1
    return x + y.permute(0, 3, 1, 2)


def as_tokens(x, first, mix):
    tokens = mix(first(x).flatten(2).transpose(1, 2)).softmax(-1)
    return first(tokens.transpose(1, 2).reshape(x.shape))


def in_windows(x, first, attention):
    (_, _, h, w), y = x.shape, first(x)
    y = y.view(2, h // 4, 4, w // 4, 4).permute(1, 3, 2, 4, 0).reshape(-1, 16, 2)
    y = attention(y, y, y)[0].reshape(h // 4, w // 4, 4, 4, 2).permute(4, 0, 2, 1, 3)
    return first(y.reshape(x.shape))


def same_as_in_tensorflow(x, layer):
    rows, columns = anypad.conv_padding(tuple(x.shape[2:]), 3, "same", stride=2)
    return layer(F.pad(x, (*columns, *rows)))


def written_in_place(x, layer):
    y = torch.zeros_like(x)
    y[:, :1] = layer(x)[:, 1:]
    y[:, 1:] += layer(y)[:, :1]
    return y


def cropped_skip(x, a, b):
    y = b(F.interpolate(a(F.avg_pool2d(x, 2)), scale_factor=2))
    return y + x[..., 3 : 3 + y.shape[-2], 3 : 3 + y.shape[-1]]


def to_a_multiple(x, down, up):
    h, w = x.shape[2:]
    return up(down(F.pad(x, (0, -w % 8, 0, -h % 8), "reflect")))[..., :h, :w]


def through_data(x, layer):
    y, z = layer(x), layer(x)
    y.data += layer(layer(y))
    z.detach().add_(layer(layer(layer(y))))
    y.data = layer(layer(z))
    return y


def into_a_new_buffer(x, layer):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[:] = layer(x)
    return x + y


def interleaved(x, layer):
    y, z = layer(x), x.new_zeros(1, 2, *[2 * n for n in x.shape[2:]])
    y[..., ::2] = 0
    y[..., 1::4] *= 2
    z[..., ::2, ::2], z[..., 1::2, 1::2] = y, -y
    return layer(z)


def resize(**options):
    return Net(lambda x, layer: layer(F.interpolate(layer(x), **options)), conv(3, padding=1))


LOCAL = {
    "pixel shuffle": lambda: nn.Sequential(nn.Conv2d(2, 18, 3, 1, 1), nn.PixelShuffle(3), conv(3)),
    "pixel unshuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(8, 1, 3, padding=1)),
    "every other cell": lambda: Net(lambda x, a: a(x[..., ::2, 1::2] * x[..., 1::2, ::2]), conv(3)),
    "valid": lambda: Net(cropped_skip, conv(3), conv(3)),
    "reflect": lambda: nn.Sequential(nn.ReflectionPad2d((9, 0, 0, 9)), conv(10), conv(3, 2)),
    "a shift out and back": lambda: Net(lambda x: F.pad(F.pad(x, (-3, 0, 5, -5)), (3, 0, -5, 5))),
    "ceil_mode": lambda: nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.LPPool2d(2, 3, 2)),
    "uncounted": lambda: nn.AvgPool2d(5, 3, 2, count_include_pad=False),
    "sparse transposed": lambda: nn.ConvTranspose2d(2, 2, (2, 3), (3, 2), 1, 1, dilation=(1, 3)),
    "channels last": lambda: Net(channels_last, conv(5, 1, 2), nn.LayerNorm(2), nn.Linear(2, 2)),
    "tokens": lambda: Net(as_tokens, conv(3, 1, 1), nn.Linear(2, 2)),
    "windows": lambda: Net(
        in_windows, conv(3, 1, 1), nn.MultiheadAttention(2, 1, batch_first=True)
    ),
    "tensorflow": lambda: Net(same_as_in_tensorflow, conv(3, 2)),
    "in place": lambda: Net(written_in_place, conv(3, 1, 1)),
    "changes its input": lambda: nn.Sequential(nn.LeakyReLU(inplace=True), conv(3)),
    "a mask": lambda: Net(lambda x: torch.where(F.max_pool2d(x, 5, 1, 2) > 2, x, -x)),
    "labels": lambda: Net(lambda x, a: a(x).argmax(1), conv(3)),
    "unfold": lambda: Net(lambda x: F.unfold(x, 3, padding=1).amax(1).view(1, 1, *x.shape[2:])),
    "norms of channels": lambda: nn.Sequential(
        conv(3), nn.BatchNorm2d(2), nn.LocalResponseNorm(2), nn.PReLU(2), nn.Softmax(1)
    ),
    "swapped": lambda: Net(lambda x, a: a(a(x).mT[:, [1, 0]]), conv((3, 5), (1, 2))),
    "row by row": lambda: Net(lambda x, a: a(x[0].transpose(0, 1)), nn.Conv1d(2, 2, 5, 2)),
    "several outputs": lambda: Net(lambda x, a: {"a": a(x), "b": (a(a(x)), x + 1)}, conv(3, 2)),
    "cubic": lambda: resize(scale_factor=3, mode="bicubic"),
    "cubic corners": lambda: resize(scale_factor=2, mode="bicubic", align_corners=True),
    "by one and a half": lambda: resize(scale_factor=1.5, mode="bilinear"),
    "antialiased": lambda: resize(scale_factor=0.25, mode="bilinear", antialias=True),
    "shrunk by corners": lambda: resize(scale_factor=0.5, mode="bilinear", align_corners=True),
    "nearest-exact": lambda: resize(scale_factor=(0.5, 2), mode="nearest-exact"),
    "antialiased corners": lambda: resize(
        scale_factor=2, mode="bilinear", antialias=True, align_corners=True
    ),
    "to a multiple": lambda: Net(to_a_multiple, conv(3, 2, 1), nn.ConvTranspose2d(2, 2, 4, 2, 1)),
    "interleaved": lambda: Net(interleaved, conv(3, 1, 1)),
    "in a list": lambda: Net(lambda x, a: torch.stack([a(x), x]).mean(0), conv(3, 1, 1)),
    "through data": lambda: Net(through_data, conv(3, 1, 1)),
    "a buffer on the CPU": lambda: Net(into_a_new_buffer, conv(5, 1, 2)),
    "repeated weights": lambda: Net(
        lambda x, a: a(x + a.bias.view(2, 1, 1).repeat(1, *x.shape[2:])), conv(3)
    ),
    "the best channel": lambda: Net(lambda x, a: x.gather(1, a(x).topk(1, 1)[1]), conv(3, 1, 1)),
    "area": lambda: resize(scale_factor=0.5, mode="area"),
    "our layers": lambda: nn.Sequential(
        ours.Conv2d(2, 2, 4, 2, "same", padding_mode=("partial", "extrapolate")),
        ours.Pad(2, [Statistic("mean", 6), anypad.Dirichlet(1)], axes=(2, 3)),
        ours.ConvTranspose2d(2, 2, 5, 2, "same", padding_mode="symmetric"),
    ),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_networks(name):
    check_cut(LOCAL[name](), (1, 2, 52, 68), (14, 23))


def by_hand(x):
    groups = x.view(2, 1, -1)
    return ((groups - groups.mean(2, keepdim=True)) / groups.std(2, keepdim=True)).view_as(x)


def pyramid(x, a):
    return torch.cat([x, F.interpolate(a(x.mean((2, 3), keepdim=True)), x.shape[2:])], 1)


def with_weights(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


GLOBAL = {
    "group": lambda: with_weights(nn.GroupNorm(1, 2)),
    "torch's group": lambda: Net(lambda x: torch.group_norm(x, 2)),
    "ATen's mean": lambda: Net(lambda x: x - torch.ops.aten.mean.dim(x, [2, 3], True)),
    "a dim by position": lambda: Net(
        lambda x: x - x.mean((2, 3))[..., None, None] + x.mean(1)[:, None]
    ),
    "a biased variance": lambda: Net(lambda x: x / x.var((2, 3), unbiased=False)[..., None, None]),
    "linalg": lambda: Net(lambda x: x / torch.linalg.norm(x, dim=(2, 3), keepdim=True)),
    "normalize": lambda: Net(lambda x: F.normalize(x.flatten(2), dim=-1).view_as(x)),
    "instance": lambda: with_weights(nn.InstanceNorm2d(2, affine=True)),
    "batch": lambda: with_weights(nn.BatchNorm2d(2, track_running_stats=False)),
    "layer": lambda: Net(lambda x: F.layer_norm(x, x.shape[1:])),
    "squeeze": lambda: Net(lambda x, a, b: x * b(a(x)), nn.AdaptiveAvgPool2d(1), conv(1)),
    "maximum": lambda: Net(lambda x: x / F.adaptive_max_pool2d(x, 1) - x.min()),
    "a whole window": lambda: Net(lambda x: x - F.avg_pool2d(x, x.shape[2:])),
    "response": lambda: Net(lambda x: x / torch.norm(x, p=2, dim=(2, 3), keepdim=True)),
    "sum": lambda: Net(lambda x: x + x.flatten(2).sum(-1)[..., None, None].expand_as(x)),
    "moments": lambda: Net(lambda x: x * sum(torch.var_mean(x, (-2, -1), False, True))),
    "by hand": lambda: Net(by_hand),
    "pyramid": lambda: nn.Sequential(Net(pyramid, conv(1)), nn.Conv2d(4, 2, 1)),
}


@pytest.mark.parametrize("name", GLOBAL)
def test_statistics_over_space(name):
    model = nn.Sequential(conv(3, 2, 1), GLOBAL[name](), nn.Tanh(), conv(3), GLOBAL[name]())
    check_cut(model, (2, 2, 45, 58), 20)


def test_each_statistic_takes_one_pass():
    model = UNet(1, norm=lambda channels: nn.GroupNorm(2, channels))
    assert len(check_cut(model, (1, 2, 200), 100)) == (5 + 1) * 2


def test_a_classifier_needs_no_last_pass():
    model = nn.Sequential(conv(3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 5))
    assert len(check_cut(model, (3, 2, 40, 40), 20)) == 4 + 1


def test_statistics_keep_their_digits_far_from_zero():
    x, model = 1000 + noise(1, 1, 4000, dtype=torch.float32), nn.InstanceNorm1d(1).eval()
    assert_close(run_tiled(model, x, 300), model(x.double()).float(), rtol=0, atol=2e-4)


LAYERS = st.one_of(
    st.builds(
        lambda k, s, p, d, mode: nn.Conv1d(1, 1, k, s, p, d, padding_mode=mode),
        *(st.integers(1, 5), st.integers(1, 3), st.integers(0, 3), st.integers(1, 3)),
        st.sampled_from(["zeros", "reflect", "replicate"]),
    ),
    st.builds(
        lambda k, s, p, d: nn.ConvTranspose1d(1, 1, k, s, p, s - 1, dilation=d),
        *(st.integers(1, 5), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2)),
    ),
    st.builds(ours.MaxPool1d, st.integers(2, 4), st.integers(1, 3), st.just("same")),
    st.builds(lambda s, ceil: nn.AvgPool1d(3, s, 1, ceil), st.integers(1, 3), st.booleans()),
    st.builds(nn.ZeroPad1d, st.tuples(st.integers(-3, 5), st.integers(-3, 5))),
    st.builds(
        lambda factor, corners: nn.Upsample(None, factor, "linear", corners),
        *(st.sampled_from([0.5, 1.5, 2, 3]), st.booleans()),
    ),
    st.builds(nn.Upsample, st.none(), st.sampled_from([0.5, 1.5, 2, 3])),
    st.builds(nn.GroupNorm, st.just(1), st.just(1)),
)


@given(st.lists(LAYERS, min_size=1, max_size=4), st.integers(150, 300), st.integers(1, 90))
def test_any_stack(layers, size, tile_size):
    model = nn.Sequential(*layers)
    try:
        assume(model(torch.ones(1, 1, size)).shape[-1] > 1)
    except (RuntimeError, ValueError):
        assume(False)
    check(model, (1, 1, size), tile_size)


@given(
    st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic", "area"]),
    st.sampled_from([0.25, 1 / 3, 0.5, 0.7, 1.5, 2, 4]),
    st.tuples(*[st.booleans()] * 3),
    st.tuples(st.integers(8, 60), st.integers(60, 99)),
)
def test_any_interpolation_is_exact_or_refused(mode, factor, flags, size):
    options = {"mode": mode, "scale_factor": factor, "recompute_scale_factor": flags[0]}
    if mode.startswith("bi"):
        options |= {"align_corners": flags[1], "antialias": flags[2]}
    try:
        check(resize(**options), (1, 2, *size), 20)
    except ValueError as error:
        assert "cannot be tiled" in str(error) and (mode == "area" or factor == 0.7)


def test_the_halo_is_no_wider_than_the_stride_needs():
    model = nn.Sequential(nn.Conv1d(1, 1, 7, 2, 3), nn.Conv1d(1, 1, 3, 2, 1))
    # It reads 5 cells before a stride's worth, and 2 after.
    assert [shape[-1] for shape in check(model, (1, 1, 96), 30)] == [32 + 4, 8 + 32 + 4, 8 + 32]


@pytest.mark.parametrize("up", ["transposed", "linear", "to size", "corners"])
@pytest.mark.parametrize("mode", ["circular", (None, "circular")], ids=str)
def test_a_circular_model_stays_seamless(up, mode):
    model = convert(UNet(2, up, nn.InstanceNorm2d), mode)
    assert len(check(model, (1, 2, 72, 76), (36, 40))) == (5 + 1) * 4
    assert seam(lambda x: run_tiled(model, x, 40), noise(1, 2, 12, 76), 12) < 1e-10


def test_pytorchs_own_circular_layers_and_a_roll():
    layer = conv(3, padding=1, padding_mode="circular")
    check_cut(Net(lambda x, a: a(a(x).roll((3, -5), (2, 3))), layer), (1, 2, 41, 50), 16)


def test_an_axis_that_is_not_cut_may_have_any_boundary():
    model = convert(nn.Sequential(conv(3, 1, 1), conv(3, 1, 1)), (Pole(-1), "circular"))
    check_cut(model, (1, 2, 40, 16), (10, 16))
    check_cut(Net(lambda x, a: a(x.cumsum(-1).flip(-1)), conv(3)), (1, 2, 40, 16), (10, 99))
    assert len(check(Net(lambda x: x.cumsum(-1)[..., ::8]), (1, 2, 16), 9)) == 1


def attention(x):
    tokens = x.flatten(2).mT[:, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape)


def in_mode(*modes):
    return ours.Conv2d(2, 2, 3, padding=1, padding_mode=modes)


def written_to_the_edge(x):
    y = x.clone()
    y[..., :2] = 0
    return y


def filled_by_numpy(x):
    ramp = torch.zeros(x.shape[-1])
    ramp.numpy()[:] = np.linspace(0, 1, len(ramp))
    return x + ramp


def with_hook():
    layer = conv(1)
    layer.register_forward_hook(lambda _, args, y: y.flip(-1))
    return nn.Sequential(layer)


REFUSED = {
    "attention": (lambda: Net(attention), "attention"),
    "a running sum": (lambda: Net(lambda x: x.cumsum(-1)), "whole axis"),
    "a transform": (lambda: Net(lambda x: torch.fft.fft(x).real), "whole axis"),
    "an unknown": (lambda: Net(lambda x: x.renorm(2, 0, 1)), "cannot follow"),
    "mixed": (lambda: in_mode("zeros", "circular"), r"Conv2d. wraps it, but 0 \(Conv2d\) does"),
    "one side": (lambda: in_mode("zeros", Sides("circular", "zeros")), "wraps it"),
    "a factor": (lambda: in_mode("zeros", "antiperiodic"), "antiperiodic"),
    "a pole": (lambda: in_mode(Pole(-1), "circular"), "reads across"),
    "faces": (lambda: in_mode(HEALPix(-4), HEALPix(-4)), "healpix"),
    "a mean": (lambda: in_mode("mean", "zeros"), "statistic of the whole"),
    "coordinates": (lambda: Net(lambda x: x + torch.linspace(0, 1, x.shape[-1])), "position"),
    "coordinates by a statistic": (
        lambda: Net(lambda x: x + x.mean() * torch.arange(x.shape[-1])),
        "position",
    ),
    "a padded statistic": (
        lambda: Net(lambda x, a: x + a(x.mean().expand_as(x)), conv(3, 1, 1)),
        "position",
    ),
    "through NumPy": (lambda: Net(filled_by_numpy), "position"),
    "no result": (lambda: Net(lambda x: torch._foreach_add_([x], [x.mT]) or x), "cannot follow"),
    "the size as a correction": (lambda: Net(lambda x: x.var(correction=x.shape[-1])), "size"),
    "the size": (lambda: Net(lambda x: x / x.shape[-1]), "the size"),
    "the size in a tensor": (lambda: Net(lambda x: x / torch.tensor(x.shape[-1])), "the size"),
    "the size as a fill": (lambda: Net(lambda x: x + torch.full_like(x, x.shape[-1])), "the size"),
    "the size on its device": (lambda: Net(lambda x: x / x.new_tensor(x.shape[-1])), "the size"),
    "the size by a sum": (lambda: Net(lambda x: x / torch.ones_like(x).sum()), "the size"),
    "the size in an embedding": (
        lambda: Net(lambda x, a: x * a(torch.tensor(x.shape[2:]).float()), nn.Linear(2, 1)),
        "the size",
    ),
    "the size by name": (lambda: Net(lambda x: x.add(x, alpha=x.shape[-1])), "the size"),
    "the size in a norm": (lambda: Net(lambda x: F.group_norm(x, 1, eps=1 / x.shape[-1])), "size"),
    "ragged areas": (lambda: nn.Upsample(scale_factor=1 / 3, mode="area"), "change with the size"),
    "a fixed size": (lambda: Net(lambda x: x + torch.ones(40, 40)), "fails on a tile"),
    "a fixed output": (lambda: nn.Upsample((80, 80)), "the size"),
    "bins": (lambda: nn.AdaptiveAvgPool2d(2), "change with the size"),
    "the last cells": (lambda: Net(lambda x: x[..., -20:]), "the size"),
    "the edge": (lambda: Net(written_to_the_edge), "different places"),
    "rows alone": (lambda: Net(lambda x: x - x.mean(-1, keepdim=True)), "not the other axes"),
    "noise": (lambda: Net(lambda x: x + torch.randn(())), "random"),
    "shot noise": (lambda: Net(lambda x: torch.poisson(x.abs())), "random"),
    "random slopes": (lambda: Net(lambda x: F.rrelu(x, training=True)), "random"),
    "values": (lambda: Net(lambda x: x if x.max() > 0 else -x), "values"),
    "indices": (lambda: nn.MaxPool2d(2, return_indices=True), "indices"),
    "a transpose": (lambda: Net(lambda x: x + x.mT), "different places"),
    "a hook": (with_hook, "whole axis"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_tiles_would_get_wrong_is_refused_by_name(name):
    layer, reason = REFUSED[name]
    model = nn.Sequential(conv(3, 1, 1))
    model.add_module("bad", layer())
    with pytest.raises(ValueError, match=f"cannot be tiled exactly.*{reason}") as caught:
        run_tiled(model.eval(), torch.ones(12, 2, 40, 40), 16)
    assert "bad" in str(caught.value)


def test_a_stride_must_divide_an_axis_that_wraps():
    model = convert(nn.Sequential(conv(3, 2, 1), conv(3, 1, 1)), "circular").eval()
    with pytest.raises(ValueError, match=r"1 \(Conv2d\) wraps 21 cells"):
        run_tiled(model, torch.ones(1, 2, 41, 41), 16)


@pytest.mark.parametrize("size", [(40, 56), (41, 57), (20, 70)])
@pytest.mark.parametrize("tile_size", [16, 32])
def test_a_model_that_pads_to_a_multiple_runs_on_inputs_of_few_tiles(size, tile_size):
    def to_16(x, down, up):
        h, w = x.shape[2:]
        return up(down(F.pad(x, (0, -w % 16, 0, -h % 16), "replicate")))[..., :h, :w]

    model = Net(to_16, conv(3, 2, 1), nn.ConvTranspose2d(2, 2, 4, 2, 1))
    check(model, (1, 2, *size), tile_size)


def test_a_pad_that_reads_the_size_is_refused_unless_each_halo_covers_the_axis():
    model = nn.Sequential(conv(3, 1, 1), Net(lambda x: F.pad(x, (1, 1), value=x.shape[-1])))
    assert {shape[-1] for shape in check(model, (1, 2, 40, 40), 16)} == {40}
    with pytest.raises(ValueError, match=r"1\.pad\(\) does depends on the size"):
        check(model, (1, 2, 40, 90), 16)


@pytest.mark.parametrize(
    ("arrange", "shape", "tile"),
    [
        (lambda x: x, (2, 40, 48), (2, 9, 9)),
        (lambda x: x.permute(0, 3, 1, 2), (1, 40, 48, 2), (1, 9, 9, 2)),
        (lambda x: x[:, None].expand(-1, 2, -1, -1), (24, 40, 48), (24, 9, 9)),
        (lambda x: x.permute(2, 0, 1), (40, 6, 2), (9, 6, 2)),
    ],
)
def test_the_axes_that_the_model_slides_over_are_cut(arrange, shape, tile):
    assert check_cut(nn.Sequential(Net(arrange), conv(3, 1, 1)), shape, 8)[0] == tile


def test_tokens_are_embedded():
    model = Net(lambda x, a, b: b(a(x).mT), nn.Embedding(9, 2), nn.Conv1d(2, 2, 5)).eval()
    x = torch.randint(9, (3, 90))
    assert_close(run_tiled(model, x, 16), model(x).detach())


def test_a_spectrogram():
    def forward(x, layer):
        window = torch.hann_window(16, dtype=x.dtype)
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        return torch.istft(spectrum * layer(spectrum.abs()), 16, 4, window=window)

    check_cut(Net(forward, nn.Conv1d(9, 9, 3, padding=1)), (2, 203), 40)


def test_further_arguments_are_cut_with_the_input():
    def forward(x, a, b, mask, gain, *, coarse):
        return b(a(x * mask) * gain.view(2, 1, 1) + coarse)

    model, x = Net(forward, conv(3, 2, 1), conv(3)).double().eval(), noise(1, 2, 40, 52)
    args, kwargs = (noise(40, 52) > 0, noise(2)), {"coarse": noise(1, 2, 20, 26)}
    expected = model(x, *args, **kwargs).detach()
    for tile_size in (12, 99):
        assert_close(run_tiled(model, x, tile_size, args=args, kwargs=kwargs), expected)


def with_tokens(x, first, inner, last):
    y = first(x)
    tokens = inner(y.flatten(2).mT, width=y.shape[-1])
    return last(y + tokens.mT.reshape(y.shape))


WHOLE = {
    "attention": lambda: nn.Sequential(conv(3, 2, 1), Net(attention), conv(3, 1, 1)),
    "with statistics": lambda: nn.Sequential(
        *(nn.GroupNorm(1, 2), nn.Sequential(nn.GroupNorm(1, 2), conv(3, 2, 1), Net(attention))),
        *(conv(3, 1, 1), nn.GroupNorm(1, 2), nn.Upsample(None, 2, "bilinear", True)),
    ),
    "a fixed size": lambda: nn.Sequential(conv(3, 1, 1), Net(lambda x: x + noise(36, 44))),
    "a summary": lambda: nn.Sequential(conv(3), Net(lambda x: x.flatten(1).median(1)[0])),
    "tokens and a size": lambda: Net(
        with_tokens, conv(3, 2, 1), Net(lambda x, width: x.cumsum(1) / width), conv(3, 1, 1)
    ),
    "circular": lambda: convert(
        nn.Sequential(conv(3, 2, 1), Net(attention), Net(lambda x: F.avg_pool2d(x, 3, 1, 1))),
        "circular",
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_module_runs_once_on_all_of_its_input(name):
    model, x, seen = WHOLE[name]().double().eval(), noise(1, 2, 36, 44), []
    pattern = "*.1" if isinstance(model, Net) else "1"
    inner = model.layers[1] if isinstance(model, Net) else model[1]
    expected, inner = model(x).detach(), [*inner.modules()][-2]
    function = inner.function
    inner.function = lambda x, **kw: (seen.append(x), function(x, **kw))[1]
    assert_close(run_tiled(model, x, 12, whole=pattern), expected)
    assert len([each for each in seen if not each.is_meta]) == 1
    assert "forward" not in vars(inner)


@pytest.mark.parametrize(
    ("forward", "inner"),
    [
        (lambda x, a, b: a(b(a(x), np.prod(x.shape[2:]))), Net(lambda x, count: x / count)),
        (lambda x, a, b: a(b(a(x))), Net(lambda x: x / x.abs().max().item())),
        (lambda x, a, b: a(x + b(x)), Net(lambda x: noise(*x.shape[2:]))),
        (lambda x, a, b: a(b(x)[0]), Net(lambda x: (x.flip(-1), 3))),
        (
            lambda x, a, b: a(b(x.flatten(2).mT).mT.reshape(x.shape)),
            nn.TransformerEncoderLayer(2, 2, 4, batch_first=True),
        ),
    ],
    ids=["a NumPy integer", "values", "a position embedding", "a number", "fused"],
)
def test_following_the_refusal_gives_the_result(forward, inner):
    model, x = Net(forward, conv(3, 1, 1), inner).double().eval(), noise(1, 2, 30, 36)
    with pytest.raises(ValueError, match="cannot be tiled") as caught:
        run_tiled(model, x, 12)
    advised = re.search(r"whole='([\w.]+)'", str(caught.value))
    whole = advised[1] if advised else "layers.1"
    assert_close(run_tiled(model, x, 12, whole=whole), model(x).detach())


def test_the_refusal_names_what_to_run_whole():
    model = nn.Sequential(conv(3, 1, 1), Net(attention), conv(3), Net(attention)).double().eval()
    x = noise(1, 2, 30, 30)
    with pytest.raises(ValueError, match=r"attention.*whole=\['1', '3'\]"):
        run_tiled(model, x, 12)
    assert_close(run_tiled(model, x, 12, whole=["1", "3"]), model(x).detach())
    with pytest.raises(ValueError, match="whole has 'mid', which matches no submodule"):
        run_tiled(model, x, 12, whole="mid")


def test_many_channels_are_not_cut():
    layers = nn.Conv2d(24, 24, 3, 1, 1), nn.GroupNorm(2, 24), nn.LocalResponseNorm(3)
    check_cut(nn.Sequential(*layers, nn.PixelShuffle(2)), (1, 24, 30, 30), 8)


def test_training_mode_is_refused():
    model = nn.Sequential(conv(3), nn.Dropout()).eval()
    model[1].train()
    with pytest.raises(ValueError, match=r"1 \(Dropout\) is in training mode"):
        run_tiled(model, torch.ones(1, 2, 9, 9), 99)


@pytest.fixture(params=["numpy", "big-endian", "memmap", "zarr", "hdf5", "dask"])
def store(request, tmp_path):
    def stored(name, cells):
        if request.param == "memmap":
            np.save(tmp_path / f"{name}.npy", cells)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r+")
        if request.param == "zarr":
            return zarr.create_array(tmp_path / name, data=cells, chunks=(1, 1, 16, 16))
        if request.param == "hdf5":
            return file.create_dataset(name, data=cells)
        if request.param == "dask":
            return dask.array.from_array(cells, 16)
        return cells.astype(cells.dtype.newbyteorder("=" if request.param == "numpy" else ">"))

    with h5py.File(tmp_path / "file.h5", "w") as file:
        yield stored


@pytest.mark.parametrize("tile_size", [16, 99])
def test_stored_arrays(store, tile_size):
    model = convert(conv(3, 1, 1), (None, "circular")).eval()
    cells = np.random.default_rng(0).integers(0, 9, (1, 2, 30, 37), "u2")
    x, out = store("x", cells), store("out", np.zeros(cells.shape, "f4"))
    expected = model(torch.from_numpy(cells).float()).detach()
    assert_close(run_tiled(model, x, tile_size), expected)
    assert run_tiled(model, x, tile_size, out=out) is out
    np.testing.assert_allclose(out[...], expected, atol=1e-5)
    with pytest.raises(ValueError, match="out cannot be x"):
        run_tiled(model, out, tile_size, out=out)


def test_a_bad_out_is_refused_before_anything_is_written(tmp_path):
    model, x = conv(3, 1, 1).eval(), torch.ones(1, 2, 30, 30)
    stored = zarr.create_array(tmp_path, data=x.numpy())
    for source, out, error in [
        (x, torch.zeros(1, 2, 30, 31), "has shape"),
        (x, np.zeros(x.shape, "u1"), "cannot hold"),
        (x, x.numpy(), "cannot be x"),
        (zarr.open_array(tmp_path, mode="r"), stored, "cannot be x"),
    ]:
        before = np.asarray(out).copy()
        with pytest.raises((ValueError, TypeError), match=error):
            run_tiled(model, source, 16, out=out)
        np.testing.assert_array_equal(np.asarray(out), before)
    with pytest.raises(ValueError, match="returns 2"):
        run_tiled(Net(lambda x: (x, -x)).eval(), x, 16, out=torch.ones_like(x))


@pytest.mark.parametrize(
    ("x", "tile_size", "message"),
    [
        (torch.ones(()), 4, "at least one axis"),
        (torch.ones(1, 2, 9, 9), 0, "tile_size"),
        (torch.ones(1, 2, 9, 9), (4, 4, 4), "3 entries"),
        (np.ma.masked_all((1, 2, 9, 9)), 4, "masked"),
    ],
)
def test_bad_arguments(x, tile_size, message):
    with pytest.raises(ValueError, match=message):
        run_tiled(conv(3).eval(), x, tile_size)


def test_progress(capsys):
    model, x = nn.Sequential(conv(3), nn.GroupNorm(1, 2)).eval(), torch.rand(1, 2, 30, 30)
    run_tiled(model, x, 16)
    assert capsys.readouterr() == ("", "")
    run_tiled(model, x, 16, progress=True)
    assert "8/8" in capsys.readouterr().err


@pytest.mark.parametrize("after", [1, 6])
def test_an_interrupted_run_raises_and_leaves_nothing_behind(after):
    model, calls = nn.Sequential(conv(3), nn.GroupNorm(1, 2)).eval(), []

    def interrupt(_, args):
        calls.extend([] if args[0].is_meta else [1])
        if len(calls) > after:
            raise KeyboardInterrupt

    with model[0].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run_tiled(model, torch.rand(1, 2, 30, 30), 16)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert torch.is_grad_enabled()
    check(model, (1, 2, 30, 30), 16)
