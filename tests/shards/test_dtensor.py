"""DTensors on real processes. Each `check_` function runs on every rank."""

import functools
import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from effort import examples
from filterings import filterings
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, LINEAR, distinct
from ranks import MESHES, Ranks, gathered, mesh_of, placed, split, traffic
from stencils import Smear, laplacian
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anypad.nn
from anypad import Circular, Constant, Dirichlet, Sides, map_overlap, pad, pad_adjoint, unpad

pytestmark = pytest.mark.slow


def compare(function, x, mesh, axes, *weights):
    """Values, placements and gradients, against the same call on the whole tensor."""
    whole = torch.as_tensor(x).requires_grad_()
    shards = split(whole, mesh, axes)
    ours, expected = function(shards), function(whole)
    assert ours.placements == shards.placements
    assert_close(ours.full_tensor(), expected)
    upstream = torch.as_tensor(distinct(expected.shape, 1, expected.detach().numpy().dtype))
    found = torch.autograd.grad(ours, [shards, *weights], split(upstream, mesh, axes))
    wanted = torch.autograd.grad(expected, [whole, *weights], upstream, materialize_grads=True)
    assert found[0].placements == shards.placements
    assert_close([found[0].full_tensor(), *found[1:]], [*wanted])


def check_pad(mesh, axes, job):
    compare(lambda x: pad(x, job.widths, job.modes), job.data(), mesh, axes)
    y = pad(split(job.data(), mesh, axes), job.widths, job.modes)  # Extremes are made in shares.
    assert_close(y.full_tensor(), torch.as_tensor(job.expected(job.data())))


@examples(1.3)
@given(placed(EVERY))
def test_pad(on_mesh, case):
    on_mesh(check_pad, *case)


def check_adjoint(mesh, axes, job):
    compare(lambda y: pad_adjoint(y, job.widths, job.modes), job.upstream(), mesh, axes)


@examples(2)
@given(placed(LINEAR))
def test_pad_adjoint(on_mesh, case):
    on_mesh(check_adjoint, *case)


def check_correlate(mesh, axes, case):
    kernels = [torch.tensor(kernel, requires_grad=True) for kernel in case.kernels]
    whole = torch.tensor(case.job.data(), requires_grad=True)
    shards, expected = split(whole, mesh, axes), case.run(whole, kernels)
    ours, upstream = case.run(shards, kernels).full_tensor(), torch.tensor(distinct(expected.shape))
    assert_close(ours, expected)
    to_shards, *others = torch.autograd.grad(ours, [shards, *kernels], upstream)
    wanted = torch.autograd.grad(expected, [whole, *kernels], upstream)
    assert_close([to_shards.full_tensor(), *others], [*wanted])


@examples(0.5)
@given(filterings(LINEAR, ranks=(1, 3), sizes=(1, 7), widest=3), st.data())
def test_correlate(on_mesh, case, data):
    axis = data.draw(st.integers(0, len(case.job.shape) - 1))
    on_mesh(check_correlate, (2,), [axis], case)


def check_halos(mesh, axes, job):
    smear, widths, modes = Smear(job.widths), job.widths, job.modes
    compare(lambda x: map_overlap(smear, x, widths, modes, trim=False), job.data(), mesh, axes)
    compare(lambda x: map_overlap(torch.sin, x, widths, modes), job.data(), mesh, axes)
    compare(lambda y: unpad(y, widths), job.upstream(), mesh, axes)
    y, expected = split(job.upstream(), mesh, axes), torch.as_tensor(job.upstream())
    assert anypad.fill_halo(y, widths, modes) is y
    assert_close(y.full_tensor(), anypad.fill_halo(expected, widths, modes))


@given(placed(EVERY, least=0))
def test_map_overlap_unpad_and_fill_halo(on_mesh, case):
    on_mesh(check_halos, *case)


def without_fill(side):
    return {"constant": ("constant", 0), "grid": (*side[:3], 0, side[-1])}.get(side[0], side)


