"""What `torch.compile` is given for each kind of job, and the operators that it may call."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from effort import examples, pairs
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, LINEAR, distinct, jobs
from libraries import assert_close, assert_same
from torch.autograd import forward_ad

from anypad import Dirichlet, Neumann, Pole, Sides, nn, pad, pad_adjoint, pad_to
from anypad._backends.torch import compiled
from anypad._spec.modes.base import Map, Term, cell_at

pytestmark = pytest.mark.slow
OURS, ADJOINT = ["anypad.pad"], ["anypad.pad_adjoint"]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(compiled, "MIN_CELLS", 1)
    monkeypatch.setattr(compiled, "MIN_CELLS_BESIDE_KERNEL", 1)


def values(*shape, dtype="float64"):
    return torch.from_numpy(distinct(shape, sum(shape), dtype))


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def pads_in(function, *arguments, **options):
    """The pad operations that Dynamo records, once it is sure that the program is right."""
    names = []

    def backend(graph, _):
        targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        names.extend(f"anypad.{t.__name__}" if "anypad." in str(t) else t.__name__ for t in targets)
        return graph

    found = torch.compile(function, backend=backend, fullgraph=True, **options)(*arguments)
    expected = function(*arguments)
    torch.testing.assert_close(found, expected, check_stride=True)
    return [name for name in names if "pad" in name]


@dataclass(frozen=True)
class Decay(Map):
    def terms(self, size, width, k):
        return (Term(cell_at(0), 0.5**k),)


SMALL, LARGE = values(1, 2, 6, 8), values(2, 16, 64, 80)


@pytest.mark.parametrize(
    ("x", "mode", "expected"),
    [
        (SMALL, 1.5, ["constant_pad_nd"]),
        (LARGE, "constant", ["constant_pad_nd"]),
        (SMALL, "reflect", ["reflection_pad2d"]),
        (channels_last(SMALL), Sides("edge", "edge"), ["replication_pad2d"]),
        (SMALL.half().requires_grad_(), "reflect", []),  # Its sums would be rounded many times.
        (SMALL, "circular", []),
        (LARGE, "reflect", OURS),
        (channels_last(LARGE), "reflect", ["reflection_pad2d"]),
        (channels_last(LARGE).requires_grad_(), "reflect", OURS),
        (LARGE, [Pole(3, sign=-1), "circular"], OURS),
        (LARGE, [Neumann(2, 0.5), Dirichlet(LARGE[..., :1])], OURS),
        (LARGE, Dirichlet(torch.tensor(1.0, requires_grad=True)), []),
        (LARGE, "median", []),
        (LARGE, Decay(), []),
    ],
)
def test_the_choice_follows_the_job(x, mode, expected):
    assert pads_in(lambda x: pad(x, 2, mode, axes=(2, 3)), x) == expected


def test_the_adjoint_and_the_other_functions():
    assert pads_in(lambda x: pad_adjoint(x, 2, "wrap", axes=(2, 3)), LARGE) == ADJOINT
    assert pads_in(lambda x: pad_to(x, 90, axes=3, mode="wrap")[0], LARGE) == OURS
    assert pads_in(nn.CircularPad2d(1), SMALL, dynamic=True) == OURS


def test_the_portable_engine_can_be_asked_for(setting):
    setting("engine", "portable")
    assert pads_in(lambda x: pad(x, 2, "wrap"), LARGE) == []


def test_literal_arguments_are_guarded_and_the_planner_is_not():
    def function(x, widths, mode):
        return pad(x, widths, mode), pad(x, {2: 3}, "edge")

    program = torch.compile(function, backend="eager", fullgraph=True)
    program(SMALL, {3: [1, 2]}, "reflect")
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    assert "make_plan" not in str(entry.guard_manager)
    for arguments in [({3: [1, 2]}, 7), ({2: [1, 2]}, 7), ({2: [1, 3]}, 7), ({2: [1, 3]}, 0.5)]:
        torch.testing.assert_close(program(SMALL, *arguments), function(SMALL, *arguments))


def test_bad_arguments_raise_as_they_do_eagerly():
    with pytest.raises(ValueError, match="unknown mode"):
        torch.compile(lambda x: pad(x, 1, "warp"), backend="eager")(LARGE)


@examples(0.15)
@given(jobs(EVERY, ranks=(1, 3)), jobs(LINEAR, ranks=(1, 3)), st.booleans())
def test_any_job_and_its_gradient(any_size, job, linear, is_dynamic):
    torch.compiler.reset()
    arguments, others = (job.widths, job.modes), (linear.widths, linear.modes)

    def function(x, y):
        return pad(x, *arguments), pad_adjoint(y, *others)

    leaves = [torch.tensor(each, requires_grad=True) for each in (job.data(), linear.upstream())]
    if is_dynamic:
        for leaf in leaves:
            torch._dynamo.maybe_mark_dynamic(leaf, 0)
    results = torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves)
    assert_close(results[0], job.expected(job.data()))
    assert_close(results[1], pad_adjoint(linear.upstream(), *others))
    upstream = [torch.tensor(job.upstream()), torch.tensor(linear.data())]
    found, expected = [
        torch.autograd.grad(y, leaves, upstream) for y in (results, function(*leaves))
    ]
    torch.testing.assert_close(found, expected)


def columns_first(x):
    return x.mT.contiguous().mT


LAYOUTS = [torch.clone, channels_last, columns_first]


@pytest.mark.parametrize(
    ("dynamic", "lay_out"),
    pairs({False: [torch.clone, columns_first], True: [channels_last]}, LAYOUTS),
)
def test_inductor_with_its_own_layouts(inductor, any_size, lay_out, dynamic):
    weight = values(16, 16, 3, 3, dtype="float32") / 12

    def function(x):
        y = torch.nn.functional.conv2d(pad(x, 1, "wrap", axes=(2, 3)), weight).relu()
        return pad(y, [(2, 1), (0, 3)], "reflect", axes=(2, 3)).flatten(1).cumsum(1)

    program = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for shape in [(2, 16, 9, 11), (3, 16, 7, 11)][: 1 + dynamic]:
        x = lay_out(values(*shape, dtype="float32")).requires_grad_()
        results = program(x), function(x)
        assert_close(*results, 1e-4)
        assert_close(*[torch.autograd.grad(y.mean(), x)[0] for y in results], 1e-4)


@pytest.mark.parametrize("mode", ["reflect", "replicate", -0.0])
def test_inductor_on_pytorchs_own_pads(mode):
    def function(x):
        return pad(x, [(2, 1), (0, 3)], mode, axes=(2, 3))

    x = channels_last(values(2, 20, 9, 11, dtype="float32")).requires_grad_()
    results = torch.compile(function, fullgraph=True)(x), function(x)
    torch.testing.assert_close(*results, check_stride=True)
    assert_same(*[y.signbit() for y in results])
    assert_close(*[torch.autograd.grad(y.square().sum(), x)[0] for y in results], 1e-6)


def test_one_program_serves_small_and_large_sizes(inductor):
    program = torch.compile(lambda x: pad(x, 5, "reflect", axes=1), dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 9), (400, 500), (2, 4), (7, 2)]:
            x = values(*shape)
            assert_same(program(x), np.pad(x, [(0, 0), (5, 5)], "reflect"))


@pytest.mark.parametrize("mode", ["constant", "reflect", "circular"])
def test_a_batch_whose_length_depends_on_the_data(mode):
    def function(x):
        return pad(x[x[:, 0, 0] > 0], {2: (1, 2)}, mode)

    program = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (values(9, 3, 4), -values(9, 3, 4).abs()):
            assert_same(program(x), function(x))


def test_autocast_keeps_the_dtype():
    with torch.autocast("cpu"):
        assert pads_in(lambda x: pad(x, {3: 1}, "reflect"), SMALL.bfloat16()) == [
            "reflection_pad2d"
        ]


def test_transforms_within_a_compiled_function(any_size):
    def function(x):
        return pad(x, 2, "wrap").sin()

    x = values(3, 4)
    for transformed in (
        torch.vmap(function),
        torch.func.hessian(lambda x: function(x).sum()),
        lambda x: torch.func.jvp(function, (x,), (x,))[1],
    ):
        assert pads_in(transformed, x) == []


def test_tangents_and_second_derivatives_through_a_compiled_function(any_size):
    def function(x):
        return pad(x, 2, Dirichlet(1)).sin()

    program, x = torch.compile(function, backend="eager", fullgraph=True), values(3, 4)
    assert torch.autograd.gradgradcheck(program, x.clone().requires_grad_())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x**2)
        assert_close(*[forward_ad.unpack_dual(f(dual)).tangent for f in (program, function)])


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_only_operations_of_pytorch(strict):
    layer = nn.CircularPad2d(1)
    assert pads_in(layer, LARGE) == OURS
    program = torch.export.export(layer, (LARGE,), strict=strict)
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {target.namespace for target in targets} == {"aten"}


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last, lambda x: x[:, :, ::2]])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_opcheck(lay_out, needs_gradient):
    x = lay_out(values(2, 3, 12, 8)).detach().requires_grad_(needs_gradient)
    widths = [0, 0, 0, 0, 2, -1, 1, 3]
    modes = "None, " * 4 + "('Dirichlet', {'value': 0}, {'value': 0}), None, "
    modes += "('PlainCircular', {}, {}), " * 2
    torch.library.opcheck(torch.ops.anypad.pad, (x, widths, modes, [values(1, 1, 1, 1)]))
    torch.library.opcheck(torch.ops.anypad.pad_adjoint, (x, widths, modes))


def test_a_process_that_compiles_before_it_pads(tmp_path):
    """The backend is then imported, and the operators registered, while Dynamo traces."""
    script = """if True:
        import torch, anypad
        x = torch.rand(300, 400, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            program = torch.compile(lambda x: anypad.pad(x, 1, "wrap"), fullgraph=True)
            program(x), program(x).sum().backward()
        assert x.grad[0, :2].tolist() == [4, 2]
    """
    subprocess.run([sys.executable, "-c", script], check=True)
