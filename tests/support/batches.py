"""The loop over items, which is the truth that `run_batch` is held to."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anypad.nn import run_batch


def items_of(*shapes, dtype=torch.float64):
    torch.manual_seed(1)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


class Spoiled(torch.nn.Module):
    """A model after a step that turns zeros, and so the padding, into NaN. So does its gradient."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, *args, **kwargs):
        return self.model(x * (x / x), *args, **kwargs)


def alone(model, x, args=(), kwargs=None):
    found = tree_leaves(model(x[None], *args, **kwargs or {}))
    return [y[0] if y.shape[:1] == (1,) else y for y in found if isinstance(y, torch.Tensor)]


def assert_like_the_loop(model, items, tolerance=1e-10, spoil=True, **arguments):
    """Compares the results with and without autograd, and the gradients of items and weights."""
    model = Spoiled(model) if spoil else model
    expected = [y for x in items for y in alone(model, x, **arguments)]
    with torch.inference_mode():
        assert_close(tree_leaves(run_batch(model, items, **arguments)), expected, tolerance)
    found = tree_leaves(run_batch(model, items, **arguments))
    assert_close(found, expected, tolerance)

    inputs = [x for x in [*items, *model.parameters()] if x.requires_grad]
    places = [place for place, y in enumerate(expected) if y.requires_grad]
    upstream = [torch.randn_like(expected[place]) for place in places]
    if places:
        gradients = [
            torch.autograd.grad([each[p] for p in places], inputs, upstream, materialize_grads=True)
            for each in (found, expected)
        ]
        assert_close(*gradients, tolerance)


def assert_close(found, expected, tolerance):
    scale = max(
        y.detach().abs().nan_to_num(0, 0, 0).max() if y.is_floating_point() and y.numel() else 0
        for y in expected
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * float(scale))


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


def operations_of(model, items):
    """How many operations do any work. A view does none."""
    with torch.no_grad(), _Counter() as counter:
        run_batch(model, items)
    return counter.count
