"""Layers and whole models on DTensors. Each `check_` function runs on every rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from layers import LAYERS, geometries, layer_of, noise
from ranks import MESHES, gathered, mesh_of, split, traffic
from test_dtensor import compare
from torch import nn
from torch.distributed.tensor import distribute_module
from torch.testing import assert_close

import anypad.nn
from anypad import Constant, CubedSphere, Dirichlet, HEALPix, Pole, Sides

pytestmark = pytest.mark.slow
LINEAR = ["zeros", "circular", "reflect", "replicate", Sides("zeros", "symmetric"), "extrapolate"]
MODES = {
    "Conv": [
        *LINEAR,
        "partial",
        Sides("partial", "reflect"),
        Sides("zeros", "partial"),
        Constant(2),
    ],
    "ConvTranspose": LINEAR,
    "MaxPool": [None, None, "circular", "reflect", Sides(None, "replicate")],
    "AvgPool": [None, None, "zeros", "circular", Sides("reflect", None), "mean"],
}


@st.composite
def layers(draw, kind):
    sizes, options = draw(geometries())
    if kind == "ConvTranspose":  # Its padding crops.
        sizes = [size + 4 for size in sizes]
    modes = [draw(st.sampled_from(MODES[kind])) for _ in sizes]
    options["padding_mode"] = draw(st.sampled_from([modes, modes[0]]))
    if kind == "ConvTranspose" and "causal" in options["padding"]:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "circular"]))
    if "Conv" in kind:
        outputs, groups = draw(st.sampled_from([(5, 1), (4, 2), (9, 3), (6, 6)]))
        options |= {"in_channels": 6, "out_channels": outputs, "groups": groups}
    else:
        options["ceil_mode"] = draw(st.booleans())
    if kind == "AvgPool":
        del options["dilation"]
        options["count_include_pad"] = modes[0] is not None or draw(st.booleans())
    shape = (*draw(st.sampled_from([(), (3,)])), 6, *sizes)
    mesh = draw(st.sampled_from(MESHES))
    axes = [draw(st.sampled_from([*range(-len(sizes), 0)] * 2 + [0, 1, None])) for _ in mesh]
    return mesh, axes, kind, shape, options


def check_layer(mesh, axes, kind, shape, options):
    torch.manual_seed(0)
    layer, x = layer_of(kind, len(options["stride"]), **options), noise(*shape).detach()
    if kind == "MaxPool":
        if layer(x).isinf().any():  # A window of absent cells has no index and no gradient.
            return assert_close(layer(split(x, mesh, axes)).full_tensor(), layer(x))
        layer.return_indices = True
        assert_close([each.full_tensor() for each in layer(split(x, mesh, axes))], layer(x))
        layer.return_indices = False
    return compare(layer, x, mesh, axes, *layer.parameters())


@pytest.mark.parametrize("kind", MODES)
@examples(1)
@given(st.data())
def test_any_layer_on_any_axes(on_mesh, kind, data):
    mesh, *case = data.draw(layers(kind))
    on_mesh(check_layer, mesh, *case)


def check_named_layers(mesh, axes):
    torch.manual_seed(0)
    for make in LAYERS.values():
        layer = make().double()
        compare(layer, noise(3, 2, 7, 10).detach(), mesh, axes, *layer.parameters())
    wall = nn.Parameter(noise(2, 1, 10).detach())
    for layer, shape in [
        (layer_of("Conv", 2, 2, 3, 3, padding=1, padding_mode=HEALPix(-4)), (12, 2, 4, 4)),
        (layer_of("ConvTranspose", 2, 2, 3, 4, 2, 1, padding_mode=CubedSphere(-4)), (6, 2, 3, 3)),
        (layer_of("Conv", 2, 2, 3, 3, 1, 1, padding_mode=[Dirichlet(wall), "wrap"]), (1, 2, 5, 10)),
        (layer_of("Conv", 2, 2, 3, 3, 1, 36, 36, padding_mode="circular"), (1, 2, 5, 7)),
        (layer_of("AvgPool", 2, 1, 2, [(4, 3)] * 2, ceil_mode=True), (1, 2, 7, 7)),
        (layer_of("Conv", 2, 2, 3, 1, 2, 5, padding_mode="partial"), (1, 2, 2, 3)),
    ]:
        compare(layer, noise(*shape).detach(), mesh, axes, *layer.parameters())


@pytest.mark.parametrize(("mesh", "axes"), [((4,), [3]), ((2, 2), [0, 2]), ((2, 2), [2, 3])])
def test_spheres_walls_and_far_taps(on_mesh, mesh, axes):
    on_mesh(check_named_layers, mesh, axes)


def received(mesh, layer, axis):
    x = split(noise(4, 2, 8, 16), mesh, [axis])
    with traffic() as seen:
        layer.double()(x)
    assert not seen["collectives"]
    return {peer: size // (8 * 4 * 2) for peer, size in seen["irecv"]}


@pytest.mark.parametrize(
    ("layer", "axis", "cells"),
    [
        (anypad.nn.Conv2d(2, 5, 3, padding=1, padding_mode="circular"), 3, {1: 8, 3: 8}),
        (anypad.nn.Conv2d(2, 5, 3, padding=1), 3, {1: 8}),
        (anypad.nn.Conv2d(2, 5, 3, 2, 1, padding_mode="circular"), 3, {3: 8}),
        (anypad.nn.Conv2d(2, 5, 1), 3, {}),
        (anypad.nn.Conv2d(2, 5, 3, padding=1, padding_mode="reflect"), 0, {}),
        (anypad.nn.MaxPool2d(2), 3, {}),
        (anypad.nn.ConvTranspose2d(2, 2, 4, 2, 1, padding_mode="wrap"), 3, {1: 16, 3: 16}),
    ],
)
def test_a_layer_receives_only_what_its_windows_cover(on_mesh, layer, axis, cells):
    assert on_mesh(received, (4,), layer, axis)[0] == cells


class Network(nn.Module):
    """With layers that pad, layers that do not, and functions."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GELU(), nn.AvgPool2d(2))
        self.middle = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3), nn.ReLU(True))
        self.up, self.head = nn.ConvTranspose2d(4, 4, 4, 2, 1), nn.Conv2d(6, 2, 1)
        self.kernel = nn.Parameter(torch.randn(4, 1, 2, 2))

    def forward(self, x):
        y = self.down(x)
        y = F.max_pool2d(y + self.middle(y), 3, 1, 1)
        y = F.conv2d(F.pad(y, (0, 1, 0, 1)), self.kernel, groups=4)
        return self.head(torch.cat([x, self.up(y)], 1))


