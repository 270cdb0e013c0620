"""Tensors on an accelerator take few operations, and PyTorch's own kernel where it has one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from caches import forget_everything
from effort import examples, only
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, distinct, jobs
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from anypad import (
    Circular,
    Dirichlet,
    HEALPix,
    Pole,
    Sides,
    fill_halo,
    nn,
    pad,
    pad_adjoint,
    pad_batch,
)
from anypad._api import calls
from anypad._backends.torch import gathers, private
from anypad._spec.modes.names import NAMED


@pytest.fixture
def launches(monkeypatch):
    """Runs a call twice. Returns the operations of the second run that write on the meta device."""
    monkeypatch.setattr(private, "is_observed", lambda: 0)  # It must not see that it is watched.

    def watch(call):
        names = []

        class Watcher(private.dispatch_mode_class()):
            def __torch_dispatch__(self, operation, types, arguments=(), options=None):
                result = operation(*arguments, **options or {})
                is_made = getattr(result, "is_meta", False) and not operation.is_view
                if is_made and "empty" not in operation.__name__:
                    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
                    assert all(x.is_meta for x in tensors), "it copies from the host"
                    names.append(operation.overloadpacket.__name__)
                return result

        call()
        with Watcher():
            call()
        return names

    return watch


@pytest.fixture
def both_passes(launches):
    def count(padded, x):
        x = x.detach().requires_grad_(x.is_floating_point() or x.is_complex())
        y, forward = padded(x), launches(lambda: padded(x))
        if not x.requires_grad:
            return len(forward), 0
        upstream = torch.empty_like(y)
        return len(forward), len(launches(lambda: torch.autograd.grad(y, x, upstream, True)))

    return count


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def laid_out(shape, layout, dtype=torch.float32):
    x = torch.empty(shape, dtype=dtype, device="meta")
    if layout == "channels-last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    return x.transpose(0, -1).contiguous().transpose(0, -1) if layout == "transposed" else x


SHAPES = [(4, 3, 50), (4, 3, 90_000), (2, 3, 9, 9), (8, 3, 224, 224), (2, 4, 6, 6, 6)]
SHAPES += [(2, 4, 64, 64, 64)]
LAYOUTS = ["dense", "channels-last", "sliced", "transposed"]


def images(size=224, **options):
    return torch.empty(8, 3, size, size, device="meta", **options)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_more_launches_than_pytorchs_kernel(both_passes, layout, mode):
    for shape in SHAPES:
        for dtype in torch.float32, torch.bfloat16, torch.complex64, torch.uint8:
            x, rank = laid_out(shape, layout, dtype), len(shape) - 2
            ours = both_passes(lambda x, r=rank: pad(x, 2, mode, axes=[*range(-r, 0)]), x)
            assert ours == both_passes(lambda x, r=rank: F.pad(x, [2] * 2 * r, mode), x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_an_adjoint_is_one_of_pytorchs_kernels(launches, mode):
    assert len(launches(lambda: pad_adjoint(images(), 2, mode, axes=(2, 3)))) == 1


@pytest.mark.parametrize(
    "mode", ["circular", "symmetric", Circular(on_grid=True), Sides("reflect", "edge")], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_more_launches_than_pytorchs_circular(both_passes, layout, mode):
    for shape in SHAPES:
        for dtype in torch.float32, torch.bfloat16:
            x, rank = laid_out(shape, layout, dtype), len(shape) - 2
            ours = both_passes(lambda x, r=rank: pad(x, 2, mode, axes=[*range(-r, 0)]), x)
            theirs = both_passes(lambda x, r=rank: F.pad(x, [2] * 2 * r, "circular"), x)
            assert ours[0] <= theirs[0] and ours[1] <= theirs[1], shape


@pytest.mark.parametrize(
    "mode", ["circular", [Pole(3), "circular"], ["edge", "symmetric"]], ids=str
)
def test_the_launches_of_a_gather(both_passes, mode):
    assert both_passes(lambda x: pad(x, 2, mode, axes=(2, 3)), images(16)) == (1, 2)
    assert both_passes(lambda x: pad(x, 2, mode, axes=(2, 3)), images()) == (3, 3)


def test_a_default_device_does_not_move_a_fill():
    with torch.device("meta"):
        assert pad(torch.ones(4, 5), 1, Sides(1e9, "wrap")).shape == (6, 7)
        assert pad_batch([torch.ones(2), torch.ones(3)], value=1e9)[0].shape == (2, 3)


def test_the_launches_of_a_grid_do_not_grow_with_the_batch(both_passes):
    def count(spheres):
        x = torch.empty(12 * spheres, 8, 16, 16, device="meta")
        return both_passes(lambda x: pad(x, 1, HEALPix(0), axes=(2, 3)), x)

    assert count(2) == count(32)


@pytest.mark.parametrize("mode", ["constant", 1.5, "reflect", "circular"])
def test_the_launches_of_a_batch_do_not_grow_with_it(launches, mode):
    def count(size):
        items = [torch.empty(3, 5 + n, 40 - n, device="meta").requires_grad_() for n in range(size)]
        stacked = lambda: pad_batch(items, mode=mode, axes=(1, 2), side="both")[0]  # noqa: E731
        batch = stacked()
        backward = launches(lambda: torch.autograd.grad(batch, items, batch.detach(), True))
        return len(launches(stacked)), len(backward)

    assert count(4) == count(32)


@examples(0.5)
@given(jobs(COPYING, ranks=(1, 3)), st.sampled_from(["after", "before", "both"]), st.data())
def test_a_gathered_batch(tensors, job, side, data):
    sizes = st.tuples(*[st.integers(1, 5)] * len(job.shape))
    items = [distinct(data.draw(sizes), seed) for seed in range(3)]
    options = {"mode": job.modes, "side": side, "size": data.draw(sizes), "crop": True}
    leaves = [tensors.put(x).requires_grad_() for x in items]
    try:
        expected, mask = pad_batch(items, **options)
    except ValueError as error:
        with pytest.raises(ValueError) as raised:
            pad_batch(leaves, **options)
        assert str(raised.value) == str(error)
        return
    batch, found = pad_batch(leaves, **options)
    assert_array_equal(tensors.get(batch), expected, strict=True)
    assert_array_equal(tensors.get(found), mask, strict=True)
    upstream = distinct(expected.shape, 7)
    gradients = torch.autograd.grad(batch, leaves, tensors.put(upstream))
    linear = expected - pad_batch([0 * x for x in items], **options)[0]
    products = [np.vdot(tensors.get(g), x) for g, x in zip(gradients, items, strict=True)]
    assert_allclose(sum(products), np.vdot(linear, upstream), atol=1e-6)


@examples(0.7)
@given(jobs(COPYING, ranks=(1, 4), widths=(-2, 7)), st.booleans(), st.data())
def test_a_gather_of_the_borders_or_of_all(tensors, job, is_whole, data):
    x, y = job.data(), job.upstream()
    order = data.draw(st.permutations(range(x.ndim)))
    leaf = tensors.put(x.transpose(order).copy()).permute(np.argsort(order).tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathers, "MAX_WHOLE_CELLS", 10**6 * is_whole)
        calls.forget()
        found = pad(leaf.requires_grad_(), job.widths, job.modes)
        assert_array_equal(tensors.get(found), job.expected(x), strict=True)
        found.mul_(1).backward(tensors.put(y))
    assert_allclose(tensors.get(leaf.grad), pad_adjoint(y, job.widths, job.modes), atol=1e-9)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_checkpoint_that_a_mode_watches_in_one_run(tensors, mode):
    x = tensors.put(distinct((1, 2, 4, 5))).requires_grad_()
    with FlopCounterMode(display=False):
        y = checkpoint(lambda x: pad(x, 1, mode, axes=(2, 3)).square(), x, use_reentrant=False)
    y.sum().backward()
    expected = 2 * pad(tensors.get(x), 1, mode, axes=(2, 3))
    assert_allclose(tensors.get(x.grad), pad_adjoint(expected, 1, mode, axes=(2, 3)))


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
    def stored(x):
        rank = x.ndim
        return (
            np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_channels_last and rank > 2 else x
        )

    x, upstream = stored(job.data()), stored(job.upstream())
    order = np.argsort(x.strides)[::-1]
    leaf = (
        tensors.put(x.transpose(order).copy()).permute(np.argsort(order).tolist()).requires_grad_()
    )
    y, expected = pad(leaf, job.widths, job.modes), pad(x, job.widths, job.modes)
    assert_array_equal(tensors.get(y), expected, strict=True)
    if x.ndim < 5 or not is_channels_last:  # No kernel takes a volume's axes and its channels.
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


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("shape", [(4, 2, 900), (2, 3, 40, 40), (1, 2, 30, 30, 30)])
def test_the_same_bits_when_pytorch_is_deterministic(tensors, deterministic, shape, mode):
    x, axes = distinct(shape, dtype="float32"), [*range(2, len(shape))]
    leaf = tensors.put(x).requires_grad_()
    y = pad(leaf, 20, mode, axes=axes)
    upstream = np.random.default_rng(0).random(y.shape, np.float32)
    first, *others = [torch.autograd.grad(y, leaf, tensors.put(upstream), True)[0] for _ in "abc"]
    assert "Affine" in y.grad_fn.name() and all(torch.equal(first, each) for each in others)
    assert_allclose(tensors.get(first), pad_adjoint(upstream, 20, mode, axes=axes), rtol=1e-4)


def test_half_precision_is_rounded_once(tensors, deterministic):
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
    x = x.detach().to(device).requires_grad_()
    y = torch.compile(layer.to(device), fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x)[0].cpu(), expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", ["native", "triton"])
@pytest.mark.parametrize("mode", [1.5, "reflect", "circular", [Pole(2), "circular"]], ids=str)
def test_a_cuda_graph(setting, chosen, mode):
    setting("engine", chosen)
    x, graph = torch.zeros(2, 8, 10, device="cuda"), torch.cuda.CUDAGraph()
    pad(x, 2, mode, axes=(1, 2))
    with torch.cuda.graph(graph):
        y = pad(x, 2, mode, axes=(1, 2))
    forget_everything()  # An index that the graph reads must outlive the caches.
    others = [torch.zeros(168, dtype=torch.int64, device="cuda") for _ in range(64)]
    x.uniform_()
    graph.replay()
    assert_array_equal(y.cpu(), pad(x.cpu(), 2, mode, axes=(1, 2)), err_msg=str(len(others)))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 2, 3, 4, 1)])
@pytest.mark.parametrize("batch", [1, 40])
def test_triton_is_the_default_where_it_wins(batch, order, mode):
    stored = torch.rand([(batch, 4, 30, 31, 32)[axis] for axis in order], device="cuda")
    x = stored.permute(np.argsort(order).tolist()).requires_grad_()
    y, expected = pad(x, 2, mode, axes=(2, 3, 4)), F.pad(x, [2] * 6, mode)
    assert torch.equal(y, expected) and y.permute(order).is_contiguous()
    has_kernel = mode == "constant" or (mode != "circular" and order[1] == 1)
    assert ("Affine" in y.grad_fn.name()) == (batch == 40 or not has_kernel)
    upstream = torch.rand_like(y)
    torch.testing.assert_close(*[torch.autograd.grad(z, x, upstream) for z in (y, expected)])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [3, "reflect", "circular", Sides(3, "symmetric")], ids=str)
@pytest.mark.parametrize("is_forced", [False, True])
def test_every_dtype(tensors, setting, is_forced, mode):
    setting("engine", "triton" if is_forced else "native")
    for name in "bool uint16 uint64 float8_e4m3fn bfloat16 complex128".split():
        x = torch.arange(24.0).view(2, 3, 4).to(getattr(torch, name))
        own = mode if name != "bool" or isinstance(mode, str) else Sides(True, "wrap")
        found, expected = pad(x.cuda(), 2, own, axes=(1, 2)), pad(x, 2, own, axes=(1, 2))
        assert torch.equal(found.cpu().view(torch.uint8), expected.view(torch.uint8)), name


def test_a_batch_of_mixed_sizes(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            conv = torch.nn.Conv1d(2, 8, 3, padding=1, padding_mode="reflect")
            self.front = torch.nn.Sequential(conv, torch.nn.GroupNorm(2, 8))
            self.lstm = torch.nn.LSTM(8, 4, bidirectional=True, batch_first=True)

        def forward(self, x):
            y = self.lstm(self.front(x).mT / torch.tensor(x.shape[-1]))[0][:, None]
            return F.scaled_dot_product_attention(y, y, y)

    model = Model().to(device, torch.float64)
    items = [torch.randn(2, n, dtype=torch.float64, device=device) for n in (9, 4, 14)]
    results = nn.run_batch(model, items), [model(x[None])[0] for x in items]
    torch.testing.assert_close(*results)
    losses = [sum(y.square().sum() for y in each) for each in results]
    torch.testing.assert_close(*[torch.autograd.grad(x, [*model.parameters()]) for x in losses])


def test_a_stream(device):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(2, 4, 5, 2, 2, padding_mode="reflect"),
        torch.nn.ConvTranspose1d(4, 2, 4, 2, 1),
    ).to(device, torch.float64)
    x, s = torch.randn(3, 2, 25, dtype=torch.float64, device=device), nn.stream(model)
    results = [*map(s.push, x.split(4, -1)), s.flush()]
    torch.testing.assert_close(torch.cat(results, -1), model(x).detach())
