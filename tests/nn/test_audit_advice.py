"""Each piece of the audit's advice helps when it is followed. And its stride and reach are true."""

import ast
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from networks import Net, UNet, noise, seam
from torch import nn

from anypad import HEALPix, Pole
from anypad import nn as ours
from anypad.audit import audit, find_seam
from anypad.nn import convert


def text(report):
    return " ".join(str(report).split())


def advised_sizes(report):
    sizes = re.search(r"Use inputs of ([\dx]+)(?: or ([\dx]+))?", text(report)).groups()
    return [tuple(map(int, size.split("x"))) for size in sizes if size]


def advised_mode(report):
    found = re.search(r"convert\(model, (.*)\)", text(report))
    return found and ast.literal_eval(found[1])


def faint_share(report):
    found = re.search(r"([\d.]+)% of the input", text(report))
    return float(found[1]) if found else 0


def stack(count, *arguments, **options):
    return nn.Sequential(*[nn.Conv2d(1, 1, *arguments, **options) for _ in range(count)]).double()


@pytest.mark.parametrize(
    "model",
    [
        stack(2, 3, 2, 1, padding_mode="circular"),
        convert(stack(2, 3, 2, 1), "circular"),
        nn.Sequential(stack(1, 3, 1, 1, padding_mode="circular"), stack(2, 1, 2)),
        Net(lambda x, a: a(F.pad(x, [0, 3] * 2, "circular")), stack(1, 4, 4)),
    ],
)
def test_an_axis_that_wraps_is_even_when_the_stride_divides_it(model):
    report = audit(model, (1, 1, 32, 32))
    assert report.even_sizes == ((32, 32), (32, 32)) and "Keep this size" in text(report)
    report = audit(model, (1, 1, 33, 31))
    assert "makes a seam" in text(report)
    assert advised_sizes(report) == [(32, 28), (36, 32)]
    for size in advised_sizes(report):
        assert max(seam(model, noise(1, 1, *size), 4, axis) for axis in (2, 3)) < 1e-12


def test_cells_that_are_never_read():
    stem = stack(1, 16, 16)
    report = audit(stem, (1, 1, 239, 224))
    assert report.layers[0].unread == (15, 0) and not report.foveation[224:].any()
    assert advised_sizes(report) == [(224, 224), (240, 224)]
    for size in advised_sizes(report):
        assert audit(stem, (1, 1, *size)).foveation.min() == 1


def test_the_advised_sizes_take_the_bias_away():
    model = stack(3, 3, 2, 1)
    for size in advised_sizes(audit(model, (1, 1, 32, 44))):
        paths = audit(model, (1, 1, *size)).foveation
        assert (paths == paths[::-1, ::-1]).all()


def autoencoder(x, down, last):
    return last(F.interpolate(down(F.pad(x, (0, 1, 0, 1))), scale_factor=2))


def test_no_advised_size_shrinks_an_autoencoders_output():
    model = Net(autoencoder, stack(1, 3, 2), stack(1, 3, 1, 1))
    assert audit(model, (1, 1, 32, 32)).even_sizes == (None, None)
    (size,) = advised_sizes(audit(model, (1, 1, 33, 33)))
    assert model(noise(1, 1, *size)).shape[2:] == size


@pytest.mark.parametrize(("size", "kernel_size"), [(32, 4), (33, 3)])
def test_a_kernel_of_the_sizes_parity_is_even(size, kernel_size):
    assert "even kernel for even" in text(
        audit(stack(1, 3, 2, (0, 0)).insert(0, nn.ZeroPad2d((2, 0, 2, 0))), (1, 1, size, size))
    )
    assert "Keep this size" in text(audit(stack(3, kernel_size, 2, 1), (1, 1, size, size)))


def residual(x, *layers):
    for main, shortcut in zip(layers[:-1:2], layers[1::2], strict=True):
        x = main(x) + shortcut(x)
    return layers[-1](x)


BORDERED = {
    "plain": lambda: stack(6, 3, 1, 1),
    "strided": lambda: Net(
        residual,
        *[
            part
            for _ in range(3)
            for part in (stack(1, 3, 2, 1) + stack(3, 3, 1, 1), stack(1, 1, 2))
        ],
        nn.AdaptiveAvgPool2d(1),
    ),
    "functional": lambda: Net(lambda x, a: a(F.pad(a(F.pad(x, [4] * 4)), [4] * 4)), stack(1, 9)),
    "a cylinder": lambda: convert(stack(9, 5, 1, 2), (None, "circular")),
}


