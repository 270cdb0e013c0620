"""What an exported program gets for a job that PyTorch has the modes for: its own pad.

That is one node in ONNX. It refuses a border that is wider than its axis, so it is used only where
the program may refuse those sizes too, or cannot meet them.
"""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anypad._backends.torch import builtin, private
from anypad._backends.torch.toolkit import TorchToolkit, is_static
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import CIRCULAR, REFLECT, REPLICATE, ZEROS
from anypad._spec.plan import Axis, Plan
from anypad._symbolic import holds_now
from anypad._toolkit import is_number
from anypad._types import Array

_DTYPES = *builtin.FLOATS, torch.uint8, torch.int8, torch.int32, torch.int64  # ONNX Runtime's.


class TorchPad(NamedTuple):
    """One call of PyTorch's pad, on consecutive padded axes that share a mode and a fill."""

    mode: str
    fill: complex
    axes: list[Axis]


def is_exporting() -> bool:
    if torch.compiler.is_compiling():
        return private.may_be_exporting()
    return private.is_jit_tracing() and _is_for_onnx()


def _is_for_onnx() -> bool:
    onnx = None if torch.compiler.is_dynamo_compiling() else sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def pads_of(x: Tensor, plan: Plan, fills: Fills) -> list[TorchPad] | None:
    """The job as PyTorch's pads. None if one is beyond those."""
    if x.dtype not in _DTYPES or plan.crops or not plan.borders:
        return None
    pads: list[TorchPad] = []
    for axis in [axis for axis in plan.axes if axis.borders]:
        mode = axis.borders[0].mode
        own = [fill for (number, _, _), fill in fills.items() if number == axis.number] or [0]
        if not all([_is_literal(fill, x.dtype) and fill is own[0] for fill in own]):  # noqa: C419
            return None
        if mode != axis.borders[-1].mode or not _has_mode(mode, axis, x.ndim):
            return None
        if pads and pads[-1].mode == mode.name and pads[-1].fill is own[0]:
            pads[-1].axes.append(axis)
        else:
            pads.append(TorchPad(mode.name, own[0], [axis]))
    return pads


def _is_literal(fill: Array, dtype: torch.dtype) -> bool:
    """PyTorch refuses a fill that only rounds to the largest float."""
    if not is_number(fill) or (torch.compiler.is_dynamo_compiling() and not is_static(fill)):
        return False
    return not (dtype.is_floating_point and torch.finfo(dtype).max < abs(fill) < math.inf)


def _has_mode(mode: Mode, axis: Axis, rank: int) -> bool:
    if not is_static(axis.before, axis.after):
        return False
    if mode == ZEROS:
        return True
    if mode not in (REPLICATE, REFLECT, CIRCULAR) or rank > 5 or rank - axis.number > 3:
        return False
    if mode == REPLICATE:
        return True
    if mode == CIRCULAR and axis.number < 2 and private.is_jit_tracing():
        return False  # That exporter takes the first two axes for a batch and channels.
    shortest = max(axis.before, axis.after) + (1 if mode == REFLECT else 0)
    if is_static(axis.size) or private.is_jit_tracing():
        return holds_now(axis.size >= shortest)
    if private.is_provable(axis.size >= shortest):
        return True
    may_refuse = _is_for_onnx() or private.may_narrow_sizes(axis.size)
    return may_refuse and (private.example_size(axis.size) or 0) >= shortest  # None if by data.


def pad(x: Tensor, pads: list[TorchPad]) -> Tensor:
    for name, fill, axes in pads:
        pairs = [(0, 0)] * x.ndim
        for axis in axes:
            pairs[axis.number] = axis.before, axis.after
            width = max(axis.before, axis.after)
            if name == "circular" and width > 1 and private.is_jit_tracing():
                x = TorchToolkit(x).require(x, axis.size - width)  # Its slices would be cut short.
        if name == "constant":
            widths = builtin.flat_widths(pairs[axes[0].number :])
            x = unconverted(torch.constant_pad_nd, x, widths, fill)
        elif axes[0].number == 0:  # PyTorch needs an axis of channels.
            x = unconverted(F.pad, x[None], builtin.flat_widths(pairs), name)[0]
        else:
            x = unconverted(F.pad, x, builtin.flat_widths(pairs[min(axes[0].number, 2) :]), name)
    return x
