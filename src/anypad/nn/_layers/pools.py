"""Pools with any boundary."""

from typing import Any

import torch
from torch import nn

from anypad._api.convolution_sizes import Integers, Padding
from anypad._spec.modes.names import Modes, all_sides
from anypad.nn._layers.base import Windowed, is_proxy
from anypad.nn._layers.boundary import Side, check_modes
from anypad.nn._layers.pooling import Pooled, average_pool, check_indexable, max_pool
from anypad.nn._layers.sliding import Call, Kind, Sliding


class _Pool(Windowed):
    ceil_mode: bool
    _pads_overhang = False

    def _check_sides(self, sides: list[Side]) -> None:
        check_modes([side for side in sides if side is not None])

    def _call(self, kind: Kind, **options: Any) -> Sliding:
        return Sliding(
            kind,
            self._windows(),
            self._sides(),
            ceil_mode=self.ceil_mode,
            pads_overhang=self._pads_overhang,
            **options,
        )

    def forward(self, input: torch.Tensor) -> Any:
        return self._pool(input)

    def _pool(self, input: torch.Tensor) -> Pooled:
        raise NotImplementedError

    def extra_repr(self) -> str:
        mode = "" if self.padding_mode is None else f", padding_mode={self.padding_mode!r}"
        return super().extra_repr() + mode


class _MaxPool(_Pool):
    return_indices: bool

    def __init__(
        self,
        kernel_size: Integers,
        stride: Integers | None = None,
        padding: Padding = 0,
        dilation: Integers = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        padding_mode: Modes | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, 0, dilation, return_indices, ceil_mode)
        self.padding, self.padding_mode = padding, padding_mode
        self._windows()  # It refuses a bad size.

    def _check_sides(self, sides: list[Side]) -> None:
        super()._check_sides(sides)
        if self.return_indices:
            check_indexable(sides)

    def _pool(self, input: torch.Tensor) -> Pooled:
        if is_proxy(input):
            return self._record("_pool", input)
        what = self._call("max", return_indices=self.return_indices)
        return self._slide(max_pool, Call(what, input))


class _AvgPool(_Pool):
    count_include_pad: bool

    def __init__(
        self,
        kernel_size: Integers,
        stride: Integers | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        padding_mode: Modes | None = None,
    ) -> None:
        divisor = [] if divisor_override is None else [divisor_override]
        super().__init__(kernel_size, stride, 0, ceil_mode, count_include_pad, *divisor)
        self.padding, self.padding_mode = padding, padding_mode
        self._windows()  # It refuses a bad size.
        if not count_include_pad and all(side is not None for side in all_sides(padding_mode)):
            raise ValueError(
                f"with padding_mode {padding_mode!r}, padded cells count as data. Leave out "
                "count_include_pad=False, or padding_mode"
            )

    def _pool(self, input: torch.Tensor) -> Pooled:
        if is_proxy(input):
            return self._record("_pool", input)
        divisor = getattr(self, "divisor_override", None)
        what = self._call("average", count_include_pad=self.count_include_pad, divisor=divisor)
        y: torch.Tensor = self._slide(average_pool, Call(what, input))
        return y


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """`torch.nn.MaxPool1d` with any boundary, and every padding rule.

    >>> MaxPool1d(2, 1, "same", padding_mode="circular")(torch.tensor([[9.0, 1.0, 3.0]]))
    tensor([[9., 3., 9.]])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        return_indices: Whether to return the place of each maximum too, in the unpadded input.
        ceil_mode: Whether a last window may hang over the end.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, padding never
            wins a maximum.

    Raises:
        ValueError: If a rule or a mode is unknown, or indices are asked of a mode that does not
            copy cells.
    """

    _rank = 1


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`torch.nn.MaxPool2d` with any boundary, and every padding rule.

    >>> MaxPool2d(2, 1, "same", padding_mode="circular")(torch.tensor([[[9.0, 1.0, 2.0]]]))
    tensor([[[9., 2., 9.]]])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        return_indices: Whether to return the place of each maximum too, in the unpadded input.
        ceil_mode: Whether a last window may hang over the end.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, padding never
            wins a maximum.

    Raises:
        ValueError: If a rule or a mode is unknown, or indices are asked of a mode that does not
            copy cells.
    """

    _rank = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`torch.nn.MaxPool3d` with any boundary, and every padding rule.

    >>> MaxPool3d(3, 2, "same", padding_mode="circular")(torch.ones(3, 9, 9, 9)).shape
    torch.Size([3, 5, 5, 5])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        dilation: The step between two taps of the kernel.
        return_indices: Whether to return the place of each maximum too, in the unpadded input.
        ceil_mode: Whether a last window may hang over the end.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, padding never
            wins a maximum.

    Raises:
        ValueError: If a rule or a mode is unknown, or indices are asked of a mode that does not
            copy cells.
    """

    _rank = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """`torch.nn.AvgPool1d` with any boundary, and every padding rule.

    >>> AvgPool1d(2, 1, "same", padding_mode="circular")(torch.tensor([[9.0, 1.0, 3.0]]))
    tensor([[5., 2., 6.]])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        ceil_mode: Whether a last window may hang over the end.
        count_include_pad: Whether zero padding counts in the divisor. The cells of a mode always
            do.
        divisor_override: A fixed divisor, in place of the count of cells. PyTorch takes none in one
            dimension.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, the padding is
            zeros.

    Raises:
        ValueError: If a rule or a mode is unknown, or `count_include_pad` is false and every side
            has a mode.
    """

    _rank = 1


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """`torch.nn.AvgPool2d` with any boundary, and every padding rule.

    >>> AvgPool2d(2, 1, "same", padding_mode="circular")(torch.tensor([[[9.0, 1.0, 3.0]]]))
    tensor([[[5., 2., 6.]]])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        ceil_mode: Whether a last window may hang over the end.
        count_include_pad: Whether zero padding counts in the divisor. The cells of a mode always
            do.
        divisor_override: A fixed divisor, in place of the count of cells.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, the padding is
            zeros.

    Raises:
        ValueError: If a rule or a mode is unknown, or `count_include_pad` is false and every side
            has a mode.
    """

    _rank = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """`torch.nn.AvgPool3d` with any boundary, and every padding rule.

    >>> AvgPool3d(3, 2, "same", padding_mode="circular")(torch.ones(3, 9, 9, 9)).shape
    torch.Size([3, 5, 5, 5])

    Args:
        kernel_size: The length of the kernel, for all spatial axes or for each.
        stride: The step between two windows. By default, `kernel_size`.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        ceil_mode: Whether a last window may hang over the end.
        count_include_pad: Whether zero padding counts in the divisor. The cells of a mode always
            do.
        divisor_override: A fixed divisor, in place of the count of cells.
        padding_mode: Any mode of `anypad.pad`, or one per spatial axis. With None, the padding is
            zeros.

    Raises:
        ValueError: If a rule or a mode is unknown, or `count_include_pad` is false and every side
            has a mode.
    """

    _rank = 3
