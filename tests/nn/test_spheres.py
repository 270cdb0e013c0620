"""Networks on grids of faces: converted, compiled and exported."""

import copy
import itertools
import pickle

import jax
import numpy as np
import pytest
import torch
from effort import only, slow
from jobs import distinct
from layers import noise
from libraries import assert_close
from torch.nn import functional
from tracers import (
    dynamo,
    export,
    jit_trace,
    onnx_by_torchscript,
    programs,
    strict_export,
    symbolic_make_fx,
)

from anypad import CubedSphere, Faces, HEALPix, NorthFold, Pole, Sides, nn, pad, pad_adjoint
from anypad.audit import audit

PLANE = {"axes": (-2, -1)}
LINKS = {(0, "right"): (1, "top", True), (1, "bottom"): (2, "top", False)}
GRIDS = [HEALPix(-4), CubedSphere(-4, "opengl"), Faces(-4, LINKS)]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3, padding=1),
        torch.nn.MaxPool2d(3, 1, 1),
        torch.nn.Conv2d(3, 3, 3, 2, 1),
        torch.nn.AvgPool2d(3, 1, 1),
        torch.nn.ConvTranspose2d(3, 3, 4, 2, 1),
        torch.nn.ZeroPad2d(2),
        torch.nn.Conv2d(3, 2, 5),
    ).double()


@pytest.mark.parametrize("grid", GRIDS, ids=repr)
def test_a_converted_network_pads_each_layer_from_the_next_face(grid):
    plain, x = network(), noise(24, 2, 6, 6)

    def padded(x, width):
        return pad(x, width, grid, **PLANE)

    h = functional.conv2d(padded(x, 1), plain[0].weight, plain[0].bias)
    h = functional.max_pool2d(padded(h, 1), 3, 1)
    h = functional.conv2d(padded(h, 1), plain[2].weight, plain[2].bias, 2)
    h = functional.avg_pool2d(padded(h, 1), 3, 1)
    h = functional.conv_transpose2d(h, plain[4].weight, None, 2)
    h = pad_adjoint(h, 1, grid, **PLANE) + plain[4].bias[:, None, None]
    expected = plain[6](padded(h, 2))
    converted = nn.convert(copy.deepcopy(plain), grid)
    assert converted.state_dict().keys() == plain.state_dict().keys()
    for model in (converted, pickle.loads(pickle.dumps(converted))):
        assert_close(model(x), expected)
        assert_close(
            *[torch.autograd.grad(y.square().sum(), x, None, True)[0] for y in (model(x), expected)]
        )


def test_a_network_on_healpix_commutes_with_a_quarter_turn_of_the_globe():
    model, x = nn.convert(network(), HEALPix(-4)), noise(12, 2, 8, 8)

    def turned(x):
        return x.unflatten(0, (3, 4)).roll(1, 1).flatten(0, 1)

    assert_close(model(turned(x)), turned(model(x)))


@pytest.mark.parametrize(
    ("mode", "south"),
    [
        (CubedSphere(-4), 1),
        ([Pole(-1), "wrap"], 1),
        ([Sides("edge", NorthFold(-1, "F")), "wrap"], 0.75),
    ],
)
def test_a_converted_upsampling_leaves_no_seam(mode, south):
    layer, taps = (
        torch.nn.ConvTranspose2d(1, 1, 4, 2, 1, bias=False),
        torch.tensor([1, 3, 3, 1]) / 4,
    )
    layer.weight.data[:] = taps.outer(taps)
    y = nn.convert(layer, mode)(torch.ones(6, 1, 4, 4))
    assert (y[:, :, 1:] == 1).all() and (y[:, :, 0] == south).all()
    assert nn.convert(layer, "zeros")(torch.ones(6, 1, 4, 4))[0, 0, -1, 3] == 0.75


@pytest.mark.slow
def test_a_model_exported_with_a_dynamic_batch_takes_one_sphere():
    model, shapes = nn.convert(network()[:1], HEALPix(-4)), [{0: 12 * torch.export.Dim("spheres")}]
    program = torch.export.export(model, (noise(24, 2, 4, 4),), dynamic_shapes=shapes).module()
    for x in (noise(12, 2, 4, 4), noise(60, 2, 4, 4)):
        assert_close(program(x), model(x))


def test_a_volume_on_a_sphere_has_its_own_mode_for_the_levels():
    modes = ["replicate", HEALPix(-5), HEALPix(-5)]
    layer, x = nn.Conv3d(1, 1, 3, padding=1, padding_mode=modes).double(), noise(12, 1, 2, 3, 3)
    padded = pad(x, 1, modes, axes=(2, 3, 4))
    assert_close(layer(x), functional.conv3d(padded, layer.weight, layer.bias))


def test_the_indices_of_a_max_pool_cannot_name_another_face():
    with pytest.raises(ValueError, match="no index"):
        nn.MaxPool2d(3, 1, 1, return_indices=True, padding_mode=HEALPix(-4))
    torus = {(0, "right"): (1, "left", False), (1, "right"): (0, "left", False)}
    with pytest.raises(ValueError, match="no index"):
        nn.MaxPool2d(3, 1, 1, return_indices=True, padding_mode=Faces(-4, torus))