def check_training(mesh, axes, weights):
    torch.manual_seed(0)
    single = anypad.nn.convert(Network().double(), [Pole(-1), "circular"])
    sharded, x, target = copy.deepcopy(single), noise(3, 2, 8, 20), noise(3, 2, 8, 20).cos()
    if weights == "replicated":
        distribute_module(sharded, mesh_of(mesh))
    elif weights == "compiled":
        sharded.compile(backend="aot_eager")

    def train(model, x, target):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append((model(x) - target).square().sum())
            losses[-1].backward()
            optimizer.step()
        return [*map(gathered, [*losses, *model.parameters()])]

    data = x.detach(), target.detach()
    assert_close(train(sharded, *[split(each, mesh, axes) for each in data]), train(single, *data))


@pytest.mark.parametrize(
    ("mesh", "axes", "weights"),
    [
        ((2, 2), [0, 3], "plain"),
        ((2, 2), [3, 2], "replicated"),
        ((4,), [3], "plain"),
        ((2,), [3], "compiled"),
    ],
)
def test_a_converted_network_trains_as_in_one_process(on_mesh, mesh, axes, weights):
    on_mesh(check_training, mesh, axes, weights)


def check_layers_that_keep_their_mode(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 2, 2), nn.ConvTranspose2d(2, 2, 4, 2, 1)).double()
    anypad.nn.convert(model, "reflect")
    compare(model, noise(2, 2, 6, 10).detach(), mesh, [3], *model.parameters())


def test_layers_that_keep_their_mode_still_exchange_halos(on_mesh):
    on_mesh(check_layers_that_keep_their_mode, (2,))


def check_one_graph(mesh):
    torch.manual_seed(0)
    layer, x = anypad.nn.Conv2d(2, 3, 3, padding=1).double(), noise(2, 2, 6, 8)
    expected = layer(x)
    compiled = torch.compile(
        distribute_module(layer, mesh_of(mesh)), backend="eager", fullgraph=True
    )
    with pytest.warns(UserWarning, match="may gather"):
        assert_close(compiled(split(x, mesh, [3])).full_tensor(), expected)


def test_one_graph_is_right_and_warns(on_mesh):
    on_mesh(check_one_graph, (2,))


def check_autocast(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(anypad.nn.Conv2d(2, 4, 3, 1, 1), anypad.nn.ConvTranspose2d(4, 2, 3))
    x = torch.randn(2, 2, 6, 8)
    with torch.autocast("cpu"):
        y, expected = model(split(x, mesh, [3])), model(x)
    assert y.dtype == torch.bfloat16
    assert_close(y.float().full_tensor(), expected.float(), atol=0.02, rtol=0)
    y.sum().backward()
    assert all(weight.grad.dtype == torch.float32 for weight in model.parameters())


def test_autocast(on_mesh):
    on_mesh(check_autocast, (2,))
