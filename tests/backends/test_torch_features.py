"""Every layer under PyTorch's compilers, exporters and transforms."""

import copy
import pickle

import pytest
import torch
from effort import only
from layers import LAYERS
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from tracers import as_onnx

from anypad import Sides, nn, pad_to


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    return LAYERS[request.param]()


def check_with_gradients(run, layer, shape=(3, 2, 7, 10)):
    x = torch.rand(shape, requires_grad=True)
    results = run(x), layer(x)
    assert_close(*results, rtol=1e-4, atol=1e-5)
    upstream, leaves = torch.rand_like(results[0]), [x, *layer.parameters()]
    gradients = [torch.autograd.grad(y, leaves, upstream) for y in results]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


class AllLayers(torch.nn.Module):
    """They share one compilation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(make() for make in LAYERS.values())

    def forward(self, x):
        return torch.cat([layer(x).flatten() for layer in self.layers])


@pytest.mark.slow
def test_compiled_for_one_size(inductor):
    layers = AllLayers()
    check_with_gradients(torch.compile(layers, fullgraph=True, dynamic=False), layers)


def check_one_program(layer, backend, shapes):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in shapes:
            check_with_gradients(compiled, layer, shape)


SHAPES = [(3, 2, 17, 20), (4, 2, 18, 24), (5, 2, 23, 26)]


@pytest.mark.slow
def test_compiled_once_for_all_sizes(layer):
    """One by one, because symbolic sizes make the time grow faster than the program."""
    check_one_program(layer, "eager", SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("layer", only(["walls", "globe"], of=LAYERS), indirect=True)
def test_inductor_follows_the_size(inductor, layer):
    if not hasattr(layer, "weight"):
        check_one_program(layer, "inductor", SHAPES)
        return
    # Inductor compiles PyTorch's own convolution again for a new width or a greater height.
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for shape in [(3, 2, 17, 20), (4, 2, 14, 20)]:
        check_with_gradients(compiled, layer, shape)


@pytest.mark.slow
def test_dynamic_sizes_on_both_sides_of_a_width():
    layer = nn.Pad((7, 9), Sides("reflect", "antisymmetric"), axes=-1)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (12, 3, 5, 8, 20):
        check_with_gradients(compiled, layer, (2, size))


@pytest.mark.slow
@pytest.mark.parametrize("strict", only([False], of=[False, True]))  # Dynamo reads them above.
def test_exported_for_one_size(strict):
    layers, x = AllLayers().eval(), torch.rand(3, 2, 7, 10)
    program = torch.export.export(layers, (x,), strict=strict)
    for run in (program.module(), as_onnx(program)):
        assert_close(run(x), layers(x), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_an_exported_program_compiles_with_its_gradient(inductor):
    class Model(torch.nn.Module):
        def forward(self, x):
            return pad_to(x, (16, 16), axes=(2, 3), side="both", mode=["reflect", "edge"])[0]

    x = torch.rand(3, 20, 9, 11).contiguous(memory_format=torch.channels_last)
    sizes = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Model(), (x,), dynamic_shapes=[sizes]).module()
    results = torch.compile(program, dynamic=False)(x.requires_grad_()), Model()(x)
    assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in results])


def test_func(layer):
    check_with_gradients(lambda x: torch.vmap(layer)(x[:, None])[:, 0], layer)
    x = torch.rand(1, 2, 4, 4)
    expected = torch.autograd.functional.jacobian(layer, x)
    assert_close(torch.func.jacrev(layer)(x), expected)
    assert_close(torch.func.jacfwd(layer)(x), expected)


def test_autocast(layer):
    x = torch.rand(3, 2, 7, 10, requires_grad=True)
    with torch.autocast("cpu"):
        y = layer(x)
    assert y.dtype == (torch.bfloat16 if hasattr(layer, "weight") else torch.float32)
    leaves = [x, *layer.parameters()]
    gradients = [torch.autograd.grad(result.sum(), leaves) for result in (y, layer(x))]
    assert_close(*gradients, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(layer, reentrant):
    x = torch.rand(3, 2, 7, 10, requires_grad=True)
    checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(layer(x).square().sum(), x)[0])


def test_the_meta_device(layer):
    x = torch.rand(3, 2, 7, 10)
    shape, x = layer(x).shape, x.to("meta").requires_grad_()
    y = layer.to("meta")(x)
    y.sum().backward()
    assert (y.shape, y.device.type, x.grad.shape) == (shape, "meta", x.shape)


@pytest.mark.slow
def test_copies_and_traces(layer):
    x = torch.rand(3, 2, 7, 10)
    with torch.no_grad():
        traced = torch.jit.trace(layer, torch.rand_like(x))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), traced):
        assert_close(twin(x), layer(x))
