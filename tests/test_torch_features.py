"""Every layer under PyTorch's compilers, exporters and transforms."""

import copy
import pickle

import onnxruntime
import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anypad
from anypad import Dirichlet, Neumann, Pole, Sides, nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Functions(torch.nn.Module):
    def forward(self, x):
        x = anypad.pad(x, {-1: (9, 2), -2: (-1, 1)}, {-1: "reflect", -2: "linear_ramp"})
        return anypad.pad_adjoint(x, 1, "symmetric", axes=(2, 3))


LAYERS = {
    "functions": Functions,
    "flat pads": lambda: torch.nn.Sequential(nn.CircularPad2d((1, 2, 0, 1)), nn.ZeroPad1d(1)),
    "walls": lambda: nn.Pad(
        2, [Sides(Dirichlet(torch.ones(1, 2, 1, 1)), Neumann(0.5)), "antireflect"], axes=(-2, -1)
    ),
    "globe": lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode=[Pole(-1), "circular"]),
    "strided same": lambda: nn.Conv2d(2, 2, 4, 2, "same", padding_mode=("zeros", "circular")),
    "strided zeros": lambda: nn.Conv2d(2, 2, 3, 2, "same"),
    "partial": lambda: nn.Conv2d(2, 2, 3, 1, "causal", padding_mode="partial"),
    "transposed": lambda: nn.ConvTranspose2d(2, 2, 3, 2, "same", padding_mode=("reflect", "wrap")),
    "max": lambda: nn.MaxPool2d(3, 2, "same", padding_mode=(None, "circular")),
    "average": lambda: nn.AvgPool2d(3, 1, "causal", False, False, padding_mode=(None, "edge")),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    torch._dynamo.reset()
    return LAYERS[request.param]()


def check_with_gradients(run, layer, shape=(3, 2, 7, 10)):
    x = torch.rand(shape, requires_grad=True)
    results = run(x), layer(x)
    assert_close(*results, rtol=1e-4, atol=1e-5)
    upstream, leaves = torch.rand_like(results[0]), [x, *layer.parameters()]
    gradients = [torch.autograd.grad(y, leaves, upstream) for y in results]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_dynamo_traces_each_layer_once_for_all_sizes(layer):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 2, 17, 20), (4, 2, 18, 24), (5, 2, 23, 26)]:
            check_with_gradients(compiled, layer, shape)


def test_dynamic_sizes_on_both_sides_of_a_width():
    layer = nn.Pad((7, 9), Sides("reflect", "antisymmetric"), axes=-1)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (12, 3, 5, 8, 20):
        check_with_gradients(compiled, layer, (2, size))


@pytest.mark.parametrize(
    ("names", "dynamic"),
    [(LAYERS, False), *[([name], True) for name in LAYERS]],  # Alone, they compile sooner.
    ids=["static", *[f"dynamic {name}" for name in LAYERS]],
)
# PyTorch 2.13 may load a convolution's backward pass that an earlier run built for other sizes.
@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_the_default_backend(names, dynamic):
    torch._dynamo.reset()
    layers = torch.nn.ModuleList(LAYERS[name]() for name in names)

    def run(x):
        return torch.cat([layer(x).flatten() for layer in layers])

    run.parameters = layers.parameters
    compiled = torch.compile(run, fullgraph=True, dynamic=dynamic)
    for shape in [(3, 2, 17, 20), (4, 2, 19, 24)][: 1 + dynamic]:
        check_with_gradients(compiled, run, shape)


def test_export(layer):
    x, size = torch.rand(3, 2, 17, 20), torch.export.Dim.DYNAMIC
    assert_close(torch.export.export(layer, (x,), strict=True).module()(x), layer(x))
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: size, 2: size, 3: size}])
    other = torch.rand(5, 2, 22, 26)
    assert_close(program.module()(other), layer(other))


def test_onnx(layer):
    x = torch.rand(3, 2, 7, 10)
    model = torch.onnx.export(layer.eval(), (x,), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), layer(x), rtol=1e-4, atol=1e-5)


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


def test_copies_and_traces(layer):
    x = torch.rand(3, 2, 7, 10)
    with torch.no_grad():
        traced = torch.jit.trace(layer, torch.rand_like(x))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), traced):
        assert_close(twin(x), layer(x))