def test_a_layer_with_one_axis_keeps_its_mode():
    model = torch.nn.ModuleList([torch.nn.Conv1d(1, 1, 3, padding=1), network()])
    nn.convert(model, HEALPix(-4))
    assert model[0].padding_mode == "zeros" and type(model[1][0]) is nn.Conv2d


def test_the_audit_follows_paths_across_seams():
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode=CubedSphere(-4, corners=0))
    expected = pad_adjoint(
        functional.conv_transpose2d(torch.ones(6, 1, 4, 4), torch.ones(1, 1, 3, 3)),
        1,
        layer.padding_mode,
        **PLANE,
    )
    assert_close(
        audit(layer, (6, 1, 4, 4)).foveation, (expected[0, 0] / expected.max()).double(), 1e-6
    )


class Sphere(torch.nn.Module):
    def __init__(self, grid, width):
        super().__init__()
        self.grid, self.width = grid, width

    def forward(self, x):
        y = pad(x, self.width, self.grid, **PLANE)
        return pad_adjoint(y * y, 1, self.grid, **PLANE)


def values(*shape):
    return torch.from_numpy(distinct(shape, sum(shape), "float32"))


@pytest.mark.parametrize(
    ("tracer", "grid", "width"),
    [
        (jit_trace, HEALPix(-4), 3),
        slow(jit_trace, CubedSphere(-4, vector_axis=-3), 2),
        *[slow(t, HEALPix(-4), 1) for t in (onnx_by_torchscript, export, symbolic_make_fx, dynamo)],
        # Dynamo reads the same code in the test of the steps that a GPU would run.
        pytest.param(
            strict_export, HEALPix(-4), 1, marks=[pytest.mark.slow, pytest.mark.exhaustive]
        ),
    ],
)
def test_a_trace_follows_the_batch_and_the_faces_size(tracer, grid, width):
    module = nn.Pad(width, grid, **PLANE)
    traced = tracer(module, values(24, 2, 7, 7))
    for program, shape in itertools.product(programs(traced), [(24, 2, 7, 7), (36, 2, 4, 4)]):
        assert_close(program(values(*shape)), module(values(*shape)), 1e-6)


@pytest.mark.slow
def test_an_input_that_the_grid_refuses_fails_in_its_trace():
    traced = jit_trace(Sphere(HEALPix(-4), 3), values(24, 2, 7, 7))
    assert_close(traced(values(12, 2, 3, 3)), Sphere(HEALPix(-4), 3)(values(12, 2, 3, 3)), 1e-6)
    for shape in [(24, 2, 5, 6), (24, 2, 6, 5), (20, 2, 5, 5), (24, 2, 2, 2)]:
        with pytest.raises(RuntimeError):
            traced(values(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("depth", only([1], of=[1, 3]))
def test_a_compiled_network_trains(inductor, depth):
    model = nn.convert(network()[:depth], HEALPix(-4))
    compiled = torch.compile(model, fullgraph=True)
    for x in (noise(24, 2, 6, 6), noise(36, 2, 8, 8)):
        leaves = [x, *model.parameters()]
        found = [torch.autograd.grad(f(x).square().sum(), leaves) for f in (compiled, model)]
        torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid",
    [CubedSphere(-4, "belt", corners=2.5, vector_axis=-3), Faces(-4, LINKS, outside=-1.5)],
    ids=["cube", "tiles"],
)
def test_the_other_grids_compile_and_export(grid):
    module, x = nn.Pad(2, grid, **PLANE), noise(12, 2, 3, 3)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for program in (compiled, torch.export.export(module, (x,)).module()):
        assert_close(program(x), module(x))
        assert_close(*[torch.autograd.grad(f(x).square().sum(), x)[0] for f in (program, module)])
    step = jax.jit(lambda x: pad(x, 2, grid, **PLANE))
    assert_close(jax.export.export(step)(x.detach().numpy()).call(x.detach().numpy()), module(x))


@pytest.mark.slow
def test_dynamo_traces_the_steps_that_a_gpu_would_run(setting):
    setting("engine", "portable")
    module, x = nn.Pad(1, HEALPix(-4), **PLANE), values(24, 2, 5, 5)
    assert_close(torch.compile(module, fullgraph=True, dynamic=True, backend="eager")(x), module(x))


@pytest.mark.slow
def test_jax_compiles_maps_and_exports_a_grid():
    grid = HEALPix(-4)

    def step(x):
        y, pull_back = jax.vjp(lambda x: pad(x, 3, grid, **PLANE), x)
        return pull_back(y)[0]

    def expected(x):
        return pad_adjoint(pad(x, 3, grid, **PLANE), 3, grid, **PLANE)

    large = distinct((2, 24, 4, 40, 40))
    assert "anypad" in jax.jit(step).lower(large).as_text()
    assert_close(jax.jit(jax.vmap(step))(large), expected(large))
    shape = jax.export.symbolic_shape("12 * b, 2, n, n", constraints=["n >= 3"])
    exported = jax.export.export(jax.jit(step))(jax.ShapeDtypeStruct(shape, np.float64))
    for x in (distinct((12, 2, 3, 3)), distinct((36, 2, 5, 5))):
        assert_close(exported.call(x), expected(x))
