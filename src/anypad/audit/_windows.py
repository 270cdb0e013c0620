"""Reads the windows of a convolution or a pool from the arguments of PyTorch's function.

Each reader repeats that function's signature, so that Python binds the arguments. The signatures
only look alike: a transposed convolution has `groups` before `dilation`.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from anypad._api.convolution_sizes import Window, read_windows

_FUNCTION = re.compile(r"(\w+?)([123])d(_with_indices)?(\.default)?")


class Sliding(NamedTuple):
    """One call. An adaptive pool has no windows of its own: they follow from its sizes."""

    kind: Literal["convolution", "transposed", "pool", "adaptive"]
    windows: list[Window]
    mode: str = "zeros"
    groups: int = 1


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Sliding:
    windows = read_windows(rank, weight.shape[-rank:], padding, stride, dilation)
    return Sliding("convolution", windows, groups=groups)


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
) -> Sliding:
    convolution = _conv(rank, input, weight, bias, stride, padding, dilation, groups)
    return convolution._replace(kind="transposed")


def _max_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> Sliding:
    windows = read_windows(rank, kernel_size, padding, stride or kernel_size, dilation)
    return Sliding("pool", windows, "ignored")


def _avg_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Sliding:
    pool = _max_pool(rank, input, kernel_size, stride, padding)
    return pool._replace(mode="zeros") if count_include_pad else pool


def _lp_pool(
    rank: int, input: Any, norm_type: Any, kernel_size: Any, stride: Any = None, *_: Any, **__: Any
) -> Sliding:
    return _max_pool(rank, input, kernel_size, stride)


def _adaptive_pool(rank: int, *_: Any, **__: Any) -> Sliding:
    return Sliding("adaptive", read_windows(rank, 1, 0, 1, 1), "ignored")


_READERS: dict[str, Callable[..., Sliding]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "lp_pool": _lp_pool,
    "adaptive_avg_pool": _adaptive_pool,
    "adaptive_max_pool": _adaptive_pool,
}


def read_call(name: str, args: Any, kwargs: Any) -> Sliding | None:
    """None if the function is no convolution or pool."""
    match = _FUNCTION.fullmatch(name)
    if match is None or match[1] not in _READERS:
        return None
    return _READERS[match[1]](int(match[2]), *args, **kwargs)
