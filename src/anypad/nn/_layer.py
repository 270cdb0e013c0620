"""What all our layers need in order to pass through PyTorch's tools that rewrite a model."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from anypad._spec.modes.pole import OddLongitudesError


class Layer(nn.Module):
    def _record(self, method: str, input: Any, *others: Any) -> Any:
        """Puts one call of a method into an FX graph, where PyTorch's own layers are leaves too.

        The graph calls the method and not the module, because FX has traced the hooks already.
        """
        tracer = input.tracer
        path = tracer.path_of_module(self) or "_as_submodule"
        layer = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", method, (layer, input, *others), {})

    @property
    def _as_submodule(self) -> "Layer":
        """A shallow copy with the same parameters, since FX cannot name a graph's root."""
        return copy.copy(self)

    def __prepare_scriptable__(self) -> nn.Module:
        raise TypeError(
            f"torch.jit.script cannot compile anypad's {type(self).__name__}. Use torch.export, or "
            "torch.jit.trace, whose result follows new sizes and may be part of a scripted model"
        )


def in_network(error: OddLongitudesError, module: nn.Module) -> ValueError:
    """Restates an error about an odd number of longitudes, naming the module that met it.

    Deep in a network, the odd number comes from a stride, and not from the data.
    """
    name = getattr(module, "_name_in_model", "")
    return ValueError(
        f"in {label(name, module) if name else module}: {error.finding} Give the model a number "
        "of longitudes that stays even after each stride, or fewer strides along them"
    )


def label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def is_proxy(x: Any) -> bool:
    return isinstance(x, torch.fx.Proxy)


def through_floats(pad: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Calls `pad`, through floats if the tensor is quantized, since PyTorch's layers take those.

    Copied cells keep their integers.
    """
    if not isinstance(x, torch.Tensor) or not x.is_quantized:
        return pad(x)
    return torch.quantize_per_tensor(pad(x.dequantize()), x.q_scale(), x.q_zero_point(), x.dtype)


def in_pytorchs_layout(x: torch.Tensor) -> torch.Tensor:
    """`x`, laid out so that a pad of it has the strides that PyTorch's operations would give.

    Ours keep any order of axes. PyTorch's keep only channels last, and a model may rely on that.
    """
    if x.is_contiguous():
        return x
    strides = x.stride()
    order = [strides[1], *strides[:1:-1], strides[0]] if x.ndim in (4, 5) else []
    if order and order[0] < order[-1] and _is_rising(order):
        return x
    return x if _is_rising(strides[::-1]) else x.contiguous()


def _is_rising(numbers: Sequence[int]) -> bool:
    return all(a <= b for a, b in itertools.pairwise(numbers))
