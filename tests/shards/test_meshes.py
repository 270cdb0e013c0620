"""Meshes that are part of the world, and the strides of shards."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layers import noise
from ranks import Ranks, mesh_of, split
from torch.distributed.tensor import DeviceMesh, Shard, distribute_module, distribute_tensor
from torch.testing import assert_close

from anypad import nn, pad

pytestmark = pytest.mark.slow


def check_part_of_the_world(ranks, widths, mode):
    """Returns the ranks of each group on which this rank sent or waited."""
    mesh, x = DeviceMesh("cpu", ranks), noise(8, 8)
    if mesh.get_coordinate() is None:
        return None
    placements, groups = [Shard(axis) for axis in range(mesh.ndim)], set()
    shards = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_()
    send, start = dist.batch_isend_irecv, mock.Mock(wraps=dist.barrier)

    def watched(operations):
        assert start.call_count == 1
        groups.update((*dist.get_process_group_ranks(each.group),) for each in operations)
        return send(operations)

    with mock.patch.multiple(dist, batch_isend_irecv=watched, barrier=start):
        y = pad(shards, widths, mode)
        y.to_local().square().sum().backward()
    assert start.call_count == 1
    expected = pad(x, widths, mode)
    assert_close(y.full_tensor(), expected)
    assert_close(shards.grad.full_tensor(), *torch.autograd.grad(expected.square().sum(), x))
    return groups


@pytest.fixture(scope="module")
def five():
    ranks = Ranks(5)
    yield ranks
    ranks.close()


def test_a_mesh_that_is_part_of_the_world_has_a_group_of_its_own(five):
    square = five(check_part_of_the_world, [[1, 2], [3, 4]], 2, "circular")
    assert square == [None, *[{(1, 2, 3, 4)}] * 4]
    assert five(check_part_of_the_world, [0, 3], 1, "circular") == [
        {(0, 3)},
        None,
        None,
        {(0, 3)},
        None,
    ]


def test_a_rank_with_nothing_to_send_still_starts_the_group(five):
    found = five(check_part_of_the_world, [0, 1, 2, 4], {0: 0, 1: 1}, "circular")
    assert found == [set(), set(), set(), None, set()]
    found = five(check_part_of_the_world, [1, 2, 3], {0: (0, 1)}, "circular")
    assert found == [None, {(1, 2, 3)}, set(), {(1, 2, 3)}, None]


def check_strides(mesh):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.GroupNorm(2, 4)
    model = nn.convert(torch.nn.Sequential(*layers), "circular").double()
    x = noise(2, 4, 8, 6).detach().contiguous(memory_format=torch.channels_last)
    expected, shards = model(x), split(x, mesh, [0])
    distribute_module(model, mesh_of(mesh))
    for y in (model[0](shards), pad(shards, {2: 1}, "wrap")):
        with torch.no_grad():  # Else `to_local` is a view, with strides of its own.
            shard = y.to_local()
        assert (
            shard.stride() == torch.empty(shard.shape, memory_format=torch.channels_last).stride()
        )
    assert_close(model(shards).full_tensor(), expected)


def check_decoder(mesh):
    from diffusers.models.autoencoders.vae import Decoder

    torch.manual_seed(0)
    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (8, 8), 1, 4).eval()
    z = torch.randn(1, 4, 8, 8)
    expected = nn.convert(decoder, "circular")(z)
    distribute_module(decoder, mesh_of(mesh))
    assert_close(decoder(split(z, mesh, [2])).full_tensor(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("check", [check_strides, check_decoder])
def test_a_shard_with_a_batch_of_one_has_pytorchs_strides(on_mesh, check):
    on_mesh(check, (2,))
