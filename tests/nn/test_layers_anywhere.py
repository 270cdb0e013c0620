"""Our layers work where PyTorch's own do."""

import contextlib

import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from layers import LAYERS, RULES, layer_of, noise
from torch.ao import quantization
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from anypad import Sides, nn
from anypad.nn._layers import convolving, folding, pooling

MODES = ["circular", "reflect", "replicate"]
BEFORE = {"product": lambda x: x * 2, "relu": torch.relu, "gelu": torch.nn.functional.gelu}
quantizes = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|observer)")


def twins(kernel_size, mode):
    options = {"padding": kernel_size // 2, "padding_mode": mode}
    ours, theirs = (
        layer_of("Conv", 2, 2, 2, kernel_size, library=n, **options) for n in (nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def gradients(step, layer):
    x = noise(1, 2, 4, 5)
    return torch.autograd.grad(step(layer, x).square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel_size", [1, 3])
@pytest.mark.parametrize("before", ["product", "gelu"])
def test_the_input_may_be_changed_afterwards(mode, kernel_size, before):
    ours, theirs = twins(kernel_size, mode)

    def step(layer, x):
        h = BEFORE[before](x)
        # PyTorch's own takes this only where its pad saves nothing.
        return h.add_(layer(h)) if layer is ours or mode == "circular" else h + layer(h)

    assert_close(gradients(step, ours), gradients(step, theirs))


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_an_input_made_in_inference_mode(kernel_size):
    with torch.inference_mode():
        x = noise(1, 2, 4, 5).detach() * 2
    layers = twins(kernel_size, "circular")
    assert_close(*[torch.autograd.grad(layer(x).square().sum(), layer.weight) for layer in layers])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("before", ["product", "relu"])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_of_which_one_run_is_watched(name, before, watched):
    layer, x = LAYERS[name](), torch.randn(1, 2, 7, 10, requires_grad=True)

    def step(x):
        return layer(BEFORE[before](x)).relu_().square().sum()

    def watch(run):
        return FlopCounterMode(display=False) if run == watched else contextlib.nullcontext()

    with watch("forward"):
        loss = checkpoint(step, x, use_reentrant=False)
    with watch("backward"):
        loss.backward()
    assert_close(x.grad, torch.autograd.grad(step(x), x)[0])


@pytest.mark.parametrize("mode", ["extrapolate", "circular", 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_same_with_and_without_gradients(mode, dtype):
    layer = nn.Conv2d(2, 2, 9, padding=4, padding_mode=mode)
    x = (100 + noise(1, 2, 6, 6)).to(dtype).relu()
    with torch.autocast("cpu"):
        y = layer(x)
        with torch.no_grad():
            assert torch.equal(y, layer(x))
    assert torch.autograd.grad(y.sum(), layer.weight)[0].dtype == torch.float32


def test_autocast_leaves_a_pad_of_the_other_half_precision_alone():
    x, layer = torch.rand(2, 5).half(), nn.Pad(2, "reflect", axes=-1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(torch.vmap(layer)(x), layer(x), rtol=0, atol=0)


def peak_bytes(call):
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        call()
    return max(event.cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(1, 1, 1001, padding="same", padding_mode="partial"),
        nn.AvgPool1d(1001, 1, "causal", count_include_pad=False),
    ],
)
def test_counting_real_cells_takes_no_memory_per_tap(layer):
    x = torch.ones(1, 1, 160_000)
    assert 0 < peak_bytes(lambda: layer(x)) < 27e6


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool"])
def test_a_huge_dilation_on_a_circle_is_a_small_one(kind):
    channels = [] if kind == "MaxPool" else [2, 2]
    options = {"stride": 1, "padding": "same", "padding_mode": "circular"}
    huge, small = (layer_of(kind, 2, *channels, 3, dilation=d, **options) for d in (1_000_003, 3))
    huge.load_state_dict(small.state_dict())
    assert_close(huge(noise(1, 2, 8, 8)), small(noise(1, 2, 8, 8)))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "symmetric", "partial", Sides("edge", 2)])
@pytest.mark.parametrize("padding", ["same", "causal"])
def test_a_huge_dilation_needs_no_huge_border(mode, padding):
    layer = nn.Conv2d(1, 1, 4, padding=padding, dilation=1_000_003, padding_mode=mode)
    assert layer(torch.ones(1, 8, 8)).shape == (1, 8, 8)


@examples(3)
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool"]),
    st.tuples(st.integers(2, 5), st.integers(1, 4), st.integers(1, 3), st.integers(3, 40)),
    st.sampled_from(RULES[1:5]) | st.tuples(st.integers(0, 99), st.integers(0, 9)),
    st.sampled_from(
        ["zeros", "wrap", "reflect", "symmetric", "edge", Sides("mean", "zeros"), None]
    ),
)
def test_a_shortened_dilation_reads_the_same_values(monkeypatch, kind, geometry, padding, mode):
    size, kernel_size, stride, dilation = geometry
    if not isinstance(padding, str):  # Enough for one window, or a few.
        total = dilation * (kernel_size - 1) + padding[1]
        padding = [(padding[0] % (total + 1), total - padding[0] % (total + 1))]
    mode = mode or {"Conv": "partial", "ConvTranspose": "zeros", "MaxPool": None}[kind]
    if kind == "ConvTranspose" and padding == "causal" and mode != "wrap":
        mode = "zeros"  # It takes no other.
    arguments = (
        [kernel_size, stride, padding]
        if kind == "MaxPool"
        else [1, 1, kernel_size, stride, padding]
    )
    layer = layer_of(kind, 1, *arguments, dilation=dilation, padding_mode=mode)
    x = noise(1, size + 10 * (kind == "ConvTranspose" and not isinstance(padding, str)))
    found = layer(x)
    with monkeypatch.context() as patch:
        for module in (convolving, folding, pooling):
            patch.setattr(module, "shortened", lambda windows, *_: windows)
        assert_close(found, layer(x))


def quantizable(*layers):
    model = torch.nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.default_qconfig
    return model


@quantizes
@pytest.mark.parametrize("prepare", [quantization.prepare, quantization.prepare_qat])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose1d])
def test_quantizing_a_convolution_is_refused_by_name(prepare, kind):
    model = quantizable(kind(1, 1, 3, padding=1, padding_mode="circular"))
    with pytest.raises(TypeError, match=f"anypad's {kind.__name__}"):
        prepare(model)
    model[1].qconfig = None
    assert type(prepare(model)[1]) is kind


@quantizes
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ReflectionPad2d(1),
        lambda: nn.Pad(1, "circular", axes=(2, 3)),
        lambda: nn.MaxPool2d(2, 1, "same"),
        lambda: nn.AvgPool2d(3, 1, "causal", False, False, padding_mode=(None, "wrap")),
    ],
)
def test_pads_and_pools_run_in_a_quantized_model(make):
    torch.manual_seed(0)
    model, x = quantizable(make(), torch.nn.Conv2d(2, 2, 3)).eval(), torch.rand(1, 2, 6, 6)
    prepared = quantization.prepare(model)
    prepared(x)
    quantized = quantization.convert(prepared)
    assert quantized[2].weight().is_quantized
    assert_close(quantized(x), model(x), rtol=0, atol=0.03)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "functions"])
def test_fx_shares_the_parameters_and_runs_a_hook_once(name):
    layer, x = LAYERS[name](), torch.rand(1, 2, 7, 10)
    assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))
    layer.register_forward_hook(lambda _, inputs, y: y + 1)
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(layer)).double()
    assert_close(traced(x.double()), layer(x.double()))


def test_scripting_is_refused_by_name_and_a_trace_can_be_scripted():
    layer = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
    with pytest.raises(TypeError, match="anypad's Conv1d"):
        torch.jit.script(torch.nn.Sequential(layer))
    model = torch.jit.script(torch.nn.Sequential(torch.jit.trace(layer, torch.rand(1, 1, 4))))
    x = torch.rand(2, 1, 9)
    assert_close(model(x), layer(x))
