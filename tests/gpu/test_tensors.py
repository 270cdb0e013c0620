"""Tensors on an accelerator take few operations, and PyTorch's own kernel where it has one."""

import numpy as np
import pytest
import torch
from effort import examples, only
from hypothesis import given
from hypothesis import strategies as st
from jobs import distinct, jobs
from numpy.testing import assert_allclose, assert_array_equal

from anypad import Dirichlet, Pole, fill_halo, nn, pad, pad_adjoint
from anypad._backends.torch import private
from anypad._spec.modes.names import NAMED


@pytest.fixture
def launches(monkeypatch):
    """Runs a call, and returns the operations in it that write cells on the meta device."""
    monkeypatch.setattr(private, "is_observed", lambda: 0)  # It must not see that it is watched.

    def watch(call):
        names = []

        class Watcher(private.dispatch_mode_class()):
            def __torch_dispatch__(self, operation, types, arguments=(), options=None):
                result = operation(*arguments, **options or {})
                is_made = getattr(result, "is_meta", False) and not operation.is_view
                if is_made and "empty" not in operation.__name__:
                    names.append(operation.overloadpacket.__name__)
                return result

        with Watcher():
            call()
        return names

    return watch


def images(size=224, **options):
    return torch.empty(8, 3, size, size, device="meta", **options)


@pytest.mark.parametrize(
    ("mode", "forward", "backward"),
    [
        (1.5, ["constant_pad_nd"], ["copy_"]),
        ("reflect", ["reflection_pad2d"], ["copy_"] * 3 + ["flip", "add_"] * 8),
        ("replicate", ["replication_pad2d"], ["copy_"] * 3 + ["sum", "add_"] * 8),
        ("circular", ["copy_"] * 5, ["copy_"] * 3 + ["add_"] * 8),
    ],
)
@pytest.mark.parametrize("width", [16, 32])
def test_the_launches_for_a_batch_of_images(launches, width, mode, forward, backward):
    assert launches(lambda: pad(images(), width, mode, axes=(2, 3))) == forward
    y = images(224 + 2 * width)
    assert launches(lambda: pad_adjoint(y, width, mode, axes=(2, 3))) == backward


@pytest.mark.parametrize("mode", [*NAMED, Dirichlet(1), [Pole(3), "circular"]], ids=str)
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_the_launches_do_not_grow_with_the_width(launches, mode, form):
    def counts(width):
        x, y = images(memory_format=form), images(224 + 2 * width, memory_format=form)
        calls = [(pad, x), (fill_halo, y), (pad_adjoint, y)]
        if mode in ("median", "minimum", "maximum"):
            calls.pop()
        return [len(launches(lambda f=f, a=a: f(a, width, mode, axes=(2, 3)))) for f, a in calls]

    assert counts(40) == counts(200)


def test_borders_many_times_their_axis(launches):
    narrow, wide = [launches(lambda w=w: pad(images(8), w, "reflect")) for w in (101, 997)]
    assert narrow == wide


@examples(1)
@given(
    st.sampled_from(["constant", "reflect", "replicate"]).flatmap(
        lambda name: jobs([name, name], ranks=(1, 6), sizes=(2, 3), widths=(0, 2))
    ),
    st.booleans(),
)
def test_pytorchs_kernels_give_our_values_and_layouts(tensors, job, is_channels_last):
    def laid_out(x):
        rank = x.ndim
        return (
            np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_channels_last and rank > 2 else x
        )

    x, upstream = laid_out(job.data()), laid_out(job.upstream())
    order = np.argsort(x.strides)[::-1]
    leaf = (
        tensors.put(x.transpose(order).copy()).permute(np.argsort(order).tolist()).requires_grad_()
    )
    y, expected = pad(leaf, job.widths, job.modes), pad(x, job.widths, job.modes)
    assert_array_equal(tensors.get(y), expected, strict=True)
    assert tuple(8 * stride for stride in y.stride()) == expected.strides
    y.mul_(2).backward(tensors.put(upstream))
    assert_allclose(tensors.get(leaf.grad), pad_adjoint(2 * upstream, job.widths, job.modes))


@pytest.mark.parametrize("shape", [(70000, 1, 5), (1, 70000, 5), (5,), (2, 5), (2, 2, 2, 2, 2, 5)])
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_any_leading_axes(tensors, shape, mode):
    x = distinct(shape)
    y = pad(tensors.put(x), {-1: 1}, mode)
    assert_array_equal(tensors.get(y), pad(x, {-1: 1}, mode))
    expected = pad_adjoint(tensors.get(y), {-1: 1}, mode)
    assert_allclose(tensors.get(pad_adjoint(y, {-1: 1}, mode)), expected)


def test_atomic_sums_only_where_their_order_cannot_show(launches, request):
    def adjoint(width, mode):
        signals = torch.empty(4, 2, 10 + 2 * width, device="meta")
        return launches(lambda: pad_adjoint(signals, width, mode, axes=2))

    assert adjoint(4, "reflect") == ["reflection_pad1d_backward"]
    assert adjoint(1, "replicate") == ["replication_pad1d_backward"]
    assert "add_" in adjoint(5, "reflect") and "add_" in adjoint(2, "replicate")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert "add_" in adjoint(4, "reflect")


def test_half_precision_is_rounded_once(tensors):
    y = distinct((2, 40, 40), dtype="float16")
    found = tensors.get(pad_adjoint(tensors.put(y), 18, "replicate", axes=(1, 2)))
    exact = pad_adjoint(y.astype("float64"), 18, "replicate", axes=(1, 2))
    assert_array_equal(found, exact.astype("float16"), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", only(["reflect"], of=["reflect", "circular"]))
def test_a_compiled_convolution(device, mode):
    layer = nn.Conv2d(2, 3, 3, padding=1, padding_mode=mode).double()
    x = torch.tensor(distinct((2, 2, 9, 8)), requires_grad=True)
    expected = torch.autograd.grad(layer(x).square().sum(), x)
    y = torch.compile(layer.to(device), fullgraph=True)(x.to(device))
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", ["native", "triton"])
@pytest.mark.parametrize("mode", [1.5, "reflect", "circular"])
def test_a_cuda_graph(setting, chosen, mode):
    setting("engine", chosen)
    x, graph = torch.zeros(2, 8, 9, device="cuda"), torch.cuda.CUDAGraph()
    pad(x, 2, mode, axes=(1, 2))
    with torch.cuda.graph(graph):
        y = pad(x, 2, mode, axes=(1, 2))
    x.uniform_()
    graph.replay()
    assert_array_equal(y.cpu(), pad(x.cpu(), 2, mode, axes=(1, 2)))
