"""The gradients of `correlate`, eagerly and under each compiler and tracer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from effort import examples, only
from filterings import filterings, valid
from hypothesis import given
from hypothesis import strategies as st
from jobs import LINEAR, distinct
from libraries import assert_close, assert_same
from tracers import TRACERS, jit_trace, onnx_by_torchscript, programs, strict_export

import anypad
from anypad import Circular, Dirichlet, Pole, Sides, correlate
from anypad._backends.jax import filters as jax_filters
from anypad._backends.torch import compiled


def check_gradients(case, x, upstream, to_x, to_kernels):
    """The result is linear in each array, so a gradient must predict any change of it."""
    y, change = case.expected(x), distinct(x.shape, 7, x.dtype)
    moved = [(to_x, change, case.expected(x + change))]
    for i, gradient in enumerate(to_kernels):
        change = distinct(gradient.shape, 8, case.kernels[i].dtype)
        kernels = [k + change if j == i else k for j, k in enumerate(case.kernels)]
        moved.append((gradient, change, case.expected(x, kernels)))
    for gradient, change, new in moved:
        assert gradient.shape == change.shape
        found = np.vdot(np.asarray(gradient), change).real
        np.testing.assert_allclose(found, np.vdot(upstream, new - y).real, 1e-8, 1e-8)


@examples(1)
@given(st.sampled_from(["float64", "complex128"]), st.booleans(), st.data())
def test_pytorchs_gradients(engine, dtype, learns, data):
    case = data.draw(filterings(LINEAR, dtype=data.draw(st.sampled_from(["float64", dtype]))))
    x = case.job.data(dtype)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, *case.kernels * learns)]
    y = case.run(leaves[0], leaves[1:] or None)
    upstream = distinct(y.shape, 3, dtype)
    to_x, *to_kernels = torch.autograd.grad(y, leaves, torch.from_numpy(upstream))
    check_gradients(case, x, upstream, to_x.resolve_conj(), [k.resolve_conj() for k in to_kernels])


@pytest.mark.parametrize("shape", [(2, 3, 70, 131), (9, 3, 5, 17)])
def test_a_kernels_gradient_over_many_tiles(isa, shape):
    """A cell that no window reads is infinite, and must not reach the sums through a vector."""
    x, kernel = distinct(shape, 0, "float32"), torch.rand(3, 5, 3, requires_grad=True)
    x[..., -1] = np.inf
    y = correlate(torch.from_numpy(x), kernel, "wrap", axes=(2, 3), padding=[2, 0])
    y.sum().backward()  # Its gradient has no strides.
    windows = np.lib.stride_tricks.sliding_window_view(
        anypad.pad(x, {2: 2}, "wrap"), (5, 3), (2, 3)
    )
    expected = windows[..., :2].sum((0, 2, 3), float).astype("f4")
    assert_close(kernel.grad[..., :2], expected, 1e-5)


@pytest.mark.parametrize(
    "mode",
    [
        lambda _: "wrap",
        lambda _: [Dirichlet(1.0), Circular(0.5, 1.0)],
        lambda fill: [Dirichlet(fill), Circular(fill[0, 0])],
        lambda _: "maximum",
    ],
)
def test_gradients_of_any_order_reach_the_operands_too(mode):
    leaves = [torch.tensor(distinct(s), requires_grad=True) for s in ((2, 3), (3, 2), (1, 3))]

    def function(x, kernel, fill):
        return correlate(x, kernel, mode(fill))

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, leaves, **options)


def test_a_kernel_that_is_learned_keeps_its_zero_taps():
    x, kernel = torch.tensor([1.0, 2, 4]), torch.zeros(2, requires_grad=True)
    correlate(x, kernel, "edge").sum().backward()
    assert kernel.grad.tolist() == [4, 7]
    x[0] = torch.nan
    assert correlate(x, kernel, "edge").isnan().tolist() == [True, True, False]
    assert not correlate(x, kernel.detach(), "edge").isnan().any()
    to_kernel = jax.grad(lambda k: correlate(jnp.array([1.0, 2, 4]), k, "edge").sum())(jnp.zeros(2))
    assert_same(to_kernel, np.array([4.0, 7]))


def test_a_list_may_hold_learned_weights():
    def total(x, a):
        return correlate(x, [[0, a, 0], [a, 1 - 3 * a, 2]], "wrap").sum()

    a = torch.tensor(0.25, requires_grad=True)
    total(torch.ones(2, 3), a).backward()
    assert a.grad == jax.jit(jax.grad(total, 1))(jnp.ones((2, 3)), 0.25).item() == -6


def test_a_trace_is_the_same_with_and_without_gradients():
    arguments = torch.rand(5), torch.rand(3, requires_grad=True)
    traced = torch.jit.trace(lambda x, k: correlate(x, k, "reflect"), arguments)  # It checks that.
    assert_close(traced(*arguments), correlate(*arguments, "reflect"), 1e-6)


def test_autograd_saves_no_padded_copy():
    x, kernel, saved = torch.rand(9, 9, requires_grad=True), torch.rand(3, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        correlate(x, kernel, "reflect")
        correlate(x, kernel.requires_grad_(), "reflect")
    assert [each.data_ptr() for each in saved] == [t.data_ptr() for t in (kernel, x, kernel)]


def test_out_refuses_a_gradient(engine):
    for x, kernel in (
        (torch.ones(3, requires_grad=True), [1]),
        (torch.ones(3), torch.ones(1, requires_grad=True)),
    ):
        with pytest.raises(ValueError, match="autograd cannot follow"):
            correlate(x, kernel, out=torch.ones(3))


def test_pytorchs_transforms_and_meta_tensors():
    x, kernels = torch.from_numpy(distinct((4, 5))), torch.from_numpy(distinct((4, 3), 1))
    expected = correlate(x, kernels, "wrap", axes=1)
    assert_close(torch.vmap(lambda x, k: correlate(x, k, "wrap"))(x, kernels), expected)
    assert correlate(x.to("meta"), kernels.to("meta"), "wrap", axes=1).shape == x.shape
    matrix = torch.func.jacrev(lambda x: correlate(x, kernels[0].tolist(), "wrap"))(x[0])
    assert_close(matrix @ x[0], expected[0])


@pytest.fixture
def always_native(monkeypatch):
    monkeypatch.setattr(jax_filters, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(compiled, "MIN_PRODUCTS", 0)


@examples(0.12)
@given(filterings(LINEAR, ranks=(1, 3), widest=2), st.booleans())
def test_jaxs_gradients(always_native, case, learns):
    x = case.job.data()
    upstream = distinct(case.expected(x).shape, 3)

    def both(x, kernels):
        y, back = jax.vjp(lambda x, kernels: case.run(x, kernels or None), x, kernels)
        return y, *back(upstream)

    y, to_x, to_kernels = jax.jit(both)(x, case.kernels * learns)
    assert_close(y, case.expected(x))
    check_gradients(case, x, upstream, to_x, to_kernels)


def test_jit_calls_the_engine_and_an_export_does_not():
    x, kernel = jnp.asarray(distinct((2, 70, 80))), distinct((3, 3))

    def step(x, wall):
        return correlate(x, kernel, [Dirichlet(wall), "reflect"])

    expected = step(np.asarray(x), 2.0)
    batched = jax.jit(jax.vmap(step, (0, None)))
    assert "anypad_correlation" in batched.lower(x, 2.0).as_text()
    assert_close(batched(x, 2.0), expected)
    shape = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("b, h, w", constraints=["w >= 2"]), float
    )
    exported = jax.export.export(jax.jit(step))(shape, 2.0)
    assert "anypad" not in "".join(
        line for line in exported.mlir_module().splitlines() if "custom_call" in line
    )
    assert_close(exported.call(x, 2.0), expected)
    to_wall = jax.grad(lambda wall: step(x, wall).sum())(2.0)
    assert_close(to_wall, (step(np.asarray(x), 3.0) - expected).sum())


class Filter(torch.nn.Module):
    def __init__(self, modes):
        super().__init__()
        self.kernel, self.modes = torch.nn.Parameter(torch.rand(2, 3, 2)), modes

    def forward(self, x):
        y = correlate(x, self.kernel, self.modes, axes=(2, 3))
        return correlate(y, [[1, 0, 2], [0.5, 3]], "wrap", separable=True, padding="full")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tracer", only([jit_trace, onnx_by_torchscript, strict_export], of=TRACERS)
)
def test_a_traced_program_serves_other_sizes(tracer):
    module = Filter([Sides(Dirichlet(1.0), "edge"), "reflect"])
    for program in programs(tracer(module, torch.rand(4, 2, 6, 7))):
        x = torch.rand(3, 2, 9, 5)
        assert_close(program(x), module(x), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", only(["aot_eager"], of=["eager", "aot_eager", "inductor"]))
@pytest.mark.parametrize("modes", [[Dirichlet(1.0), "reflect"], [Pole(3), "wrap"]])
def test_compiled_programs_call_the_engine_both_ways(always_native, backend, modes):
    module = Filter(modes)
    program = torch.compile(
        module, backend=backend, fullgraph=True, dynamic=isinstance(modes[0], Dirichlet)
    )
    for shape in [(2, 2, 5, 6), (3, 2, 7, 4)][: 1 + isinstance(modes[0], Dirichlet)]:
        x = torch.rand(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
        leaves, upstream = [x, module.kernel], torch.rand_like(module(x))
        with torch.profiler.profile() as profile:
            found = [y := program(x), *torch.autograd.grad(y, leaves, upstream)]
        names = {event.name for event in profile.events() if event.name.startswith("anypad::")}
        assert len(names) == (1 if backend == "eager" else 3)
        wanted = [y := module(x), *torch.autograd.grad(y, leaves, upstream)]
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, 1e-5)


@pytest.mark.slow
def test_a_small_compiled_job_is_left_to_fuse():
    graphs, kernel, x = [], distinct((3, 3)), distinct((5, 6))
    function = torch.compile(
        lambda x: correlate(x, kernel, "wrap"),
        backend=lambda graph, _: graphs.append(graph.code) or graph,
        fullgraph=True,
    )
    assert_close(function(torch.from_numpy(x)), valid(np.pad(x, 1, "wrap"), kernel, (0, 1), (1, 1)))
    assert "anypad" not in graphs[0]
