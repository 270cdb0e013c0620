"""What PyTorch's tracers make is right at other sizes than the one they saw, or fails there."""

import pytest
import torch
from effort import examples, only, pairs
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, LINEAR, distinct, jobs
from layers import LAYERS
from libraries import assert_close
from torch.fx.experimental.proxy_tensor import make_fx
from tracers import (
    RECORDERS,
    TRACERS,
    dynamo,
    export,
    fx_trace,
    jit_trace,
    programs,
    strict_export,
    symbolic_make_fx,
)

from anypad import (
    Circular,
    Constant,
    Dirichlet,
    Neumann,
    NorthFold,
    Pole,
    Reflect,
    Sides,
    Statistic,
    fill_halo,
    nn,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)
from anypad.compat import torch_pad


@pytest.fixture(autouse=True)
def composed(request, setting):
    """Dynamo then gets the operations that it would get on a GPU, and not our operator."""
    if "dynamo" in request.node.name:
        setting("engine", "portable")


class Calls(torch.nn.Module):
    """Several functions of one input, so that they share a trace."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.layers = torch.nn.ModuleList(f for f in functions if isinstance(f, torch.nn.Module))

    def forward(self, x):
        return torch.cat([function(x).flatten() for function in self.functions])


def values(*shape):
    return torch.from_numpy(distinct(shape, sum(shape), "float32"))


def check(tracer, functions, seen, others, refused=()):
    """An exported program checks what PyTorch's own operations assumed of the sizes, such as that
    no length on the way is 1. It refuses exactly the last lengths in `refused`, and ONNX none."""
    torch.manual_seed(0)
    module = Calls(*functions).eval()
    traced = tracer(module, values(*seen))
    for program in programs(traced):
        has_guards = tracer in (export, strict_export) and isinstance(program, torch.nn.Module)
        for shape in [seen, *others]:
            x = values(*shape)
            if has_guards and shape[-1] in refused:
                with pytest.raises(AssertionError, match="Guard failed"):
                    program(x)
            else:
                assert_close(program(x), module(x), 1e-5)


def quick_first(tracers):
    """The TorchScript tracer takes the same path as the others, in a hundredth of the time."""
    return [pytest.param(t, marks=[] if t is jit_trace else pytest.mark.slow) for t in tracers]


def matrix(tracers, cases, costly):
    """Each tracer takes every case, but a `costly` one takes those that are listed for it."""
    usual = dict.fromkeys(tracers, cases) | costly
    return pytest.mark.parametrize(("tracer", "case"), pairs(usual, cases, quick=[jit_trace]))


def crop_or_pad(x):
    return torch_pad(x, (1, 7 - x.shape[-1]), "circular")


def round_trip(x):
    y, widths = pad_to(x, multiple_of=4, axes=-1, side="both", mode="linear_ramp")
    return unpad(y.cumsum(-1), widths)


def batch(x):
    padded, mask = pad_batch([x[0], x[0, :, 1:], x[1]], axes=1, side="before", mode="edge")
    return padded + 10 * mask


GROUPS = {
    "copies": [
        lambda x: pad(x, {-1: (5, 1)}, Sides("circular", "reflect")),
        lambda x: pad(x, {-1: (-1, 9), 0: 1}, {-1: "symmetric", 0: Sides(3, "edge")}),
    ],
    "sums": [
        lambda x: pad(x, {-1: (5, 4)}, Sides("antireflect", "antisymmetric")),
        lambda x: pad(x, {-1: 2}, Sides(Neumann(2), "extrapolate")),
        lambda x: pad(x, {-1: 2}, Sides(Statistic("mean", 4), "median")),
    ],
    "factors": [
        lambda x: pad(x, {-1: (7, 5)}, Sides(Circular(0.9, 1), Reflect(-1))),
        lambda x: pad_adjoint(x, {-1: (0, 1)}, Circular(0.5)),
        lambda x: pad(x, {-1: (0, 1), 0: 1}, {-1: NorthFold(0, "F", sign=-1), 0: "wrap"}),
    ],
    "adjoints": [
        lambda x: pad_adjoint(pad(x, {-1: (7, 2)}, 1), {-1: (7, 2)}, Sides("reflect", "edge")),
        lambda x: pad_adjoint(x, {-1: (-2, 1)}, Statistic("mean", 3)),
    ],
    "sums at a fixed place": [lambda x: pad_adjoint(pad(x, {-1: 1}, 1), {-1: 1}, "edge")],
    "sizes": [
        lambda x: pad_to(x, 16, axes=-1, mode="reflect")[0],
        lambda x: pad_to(x, multiple_of=4, axes=-1, side="both", mode="circular")[0],
    ],
    "windows": [
        lambda x: window(x, -3, 9, "reflect", axes=-1),
        lambda x: pad_to(x, 6, axes=-1, side="both", mode="edge", crop=True)[0],
    ],
    "views": [round_trip],
    "signs": [crop_or_pad, batch],
}


# A strict export runs Dynamo too, so Dynamo reads each group once.
@matrix(
    TRACERS,
    GROUPS,
    {
        export: ["copies", "sums", "factors", "adjoints", "sizes", "views"],
        strict_export: ["sums", "factors", "adjoints", "sums at a fixed place", "windows", "signs"],
        dynamo: ["copies", "sizes", "views"],
    },
)
def test_functions_follow_the_size(tracer, case):
    lengths = (3, 16) if tracer is dynamo else (2, 3, 4, 5, 7, 8, 15, 16)
    # The view is then the whole, or a length on the way is 1.
    short = dict.fromkeys(["signs", "factors", "sums at a fixed place"], (2,))
    refused = {"views": (4, 8, 16), **short}.get(case, ())
    check(tracer, GROUPS[case], (3, 2, 13), [(2, 2, n) for n in lengths], refused)


@pytest.mark.slow
@pytest.mark.parametrize("group", only(GROUPS.keys() - {"factors", "signs"}, of=GROUPS))
def test_our_operator_follows_the_size(group):
    check(dynamo, GROUPS[group], (3, 2, 13), [(2, 2, 3), (2, 2, 16)])


@pytest.mark.parametrize("tracer", quick_first(RECORDERS))
def test_a_trace_of_a_short_axis_follows_a_long_one(tracer):
    check(tracer, GROUPS["copies"], (4, 2, 3), [(2, 2, 5), (3, 2, 20)])


# Dynamo's way through the layers is tested where they are compiled.
@matrix(
    [tracer for tracer in (*RECORDERS, fx_trace) if tracer is not strict_export],
    [name for name in LAYERS if name != "functions"],
    {export: ["flat pads", "globe", "strided zeros", "partial", "max", "average"]},
)
def test_layers_follow_the_size(tracer, case):
    shapes = [(2, 2, 3, 2), (4, 2, 4, 4), (5, 2, 8, 6)]
    refused = (
        (2,) if case in ("strided same", "strided zeros", "max") else ()
    )  # One column is left.
    check(tracer, [LAYERS[case]()], (3, 2, 17, 20), shapes, refused)


class Upsample(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x[..., ::2], output_size=x.shape)


STRIDED = {
    "conv": lambda: nn.Conv1d(2, 1, 4, 2, "same", padding_mode="reflect"),
    "pool": lambda: nn.AvgPool1d(2, 3, "same_lower", ceil_mode=True, padding_mode="circular"),
    "transposed": lambda: Upsample(2, 1, 3, 2, 1, padding_mode="circular"),
}


@matrix(TRACERS, STRIDED, {strict_export: ["transposed"], dynamo: ["pool"]})
def test_windows_follow_the_remainder_of_the_size(tracer, case):
    lengths = (4, 3) if tracer is dynamo else (3, 4, 5, 6, 7, 9)
    # With ceil_mode, PyTorch's pool assumes that its last window starts inside the input.
    refused = (3, 6, 9) if case == "pool" else ()
    check(tracer, [STRIDED[case]()], (3, 2, 14), [(3, 2, n) for n in lengths], refused)


@pytest.mark.slow
def test_known_values():
    traced = torch.jit.trace(lambda x: pad(x, 1, "circular"), torch.arange(3.0))
    assert traced(torch.arange(5.0)).tolist() == [4, 0, 1, 2, 3, 4, 0]
    up_to = dynamo(lambda x: pad_to(x, 8, mode="reflect")[0], torch.arange(2.0))
    assert up_to(torch.arange(2.0)).tolist() == [0, 1] * 4
    conv = dynamo(nn.Conv1d(1, 1, 3, 2, "same", padding_mode="reflect"), torch.ones(1, 1, 8))
    assert [conv(torch.ones(1, 1, n)).shape[-1] for n in (8, 4, 2)] == [4, 2, 1]


REFUSED = {
    "longer than its size": (lambda x: pad_to(x, 9, axes=-1)[0], 10),
    "narrower than its wall": (lambda x: pad(x, {-1: 4}, Dirichlet(1)), 3),
    "too short to reflect": (lambda x: pad(x, {-1: (0, 1)}, "reflect"), 1),
    "odd longitudes": (lambda x: pad(x, {0: 1}, Pole(-1)), 7),
}


@matrix(RECORDERS, REFUSED, {strict_export: ["narrower than its wall"]})
def test_an_input_that_pad_refuses_fails_in_its_trace(tracer, case):
    function, length = REFUSED[case]
    traced, good = tracer(Calls(function).eval(), values(3, 2, 6)), values(3, 2, 4)
    refusal = "(?i)out of (range|data bounds|bounds)|guard|assert|expected|padding size|pad reflect"
    for program in programs(traced):
        assert_close(program(good), function(good).flatten())
        with pytest.raises(Exception, match=refusal):
            program(values(3, 2, length))


def check_job(tracer, job, function, shape, seen):
    """`seen` cells longer on each axis, the job is still valid: longitudes stay even."""
    widths, modes = job.widths, job.modes
    module = Calls(lambda x: function(x, widths, modes))
    example = torch.from_numpy(distinct([n + seen for n in shape]))
    x = torch.from_numpy(distinct(shape, job.seed))
    assert_close(tracer(module, example)(x), module(x))


SMALL = {"ranks": (1, 2), "sizes": (1, 5)}


@pytest.mark.parametrize("tracer", [jit_trace])
@examples(0.5)
@given(job=jobs(EVERY, **SMALL), adjoint=jobs(LINEAR, **SMALL), seen=st.sampled_from([2, 12]))
def test_any_job_follows_the_size(tracer, job, adjoint, seen):
    check_job(tracer, job, pad, job.shape, seen)
    check_job(tracer, adjoint, pad_adjoint, adjoint.padded_shape, seen)


@pytest.mark.slow
@pytest.mark.parametrize("tracer", only([symbolic_make_fx], of=[symbolic_make_fx, dynamo]))
@examples(0.08)
@given(
    job=jobs(EVERY, ranks=(1, 1), sizes=(2, 5)), adjoint=jobs(LINEAR, ranks=(1, 1), sizes=(2, 5))
)
def test_any_job_follows_a_symbolic_size(tracer, job, adjoint):
    check_job(tracer, job, pad, job.shape, 12)
    check_job(tracer, adjoint, pad_adjoint, adjoint.padded_shape, 12)


@matrix(
    [jit_trace, dynamo],
    ["constant", "reflect", "antireflect", "linear_ramp", "mean"],
    {dynamo: ["constant", "linear_ramp", "mean"]},
)
def test_gradients_at_a_width_that_turns_out_zero(tracer, case):
    module = Calls(lambda x: pad_to(x, multiple_of=4, mode=case, side="both")[0])
    traced = tracer(module, values(9).requires_grad_())
    for length in (8, 7, 2):
        x = values(length).requires_grad_()
        assert_close(
            *[torch.autograd.grad(f(x).square().sum(), x)[0] for f in (traced, module)], 1e-6
        )


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_sees_every_operation(mode, pre_dispatch):
    def step(x):
        y = fill_halo(pad(x.detach(), 1, "reflect"), 1, "circular")
        return pad_adjoint(y * pad(x, 1, "extrapolate"), 1, "edge") + pad_batch([x[1:], x])[0][0]

    graph = make_fx(step, tracing_mode=mode, pre_dispatch=pre_dispatch)(values(5).requires_grad_())
    x = values(6)[1:].requires_grad_()
    results = graph(x), step(x)
    assert_close(*results, 1e-6)
    assert_close(*[torch.autograd.grad(y.sum(), x)[0] for y in results], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "mode"), [(False, "wrap"), (True, "constant")])
def test_a_compiled_batch(dynamic, mode):
    def stack(items):
        return pad_batch(items, axes=1, mode=mode)

    compiled = torch.compile(stack, fullgraph=True, dynamic=dynamic, backend="eager")
    for lengths in [(5, 3, 7), (8, 2, 4)]:
        items = [values(2, n) for n in lengths]
        torch.testing.assert_close(compiled(items), stack(items))


# A call, and what makes its fill from a number.
FILLS = {
    "value": (lambda x, fill: pad(x, {0: 1}, value=fill), float),
    "mode": (lambda x, fill: pad(x, {0: 1}, fill), lambda number: Sides(Constant(number), 1)),
    "list": (lambda x, fill: pad(x, {0: 1}, value=fill), lambda number: [number, 1.0]),
    "drop-in": (lambda x, fill: torch_pad(x, (1, 0), value=fill), float),
    "complex": (lambda x, fill: pad(x * 1j, {0: 1}, value=fill).imag, lambda n: complex(1, n)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "case"),
    pairs({"native": ["value", "list", "drop-in"], "portable": ["mode", "complex"]}, FILLS),
)
def test_a_compiled_fill_keeps_its_sign(setting, chosen, case):
    """The first fill is a constant of its program, and the later ones are symbolic."""
    setting("engine", chosen)
    call, make = FILLS[case]
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    numbers = [0.0, -0.0, 0.0, 0.1, -0.0]
    found = [compiled(torch.ones(2, 2).double(), make(n))[0, 0].item() for n in numbers]
    assert repr(found) == repr(numbers)
