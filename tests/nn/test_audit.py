"""The audit, against known counts and against the gradient of a network of ones."""

import copy
import threading

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Net
from torch import nn

import anypad
from anypad import nn as ours
from anypad.audit import audit

pytestmark = pytest.mark.filterwarnings("error:the audit")


def padded_then_convolved(mode):
    return Net(lambda x: F.conv1d(anypad.pad(x, {-1: 2}, mode), torch.ones(1, 1, 5)))


@pytest.mark.parametrize(
    ("mode", "counts"),
    [
        ("zeros", [3, 4, 5, 5, 5, 4, 3]),
        ("reflect", [3, 6, 6, 5, 6, 6, 3]),
        ("replicate", [6, 4, 5, 5, 5, 4, 6]),
        ("symmetric", [5] * 7),
        ("circular", [5] * 7),
        ("antisymmetric", [5] * 7),
        ("extrapolate", [6, 7, 5, 5, 5, 7, 6]),
        ("maximum", [9, 10, 11, 11, 11, 10, 9]),
    ],
)
def test_foveation_of_one_convolution(mode, counts):
    models = [ours.Conv1d(1, 1, 5, padding="same", padding_mode=mode), padded_then_convolved(mode)]
    if mode in ("zeros", "reflect", "replicate", "circular"):
        models.append(nn.Conv1d(1, 1, 5, padding="same", padding_mode=mode))
    for model in models:
        report = audit(model, (1, 1, 7))
        np.testing.assert_allclose(report.foveation, np.array(counts) / max(counts))
        (layer,) = report.layers
        assert (layer.mode, layer.input_size, layer.output_size) == (mode, (7,), (7,))
        assert layer.padding == layer.consumed == ((2, 2),)


def u_net(x, down, middle, up, head):
    skip = down(x).relu_()
    y = up(middle(F.avg_pool2d(skip, 2, divisor_override=1)))
    return head(torch.cat([skip, y, F.interpolate(skip[..., ::2, ::2], scale_factor=2)], 1))


def written_by_hand(x, conv):
    y = x.new_zeros(*x.shape[:-1], x.shape[-1] + 2)
    inner = y[..., 1:]
    y[..., 1:-1] = x
    y[..., :1] += x[..., -1:]
    y[..., 3] = 0
    return conv(inner + y[..., :-1])


def with_edges_copied(x, a, b):
    y = torch.cat([a(x), x], 1)[:, [0]]
    y[..., 0] = y[..., -1]
    return b(F.interpolate(y, None, 1.7, "linear", recompute_scale_factor=True).roll(1))


def conv(rank, *arguments, **options):
    return getattr(ours, f"Conv{rank}d")(*arguments, **options)