def check_traffic(mesh, axes, job):
    """Padding each cell's number says which cells a rank needs."""
    modes = job._replace(sides=[[*map(without_fill, pair)] for pair in job.sides]).modes
    numbers = torch.arange(1.0, 1 + np.prod(job.shape)).view(job.shape)
    x, blocks = split(numbers.requires_grad_(), mesh, axes), []
    own = set(x.to_local().flatten().tolist())
    for function in (
        lambda: pad(x, job.widths, modes),
        lambda: map_overlap(lambda block: blocks.append(block) or block, x, job.widths, modes),
    ):
        with traffic() as forward:
            y = function()
        upstream = torch.ones_like(y)
        with traffic() as backward:
            torch.autograd.grad(y, x, upstream)
        needed = set((blocks or [y.to_local()])[0].abs().flatten().tolist()) - own - {0}
        assert sum(size for _, size in forward["irecv"]) == 4 * len(needed)
        assert len(dict(forward["irecv"])) == len(forward["irecv"])
        assert backward["isend"] == forward["irecv"]
        assert not forward["collectives"] + backward["collectives"]


@given(placed(COPYING, least=0))
def test_a_rank_receives_each_cell_of_its_halo_once(on_mesh, case):
    on_mesh(check_traffic, *case)


def received(mesh, shape, axes, mode):
    x = split(distinct(shape), mesh, axes)
    with traffic() as seen:
        map_overlap(lambda block: block, x, 1, mode, axes=(-2, -1))
    assert not seen["collectives"]
    return {peer: size // 8 for peer, size in seen["irecv"]}


@pytest.mark.parametrize(
    ("mesh", "shape", "axes", "mode", "cells"),
    [
        ((4,), (8, 16), [1], [anypad.Pole(-1), "wrap"], {1: 8 + 2, 2: 2 * 4, 3: 8 + 2}),
        ((2, 2), (8, 16), [0, 1], "wrap", {1: 2 * 4, 2: 2 * 8, 3: 4}),
        ((4,), (400, 6), [0], ["mean", "zeros"], {1: 6 + 6, 2: 6, 3: 6}),
        ((4,), (400, 6), [0], ["maximum", "zeros"], {1: 6 + 6, 2: 6, 3: 6}),
        ((4,), (12, 8, 16), [0], "wrap", {}),
    ],
)
def test_what_the_first_rank_receives(on_mesh, mesh, shape, axes, mode, cells):
    assert on_mesh(received, mesh, shape, axes, mode)[0] == cells


def check_other_calls(mesh):
    x, axes = distinct((5, 6)), [0, 1][: len(mesh)]
    wall = torch.tensor(distinct((1, 6), 1), requires_grad=True)
    phase = torch.tensor(distinct((5, 1), 2), requires_grad=True)
    for function, *weights in [
        (lambda x: anypad.window(x, (-7, 4), (3, 9), "reflect"),),
        (lambda x: unpad(*anypad.pad_to(x, (8, 8), side="both")),),
        (lambda x: pad(x, {0: 1}, value=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),),
        (lambda x: anypad.nn.Pad([(1, 2), (0, 3)], "circular", axes=(-2, -1))(x),),
        (lambda x: pad(x, 2, [Sides(Dirichlet(wall), "edge"), "wrap"]), wall),
        (lambda x: pad(x, 2, [Constant(wall), Circular(phase)]), wall, phase),
        (lambda x: pad_adjoint(x, {1: 1}, Circular(phase)), phase),
    ]:
        compare(function, x, mesh, axes, *weights)
    compare(lambda x: pad_adjoint(x, 1, Circular(1j)), distinct((5, 6), 0, "c16"), mesh, axes)

    shards, whole = split(x, mesh, axes), torch.as_tensor(x)
    fill = split(wall.detach(), mesh, [1] * len(mesh))
    assert_close(pad(shards, {0: 1}, value=fill).full_tensor(), pad(whole, {0: 1}, value=wall))
    out = split(np.zeros((7, 8)), mesh, axes)
    assert pad(shards, 1, "edge", out=out) is out
    assert_close(out.full_tensor(), pad(whole, 1, "edge"))
    ours = anypad.pad_batch([shards, pad(shards, 1)])
    assert_close([each.full_tensor() for each in ours], anypad.pad_batch([whole, pad(whole, 1)]))
    unsummed = DTensor.from_local(whole, mesh_of(mesh), [Partial()] * len(mesh))
    assert_close(pad(unsummed, 1, 3.0).full_tensor(), pad(whole * np.prod(mesh), 1, 3.0))
    rows = split(x, mesh, [0] * len(mesh))
    unpad(rows, {1: 1}).zero_()  # A view, since no split axis is cropped.
    assert not rows.full_tensor()[:, 1:-1].any()


@pytest.mark.parametrize("mesh", MESHES)
def test_other_calls_and_fills(on_mesh, mesh):
    on_mesh(check_other_calls, mesh)


def check_dtypes_and_layouts(mesh):
    def whole(y):  # Gloo gathers few dtypes.
        local = y.to_local().to(torch.complex128)
        return DTensor.from_local(
            local, y.device_mesh, y.placements, shape=y.shape, stride=y.stride()
        )

    cells = torch.as_tensor(distinct((2, 3, 5, 7), dtype="i8"))
    for dtype in (torch.bool, torch.uint16, torch.int8, torch.bfloat16, torch.complex64):
        x = split(cells, mesh, [3]).to(dtype)
        for function in [pad] if dtype == torch.bool else [pad, pad_adjoint]:
            y, expected = [function(each, {3: 2}, "symmetric") for each in (x, cells.to(dtype))]
            assert y.dtype == dtype
            assert torch.equal(whole(y).full_tensor(), expected.to(torch.complex128))
    local = torch.zeros(2, 3, 5, 4).contiguous(memory_format=torch.channels_last)
    y = pad(DTensor.from_local(local, mesh_of(mesh), [Shard(3)]), 1, "wrap", axes=(2, 3))
    for each in (y, y.to_local()):
        assert each.is_contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        assert pad_adjoint(pad(split(cells, mesh, [3]), 1), 1).full_tensor().equal(cells)


def test_dtypes_and_layouts(on_mesh):
    on_mesh(check_dtypes_and_layouts, (2,))


def check_kept_weights(mesh):
    torch.manual_seed(0)
    layer, gain = torch.nn.Conv1d(1, 1, 3, padding=1), torch.tensor(1.5, requires_grad=True)
    cells = torch.tensor(distinct((1, 1, 8), 0, "f4"))

    def rollout(x):
        scale = functools.cache(gain.exp)  # The first call makes it, and the others use it.
        for _ in range(3):
            x = map_overlap(lambda block: block * scale(), x, {2: 1})
        return x

    compare(rollout, cells, mesh, [2], gain)

    def gradient(x):
        with torch.autocast("cpu"):
            y = map_overlap(layer, map_overlap(layer, x, {2: 1}), {2: 1})
            loss = gathered(y).float().sum() + layer(cells.abs()).float().sum()
        return torch.autograd.grad(loss, layer.weight)

    assert_close(gradient(split(cells, mesh, [2])), gradient(cells), rtol=0.02, atol=0.05)
    x = split(cells.requires_grad_(), mesh, [2])
    with pytest.raises(ValueError, match="use_reentrant=False"):
        map_overlap(lambda block: checkpoint(layer, block, use_reentrant=True), x, {2: 1})


def test_a_weight_that_is_kept_between_calls_is_summed_once(on_mesh):
    on_mesh(check_kept_weights, (2,))


def check_kept_weight_used_outside(mesh, tracks_blocks):
    gain = torch.tensor([1.5, -0.5, 2.0], dtype=torch.float64, requires_grad=True)
    cells = torch.tensor(distinct((8, 3)), requires_grad=tracks_blocks)

    def losses(x, *, is_made_before=False):
        scale = functools.cache(gain.sin)
        if is_made_before:
            scale()
        for _ in range(2):
            x = map_overlap(lambda u: (u * scale()).sin() + scale() * scale(), x, {0: 1})
        return gathered(x).square().sum(), scale().square().sum()

    def gradients(loss):
        (slope,) = torch.autograd.grad(loss, gain, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), gain)

    x = split(cells, mesh, [0, None][: len(mesh)])
    assert_close(gradients(losses(x)[0]), gradients(losses(cells)[0]))
    assert_close(gradients(sum(losses(x, is_made_before=True))), gradients(sum(losses(cells))))
    for loss in sum(losses(x)), losses(x)[1]:
        with pytest.raises(RuntimeError, match="Make the tensor before the call"):
            loss.backward()
    replicas = split(cells, mesh, [None] * len(mesh))  # Nothing is summed over these.
    assert_close(gradients(sum(losses(replicas))), gradients(sum(losses(cells))))


