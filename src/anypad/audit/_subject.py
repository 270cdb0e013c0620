"""A copy of the model, which can be run at any size with no harm to the original."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from anypad._types import Shape
from anypad.audit._layers import Layer
from anypad.audit._trace import Trace


class Subject:
    """Without values, the copy is on the meta device: it takes no memory and computes nothing."""

    def __init__(self, model: nn.Module, lead: Shape, *, with_values: bool) -> None:
        tensors = [
            x
            for module in model.modules()
            for x in (*module.parameters(False), *module.buffers(False), *vars(module).values())
            if isinstance(x, torch.Tensor) and not nn.parameter.is_lazy(x)
        ]
        like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))
        self._dtype, self._device = like.dtype, like.device if with_values else "meta"
        self._model = copy.deepcopy(model, {id(x): _copied(x, with_values) for x in tensors}).eval()
        self._lead = lead

    def run(self, size: Shape, is_enough: Callable[[list[Layer]], bool] = lambda _: False) -> Trace:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            torch.compiler.set_stance("force_eager"),
        ):
            x = torch.ones((*self._lead, *size), dtype=self._dtype, device=self._device)
            return Trace(self._model, x, is_enough)


def _copied(x: torch.Tensor, with_values: bool) -> torch.Tensor:
    data = x.detach().clone() if with_values else x.detach().to("meta")
    return nn.Parameter(data, requires_grad=False) if isinstance(x, nn.Parameter) else data
