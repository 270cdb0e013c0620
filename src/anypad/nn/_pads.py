"""Padding as layers."""

from typing import Any, ClassVar

import torch
from torch import nn

from anypad._functional import pad
from anypad._modes.names import Modes
from anypad._types import Axes, Widths
from anypad.compat._torch import read_flat, torch_pad
from anypad.nn._boundary import check_modes, register_fills, with_registered_fills


class Pad(nn.Module):
    """`anypad.pad` as a layer.

    >>> layer = Pad(1, ["zeros", "circular"], axes=(-2, -1))
    >>> layer
    Pad(1, ['zeros', 'circular'], axes=(-2, -1))
    >>> layer(torch.ones(8, 3, 4, 4)).shape
    torch.Size([8, 3, 6, 6])

    A fill that is a tensor moves with the layer, and one that is a `Parameter` is learned.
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
        mode = with_registered_fills(self, self.mode)
        return pad(input, self.widths, mode, value=self.value, axes=self.axes)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        options = {"value": self.value, "axes": self.axes}
        given = [f"{name}={option!r}" for name, option in options.items() if option is not None]
        return ", ".join([repr(self.widths), repr(self.mode), *given])


class FlatPad(nn.Module):
    """What turns one of PyTorch's pad layers into ours."""

    _mode: ClassVar[str]
    padding: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding":
            if name in self.__dict__:
                raise AttributeError(f"padding is set once. Make a new {type(self).__name__}")
            value = tuple(width for pair in read_flat(value) for width in pair)
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        value = self.value if self._mode == "constant" else None
        return torch_pad(input, self.padding, self._mode, value)  # type: ignore[no-any-return]


class ZeroPad1d(FlatPad, nn.ZeroPad1d):
    """Pad the last axis with zeros."""

    _mode = "constant"


class ZeroPad2d(FlatPad, nn.ZeroPad2d):
    """Pad the last two axes with zeros."""

    _mode = "constant"


class ZeroPad3d(FlatPad, nn.ZeroPad3d):
    """Pad the last three axes with zeros."""

    _mode = "constant"


class ConstantPad1d(FlatPad, nn.ConstantPad1d):
    """Pad the last axis with a constant."""

    _mode = "constant"


class ConstantPad2d(FlatPad, nn.ConstantPad2d):
    """Pad the last two axes with a constant."""

    _mode = "constant"


class ConstantPad3d(FlatPad, nn.ConstantPad3d):
    """Pad the last three axes with a constant."""

    _mode = "constant"


class ReflectionPad1d(FlatPad, nn.ReflectionPad1d):
    """Pad the last axis with its mirror image."""

    _mode = "reflect"


class ReflectionPad2d(FlatPad, nn.ReflectionPad2d):
    """Pad the last two axes with their mirror image."""

    _mode = "reflect"


class ReflectionPad3d(FlatPad, nn.ReflectionPad3d):
    """Pad the last three axes with their mirror image."""

    _mode = "reflect"


class ReplicationPad1d(FlatPad, nn.ReplicationPad1d):
    """Pad the last axis with its edge cells."""

    _mode = "replicate"


class ReplicationPad2d(FlatPad, nn.ReplicationPad2d):
    """Pad the last two axes with their edge cells."""

    _mode = "replicate"


class ReplicationPad3d(FlatPad, nn.ReplicationPad3d):
    """Pad the last three axes with their edge cells."""

    _mode = "replicate"


class CircularPad1d(FlatPad, nn.CircularPad1d):
    """Pad the last axis with its other end."""

    _mode = "circular"


class CircularPad2d(FlatPad, nn.CircularPad2d):
    """Pad the last two axes with their other end."""

    _mode = "circular"


class CircularPad3d(FlatPad, nn.CircularPad3d):
    """Pad the last three axes with their other end."""

    _mode = "circular"