@pytest.mark.parametrize(("mesh", "tracks_blocks"), [((2,), False), ((2,), True), ((2, 2), False)])
def test_a_kept_weight_is_refused_in_a_loss_of_every_rank(on_mesh, mesh, tracks_blocks):
    on_mesh(check_kept_weight_used_outside, mesh, tracks_blocks)


def check_parametrized(mesh):
    torch.manual_seed(0)
    layer = weight_norm(torch.nn.Conv1d(2, 2, 3, padding=1, dtype=torch.float64))
    cells, weights = torch.tensor(distinct((1, 2, 8))), [*layer.parameters()]

    def residual(block):
        hidden = block * layer.bias[:, None]
        hidden.register_hook(lambda gradient: None)  # A hook may look.
        return hidden + layer(checkpoint(torch.sin, hidden, use_reentrant=False))

    def gradients(x, *, decays):
        with parametrize.cached():
            y = map_overlap(residual, map_overlap(residual, x, {2: 1}), {2: 1})
            decay = layer.weight.abs().sum() if decays else 0
        return torch.autograd.grad(gathered(y).square().sum() + decay, weights)

    x = split(cells, mesh, [2])
    assert_close(gradients(x, decays=False), gradients(cells, decays=False))
    with pytest.raises(RuntimeError, match="Make the tensor before the call"):
        gradients(x, decays=True)


