"""convert reaches what a model's own code calls, and nothing else."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from effort import only, pairs
from hypothesis import given
from hypothesis import strategies as st
from networks import Net, in_the_middle, noise, seam
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anypad
from anypad import Constant, HEALPix, NorthFold, Pole, Sides
from anypad.audit import find_seam
from anypad.nn import convert, revert

WEIGHT, X = noise(2, 2, 3, 3), noise(1, 2, 8, 12)


def wrapped(function, mode="circular", **options):
    return convert(Net(function), mode, **options)


CALLS = {
    "conv": lambda x: F.conv2d(x, WEIGHT, padding=1),
    "conv by name": lambda x: torch.conv2d(input=x, weight=WEIGHT, padding="same", dilation=2),
    "conv_transpose": lambda x: F.conv_transpose2d(x, WEIGHT, WEIGHT[0, :, 0, 0], 2, 1, 1),
    "convolution": lambda x: torch.convolution(x, WEIGHT, None, [2], [1], [1], False, [0], 1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "with indices": lambda x: F.max_pool2d(x, 3, 1, 1, return_indices=True)[0],
    "an overhang": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 5, 1, 2, count_include_pad=False),
    "pad": lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), WEIGHT, stride=2),
    "constant_pad_nd": lambda x: F.conv2d(torch.constant_pad_nd(x, [1] * 4), WEIGHT),
    "ATen's packet": lambda x: torch.ops.aten.max_pool2d(x, [3, 3], [1, 1], [1, 1]),
    "ATen's overload": lambda x: torch.ops.aten.avg_pool2d.default(x, [3, 3], [1, 1], [1, 1]),
    "fold": lambda x: F.fold(F.unfold(x, 3, padding=1).sin(), x.shape[2:], 3, padding=1),
    "channels last": lambda x: F.conv2d(
        F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).permute(0, 3, 1, 2), WEIGHT
    ),
    "cropped": lambda x: F.conv_transpose2d(x, WEIGHT, stride=2)[..., :-1, 1:],
    "padded twice": lambda x: F.conv2d(F.conv2d(F.pad(x, [1] * 4), WEIGHT, padding=1), WEIGHT),
    "pad by reflection": lambda x: F.conv2d(F.pad(x, [1] * 4, mode="reflect"), WEIGHT),
    "pad of the rows": lambda x: F.avg_pool2d(F.pad(x, (0, 0, 2, 0), value=3.0), (3, 1), 1),
    "pad with channels": lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1, 0, 2), value=5.0), 3, 1),
    "unfold": lambda x: F.unfold(x, 3, padding=1).view(1, -1, *x.shape[2:]),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, [3 * n for n in x.shape[2:]], mode="bicubic"),
    "by a fraction": lambda x: F.interpolate(x, scale_factor=(1.5, 0.75), mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, None, 0.25, "bicubic", antialias=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_wraps(name):
    expected = in_the_middle(CALLS[name], X)
    assert not torch.allclose(CALLS[name](X), expected)
    assert_close(wrapped(CALLS[name])(X), expected)


@pytest.mark.parametrize("name", CALLS)
def test_none_leaves_each_call_its_own_boundary(name):
    function = CALLS[name]
    width = function(X).shape[-1]
    expected = function(X.tile(3))[..., width : 2 * width]
    assert_close(wrapped(function, (None, "circular"))(X), expected)


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    x, weight = noise(1, 2, *[4] * rank), noise(2, 2, *[3] * rank)

    def function(x):
        x = getattr(F, f"conv{rank}d")(F.pad(x, [1] * 2 * rank), weight)
        x = getattr(F, f"conv_transpose{rank}d")(x, weight, padding=1)
        x = getattr(F, f"avg_pool{rank}d")(x, 3, 1, 1)
        return F.interpolate(x, scale_factor=2, mode="linear" if rank == 1 else "trilinear")

    assert_close(wrapped(function)(x), in_the_middle(function, x))
    if rank == 3:  # A short sequence names the last axes.
        assert_close(wrapped(function, ["circular"] * 2)(x), in_the_middle(function, x, (3, 4)))
    else:
        with pytest.raises(ValueError, match="Net.* has 1 spatial axes, not 2"):
            wrapped(function, ["circular"] * 2)(x)


@given(
    st.integers(1, 9), st.integers(1, 20), st.sampled_from(["bilinear", "bicubic"]), st.booleans()
)
def test_interpolation_by_any_ratio(size, length, mode, antialias):
    x, options = noise(1, 1, 3, size), {"mode": mode, "antialias": antialias}
    found = wrapped(partial(F.interpolate, size=(5, length), **options), (None, "wrap"))(x)
    assert_close(
        found, F.interpolate(x.tile(9), (5, 9 * length), **options)[..., 4 * length :][..., :length]
    )


def test_corners_are_aligned_only_on_axes_that_have_them():
    resize = partial(F.interpolate, mode="bilinear")
    found = wrapped(partial(resize, scale_factor=2, align_corners=True), (None, "wrap"))(X)
    columns = resize(X.tile(3), scale_factor=(1, 2))[..., 24:48]
    assert_close(found, resize(columns, scale_factor=(2, 1), align_corners=True))


@pytest.mark.parametrize(
    "mode",
    [
        *("partial", "reflect", 0.5, Constant(torch.tensor(2.0)), (Pole(-1), "circular")),
        *((Sides("replicate", NorthFold(-1, "F")), "circular"), HEALPix(-4), "antiperiodic"),
    ],
    ids=str,
)
def test_functions_do_what_converted_layers_do(mode):
    def functions(x):
        x = F.max_pool2d(F.conv2d(F.pad(x, [1] * 4), WEIGHT, padding=1), 3, 1, 1)
        return F.avg_pool2d(x, 3, 1, 1)

    layers = nn.Sequential(
        *(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3, padding=1, bias=False)),
        *(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)),
    )
    layers[1].weight, x = nn.Parameter(WEIGHT), noise(12, 2, 6, 6)
    assert_close(wrapped(functions, mode)(x), convert(layers, mode)(x))


@pytest.mark.parametrize("mode", [(Pole(-1), "circular"), HEALPix(-4)], ids=str)
def test_interpolation_on_a_sphere(mode):
    x, resize = noise(12, 1, 4, 4), CALLS["bilinear"]
    expected = resize(anypad.pad(x, 1, mode, axes=(-2, -1)))[..., 2:-2, 2:-2]
    assert_close(wrapped(resize, mode)(x), expected)


def test_the_overhang_of_a_layer_wraps():
    layer = nn.MaxPool2d(3, 2, ceil_mode=True)
    expected = in_the_middle(layer, X)
    assert_close(convert(layer, "circular")(X), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)),
        lambda x: F.pad(x.permute(0, 2, 3, 1), (0, 1)),
        lambda x: F.pad(x.flatten(2).mT, (0, 0, 1, 0)),
        lambda x: F.pad(x.mean((2, 3)), (0, 1, 0, 0)),
        lambda x: F.pad(x > 0, (1, 1, 1, 1)),
        lambda x: F.conv1d(x.mean((2, 3))[:, None], WEIGHT[:1, 0, :1], padding=1),
        lambda x: anypad.pad(x, 1, axes=(2, 3)),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.pad(torch.fft.rfft2(x), (0, 1, 0, 1)),
        lambda x: F.pad(x.view(2, 8, 1, 12, 1, 1), (0, 0, 0, 1, 0, 0, 0, 1)),
    ],
    ids=[
        *("channels", "channels last", "tokens", "embedding", "mask", "1-D", "anypad", "nearest"),
        *("a spectrum", "zeros between cells"),
    ],
)
@pytest.mark.parametrize("mode", ["circular", ("circular", "circular")], ids=str)
def test_calls_that_are_left_alone(function, mode):
    model = Net(lambda x, layer: function(layer(x)), nn.Conv2d(2, 2, 1).double())
    expected = model(X)
    assert torch.equal(convert(model, mode)(X), expected)


def test_kernels_keep_their_own_padding():
    def merged(x, wide, point):
        return F.conv2d(x, wide.weight + F.pad(point.weight, [1] * 4), padding=1)

    def scaled(x, wide, _):
        kernel = F.pad(2 * wide.weight.transpose(0, 1), [1] * 4)
        return F.conv_transpose2d(x, kernel[..., 1:, 1:] + kernel[..., :-1, :-1], None, 2, 1)

    def like_the_image(x, *_):
        kernel = F.conv2d(F.pad(x.detach()[..., :8, :12], [1] * 4), WEIGHT, padding=1)
        return F.conv2d(F.pad(x, [1] * 4), kernel[..., :3, :3])

    layers = nn.Conv2d(2, 3, 3).double(), nn.Conv2d(2, 3, 1).double()
    models = [Net(each, *copy.deepcopy(layers)) for each in (merged, scaled, like_the_image)]
    expected = [in_the_middle(model, X) for model in models]
    for model, truth in zip(models, expected, strict=True):
        assert_close(convert(model, "circular")(X), truth)


def test_a_scale_factor_is_rounded_to_whole_cells():
    found = wrapped(partial(F.interpolate, scale_factor=1.3, mode="bilinear"))(X)
    assert_close(
        found,
        in_the_middle(
            lambda x: F.interpolate(
                x, [x.shape[2] // 8 * 10, x.shape[3] // 12 * 15], mode="bilinear"
            ),
            X,
        ),
    )


def test_zeros_leave_a_pad_of_minus_infinity():
    function = partial(F.pad, pad=(1, 1), value=-torch.inf)
    assert torch.equal(wrapped(function, "zeros")(X), function(X))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(WEIGHT.clone())

    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 1)), self.weight, padding=(1, 0)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.layer = nn.Conv2d(2, 2, 3, padding=1, dtype=torch.float64)
        self.up = nn.Upsample(scale_factor=2, mode="bilinear")

    def encode(self, x):
        return F.avg_pool2d(self.first(x), 3, 2, 1)

    def forward(self, x, scale=1):
        return self.up(self.layer(self.second(self.encode(x)))) * scale


@pytest.fixture
def model():
    torch.manual_seed(0)
    return convert(Model(), "circular")


def is_pytorch_untouched():
    return not torch.overrides.has_torch_function((X,))


def test_every_way_in_holds_the_boundary(model):
    for run in (model, model.forward, model.encode, model.first, model.up):
        assert seam(run, X, 2) < 1e-12
    assert isinstance(model, Model) and type(model).__name__ == "Model"
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert seam(Model(), X, 2) > 0.01


def test_copies_and_pickles(model):
    file, expected = io.BytesIO(), model(X)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins = [copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
    assert all(torch.equal(twin(X), expected) for twin in twins)
    convert(twins[1], "zeros")
    assert torch.equal(model(X), expected)


def test_only_the_last_conversion_counts(model):
    torch.manual_seed(0)
    expected = Model()(X)
    assert torch.equal(convert(model, "zeros")(X), expected)
    assert torch.equal(convert(model, "zeros", functional=False)(X), expected)
    assert (type(model), type(model.up)) == (Model, nn.Upsample)


def test_parametrizations_come_and_go():
    block = nn.utils.parametrizations.weight_norm(Block())
    expected = convert(block, "circular")(X)
    assert seam(copy.deepcopy(block), X, 1) < 1e-12
    nn.utils.parametrize.remove_parametrizations(block, "weight")
    assert_close(block(X), expected)


def skipping():
    torch.manual_seed(0)
    plain, model = Model(), Model()
    model.load_state_dict(plain.state_dict())
    convert(plain.first, "circular")
    pool = wrapped(lambda x: F.avg_pool2d(x, 3, 2, 1))
    expected = plain.up(plain.layer(plain.second(pool(plain.first(X)))))
    return convert(model, "circular", skip=["second", "layer", "up"]), expected


def test_a_skipped_module_is_shielded_from_its_caller():
    model, expected = skipping()
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_it_ends_with_an_exception(error):
    def fail(x):
        assert not is_pytorch_untouched()
        raise error

    with pytest.raises(error):
        convert(Net(lambda x, inner: inner(x), Net(fail)), "circular")(X)
    assert is_pytorch_untouched()


def test_tensors_are_freed_without_the_garbage_collector(model):
    x = X.clone()
    watched = weakref.ref(x)
    gc.disable()
    try:
        model(x)
        del x
        assert watched() is None
    finally:
        gc.enable()


def test_threads_do_not_share_it(model):
    inside, checked = threading.Event(), threading.Event()

    def wait(x):
        inside.set()
        checked.wait(60)
        return is_pytorch_untouched()

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(model, X).result(), model(X))
        waiting = pool.submit(wrapped(wait), X)
        assert inside.wait(60) and is_pytorch_untouched()
        checked.set()
        assert not waiting.result()


def test_under_other_function_modes():
    def forward(x, layer):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
            return layer(x)

    block = Block()
    expected = block(X)
    model = convert(Net(forward, block), "circular", skip="layers")
    with torch.device("cpu"):
        assert torch.equal(model(X), expected)
    assert not torch.overrides.has_torch_function((X,))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpointed_closure(reentrant, depth):
    def step(x):
        return F.conv2d(F.pad(x.sin(), (1, 1)), WEIGHT, padding=(1, 0)).tanh()

    saved = step
    for _ in range(depth):
        saved = partial(checkpoint, saved, use_reentrant=reentrant)
    inputs = [X.clone().requires_grad_() for _ in range(2)]
    for function, x in zip((step, saved), inputs, strict=True):
        wrapped(function)(x).square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)
    assert is_pytorch_untouched()


def test_a_backward_pass_written_by_hand_is_refused_in_training():
    class Blur(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return F.conv2d(x, WEIGHT, padding=1)

    assert seam(wrapped(Blur.apply), X, 1) < 1e-12
    with pytest.raises(ValueError, match="Blur has its own backward pass.*skip"):
        wrapped(Blur.apply)(X.clone().requires_grad_())


def test_gradients(model):
    assert torch.autograd.gradcheck(model, [X[..., :4, :4].clone().requires_grad_()])
    assert_close(torch.vmap(model)(X[None])[0], model(X))


def test_what_would_lose_the_boundary_is_refused(model):
    with pytest.raises(TypeError, match="torch.jit.script"):
        torch.jit.script(model)
    with pytest.raises(TypeError, match="symbolic_trace"):
        torch.fx.symbolic_trace(model)
    with pytest.raises(ValueError, match="TorchScript"):
        convert(torch.jit.trace(Block(), X), "circular")


GRAPHS = {
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "core ATen": lambda model: torch.export.export(model, (X,)).run_decompositions().module(),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRAPHS)
def test_a_graph_module(model, kind):
    torch.manual_seed(0)
    graph = GRAPHS[kind](Model())
    keys, plain, count = list(graph.state_dict()), graph(X), len(graph.graph.nodes)
    assert find_seam(graph, X) is not None
    convert(convert(graph, "reflect"), "circular")
    assert list(graph.state_dict()) == keys
    for each in (graph, copy.deepcopy(graph)):
        each.recompile()
        assert_close(each(X), model(X))
        assert find_seam(each, X) is None
    assert torch.equal(revert(graph)(X), plain) and len(graph.graph.nodes) == count


@pytest.mark.slow
@pytest.mark.parametrize("kind", only(["export"], of=GRAPHS))
def test_a_graph_module_compiles_at_its_first_call(kind):
    block = Block()
    graph = convert(GRAPHS[kind](copy.deepcopy(block)), "circular")
    compiled = torch.compile(graph, fullgraph=True, backend="eager")
    assert_close(compiled(X), in_the_middle(block, X))


# Each of these has a near relative among the other calls, which get symbolic sizes.
VARIANTS = {
    *("conv", "convolution", "max_pool", "with indices"),
    *("pad by reflection", "pad of the rows", "bilinear", "bicubic"),
    *("constant_pad_nd", "ATen's packet", "ATen's overload", "channels last"),
    *("fold", "cropped", "by a fraction"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamic", "name"), pairs({False: VARIANTS, True: CALLS.keys() - VARIANTS}, CALLS)
)
def test_each_call_compiles(name, dynamic):
    model, inputs = wrapped(CALLS[name]), [X.clone()]
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(inputs[0], (2, 3))
        inputs.append(noise(1, 2, 12, 16))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for x in inputs:
        assert_close(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", only([Block], of=[Block, Model]))
def test_inductor_trains_it(kind, inductor):
    torch.manual_seed(0)
    model = convert(kind(), "circular")
    compiled, x = torch.compile(model, fullgraph=True), X.clone().requires_grad_()
    assert_close(*[torch.autograd.grad(each(x).square().sum(), x) for each in (model, compiled)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at a graph's inputs.
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_in_parts(backend):
    def with_break(x, model):
        torch._dynamo.graph_break()
        x = checkpoint(model, F.pad(x, (0, 0)), use_reentrant=False)
        return checkpoint(lambda x: F.avg_pool2d(x, 3, 1, 1), x, use_reentrant=False)

    model, expected = skipping()
    model.second.compile(backend=backend, fullgraph=True)
    model.first = torch.compile(model.first, backend=backend, fullgraph=True)
    assert_close(model(X), expected)
    outer = convert(Net(with_break, skipping()[0]), "circular", skip="layers")
    compiled, x = torch.compile(outer, backend=backend), X.clone().requires_grad_()
    assert_close(*[torch.autograd.grad(each(x).square().sum(), x) for each in (outer, compiled)])
    assert is_pytorch_untouched()


def pool_in_a_cond():
    pool = CALLS["avg_pool"]
    return wrapped(lambda x: torch.cond(x.sum() < 1e9, lambda x: pool(x), torch.sin, (x,)))


@pytest.mark.slow
def test_a_compiled_cond_keeps_the_boundary():
    compiled = torch.compile(pool_in_a_cond(), fullgraph=True, backend="eager")
    assert_close(compiled(X), in_the_middle(CALLS["avg_pool"], X))
    assert is_pytorch_untouched()


@pytest.mark.slow
def test_an_eager_cond_is_refused_rather_than_losing_the_boundary():
    """PyTorch compiles the branches by themselves, and lets none of them enter a function mode."""
    with pytest.raises(RuntimeError, match="(?s)side effect.*TorchFunctionModeStack"):
        pool_in_a_cond()(X)
    assert is_pytorch_untouched()


@pytest.mark.slow
def test_many_models_compile_in_one_process():
    for _ in range(10):
        model = convert(type("Own", (Net,), {})(torch.sin), "circular")
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(X), model(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:While compiling, we found")  # Said of any function mode.
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_follows_new_sizes(model, strict):
    sizes = {axis: 2 * torch.export.Dim(f"half{axis}", min=3, max=99) for axis in (2, 3)}
    program = torch.export.export(model, (X,), dynamic_shapes=[sizes], strict=strict).module()
    for each in (program, torch.jit.trace(model, X)):
        assert_close(each(noise(1, 2, 10, 20)), model(noise(1, 2, 10, 20)))