NETWORKS = {
    "residual": (
        Net(lambda x, a, b: b(a(x) + x), conv(1, 2, 2, 3, 1, 1), nn.Conv1d(2, 4, 4, 2, 2, 2, 2)),
        (3, 2, 12),
    ),
    "u-net": (
        Net(
            u_net,
            nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
            conv(2, 2, 3, 2, padding="same", padding_mode=("symmetric", "circular")),
            ours.ConvTranspose2d(3, 1, 3, 2, "same", padding_mode="circular"),
            nn.Conv2d(5, 1, 3),
        ),
        (1, 1, 8, 6),
    ),
    "volume": (
        nn.Sequential(
            nn.ReplicationPad3d((1, 0, 0, 2, 1, 1)),
            nn.Conv3d(1, 2, 3, 2),
            nn.ConvTranspose3d(2, 2, 3, 2, 1, groups=2),
        ),
        (1, 1, 6, 5, 4),
    ),
    "globe": (conv(2, 1, 1, 3, (1, 3), 1, padding_mode=[anypad.Pole(-1), "wrap"]), (1, 1, 4, 8)),
    "channels last": (
        Net(
            lambda x, a, mix, b: b(
                x + mix(a(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).roll(1, 2)
            ),
            *(nn.Conv2d(2, 2, 3, padding=1, groups=2), nn.Linear(2, 2), nn.Conv2d(2, 1, 2)),
        ),
        (2, 2, 5, 4),
    ),
    "shuffled": (
        nn.Sequential(nn.Conv2d(1, 4, 2), nn.PixelShuffle(2), nn.Conv2d(1, 1, 3, 3)),
        (1, 1, 5, 6),
    ),
    "summary": (
        Net(lambda x, a: a(x + x.sum(-1, keepdim=True)), nn.Conv2d(1, 1, 3)),
        (1, 1, 5, 6),
    ),
    "turned": (
        Net(lambda x, a: a(a(x).cumsum(-1).rot90(1, (2, 3)).flip(3)[..., 1:]), nn.Conv2d(1, 1, 2)),
        (1, 1, 5, 6),
    ),
    "blocks": (
        Net(lambda x, a: a(F.fold(F.unfold(x, 2, 1, 1), (5, 6), 2, 1, 1)), nn.Conv2d(1, 1, 2)),
        (1, 1, 5, 6),
    ),
    "picked": (Net(with_edges_copied, nn.Conv1d(1, 1, 3, 1, 1), nn.Conv1d(1, 1, 2)), (1, 1, 7)),
    "written by hand": (Net(written_by_hand, nn.Conv1d(1, 1, 3)), (1, 1, 6)),
}


@pytest.mark.parametrize(("model", "shape"), NETWORKS.values(), ids=NETWORKS)
def test_paths_are_the_gradient_of_a_network_of_ones(model, shape):
    ones = copy.deepcopy(model).double()
    for parameter in ones.parameters():
        nn.init.ones_(parameter)
    x = torch.ones(shape, dtype=torch.float64, requires_grad=True)
    paths = torch.autograd.grad(ones(x).sum(), x)[0].sum((0, 1))
    np.testing.assert_allclose(audit(model, shape).foveation, paths / paths.max())


@pytest.mark.parametrize(
    "between",
    [
        *(nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.InstanceNorm2d(2), nn.LayerNorm(5)),
        *(nn.GELU(), nn.SiLU(True), nn.PReLU(), nn.Hardswish(True), nn.LeakyReLU(), nn.ReLU6()),
        *(nn.ELU(), nn.Mish(), nn.Softmax(1), nn.Dropout(), nn.Hardsigmoid(), nn.Tanh()),
        nn.LocalResponseNorm(3),
        nn.LazyBatchNorm2d(),
        nn.Upsample((5, 5), mode="area"),
        Net(lambda x: x - sum(torch.var_mean(x, 1, keepdim=True))),
        Net(lambda x: torch.where(x > 0, x, 0.1 * x) + torch.arange(5)),
        Net(lambda x: F.normalize(F.glu(x.repeat(1, 2, 1, 1), 1)).half().float()),
        Net(lambda x: x.unsqueeze(0).clone().squeeze_(0).flatten(2).view_as(x)),
        Net(lambda x: x * x.max(1, keepdim=True).values.sigmoid()),
        *(Net(lambda x: x.cumsum(1)), Net(lambda x: x.sort(1)[0]), Net(lambda x: x[:, [1, 0]])),
        Net(lambda x: x.topk(1, 1)[0] + x.gather(1, x.argmax(1, keepdim=True))),
    ],
)
def test_cellwise_layers_change_nothing(between):
    first, last = nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(3, 1)
    expected = audit(nn.Sequential(first, last), (1, 1, 5, 5)).foveation
    found = audit(nn.Sequential(first, between, last), (1, 1, 5, 5)).foveation
    np.testing.assert_allclose(found, expected)


def test_adaptive_windows_overlap():
    assert audit(nn.AdaptiveAvgPool1d(2), (1, 1, 5)).foveation.tolist() == [0.5, 0.5, 1, 0.5, 0.5]


@pytest.mark.slow
def test_counts_do_not_overflow():
    layer = nn.Conv1d(512, 512, 3, padding=1, padding_mode="circular")
    assert audit(nn.Sequential(*[layer] * 200), (1, 512, 5)).foveation.tolist() == [1] * 5


def test_layers():
    def forward(x, pad, plain, lower, pool):
        x = pool(lower(plain(pad(x))))
        return F.avg_pool2d(F.pad(x, (0, 1)), (1, 2), (1, 1))

    model = Net(
        forward,
        nn.ReflectionPad2d((0, 0, 2, 2)),
        nn.Conv2d(1, 1, (5, 3), 2, (0, 1)),
        ours.Conv2d(1, 1, 3, 2, "same_lower", padding_mode="partial"),
        nn.MaxPool2d(3, 2, 1),
    )
    found = [
        (row.name, row.mode, row.input_size, row.output_size, row.padding, row.consumed, row.uneven)
        for row in audit(model, (1, 1, 20, 17)).layers
    ]
    mixed = "reflect", "zeros"
    assert found == [
        ("layers.1", mixed, (20, 17), (10, 9), ((2, 2), (1, 1)), ((2, 1), (1, 1)), True),
        ("layers.2", "partial", (10, 9), (5, 5), ((1, 0), (1, 1)), ((1, 0), (1, 1)), True),
        ("layers.3", "ignored", (5, 5), (3, 3), ((1, 1), (1, 1)), ((1, 1), (1, 1)), False),
        ("avg_pool2d()", "zeros", (3, 3), (3, 3), ((0, 0), (0, 1)), ((0, 0), (0, 1)), True),
    ]  # fmt: skip


def strided(rank, depth):
    return [getattr(nn, f"Conv{rank}d")(1, 1, 3, 2, 1) for _ in range(depth)]


def with_coarse_level(x, layer):
    return x + F.interpolate(layer(x), scale_factor=2)


def square_only(x, layer):
    return layer(x + x.mT)


@pytest.mark.parametrize(
    ("model", "size", "expected"),
    [
        (nn.Sequential(*strided(2, 3)), (20, 33), ((17, 33), (25, 33))),
        (nn.Sequential(*strided(3, 2)), (5, 9, 13), ((5, 9, 13), (5, 9, 13))),
        (nn.Sequential(*strided(1, 4)), (10,), (None, (17,))),
        (nn.Sequential(*strided(1, 1), nn.Linear(4, 1)), (8,), ((7,), (9,))),
        (Net(square_only, *strided(2, 1)), (8, 8), ((7, 7), (9, 9))),
        (Net(with_coarse_level, *strided(1, 1)), (8,), (None, None)),
        (ours.Conv1d(1, 1, 3, padding="causal"), (160_000,), (None, None)),
    ],
)
def test_even_sizes(model, size, expected):
    assert audit(model, (1, 1, *size)).even_sizes == expected


@pytest.mark.parametrize("library", [nn, ours])
def test_a_stack_that_shrinks_to_nothing(library):
    stack = [library.Conv2d(1, 1, (5, 3)), library.MaxPool2d(2), library.Conv2d(1, 1, 5)]
    with pytest.raises(ValueError, match=r"nothing: 2 gets \(3, 4\).* works is 14x12"):
        audit(nn.Sequential(*stack), (1, 1, 10, 10))
    with pytest.raises(ValueError, match="works is 18x16"):
        audit(nn.Sequential(*stack, nn.Flatten(), nn.Linear(9, 1)), (1, 1, 10, 10))


def test_an_operation_that_cannot_be_followed_is_named():
    model = nn.Sequential(Net(lambda x: x.sort(-1)[0]), nn.Conv1d(1, 1, 3))
    with pytest.warns(UserWarning, match="cannot follow aten.sort in 0"):
        report = audit(model, (1, 1, 5))
    assert (report.foveation, len(report.layers)) == (None, 1)
    assert "aten.sort in 0" in str(report)
    plt.close(report.plot())
    assert audit(model[::-1], (1, 1, 5)).foveation is not None


def test_the_layers_inside_torchscript_are_listed():
    layer = nn.Conv1d(1, 1, 3, padding=1)
    report = audit(torch.jit.trace(layer, torch.ones(1, 1, 5)), (1, 1, 5))
    assert report.layers[0].padding == ((1, 1),)
    np.testing.assert_equal(report.foveation, audit(layer, (1, 1, 5)).foveation)


@pytest.mark.parametrize(
    ("shape", "arrange"),
    [
        ((2, 8, 6), lambda x: x[:, None]),
        ((2, 8, 6, 1), lambda x: x.permute(0, 3, 1, 2)),
        ((1, 8, 6), lambda x: x),
        ((2, 3, 1, 8, 6), lambda x: x.flatten(0, 1)),
    ],
)
def test_other_orders_of_axes(shape, arrange):
    report = audit(nn.Sequential(Net(arrange), *strided(2, 1)), shape)
    assert (report.even_sizes, report.foveation.shape) == (((7, 5), (9, 7)), (8, 6))


def test_the_advice_says_when_the_last_layer_is_one_branch():
    model = Net(lambda x, a, b: a(x) + b(x), *strided(1, 1), nn.Conv1d(1, 1, 1, 2))
    assert "such as layers.0" in " ".join(str(audit(model, (1, 1, 9))).split())


def test_what_a_model_holds_is_left_alone():
    model, seen = nn.Sequential(*strided(1, 1)), []
    model.lock, model.cache = threading.Lock(), [model(torch.ones(1, 1, 4))]
    model[0].register_forward_hook(lambda *call: seen.append(call))
    assert audit(model, (1, 1, 8)).even_sizes == ((7,), (9,))
    assert (seen, len(model[0]._forward_hooks)) == ([], 1)


def test_a_forward_that_looks_at_values():
    model = Net(lambda x, layer: layer(x) if x.isfinite().all() else x, *strided(1, 1))
    assert audit(model, (1, 1, 8)).even_sizes == ((7,), (9,))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Linear(99, 1), Net(lambda x: x.sum().item())])