def test_a_cached_parametrization(on_mesh):
    on_mesh(check_parametrized, (2,))


def check_learning_step(mesh):
    gain = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def after_a_step(x):
        def run(weight):
            return map_overlap(lambda u: laplacian((u * weight).sin()), x, 1, trim=False)

        (slope,) = torch.autograd.grad(gathered(run(gain)).square().sum(), gain, create_graph=True)
        return run(gain - 0.01 * slope)

    compare(after_a_step, distinct((5, 6)), mesh, [0], gain)


def test_a_weight_that_was_made_from_a_gradient_is_a_weight(on_mesh):
    on_mesh(check_learning_step, (2,))


def check_weights(mesh, axes):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 4, 3, dtype=torch.float64)
    gain = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def twice(x):
        scale = gain.exp()  # Made before the call, and used by two.
        y = map_overlap(lambda b: layer(b * scale), x, 1, "wrap", axes=(2, 3), trim=False)
        return map_overlap(lambda b: b.roll(1, 3) * scale * gain, y, {3: 1}, "reflect")

    compare(twice, distinct((2, 3, 5, 3)), mesh, axes, gain, *layer.parameters())

    def penalty(x):
        y = map_overlap(lambda b: laplacian(b * gain) ** 2, x, 1, "reflect", trim=False)
        return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]

    compare(penalty, distinct((5, 6)), mesh, [0, 1][: len(mesh)], gain)

    def flux(block):
        inner = block.detach().requires_grad_()
        return torch.autograd.grad((inner * gain).sin().sum(), inner, create_graph=True)[0] * block

    compare(lambda x: map_overlap(flux, x, 1), distinct((5, 6)), mesh, [0, 1][: len(mesh)], gain)

    field = torch.tensor(distinct((8, 4), 1), requires_grad=True)
    x, shards = [split(each, mesh, [0] * len(mesh)) for each in (distinct((8, 4)), field)]
    outside = shards.to_local() * 2  # Each rank's own, so its gradient is not summed.
    y = map_overlap(lambda b: laplacian(b) * (outside + shards.to_local()), x, 1, trim=False)
    y.sum().backward()
    assert_close(shards.grad.full_tensor(), 3 * laplacian(pad(x.full_tensor(), 1)))


