"""A copy of the model, which can be run at any size with no harm to the original."""

import copy
from collections import OrderedDict

import torch
from torch import nn

from anypad._backends.torch.private import forward_hooks, tree_leaves
from anypad._types import Shape
from anypad.audit._layers import Layer
from anypad.audit._trace import IsEnough, Trace


class Subject:
    """Without values, the copy is on the meta device: it takes no memory and computes nothing."""

    def __init__(self, model: nn.Module, shape: Shape, *, with_values: bool) -> None:
        held = [leaf for module in model.modules() for leaf in tree_leaves(vars(module))]
        tensors = [x for x in held if isinstance(x, torch.Tensor)]
        like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
        self._dtype, self._device = like.dtype, like.device if with_values else "meta"
        self.shape, self.space = shape, slice(min(2, len(shape) - 1), len(shape))

        # Other objects are shared: a lock or a logger cannot be copied, and need not be.
        stand_ins = {id(leaf): leaf for leaf in held if not callable(leaf)}
        stand_ins |= {id(x): _copied(x, with_values) for x in tensors}
        # Forward hooks mostly record, and would overwrite what they have with the audit's tensors.
        stand_ins |= {id(forward_hooks(module)): OrderedDict() for module in model.modules()}
        self._model = copy.deepcopy(model, stand_ins).eval()

    @property
    def size(self) -> Shape:
        return self.shape[self.space]

    def find_space(self, first: Layer) -> None:
        """Not every input is (batch, channels, *spatial). The first layer shows which it is."""
        size = first.input_size
        # A 1-D network may be built of 2-D layers, with an axis of length 1.
        if tuple(n for n in size if n > 1) != self.size != size:
            for start in range(1, len(self.shape)):
                if self.shape[start : start + len(size)] == size:
                    self.space = slice(start, start + len(size))

    def run(self, size: Shape, is_enough: IsEnough = lambda *_: False) -> Trace:
        shape = (*self.shape[: self.space.start], *size, *self.shape[self.space.stop :])
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            torch.compiler.set_stance("force_eager"),
        ):
            x = torch.ones(shape, dtype=self._dtype, device=self._device)
            return Trace(self._model, x, is_enough)


def _copied(x: torch.Tensor, with_values: bool) -> torch.Tensor:
    if nn.parameter.is_lazy(x):
        return type(x)()
    data = x.detach().clone() if with_values else x.detach().to("meta")
    return nn.Parameter(data, requires_grad=False) if isinstance(x, nn.Parameter) else data