@pytest.mark.parametrize("name", BORDERED)
def test_the_advised_mode_strengthens_the_border_as_promised(name):
    model, shape = BORDERED[name](), (1, 1, 48, 48)
    before = audit(model, shape)
    after = audit(convert(model, advised_mode(before)), shape)
    assert faint_share(after) < faint_share(before)
    assert f"brings that to {faint_share(after):g}%" in text(before)
    assert advised_mode(after) is None
    if name == "a cylinder":
        assert seam(model, noise(*shape), 1) < 1e-12


@pytest.mark.network
def test_the_advice_for_a_resnet(resnet):
    before = audit(resnet, (1, 3, 224, 224))
    model = convert(copy.deepcopy(resnet), advised_mode(before))
    assert faint_share(audit(model, (1, 3, 224, 224))) < faint_share(before) / 2
    assert (before.stride, before.reach) == ((32, 32), (None, None))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (convert(stack(2, 5, 2, 2) + stack(1, 3), (Pole(-1), "circular")), (1, 1, 24, 24)),
        (convert(stack(1, 3, 1, 1) + stack(1, 5), HEALPix(-4)), (12, 1, 16, 16)),
        (nn.Sequential(*[ours.Conv1d(1, 1, 5, padding="causal")] * 3), (1, 1, 32)),
    ],
)
def test_no_mirror_is_advised_for_a_sphere_or_a_causal_axis(model, shape):
    report = audit(model, shape)
    assert faint_share(report) and advised_mode(report) is None


def test_padding_mends_layers_that_do_not_pad():
    assert "pad the layers that do not pad" in text(audit(stack(3, 5), (1, 1, 32, 32)))
    for mode in ("symmetric", "circular"):
        assert audit(convert(stack(3, 5, 1, 2), mode), (1, 1, 32, 32)).foveation.min() == 1


def test_kernels_that_strides_divide_draw_no_grid():
    uneven, even = (stack(2, k, 2, 1, padding_mode="circular") for k in (3, 4))
    assert "multiple of its stride" in text(audit(uneven, (1, 1, 32, 32)))
    assert audit(even, (1, 1, 32, 32)).foveation.min() == 1


def test_one_last_layer_gathers_all_branches():
    model = Net(lambda x, a, b: a(x) + b(x), stack(1, 3, 1, 1), stack(1, 1))
    assert "leaves out" in text(audit(model, (1, 1, 9, 9)))
    assert "leaves out" not in text(audit(nn.Sequential(model, stack(1, 1)), (1, 1, 9, 9)))


