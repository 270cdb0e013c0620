"""Padding as layers."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from anypad._api.padding import pad_in_layer
from anypad._spec.modes.names import Modes
from anypad._spec.modes.pole import OddLongitudesError
from anypad._types import Axes, Widths
from anypad.compat._torch import read_flat, torch_pad
from anypad.nn._layers.base import Layer, in_network, is_proxy
from anypad.nn._layers.boundary import check_modes, register_fills, with_registered_fills
from anypad.nn._layers.sliding import in_pytorchs_layout, through_floats


class Pad(Layer):
    """`anypad.pad` as a layer.

    >>> layer = Pad(1, ["zeros", "circular"], axes=(-2, -1))
    >>> layer
    Pad(1, ['zeros', 'circular'], axes=(-2, -1))
    >>> layer(torch.ones(8, 3, 4, 4)).shape
    torch.Size([8, 3, 6, 6])

    Args:
        widths: The widths, in any form that `anypad.pad` takes.
        mode: The boundary, as for `anypad.pad`. An axis that a mode names counts from the end, as
            in `Pole(-1)`.
        value: The fill of sides whose mode is "constant". A tensor moves with the layer, and a
            `Parameter` is learned.
        axes: The axes that `widths` and `mode` refer to. All of them by default, the batch too.

    Raises:
        ValueError: If a mode is unknown, or names an axis from the start.
    """

    def __init__(
        self, widths: Widths, mode: Modes = "constant", *, value: Any = None, axes: Axes = None
    ) -> None:
        super().__init__()
        check_modes(mode)
        self.widths, self.mode, self.axes = widths, mode, axes
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            self.register_buffer("value", value, persistent=False)
        else:
            self.value = value
        register_fills(self, mode)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._pad(input)

    def _pad(self, input: torch.Tensor) -> torch.Tensor:
        if is_proxy(input):
            return self._record("_pad", input)
        if hasattr(self, "padding"):  # It was one of PyTorch's layers.
            input = in_pytorchs_layout(input)
        mode = with_registered_fills(self, self.mode)
        padded = partial(
            pad_in_layer, widths=self.widths, mode=mode, value=self.value, axes=self.axes
        )
        try:
            if (boundary := getattr(self, "_anypad_boundary", None)) is not None:
                return boundary.run_pad_layer(self, input, partial(through_floats, padded, input))  # type: ignore[no-any-return]
            return through_floats(padded, input)
        except OddLongitudesError as error:
            raise in_network(error, self) from None

    def extra_repr(self) -> str:
        options = {"value": self.value, "axes": self.axes}
        given = [f"{name}={option!r}" for name, option in options.items() if option is not None]
        return ", ".join([repr(self.widths), repr(self.mode), *given])


class FlatPad(Layer):
    """A mixin that makes one of PyTorch's pad layers call anypad."""

    _mode: ClassVar[str]
    padding: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding":
            if name in self.__dict__:
                raise AttributeError(f"padding is set once. Make a new {type(self).__name__}")
            value = tuple(width for pair in read_flat(value) for width in pair)
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._pad(input)

    def _pad(self, input: torch.Tensor) -> torch.Tensor:
        if is_proxy(input):
            return self._record("_pad", input)
        value = self.value if self._mode == "constant" else None
        return through_floats(lambda x: torch_pad(x, self.padding, self._mode, value), input)


class ZeroPad1d(FlatPad, nn.ZeroPad1d):
    """Pad the last axis with zeros.

    >>> ZeroPad1d((2, 1))(torch.tensor([[1, 2, 3]]))
    tensor([[0, 0, 1, 2, 3, 0]])

    It is a `torch.nn.ZeroPad1d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right). It is set once.
    """

    _mode = "constant"


class ZeroPad2d(FlatPad, nn.ZeroPad2d):
    """Pad the last two axes with zeros.

    >>> ZeroPad2d((1, 0, 0, 1))(torch.tensor([[1, 2], [3, 4]])).tolist()
    [[0, 1, 2], [0, 3, 4], [0, 0, 0]]

    It is a `torch.nn.ZeroPad2d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom). It is set once.
    """

    _mode = "constant"


class ZeroPad3d(FlatPad, nn.ZeroPad3d):
    """Pad the last three axes with zeros.

    >>> ZeroPad3d((1, 1, 2, 2, 0, 9))(torch.ones(8, 4, 4, 4)).shape
    torch.Size([8, 13, 8, 6])

    It is a `torch.nn.ZeroPad3d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom, front, back). It is set
            once.
    """

    _mode = "constant"


class ConstantPad1d(FlatPad, nn.ConstantPad1d):
    """Pad the last axis with a constant.

    >>> ConstantPad1d((2, 1), 9)(torch.tensor([[1, 2, 3]]))
    tensor([[9, 9, 1, 2, 3, 9]])

    It is a `torch.nn.ConstantPad1d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right). It is set once.
        value: The fill.
    """

    _mode = "constant"


