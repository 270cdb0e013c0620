"""Reads the arguments of PyTorch's functions that have a boundary.

Each reader repeats that function's signature, so that Python binds the arguments. The signatures
only look alike: a transposed convolution has `groups` before `dilation`. ATen's operators, which an
exported program calls, have the same readers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from anypad._api.convolution_sizes import read_windows
from anypad.nn._resizing import Resizing
from anypad.nn._sliding import Call, Sliding, kernel_of


@dataclass(frozen=True)
class FlatPadding:
    """One call of `F.pad`, whose widths are a flat list with the last axis first."""

    widths: Any
    mode: str
    value: Any


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call:
    windows = read_windows(rank, kernel_of(weight, rank), padding, stride, dilation)
    sliding = Sliding("convolution", windows, [("zeros", "zeros")] * rank, groups)
    return Call(sliding, input, weight, bias)


def _conv_transpose(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Call:
    windows = read_windows(rank, kernel_of(weight, rank), padding, stride, dilation)
    sliding = Sliding("transposed", windows, [("zeros", "zeros")] * rank, groups, output_padding)
    return Call(sliding, input, weight, bias)


def _convolution(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Call:
    first = weight.ndim - 2, input, weight, bias, stride, padding
    if transposed:
        return _conv_transpose(*first, output_padding, groups, dilation)
    return _conv(*first, dilation, groups)


def _max_pool(
    rank: int,
    has_indices: bool,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    windows = read_windows(rank, kernel_size, padding, stride or kernel_size, dilation)
    sides, indices = [(None, None)] * rank, has_indices or return_indices
    return Call(Sliding("max", windows, sides, ceil_mode=ceil_mode, return_indices=indices), input)


def _avg_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Call:
    windows = read_windows(rank, kernel_size, padding, stride or kernel_size, 1)
    pool = Sliding("average", windows, [(None, None)] * rank, ceil_mode=ceil_mode)
    return Call(replace(pool, count_include_pad=count_include_pad, divisor=divisor_override), input)


def _lp_pool(
    rank: int,
    input: Any,
    norm_type: Any,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Call:
    windows = read_windows(rank, kernel_size, 0, stride or kernel_size, 1)
    return Call(Sliding("norm", windows, [(None, None)] * rank, ceil_mode=ceil_mode), input)


def _adaptive_pool(rank: int, input: Any, *_: Any, **__: Any) -> Call:
    return Call(Sliding("adaptive", read_windows(rank, 1, 0, 1, 1), [(None, None)] * rank), input)


def _unfold(
    input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Call:
    windows = read_windows(2, kernel_size, padding, stride, dilation)
    return Call(Sliding("unfold", windows, [("zeros", "zeros")] * 2), input)


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Call:
    return Call(FlatPadding(pad, mode, value), input)


def _pad_in(mode: str, input: Any, pad: Any, value: Any = None) -> Call:
    return _pad(input, pad, mode, value)


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Call:
    options = bool(align_corners), bool(recompute_scale_factor), antialias
    return Call(Resizing(size, scale_factor, mode, *options), input)


def _upsample(mode: str, input: Any, size: Any, align_corners: bool, scale_factors: Any) -> Call:
    return _interpolate(input, size, scale_factors, mode, align_corners)


def _readers_by_name() -> dict[str, Callable[..., Call]]:
    """The reader of each function, by its dotted name within `torch`."""
    bound = functools.partial
    found: dict[str, Callable[..., Call]] = {
        "nn.functional.pad": _pad,
        "ops.aten.pad.default": _pad,
        "ops.aten.constant_pad_nd.default": bound(_pad_in, "constant"),
        "nn.functional.unfold": _unfold,
        "ops.aten.im2col.default": _unfold,
        "nn.functional.interpolate": _interpolate,
        "convolution": _convolution,
        "ops.aten.convolution.default": _convolution,
    }
    for name, rank in [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]:
        found[f"ops.aten.upsample_{name}{rank}d.vec"] = bound(_upsample, name)
    for rank in (1, 2, 3):
        both = {
            f"conv{rank}d": bound(_conv, rank),
            f"max_pool{rank}d": bound(_max_pool, rank, False),
            f"max_pool{rank}d_with_indices": bound(_max_pool, rank, True),
            f"avg_pool{rank}d": bound(_avg_pool, rank),
            f"adaptive_avg_pool{rank}d": bound(_adaptive_pool, rank),
            f"adaptive_max_pool{rank}d": bound(_adaptive_pool, rank),
        }
        found |= {f"nn.functional.{name}": read for name, read in both.items()}
        found |= {f"ops.aten.{name}.default": read for name, read in both.items()}
        transposed = f"conv_transpose{rank}d"
        found |= {
            f"max_pool{rank}d": bound(_max_pool, rank, False),
            f"nn.functional.lp_pool{rank}d": bound(_lp_pool, rank),
            f"nn.functional.adaptive_max_pool{rank}d_with_indices": bound(_adaptive_pool, rank),
            f"nn.functional.{transposed}": bound(_conv_transpose, rank),
            f"ops.aten.{transposed}.{'input' if rank > 1 else 'default'}": bound(
                _conv_transpose, rank
            ),
            f"ops.aten.conv{rank}d.padding": bound(_conv, rank),
            f"ops.aten.reflection_pad{rank}d.default": bound(_pad_in, "reflect"),
            f"ops.aten.replication_pad{rank}d.default": bound(_pad_in, "replicate"),
        }
    return found


FUNCTIONS: dict[str, Any] = {
    name: functools.reduce(getattr, name.split("."), torch) for name in _readers_by_name()
}
READERS: dict[Any, Callable[..., Call]] = {
    FUNCTIONS[name]: read for name, read in _readers_by_name().items()
}