def test_the_model_is_left_as_it_was(ending):
    model = nn.Sequential(*strided(1, 1), nn.BatchNorm1d(1), nn.Dropout().eval(), ending)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if isinstance(ending, nn.Linear):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            audit(model, (2, 1, 8))
    else:
        audit(model, (2, 1, 8))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False, True]
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not nn.modules.module._global_forward_hooks
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm, nn.Module.half],
)
def test_wrapped_layers(wrap):
    with torch.inference_mode():
        assert audit(wrap(*strided(1, 1)), (1, 1, 4)).foveation.tolist() == [0.5, 1, 0.5, 0.5]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_report_prints_and_plots(rank):
    report = audit(nn.Sequential(*strided(rank, 2)), (1, 1, *[8] * rank))
    assert str(report).count("uneven") == 2
    assert f"Use inputs of {'x'.join('5' * rank)} or" in " ".join(str(report).split())
    figure = report.plot()
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == ["0", "1"]
    plt.close(figure)


def test_bad_arguments():
    with pytest.raises(TypeError, match="torch.nn.Module"):
        audit(F.relu, (1, 1, 4))
    with pytest.raises(ValueError, match="batch, channels"):
        audit(nn.ReLU(), 4)
    assert "No convolution" in str(audit(nn.ReLU(), (1, 1, 4)))


@pytest.mark.network
def test_resnet_50(resnet):
    report = audit(resnet, (1, 3, 224, 224))
    assert sum(layer.uneven for layer in report.layers) == 5
    assert report.even_sizes == ((193, 193), (225, 225))
    assert not any(layer.uneven for layer in audit(resnet, (1, 3, 225, 225)).layers)
