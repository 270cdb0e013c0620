"""Keeps a converted model's boundary from the calls that anypad itself makes."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from anypad._backends.torch.private import count_function_modes, function_modes, set_function_modes


class Rewriter(TorchFunctionMode):
    """The base of `convert`'s function mode."""


def unconverted(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with no such mode in force."""
    if not count_function_modes():
        return function(*args)
    modes = function_modes()
    others = [mode for mode in modes if not isinstance(mode, Rewriter)]
    if len(others) == len(modes):
        return function(*args)
    try:
        set_function_modes(others)
        return function(*args)
    finally:
        set_function_modes(modes)
