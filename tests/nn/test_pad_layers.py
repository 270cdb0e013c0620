"""Pad and the fifteen layers that stand in for PyTorch's."""

import pytest
import torch

import anypad
from anypad import nn


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Zero", "Constant", "Reflection", "Replication", "Circular"])
def test_a_layer_is_pytorchs_on_any_leading_axes(kind, rank):
    name = f"{kind}Pad{rank}d"
    arguments = [(1, 2, 0, 3, 2, 1)[: 2 * rank], *[2.5] * (kind == "Constant")]
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    x = torch.rand(2, 3, *(4, 5, 6)[:rank])
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert torch.equal(ours(x), theirs(x))
    assert torch.equal(ours(x[None])[0], theirs(x))
    assert torch.equal(ours(x[0, 0]), theirs(x)[0, 0])


@pytest.mark.parametrize(
    ("padding", "shape", "padded"),
    [
        (1, (8, 1, 32, 32, 32), (8, 1, 34, 34, 34)),
        ([1, 1, 2, 2, 3, 3], (1, 16, 64, 64, 64), (1, 16, 70, 68, 66)),
        (2, (1, 1, 128, 128, 128), (1, 1, 132, 132, 132)),
        (3, (1, 8, 50, 50, 50), (1, 8, 56, 56, 56)),
    ],
)
def test_volumes(padding, shape, padded):
    assert nn.CircularPad3d(padding).forward(torch.rand(shape)).shape == padded


def test_padding_is_a_flat_tuple_that_is_set_once():
    layer = nn.CircularPad3d(1)
    assert layer.padding == (1, 1, 1, 1, 1, 1)
    with pytest.raises(AttributeError, match="set once"):
        layer.padding = 2
    with pytest.raises(ValueError, match="two widths"):
        nn.ZeroPad2d((1, 2, 3))


def test_a_tensor_fill_belongs_to_the_layer():
    wall = torch.nn.Parameter(torch.tensor(1.0))
    layer = nn.Pad(1, anypad.Sides(anypad.Dirichlet(wall), "constant"), value=torch.tensor(5.0))
    assert list(layer.state_dict().values()) == [wall]
    padded = layer.double()(torch.tensor([3.0], dtype=torch.float64))
    assert padded.tolist() == [-1, 3, 5]
    padded.sum().backward()
    assert wall.grad == 2
    assert layer.to("meta")(torch.ones(1, device="meta")).shape == (3,)


def test_a_bad_mode_is_refused_when_the_layer_is_made():
    with pytest.raises(ValueError, match="unknown mode"):
        nn.Pad(1, "round")
    with pytest.raises(ValueError, match="count from the end"):
        nn.Pad(1, [anypad.Pole(3), "circular"], axes=(2, 3))
