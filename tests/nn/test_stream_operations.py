"""Each kind of operation in a stream: its values at any length, and what is refused."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from effort import examples
from hypothesis import assume, given
from hypothesis import strategies as st
from networks import Net
from streams import assert_like_the_whole, certain_cells, chunks_of, clip, fed, multiplications
from torch import nn

import anypad
from anypad import Sides
from anypad.nn import stream

SOUND, IMAGE = (2, 4, 0), (2, 4, 6, 0)
LENGTHS = 1, 2, 3, 6, 11, 40, 61


def conv(kernel=3, **options):
    return nn.Conv1d(4, 4, kernel, **{"padding": kernel // 2, **options})


def chain(*layers):
    return nn.Sequential(*[each if isinstance(each, nn.Module) else Net(each) for each in layers])


def between(function):
    """So that what it does at either end is read again."""
    return chain(conv(), function, conv())


def writes(write):
    def forward(x):
        write(x)
        return x

    return between(forward)


def shifted(x):
    y = torch.zeros_like(x)
    y[:, :1, :-1], y[:, 1:2, 1:], y[:, 2:] = x[:, :1, 1:], x[:, 1:2, :-1], x[:, 2:]
    return y


def stuffed(x):
    y = x.new_zeros(*x.shape[:2], 3 * x.shape[2])
    y[..., 1::3] = x
    return y


def through_a_view(x):
    view = x.mT
    x.mul_(2)
    view[..., 1].add_(view[..., 0])
    return x + view.mT


def to_a_multiple(x, down, up):
    y = up(down(F.pad(x, (0, -x.shape[-1] % 4), "replicate")))
    return y[..., : x.shape[-1]] + x


def to_the_skip(x, down, up, last):
    y = up(down(x))
    if y.shape[-1] != x.shape[-1]:
        y = F.pad(y, (0, x.shape[-1] - y.shape[-1]))
    return last(y + x)


def to_the_shorter(x, a, b):
    y, z = a(x), b(x)
    length = min(y.shape[-1], z.shape[-1])
    return y[..., :length] * z[..., :length]


def by_frames(x, layer):
    batch, channels, height, time = x.shape
    y = layer(x.permute(0, 3, 1, 2).reshape(batch * time, channels, height))
    return y.view(batch, time, channels, -1).permute(0, 2, 3, 1)


def attention_within_frames(x):
    tokens = x.permute(0, 3, 2, 1)
    return F.scaled_dot_product_attention(tokens, tokens, tokens).permute(0, 3, 2, 1)


def resampled(x, taps):
    """From three cells to two."""
    y = taps(F.pad(x, (2, 5))).unflatten(1, (2, 2)).mT.flatten(2)
    return y[..., : math.ceil(2 * x.shape[-1] / 3)]


def alternating(x):
    signs = torch.ones_like(x)
    signs[:, 1::2, ::2] = -1
    return x * signs


def within_frames(x, layer):
    frames = x.permute(0, 3, 2, 1)
    return layer(frames.flatten(0, 1))[0].unflatten(0, frames.shape[:2]).permute(0, 3, 2, 1)


def spectrum(x, **options):
    window = torch.hamming_window(options.get("win_length", 8), dtype=x.dtype)
    return torch.stft(x.flatten(0, 1), 8, 3, window=window, return_complex=True, **options)


def and_back(x, length=None, **options):
    window = torch.hamming_window(options.get("win_length", 8), dtype=x.dtype)
    return torch.istft(spectrum(x, **options).sin(), 8, 3, window=window, length=length, **options)


def recurrent(kind, **options):
    return Net(
        lambda x, layer: layer(x.permute(2, 0, 1))[0].permute(1, 2, 0), kind(4, 5, **options)
    )


TABLE = torch.linspace(0, 9, 4 * 300, dtype=torch.float64).view(4, 300).sin()
SOUNDS = {
    "identity": nn.Identity,
    "strided": lambda: chain(conv(4, stride=3), conv(2, stride=5, dilation=2)),
    "same": lambda: conv(5, padding="same", dilation=2, groups=2),
    "valid": lambda: chain(conv(3, padding=0), conv(4, padding=0, stride=2)),
    "wide zeros": lambda: conv(2, padding=5),
    "chomp": lambda: chain(conv(3, padding=8, dilation=4), nn.Tanh(), lambda x: x[..., :-8]),
    "delay": lambda: between(lambda x: F.pad(x, (5, 0))[..., :-5]),
    "advance": lambda: between(lambda x: F.pad(x, (-5, 5), value=2.0)),
    "difference": lambda: between(torch.diff),
    "every third": lambda: between(lambda x: x[..., 1::3]),
    "halves": lambda: between(
        lambda x: x[..., : x.shape[-1] // 2 * 2].unflatten(2, (-1, 2)).amax(3)
    ),
    "first cell": lambda: between(lambda x: x - x[..., :1] * x[:, :, 2, None]),
    "by hand": lambda: between(
        lambda x: torch.cat([x[..., :1].repeat(1, 1, 3), x, x[..., -3:-1].flip(2)], 2)
    ),
    "transposed": lambda: nn.ConvTranspose1d(4, 2, 7, 3, 2, 1),
    "transposed with gaps": lambda: between(nn.ConvTranspose1d(4, 4, 2, 5, 1, 3)),
    "transposed, dilated": lambda: nn.ConvTranspose1d(4, 2, 3, 2, dilation=5, groups=2, bias=False),
    "to a size": lambda: Net(
        lambda x, down, up: up(down(x), output_size=x.shape) + x,
        *(conv(3, stride=3), nn.ConvTranspose1d(4, 4, 3, 3, 1)),
    ),
    "to a multiple": lambda: Net(
        to_a_multiple, conv(4, stride=4, padding=0), nn.ConvTranspose1d(4, 4, 4, 4)
    ),
    "to the skip": lambda: Net(to_the_skip, nn.MaxPool1d(3), nn.Upsample(scale_factor=3), conv()),
    "to the skip's size": lambda: Net(
        lambda x, down: F.interpolate(down(x), x.shape[-1]) + x, conv(stride=2)
    ),
    "to the shorter": lambda: Net(
        to_the_shorter,
        chain(conv(3, stride=3), nn.Upsample(scale_factor=3)),
        chain(conv(4, stride=4, padding=1), nn.Upsample(scale_factor=4)),
    ),
    "max pool": lambda: between(nn.MaxPool1d(4, 3, 2, ceil_mode=True)),
    "causal max pool": lambda: chain(nn.MaxPool1d(5, 1, 2), lambda x: x[..., :-2]),
    "average": lambda: between(nn.AvgPool1d(4, 3, 2, ceil_mode=True)),
    "average of the cells": lambda: between(nn.AvgPool1d(5, 2, 2, count_include_pad=False)),
    "norm pool": lambda: between(nn.LPPool1d(2, 3, 2, ceil_mode=True)),
    "linear": lambda: between(nn.Upsample(scale_factor=4, mode="linear")),
    "linear down": lambda: between(nn.Upsample(scale_factor=0.5, mode="linear")),
    "three for two": lambda: between(nn.Upsample(scale_factor=1.5, mode="nearest-exact")),
    "to thrice the size": lambda: between(
        lambda x: F.interpolate(x, 3 * x.shape[2], mode="linear")
    ),
    "repeats": lambda: between(lambda x: x.repeat_interleave(3, 2)),
    "subpixel": lambda: chain(conv(), lambda x: x.unflatten(1, (2, 2)).mT.flatten(2)),
    "frames": lambda: chain(lambda x: F.pad(x, (2, 0)).unfold(2, 5, 2).std(3)),
    "spectrum": lambda: chain(spectrum, torch.view_as_real),
    "spectrum, not centred": lambda: chain(lambda x: spectrum(x, center=False, win_length=6).abs()),
    "and back": lambda: chain(lambda x: and_back(x, x.shape[-1], normalized=True, win_length=7)),
    "and back, not centred": lambda: chain(lambda x: and_back(x, center=False)),
    "running sum": lambda: between(lambda x: x.cumsum(2) + x.cummax(2).values + x.logcumsumexp(2)),
    "running mean": lambda: between(lambda x: x.cumsum(2) / torch.arange(1, x.shape[2] + 1)),
    "NumPy's count": lambda: between(lambda x: x / torch.from_numpy(np.arange(x.shape[2]) + 2)),
    "resampler": lambda: Net(resampled, conv(7, stride=3, padding=0)),
    "alternating signs": lambda: between(alternating),
    "every other in place": lambda: writes(lambda x: x[..., 1::2].mul_(2)),
    "mask in place": lambda: writes(lambda x: x.__setitem__(x < 0, 3)),
    "delay by hand": lambda: chain(
        lambda x: torch.cat([torch.zeros_like(x[..., :3]), x[..., :-3]], 2)
    ),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2, dropout=0.5),
    "GRU": lambda: Net(lambda x, gru: gru(x.mT)[0], nn.GRU(4, 3, batch_first=True)),
    "RNN with no batch": lambda: Net(lambda x, rnn: rnn(x[0].T, TABLE[:1, :3])[0], nn.RNN(4, 3)),
    "tokens": lambda: chain(conv(), lambda x: x.mT, nn.LayerNorm(4), nn.Linear(4, 6), nn.GLU()),
    "cropped tokens": lambda: chain(
        lambda x: x.mT.contiguous()[:, : x.shape[2] // 2 * 2], nn.Linear(4, 3)
    ),
    "channels": lambda: between(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).softmax(1)),
    "einsum": lambda: between(lambda x: torch.einsum("bct,cd->bdt", x, TABLE[:, :4])),
    "squeeze": lambda: chain(lambda x: x[:, :1].squeeze().tanh()),
    "complex": lambda: chain(lambda x: torch.view_as_complex(x[:, :2].mT.contiguous()).exp()),
    "norms": lambda: chain(nn.BatchNorm1d(4), nn.Dropout(), nn.PReLU(4), F.normalize),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv()),
    "codes": lambda: Net(lambda x, table: table(x.argmax(1)), nn.Embedding(4, 3)),
    "speaker": lambda: between(lambda x: x * TABLE[:, :1].repeat(2, 1, x.shape[2])),
    "positions": lambda: between(lambda x: x + TABLE[:, : x.shape[2]]),
    "ones": lambda: Net(lambda x, a: a(x) / (3 + a(torch.ones_like(x))), conv()),
    "in place": lambda: chain(nn.ReLU(inplace=True), conv(), lambda x: x.add_(x.float().sin())),
    "a channel in place": lambda: writes(lambda x: x[:, 1:3].mul_(x[:, :1])),
    "the start in place": lambda: writes(lambda x: x[..., :2].fill_(3)),
    "the end in place": lambda: writes(lambda x: x[..., -2:].mul_(3)),
    "through a view": lambda: between(through_a_view),
    "shift module": lambda: between(shifted),
    "zeros between": lambda: between(stuffed),
    "several outputs": lambda: Net(lambda x, a: {"slow": a(x), "both": (x, x.mT)}, conv(stride=2)),
    "TorchScript": lambda: torch.jit.trace(chain(conv(), nn.ELU()), torch.ones(2, 4, 9)),
    "own uneven zeros": lambda: anypad.nn.Conv1d(4, 2, 3, 2, [(0, 1)]),
    "own pool": lambda: between(anypad.nn.MaxPool1d(3, 2, [(2, 1)], padding_mode="symmetric")),
    "own average": lambda: between(anypad.nn.AvgPool1d(3, 2, "causal", ceil_mode=True)),
    "own transposed": lambda: between(anypad.nn.ConvTranspose1d(4, 4, 5, 2, "causal")),
    "folded": lambda: between(anypad.nn.ConvTranspose1d(4, 4, 6, 2, 2, padding_mode="reflect")),
    "own pad": lambda: between(lambda x: anypad.pad(x, (3, 2), value=TABLE[:, :1], axes=-1)),
    "filter": lambda: between(lambda x: anypad.correlate(x, [1.0, 2, 4], "symmetric", axes=-1)),
    "converted": lambda: anypad.nn.convert(between(lambda x: F.avg_pool1d(x, 3, 1, 1)), "reflect"),
}
CORNERS = [anypad.Constant(3), Sides(anypad.Dirichlet(1), anypad.Constant(-2))]
IMAGES = {
    "image": lambda: nn.Conv2d(4, 2, (3, 4), (2, 3), (1, 2), padding_mode="reflect"),
    "corners": lambda: anypad.nn.Conv2d(4, 2, 3, padding=2, padding_mode=CORNERS),
    "wrapped across": lambda: anypad.nn.Conv2d(4, 2, 3, 1, 1, padding_mode=["circular", "partial"]),
    "pad and crop": lambda: chain(lambda x: F.pad(x, (2, -1, -1, 3), "replicate")),
    "pools": lambda: chain(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d((1, None))),
    "transposed image": lambda: nn.ConvTranspose2d(4, 2, (3, 4), 2, 1, 1),
    "shuffles": lambda: chain(nn.PixelShuffle(2), nn.Conv2d(1, 1, 3, 1, 1), nn.PixelUnshuffle(2)),
    "cubic": lambda: nn.Upsample(scale_factor=(1.5, 2), mode="bicubic"),
    "antialias": lambda: chain(lambda x: F.interpolate(x, None, 0.5, "bilinear", antialias=True)),
    "resized across": lambda: chain(
        lambda x: F.interpolate(x, (9, x.shape[3]), mode="bilinear", align_corners=True)
    ),
    "blocks": lambda: chain(
        lambda x: F.fold(F.unfold(x, 3, padding=1).tanh(), x.shape[2:], 3, padding=1)
    ),
    "frame by frame": lambda: Net(by_frames, chain(conv(stride=2), nn.GroupNorm(2, 4))),
    "attention within frames": lambda: chain(attention_within_frames),
    "recurrence within frames": lambda: Net(within_frames, nn.LSTM(4, 2, 1, True, True, 0, True)),
    "flattened": lambda: chain(nn.Flatten(1, 2), nn.Conv1d(24, 2, 3)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", [*SOUNDS, *IMAGES])
def test_an_operation_gives_the_answer_of_the_whole_clip_at_any_length(name):
    torch.manual_seed(0)
    model, lengths = (SOUNDS | IMAGES)[name]().double().eval(), []
    s = stream(model)
    for length in LENGTHS:
        x = clip(SOUND if name in SOUNDS else IMAGE, length)
        try:
            model(x.clone())
        except (RuntimeError, ValueError, IndexError):
            continue
        if name != "squeeze" or length > 1:  # That result has no axis to join along.
            assert_like_the_whole(model, x, s=s)
            lengths.append(length)
    assert lengths[-3:] == [*LENGTHS[-3:]]


@pytest.mark.parametrize(("factor", "mode"), [(0.7, "nearest"), (1.4, "linear"), (2.56, "linear")])
def test_a_resize_ends_where_pytorchs_rounding_ends_it(factor, mode):
    model = between(nn.Upsample(scale_factor=factor, mode=mode)).double()
    s = stream(model)
    for length, cuts in (90, [10]), (170, [170]), (501, [171, 85]):
        assert_like_the_whole(model, clip(SOUND, length), cuts, s=s)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_running_sum_does_not_drift(dtype):
    x = torch.full((1, 3000), 0.0275, dtype=dtype)
    assert_like_the_whole(Net(lambda x: x.cumsum(1)), x, [1], rtol=torch.finfo(dtype).eps, atol=0)


def test_a_strided_slice_returns_each_cell_at_once():
    s = stream(Net(lambda x: x[1::3]))
    assert [len(s.push(torch.ones(1))) for _ in range(9)] == [0, 1, 0] * 3


MODES = [
    *("zeros", "replicate", "reflect", "symmetric", "antireflect", "antisymmetric", "extrapolate"),
    *(anypad.Constant(2.5), anypad.Dirichlet(1), anypad.Neumann(2), anypad.Robin(1, 2, 3)),
    *(anypad.Reflect(-1), anypad.Symmetric(-1), anypad.LinearRamp(4), "partial"),
    *[anypad.Statistic(kind, 3) for kind in ("mean", "median", "maximum")],
]


@pytest.mark.parametrize("mode", MODES, ids=repr)
@examples(0.1)
@given(st.integers(1, 24), st.lists(st.integers(0, 6), min_size=1).filter(any), st.data())
def test_each_mode_applies_at_the_start_and_at_the_end(mode, length, cuts, data):
    widths = data.draw(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    stride, dilation = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 2)))
    model = anypad.nn.Conv1d(4, 2, 3, stride, [widths], dilation, padding_mode=mode).double()
    try:
        model(x := clip(SOUND, length))
    except ValueError:
        assume(False)
    assert_like_the_whole(model, x, cuts)


@st.composite
def layers(draw, depth=0):
    size, stride, width = (draw(st.integers(1, most)) for most in (4, 3, 3))
    kind = draw(st.sampled_from(["conv", "transposed", "pad", "crop", "up", "pool", "skip"]))
    if kind == "conv":
        return conv(size, stride=stride, padding=width - 1, dilation=draw(st.integers(1, 2)))
    if kind == "transposed":
        extra = draw(st.integers(0, stride - 1))
        return nn.ConvTranspose1d(4, 4, size + stride - 1, stride, width - 1, extra)
    if kind in ("pad", "crop"):
        mode = draw(st.sampled_from(["constant", "reflect", "replicate"]))
        if kind == "pad":
            return Net(lambda x: F.pad(x, (size - 1, width - 1), mode))
        return Net(lambda x: x[..., size - 1 : x.shape[-1] - width + 1])
    if kind == "up":
        return nn.Upsample(scale_factor=stride, mode=draw(st.sampled_from(["nearest", "linear"])))
    if kind == "pool" or depth:
        return nn.AvgPool1d(size, stride, size // 2, count_include_pad=draw(st.booleans()))
    return Net(
        lambda x, a: (
            a(F.pad(x, (width - 1, size + 1 - width), "replicate"))[..., : x.shape[-1]] + x
        ),
        conv(size, padding=0),
    )


@examples(0.7)
@given(st.lists(layers(), min_size=1, max_size=4), st.integers(1, 40), st.data())
def test_any_stack_cut_anywhere_returns_each_cell_as_soon_as_it_is_certain(stack, length, data):
    torch.manual_seed(0)
    model, x = nn.Sequential(*stack, conv(1)).double(), clip(SOUND, length)
    try:
        model(x)
    except RuntimeError:
        assume(False)
    cuts = data.draw(st.lists(st.integers(0, 9), min_size=1).filter(any))
    s = assert_like_the_whole(model, x, cuts)
    if all(model[:count](x).shape[-1] > 1 for count in range(len(model))):  # Or it may run again.
        assert multiplications(lambda: fed(s, x, cuts)) <= multiplications(lambda: model(x))
    returned = sum(s.push(chunk).shape[-1] for chunk in chunks_of(x, cuts))
    assert returned == certain_cells(model, x, 40)


def two_sided(x):
    more = -x.shape[-1] % 4
    return F.pad(x, (more // 2, more - more // 2))


def looped(x):
    return torch.stack([x[..., step].tanh() for step in range(x.shape[-1])], -1)


STATISTIC, VARIES = "statistic over the axis", "depends on the clip's length"
REFUSED = {
    "group norm": (lambda: nn.GroupNorm(2, 4), STATISTIC),
    "instance norm": (lambda: nn.InstanceNorm1d(4), STATISTIC),
    "batch norm in training": (lambda: nn.BatchNorm1d(4), r"statistic.*model\.eval\(\)"),
    "global pool": (lambda: Net(lambda x: x * F.avg_pool1d(x, x.shape[-1])), STATISTIC),
    "peak": (lambda: Net(lambda x: x / x.abs().max()), STATISTIC),
    "mean as a mode": (lambda: anypad.nn.Pad({-1: (1, 1)}, "mean"), "statistic of the whole"),
    "attention": (lambda: Net(lambda x: x @ (x.mT @ x)), "attention"),
    "fused attention": (
        lambda: Net(lambda x: F.scaled_dot_product_attention(*[x.mT] * 3).mT),
        "atten",
    ),
    "softmax": (lambda: nn.Softmax(2), "mixes cells"),
    "Fourier": (lambda: Net(lambda x: torch.fft.fft(x).real), "mixes cells"),
    "circular": (lambda: conv(padding_mode="circular"), "wraps"),
    "own circular": (lambda: anypad.nn.Conv1d(4, 4, 3, 1, 1, padding_mode="circular"), "wraps"),
    "roll": (lambda: Net(lambda x: x.roll(1, 2)), "wraps"),
    "wrapped by hand": (lambda: Net(lambda x: torch.cat([x[..., -2:], x], 2)), "wraps"),
    "flip": (lambda: Net(lambda x: x.flip(2)), "reverses"),
    "twice": (lambda: Net(lambda x: torch.cat([x, x], 2)), "one part of the clip after"),
    "last cell": (lambda: Net(lambda x: x - x[..., -1:]), "last cells"),
    "both ways": (
        lambda: Net(lambda x, a: a(x.mT)[0].mT, nn.GRU(4, 2, 1, True, True, 0, True)),
        "back",
    ),
    "dropout": (nn.Dropout, r"random numbers.*model\.eval\(\)"),
    "noise": (lambda: Net(lambda x: x + torch.randn_like(x)), "random numbers"),
    "values": (lambda: Net(lambda x: x if x[0, 0, 0] > 0 else -x), "values into Python"),
    "aligned": (lambda: nn.Upsample(None, 2, "linear", True), "align_corners"),
    "fixed size": (lambda: nn.Upsample(30), f"no fixed ratio|{VARIES}"),
    "rounded ratio": (lambda: nn.Upsample(scale_factor=41), "rounding"),
    "by the length": (lambda: Net(lambda x: x / x.shape[-1]), VARIES),
    "ramp to the end": (lambda: Net(lambda x: x * torch.linspace(0, 1, x.shape[-1])), VARIES),
    "NumPy ramp": (lambda: Net(lambda x: x + x.new_tensor(np.hanning(x.shape[-1]))), VARIES),
    "pad on both sides": (lambda: Net(lambda x, a: a(two_sided(x)), conv()), VARIES),
    "at most": (lambda: Net(lambda x, a: a(x[..., :100_000]), conv()), "from one end"),
    "loop": (lambda: Net(looped), "loops over the axis"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_whole_clip_is_refused_at_the_first_push_by_its_name(name):
    make, reason = REFUSED[name]
    s = stream(nn.Sequential(conv(), make(), conv()))
    with pytest.raises(ValueError, match=rf"cannot be streamed along axis 2: 1\b.*({reason})"):
        s.push(torch.ones(2, 4, 5))
    assert s.latency is None
