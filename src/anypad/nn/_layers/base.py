"""The base classes of our layers: `Layer` for all, and `Windowed` for convolutions and pools.

With them are the words in which messages name a module.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from anypad._api.convolution_sizes import (
    AxisPadding,
    Integers,
    Kernel,
    Padding,
    read_padding,
    read_windows,
)
from anypad._checks import check_nesting
from anypad._spec.modes.names import all_sides, is_bare_number
from anypad._spec.modes.pole import OddLongitudesError
from anypad.nn._layers.boundary import (
    Side,
    SidePair,
    per_side,
    register_fills,
    with_registered_fills,
)
from anypad.nn._layers.sliding import Call, Result, Sliding, run_whole


def label(name: str, module: nn.Module) -> str:
    """Names a module in a message."""
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def is_proxy(x: object) -> bool:
    """True for what `torch.fx.symbolic_trace` passes in place of a tensor."""
    return isinstance(x, torch.fx.Proxy)


def in_network(error: OddLongitudesError, module: nn.Module) -> ValueError:
    """Restates an error about an odd number of longitudes, naming the module that met it.

    Deep in a network, the odd number comes from a stride, and not from the data.
    """
    name = getattr(module, "_name_in_model", "")
    return ValueError(
        f"in {label(name, module) if name else module}: {error.finding} Give the model a number "
        "of longitudes that stays even after each stride, or fewer strides along them"
    )


class Layer(nn.Module):
    """What a layer needs in order to pass through PyTorch's tools that rewrite a model."""

    def _record(self, method: str, input: Any, *others: object) -> torch.Tensor:
        """Puts one call of a method into an FX graph, where PyTorch's own layers are leaves too.

        The graph calls the method and not the module, because FX has traced the hooks already.
        """
        tracer = input.tracer
        path = tracer.path_of_module(self) or "_as_submodule"
        layer = tracer.create_proxy("get_attr", path, (), {})
        y: torch.Tensor = tracer.create_proxy("call_method", method, (layer, input, *others), {})
        return y

    @property
    def _as_submodule(self) -> "Layer":
        """A shallow copy with the same parameters, since FX cannot name a graph's root."""
        return copy.copy(self)

    def __prepare_scriptable__(self) -> nn.Module:
        raise TypeError(
            f"torch.jit.script cannot compile anypad's {type(self).__name__}. Use torch.export, or "
            "torch.jit.trace, whose result follows new sizes and may be part of a scripted model"
        )


class Windowed(Layer):
    """The base class that gives one of PyTorch's convolutions or pools anypad's padding."""

    _rank: ClassVar[int]
    kernel_size: Any
    stride: Any
    padding: Any
    padding_mode: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding":
            value = _stored(value, self._rank)
        if name == "padding_mode":
            _check_entries(value, self._rank)
            self._check_sides(all_sides(value))
            register_fills(self, value)
        if name == "qconfig" and value is not None and hasattr(self, "in_channels"):
            # PyTorch swaps layers by their exact class, and would silently leave this one out.
            raise TypeError(
                f"PyTorch cannot quantize anypad's {type(self).__name__}. Put an anypad.nn.Pad in "
                "front of PyTorch's own convolution, or set this layer's qconfig to None and keep "
                "it between a DeQuantStub and a QuantStub"
            )
        super().__setattr__(name, value)

    def _check_sides(self, sides: list[Side]) -> None:
        """Refuses the modes that this kind of layer cannot take."""
        raise NotImplementedError

    def _windows(self, kernel_size: Integers | None = None) -> list[Kernel]:
        kernel_size, dilation = kernel_size or self.kernel_size, getattr(self, "dilation", 1)
        return read_windows(self._rank, kernel_size, self.padding, self.stride, dilation)

    def _sides(self) -> list[SidePair]:
        return per_side(with_registered_fills(self, self.padding_mode), self._rank)

    def _slide(self, run: Callable[[Call[Sliding]], Result], call: Call[Sliding]) -> Result:
        """Carries out the layer's call with `run`, unless `convert` has more to do."""
        x = call.input
        if x.ndim not in (self._rank + 1, self._rank + 2):
            raise ValueError(
                f"{type(self).__name__} takes inputs with {self._rank + 1} axes, or "
                f"{self._rank + 2} with a batch, but got shape {tuple(x.shape)}"
            )
        try:
            boundary = getattr(self, "_anypad_boundary", None)
            if boundary is not None and not boundary.leaves(call.what):
                result: Result = boundary.run_layer(self, call, lambda: run_whole(run, call))
                return result
            return run_whole(run, call)
        except OddLongitudesError as error:
            raise in_network(error, self) from None


def _stored(padding: Padding, rank: int) -> AxisPadding | tuple[AxisPadding | int, ...]:
    """Normalises `padding`. Forms that PyTorch accepts are stored as its convolutions do."""
    entries = read_padding(padding, rank)
    if isinstance(padding, str):
        return entries[0]
    return tuple(e[0] if isinstance(e, tuple) and e[0] == e[1] else e for e in entries)


def _check_entries(mode: object, rank: int) -> None:
    check_nesting(mode, "padding_mode")
    if isinstance(mode, dict) or (isinstance(mode, (list, tuple)) and len(mode) != rank):
        raise ValueError(
            f"padding_mode must be one mode, or a sequence with one for each of the {rank} spatial "
            f"axes, but got {mode!r}. Use Sides(before, after) for two modes on one axis"
        )
    if isinstance(mode, (list, tuple)) and all(map(is_bare_number, mode)):
        raise ValueError(
            f"padding_mode {mode!r} could be a colour. For one constant per axis, write each as "
            "Constant(value); for a colour, use one Constant with an array"
        )
