"""Convolutions with any boundary, and transposed ones with any linear boundary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anypad import _migrations
from anypad._api.convolution_sizes import SAME_AFTER, Integers, Kernel, Padding, per_axis
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.modes.names import Modes, resolve
from anypad.nn._layers.base import Windowed, is_proxy
from anypad.nn._layers.boundary import Side, SidePair, check_modes, has_zero_fill, is_partial
from anypad.nn._layers.convolving import CONVOLVE, convolve
from anypad.nn._layers.folding import SCALING_RULES, convolve_and_fold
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
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        plain = in_channels, out_channels, kernel_size, stride, 0, dilation, groups, bias
        super().__init__(*plain, device=device, dtype=dtype)
        self.padding, self.padding_mode = padding, padding_mode
        self._windows()  # It refuses a bad size.

    def _check_sides(self, sides: list[Side]) -> None:
        check_modes([side for side in sides if not is_partial(side)])

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return self._pad_and_convolve(input, weight, bias)

    def _pad_and_convolve(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if is_proxy(input):
            return self._record("_pad_and_convolve", input, weight, bias)
        # A model that was built with zeros never had the freedom to change a layer's input.
        may_change_input = getattr(self, "_mode_before_convert", None) != "zeros"
        if not may_change_input and type(input) is torch.Tensor and not any(self.padding):
            # It has no border, so neither we nor a converted model need to look at it.
            options = self.stride, 0, self.dilation, self.groups
            return unconverted(CONVOLVE[self._rank - 1], input, weight, bias, *options)  # type: ignore[no-any-return]
        windows = self._windows(kernel_of(weight, self._rank))
        what = Sliding(
            "convolution", windows, self._sides(), self.groups, may_change_input=may_change_input
        )
        y: torch.Tensor = self._slide(convolve, Call(what, input, weight, bias))
        return y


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


class _ConvTranspose(Windowed):
    weight: torch.Tensor
    bias: torch.Tensor | None
    groups: int
    output_padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Integers,
        stride: Integers = 1,
        padding: Padding = 0,
        output_padding: Integers = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Integers = 1,
        padding_mode: Modes = "zeros",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        plain = in_channels, out_channels, kernel_size, stride, 0, output_padding, groups, bias
        super().__init__(*plain, dilation, device=device, dtype=dtype)
        self.padding, self.padding_mode = padding, padding_mode
        extras = per_axis(output_padding, self._rank, "output_padding")
        for window, extra in zip(self._windows(), extras, strict=True):
            if extra and window.padding in SCALING_RULES:
                raise ValueError(
                    f"padding {padding!r} gives size * stride cells, so it takes no "
                    "output_padding. For another length, pass output_size to the call"
                )
            if not 0 <= extra < max(window.stride, window.dilation):
                raise ValueError(
                    f"output_padding must be 0 or more, and below the stride or the dilation, "
                    f"but got {output_padding!r}"
                )
        self._sides()  # It refuses a mode that is not causal.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _migrations.IS_CAUSAL: True}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.of_transposed_convolution(state))  # type: ignore[no-untyped-call]

    def _windows(self, kernel_size: Integers | None = None) -> list[Kernel]:
        windows = super()._windows(kernel_size)
        return [replace(w, padding=SAME_AFTER) if w.padding == "causal" else w for w in windows]

    def _sides(self) -> list[SidePair]:
        sides = super()._sides()
        for window, (_, after) in zip(self._windows(), sides, strict=True):
            _check_causal(window, after)
        return sides

    def _check_sides(self, sides: list[Side]) -> None:
        for side in sides:
            if is_partial(side) or not (resolve(side).is_linear and has_zero_fill(resolve(side))):
                raise ValueError(
                    f"a convolution with padding_mode {side!r} is not a linear map of padded "
                    "cells, so it has no transpose. Use a mode such as 'circular' or Dirichlet(0)"
                )
        check_modes(sides)

    def forward(
        self, input: torch.Tensor, output_size: Sequence[int] | None = None
    ) -> torch.Tensor:
        return self._convolve_and_fold(input, output_size)

    def _convolve_and_fold(
        self, input: torch.Tensor, output_size: Sequence[int] | None
    ) -> torch.Tensor:
        if is_proxy(input):
            return self._record("_convolve_and_fold", input, output_size)
        weight, bias = self.weight, self.bias
        windows = self._windows(kernel_of(weight, self._rank))
        what = Sliding(
            "transposed",
            windows,
            self._sides(),
            self.groups,
            output_padding=self.output_padding,
            output_size=output_size,
        )
        return self._slide(convolve_and_fold, Call(what, input, weight, bias))


def _check_causal(window: Kernel, after: Side) -> None:
    """Refuses a mode that would fold what the last inputs write past the end onto earlier cells."""
    mode = resolve(after)
    if window.padding == SAME_AFTER and mode.reads_data and not mode.is_periodic:
        raise ValueError(
            f"with padding='causal', mode {mode.name!r} would fold what lies past the end onto "
            "earlier outputs. Use 'zeros' on that axis, or 'circular' for a periodic signal"
        )


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` as the exact transpose of the `Conv1d` with the same arguments.

    >>> ConvTranspose1d(3, 8, 4, 2, "same", padding_mode="wrap")(torch.ones(3, 9)).shape
    torch.Size([8, 18])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The factor by which the output is finer.
        padding: The padding of that convolution. "same", "same_lower", "centered" and "causal" give
            `size * stride` cells. With "causal" no output reads a later input.
        output_padding: Cells to add at the end of each axis. Those four rules take none.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        dilation: The step between two taps of the kernel.
        padding_mode: A linear mode with no fill, or one per spatial axis. What falls on the padding
            is added back by `pad_adjoint`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or the mode has no transpose.
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` as the exact transpose of the `Conv2d` with the same arguments.

    >>> layer = ConvTranspose2d(8, 3, 4, stride=2, padding="same", padding_mode="circular")
    >>> layer(torch.ones(1, 8, 5, 8)).shape
    torch.Size([1, 3, 10, 16])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The factor by which the output is finer.
        padding: The padding of that convolution. "same", "same_lower", "centered" and "causal" give
            `size * stride` cells. With "causal" no output reads a later input.
        output_padding: Cells to add at the end of each axis. Those four rules take none.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        dilation: The step between two taps of the kernel.
        padding_mode: A linear mode with no fill, or one per spatial axis. What falls on the padding
            is added back by `pad_adjoint`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or the mode has no transpose.
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` as the exact transpose of the `Conv3d` with the same arguments.

    >>> ConvTranspose3d(3, 8, 4, 2, "same", padding_mode="wrap")(torch.ones(3, 9, 9, 9)).shape
    torch.Size([8, 18, 18, 18])

    Args:
        in_channels: The number of channels of the input.
        out_channels: The number of channels of the output.
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The factor by which the output is finer.
        padding: The padding of that convolution. "same", "same_lower", "centered" and "causal" give
            `size * stride` cells. With "causal" no output reads a later input.
        output_padding: Cells to add at the end of each axis. Those four rules take none.
        groups: How many groups the channels are split into.
        bias: Whether to add a learned bias.
        dilation: The step between two taps of the kernel.
        padding_mode: A linear mode with no fill, or one per spatial axis. What falls on the padding
            is added back by `pad_adjoint`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If a rule or a mode is unknown, or the mode has no transpose.
    """

    _rank = 3
