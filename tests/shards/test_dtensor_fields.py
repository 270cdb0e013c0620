"""`map_overlap` on several DTensors. Each `check_` function runs on every rank."""

import pytest
import torch
from effort import examples
from fields import beside
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, distinct
from ranks import gathered, placed, split, traffic
from stencils import laplacian
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

from anypad import Dirichlet, Robin, map_overlap, pad

pytestmark = pytest.mark.slow


def check_fields(mesh, axes, case, held):
    def run(fields):
        return map_overlap(case.function, fields, case.widths, case.modes, trim=False)

    whole = {name: torch.tensor(x, requires_grad=name != "n") for name, x in case.data().items()}
    fields = {name: split(whole[name], mesh, axes) for name in "nu"}
    k, grid = whole["k"], whole["u"].shape
    shared = {a for a in range(len(grid) - k.ndim, len(grid)) if k.shape[a - len(grid)] == grid[a]}
    along = [a - len(grid) if a in shared and held == "split" else None for a in axes]
    fields["k"] = k if held == "plain" else split(k, mesh, along)

    with torch.no_grad(), traffic() as seen:
        untracked = run(fields)
    assert len(dict(seen["irecv"])) == len(seen["irecv"]) and not seen["collectives"]
    found, expected = run(fields), run(whole)
    for results in found, untracked:
        assert_close({name: y.full_tensor() for name, y in results.items()}, expected)
    assert found["stacked"].placements == tuple(
        Replicate() if a is None else Shard(a + 2) for a in axes
    )
    upstream = torch.tensor(case.upstream())
    ours = torch.autograd.grad(found["product"].full_tensor(), [fields["u"], fields["k"]], upstream)
    wanted = torch.autograd.grad(expected["product"], [whole["u"], k], upstream)
    assert_close([*map(gathered, ours)], [*wanted])


@given(placed(EVERY, least=0), st.data())
@examples(0.7)
def test_values_gradients_and_one_message_from_each_neighbour(on_mesh, where, data):
    mesh, axes, job = where
    held = data.draw(st.sampled_from(["split", "split", "replicated", "plain"]))
    on_mesh(check_fields, mesh, axes, data.draw(beside(job)), held)


def check_messages(mesh):
    dtypes = {"mask": "bool", "u": "float32", "phase": "complex128", "fixed": "float32"}
    whole = {name: torch.tensor(distinct((6, 5), 1, dtype)) for name, dtype in dtypes.items()}
    whole["u"].requires_grad_()
    fields = {name: split(x, mesh, [0]) for name, x in whole.items()}
    with traffic() as forward:
        found = map_overlap(
            lambda b: {n: x[2:] for n, x in b.items()}, fields, {0: 1}, "wrap", trim=False
        )
    assert_close(
        {n: y.full_tensor() for n, y in found.items()}, {n: x.roll(-1, 0) for n, x in whole.items()}
    )
    assert [y.requires_grad for y in found.values()] == [False, True, False, False]
    upstream = torch.ones_like(found["u"])
    with traffic() as backward:
        found["u"].backward(upstream)
    assert [size for _, size in forward["irecv"]] == [256]  # Ten cells of each, and alignment.
    assert [size for _, size in backward["irecv"]] == [40]


def test_all_dtypes_share_a_message_and_only_gradients_go_back(on_mesh):
    on_mesh(check_messages, (2,))


def check_second_order(mesh):
    def penalty(u, v, k):
        fields = {"u": u, "v": v, "k": k}
        y = map_overlap(
            lambda b: laplacian(b["u"] ** 2 * b["v"] * b["k"]), fields, 1, "wrap", trim=False
        )
        (slope,) = torch.autograd.grad(gathered(y).square().sum(), u, create_graph=True)
        return [*map(gathered, torch.autograd.grad(gathered(slope).square().sum(), [u, k]))]

    u, v, k = (
        torch.tensor(distinct(shape, seed)) for seed, shape in enumerate([(4, 6), (4, 6), 6])
    )
    u.requires_grad_(), k.requires_grad_()
    assert_close(penalty(split(u, mesh, [0]), split(v, mesh, [0]), k), penalty(u, v, k))


def test_gradients_of_gradients(on_mesh):
    on_mesh(check_second_order, (2,))


def check_new_values(mesh):
    whole = torch.tensor(distinct((6, 4)))
    for x in whole, whole.T.contiguous().T, whole.float():
        for a in 1.0, 2.5, torch.tensor(distinct((6, 1)) ** 2).to(x.dtype), 0.0:
            modes = [Dirichlet(3.0), Robin(a, 2.0, a, 0.5)]
            y = map_overlap(laplacian, split(x, mesh, [0]), 1, modes, trim=False)
            assert_close(y.full_tensor(), laplacian(pad(x, 1, modes)))


def test_a_prepared_exchange_takes_new_values_and_layouts(on_mesh):
    on_mesh(check_new_values, (2,))


def check_errors(mesh):
    x = torch.ones(4, 4)
    u = split(x, mesh, [0])
    for fields, widths, error, message in [
        ([u, u], 1, TypeError, "as a dict"),
        ({"u": u, "v": split(x, mesh, [1])}, 1, ValueError, "split differently"),
        ({"u": u, "v": x.numpy()}, 1, TypeError, "must be a tensor"),
        ({"u": u, "v": x[1:]}, {1: 1}, ValueError, "axis 0 is split"),
    ]:
        with traffic() as seen, pytest.raises(error, match=message):
            map_overlap(dict, fields, widths)
        assert not any(seen.values())


def test_errors_come_before_any_message(on_mesh):
    on_mesh(check_errors, (2,))