class ConstantPad2d(FlatPad, nn.ConstantPad2d):
    """Pad the last two axes with a constant.

    >>> ConstantPad2d((1, 0, 0, 1), 9)(torch.tensor([[1, 2], [3, 4]])).tolist()
    [[9, 1, 2], [9, 3, 4], [9, 9, 9]]

    It is a `torch.nn.ConstantPad2d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom). It is set once.
        value: The fill.
    """

    _mode = "constant"


class ConstantPad3d(FlatPad, nn.ConstantPad3d):
    """Pad the last three axes with a constant.

    >>> ConstantPad3d((1, 1, 2, 2, 0, 9), 9)(torch.ones(8, 4, 4, 4)).shape
    torch.Size([8, 13, 8, 6])

    It is a `torch.nn.ConstantPad3d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom, front, back). It is set
            once.
        value: The fill.
    """

    _mode = "constant"


class ReflectionPad1d(FlatPad, nn.ReflectionPad1d):
    """Pad the last axis with its mirror image.

    >>> ReflectionPad1d((2, 1))(torch.tensor([[1, 2, 3]]))
    tensor([[3, 2, 1, 2, 3, 2]])

    It is a `torch.nn.ReflectionPad1d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right). It is set once.
    """

    _mode = "reflect"


class ReflectionPad2d(FlatPad, nn.ReflectionPad2d):
    """Pad the last two axes with their mirror image.

    >>> ReflectionPad2d((1, 0, 0, 1))(torch.tensor([[1, 2], [3, 4]])).tolist()
    [[2, 1, 2], [4, 3, 4], [2, 1, 2]]

    It is a `torch.nn.ReflectionPad2d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom). It is set once.
    """

    _mode = "reflect"


class ReflectionPad3d(FlatPad, nn.ReflectionPad3d):
    """Pad the last three axes with their mirror image.

    >>> ReflectionPad3d((1, 1, 2, 2, 0, 9))(torch.ones(8, 4, 4, 4)).shape
    torch.Size([8, 13, 8, 6])

    It is a `torch.nn.ReflectionPad3d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom, front, back). It is set
            once.
    """

    _mode = "reflect"


class ReplicationPad1d(FlatPad, nn.ReplicationPad1d):
    """Pad the last axis with its edge cells.

    >>> ReplicationPad1d((2, 1))(torch.tensor([[1, 2, 3]]))
    tensor([[1, 1, 1, 2, 3, 3]])

    It is a `torch.nn.ReplicationPad1d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right). It is set once.
    """

    _mode = "replicate"


class ReplicationPad2d(FlatPad, nn.ReplicationPad2d):
    """Pad the last two axes with their edge cells.

    >>> ReplicationPad2d((1, 0, 0, 1))(torch.tensor([[1, 2], [3, 4]])).tolist()
    [[1, 1, 2], [3, 3, 4], [3, 3, 4]]

    It is a `torch.nn.ReplicationPad2d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom). It is set once.
    """

    _mode = "replicate"


class ReplicationPad3d(FlatPad, nn.ReplicationPad3d):
    """Pad the last three axes with their edge cells.

    >>> ReplicationPad3d((1, 1, 2, 2, 0, 9))(torch.ones(8, 4, 4, 4)).shape
    torch.Size([8, 13, 8, 6])

    It is a `torch.nn.ReplicationPad3d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom, front, back). It is set
            once.
    """

    _mode = "replicate"


class CircularPad1d(FlatPad, nn.CircularPad1d):
    """Pad the last axis with its other end.

    >>> CircularPad1d((2, 1))(torch.tensor([[1, 2, 3]]))
    tensor([[2, 3, 1, 2, 3, 1]])

    It is a `torch.nn.CircularPad1d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right). It is set once.
    """

    _mode = "circular"


class CircularPad2d(FlatPad, nn.CircularPad2d):
    """Pad the last two axes with their other end.

    >>> CircularPad2d((1, 0, 0, 1))(torch.tensor([[1, 2], [3, 4]])).tolist()
    [[2, 1, 2], [4, 3, 4], [2, 1, 2]]

    It is a `torch.nn.CircularPad2d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom). It is set once.
    """

    _mode = "circular"


class CircularPad3d(FlatPad, nn.CircularPad3d):
    """Pad the last three axes with their other end.

    >>> CircularPad3d((1, 1, 2, 2, 0, 9))(torch.ones(8, 4, 4, 4)).shape
    torch.Size([8, 13, 8, 6])

    It is a `torch.nn.CircularPad3d` that takes any width, and any number of leading axes.

    Args:
        padding: One width for all sides, or (left, right, top, bottom, front, back). It is set
            once.
    """

    _mode = "circular"