def measured_reach(model, size, stride):
    """From the gradient of one stride's worth of the output, in the middle."""
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    x = torch.ones(1, 1, size, dtype=torch.float64, requires_grad=True)
    cells = model.double()(x.tile(2)).shape[-1] - model(x).shape[-1]
    start = size // stride // 2 * stride
    y = model(x)[..., start * cells // size : (start + stride) * cells // size]
    read = torch.autograd.grad(y.sum(), x)[0].flatten().nonzero()
    return max(0, start - read.min().item()), max(0, read.max().item() + 1 - start - stride)


LAYERS = st.one_of(
    st.builds(
        lambda k, s, p: nn.Conv1d(1, 1, k, s, p),
        st.integers(3, 5),
        st.integers(1, 3),
        st.integers(0, 3),
    ),
    st.builds(
        lambda k, s, p: nn.ConvTranspose1d(1, 1, k, s, p),
        *(st.integers(3, 5), st.integers(1, 3), st.integers(0, 3)),
    ),
    st.builds(lambda mode: nn.Upsample(None, 2, mode), st.sampled_from(["nearest", "linear"])),
)


@given(st.lists(LAYERS, min_size=1, max_size=3))
def test_the_reach_is_that_of_the_gradient(layers):
    model = nn.Sequential(*layers)
    report = audit(model, (1, 1, 864))
    assert report.reach == (measured_reach(model, 864, *report.stride),)


def test_stride_and_reach():
    report = audit(nn.Conv2d(1, 1, (7, 3), (2, 1), (3, 0), (1, 4)), (1, 1, 32, 32))
    assert (report.stride, report.reach) == ((2, 1), ((3, 2), (0, 8)))
    assert audit(UNet(2), (1, 2, 64, 64)).stride == (4, 4)
    rows = Net(lambda x, a: a(x - x.mean(-1, keepdim=True)), stack(1, 3, 2, 1))
    assert audit(rows, (1, 1, 8, 8)).reach == ((1, 0), None)


def test_further_arguments_follow_the_size():
    def forward(x, layer, mask, *, gain):
        return layer(x * mask * gain)

    further = {"args": [torch.ones(1, 8, 8)], "kwargs": {"gain": torch.ones(1)}}
    report = audit(Net(forward, stack(1, 3, 2, 1)), (1, 1, 8, 8), **further)
    assert report.even_sizes == ((7, 7), (9, 9))


def test_a_tensor_for_a_shape_or_for_args():
    with pytest.raises(TypeError, match=r"array of shape \(1, 1, 8, 8\). Pass its .shape"):
        audit(stack(1, 3), torch.ones(1, 1, 8, 8))
    with pytest.raises(TypeError, match="args must be a tuple"):
        audit(stack(1, 3), (1, 1, 8, 8), args=torch.ones(3))


def wrapping(*arguments):
    return stack(1, *arguments, padding_mode="circular")[0]


SEAMS = {
    "a layer": (stack(1, 3, 1, 1)[0], "1"),
    "a pad": (nn.Sequential(nn.ZeroPad2d(1), stack(1, 3)), "1.0"),
    "a pad that wraps": (nn.Sequential(nn.CircularPad2d((3, 1, 0, 0)), stack(1, (1, 5))), None),
    "no padding": (stack(1, 3)[0], "1"),
    "its own code": (Net(lambda x: F.avg_pool2d(x, 3, 1, 1)), "1"),
    "its own code, before a child": (
        Net(lambda x, a: a(F.pad(x, [1] * 4)), stack(1, 3)),
        "1.layers.0.0",
    ),
    "interpolation": (nn.Upsample(scale_factor=2, mode="bilinear"), "1"),
    "a stride that does not divide": (wrapping(3, 5, 1), "1"),
    "a position": (Net(lambda x: x + torch.arange(x.shape[-1])), "1"),
    "channels last": (
        Net(lambda x, a: a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(1, 1)),
        None,
    ),
    "tokens": (Net(lambda x, a: a(x.flatten(2).mT).mT.reshape(x.shape), nn.Softmax(1)), None),
    "statistics": (Net(lambda x, a: x * a(x), nn.AdaptiveAvgPool2d(1)), None),
    "a branch that is discarded": (Net(lambda x, a: (a(x), x)[1], wrapping(3, 4, 1)), None),
    "flipped and back": (Net(lambda x, a: a(x.flip(-1)).flip(-1), wrapping(3, 1, 1)), None),
    "in place": (nn.ReLU(inplace=True), None),
    "training": (nn.Sequential(nn.Dropout(), nn.BatchNorm2d(1)), None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SEAMS)
def test_find_seam(name, dtype):
    layer, expected = SEAMS[name]
    model = nn.Sequential(wrapping(3, 2, 1), copy.deepcopy(layer), wrapping(3, 1, 1)).to(dtype)
    state = copy.deepcopy(model.state_dict())
    assert find_seam(model, noise(2, 1, 16, 24, dtype=dtype)) == expected
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_seam_in_labels():
    weight = noise(4, 1, 3, 3)
    model = Net(lambda x: F.conv2d(x, weight, padding=1).argmax(1))
    assert find_seam(model, noise(1, 1, 16, 16)) == "Net"
    assert find_seam(convert(model, "wrap"), noise(1, 1, 16, 16)) is None


def test_find_seam_on_each_axis():
    model, x = convert(stack(1, 3, 1, 1)[0], (None, "circular")), noise(1, 1, 8, 8)
    assert (find_seam(model, x), find_seam(model, x, axis=2)) == (None, "Conv2d")


@pytest.mark.parametrize("x", [torch.ones(1, 1, 8, 8), noise(1, 1, 8, 4)])
def test_find_seam_refuses_an_input_that_could_show_none(x):
    with pytest.raises(ValueError, match="no seam could show"):
        find_seam(stack(2, 3, 2, 1), x.double())