@pytest.mark.parametrize(("mesh", "axes"), [((4,), [3]), ((2, 2), [0, 2]), ((2, 2), [None, 3])])
def test_what_a_function_closes_over_gets_its_whole_gradient(on_mesh, mesh, axes):
    on_mesh(check_weights, mesh, axes)


def check_part_of_the_world(mesh):
    pair, whole = DeviceMesh("cpu", [3, 1]), torch.as_tensor(distinct((6, 4)))
    place = 1 if dist.get_rank() == 1 else 0
    own = whole.chunk(2)[place]
    x = DTensor.from_local(own, pair, [Shard(0)], shape=whole.shape, stride=whole.stride())
    y = pad(x, 1, "wrap")
    assert y.shape == (8, 6)
    if dist.get_rank() in (1, 3):
        assert_close(y.to_local(), pad(whole, 1, "wrap").chunk(2)[place])
    else:
        with pytest.raises(ValueError, match="not in the DTensor's mesh"):
            map_overlap(torch.sin, x, 1)


def test_a_mesh_of_some_ranks_in_any_order(on_mesh):
    on_mesh(check_part_of_the_world, (4,))


def check_compiled(mesh):
    def step(x):
        return map_overlap(laplacian, pad(x * 2, 1, "reflect"), 1, "wrap", trim=False) + 1

    compiled = torch.compile(step, backend="aot_eager")
    for size in (6, 9, 12):
        compare(
            lambda x: (compiled if isinstance(x, DTensor) else step)(x),
            distinct((size, 5)),
            mesh,
            [0],
        )
    x = split(distinct((6, 5)), mesh, [0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = torch.compile(lambda x: pad(x, 1, "wrap"), backend="eager", fullgraph=True)(x)
    assert any("may gather" in str(warning.message) for warning in caught)
    assert_close(y.full_tensor(), pad(x.full_tensor(), 1, "wrap"))


def test_compile_breaks_the_graph_or_warns(on_mesh):
    on_mesh(check_compiled, (2,))


def errors(mesh):
    x, found = split(distinct((5, 6)), mesh, [0]), []
    for call in [
        lambda: pad(x, 7, Dirichlet(0)),
        lambda: pad(x, (-4, -2)),
        lambda: pad(x, 1, value=torch.ones(2, 2)),
        lambda: pad(x, 1, out=torch.empty(7, 8)),
        lambda: pad_adjoint(x, 1, "median"),
        lambda: unpad(x, 3),
        lambda: map_overlap(laplacian, x, -1),
        lambda: anypad.nn.Conv1d(4, 4, 3, dtype=torch.float64)(x),
        lambda: anypad.nn.Conv1d(5, 4, 3)(x),
        lambda: anypad.nn.MaxPool1d(7)(x),
    ]:
        with traffic() as seen, pytest.raises((TypeError, ValueError, RuntimeError)) as error:
            call()
        assert not any(seen.values())
        found.append(str(error.value))
    odd = DTensor.from_local(torch.ones(1), mesh_of(mesh), [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(ValueError, match="as torch.chunk does"):
        pad(odd, 1)
    return found


def test_all_ranks_raise_the_same_error_before_any_message(on_mesh):
    first, *others = on_mesh(errors, (4,))
    assert others == [first] * 3


def with_fault(fault):
    x, mode = split(distinct((8, 4)), (2,), [0]), "circular"
    pad(x, 1, mode)
    if dist.get_rank() == 1:
        if fault == "dies":
            os._exit(1)
        mode = {"bad argument": "nonsense", "other job": "reflect"}.get(fault, mode)
    map_overlap(lambda block: block, x, 1, mode)


@pytest.mark.parametrize("fault", ["dies", "bad argument", "other job"])
def test_a_fault_on_one_rank_is_an_error_on_the_other(fault):
    ranks = Ranks(2, timeout=5)
    first, _ = ranks.submit(with_fault, fault)
    assert isinstance(first.exception(timeout=120), RuntimeError)
    ranks.close()
