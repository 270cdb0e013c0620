"""Convolutions with any boundary."""

from typing import Any

import torch
from torch import nn

from anypad._api.convolution_sizes import Integers, Padding
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.modes.names import Modes
from anypad.nn._layers.base import Windowed, is_proxy
from anypad.nn._layers.boundary import check_modes, is_partial
from anypad.nn._layers.convolving import CONVOLVE, convolve
from anypad.nn._layers.sliding import (
    Call,
    Sliding,
    kernel_of,
)


class _Conv(Windowed):
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Integers,
        stride: Integers = 1,
        padding: Padding = 0,
        dilation: Integers = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Modes = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        plain = in_channels, out_channels, kernel_size, stride, 0, dilation, groups, bias
        super().__init__(*plain, device=device, dtype=dtype)
        self.padding, self.padding_mode = padding, padding_mode
        self._windows()

    def _check_sides(self, sides: list[Any]) -> None:
        check_modes([side for side in sides if not is_partial(side)])

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return self._pad_and_convolve(input, weight, bias)

    def _pad_and_convolve(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if is_proxy(input):
            return self._record("_pad_and_convolve", input, weight, bias)  # type: ignore[no-any-return]
        # A model that was built with zeros never had the freedom to change a layer's input.
        is_free = getattr(self, "_mode_before_convert", None) != "zeros"
        if not is_free and type(input) is torch.Tensor and not any(self.padding):
            # It has no border, so neither we nor a converted model need to look at it.
            options = self.stride, 0, self.dilation, self.groups
            return unconverted(CONVOLVE[self._rank - 1], input, weight, bias, *options)  # type: ignore[no-any-return]
        windows = self._windows(kernel_of(weight, self._rank))
        call = Sliding("convolution", windows, self._sides(), self.groups, may_change_input=is_free)
        return self._slide(convolve, Call(call, input, weight, bias))  # type: ignore[no-any-return]


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` with any boundary, and every padding rule at any stride.

    >>> Conv1d(3, 8, 3, 2, "same", padding_mode="circular")(torch.ones(3, 9)).shape
    torch.Size([8, 5])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. "partial" pads with zeros,
            and scales each output up for the taps that fell on them.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or a sequence has the wrong length.
    """

    _rank = 1


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` with any boundary, and every padding rule at any stride.

    >>> layer = Conv2d(3, 8, 3, stride=2, padding="same", padding_mode=("zeros", "circular"))
    >>> layer(torch.ones(1, 3, 9, 16)).shape
    torch.Size([1, 8, 5, 8])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. "partial" pads with zeros,
            and scales each output up for the taps that fell on them.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or a sequence has the wrong length.
    """

    _rank = 2


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` with any boundary, and every padding rule at any stride.

    >>> Conv3d(3, 8, 3, 2, "same", padding_mode="circular")(torch.ones(3, 9, 9, 9)).shape
    torch.Size([8, 5, 5, 5])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. "partial" pads with zeros,
            and scales each output up for the taps that fell on them.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or a sequence has the wrong length.
    """

    _rank = 3
