"""Finds the functions that a module's code may call, without running it.

`convert` has no input to run a model on. It reads the names in the bytecode instead, to tell which
subclasses pad as PyTorch does, and which modules to warn of.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from anypad.nn._resizing import RADIUS

_SLIDING = re.compile(r"(conv|conv_transpose|max_pool|avg_pool)[123]d(_with_indices)?|unfold")


class _Mentions(NamedTuple):
    functions: set[str]  # Global names, and the attributes of anything but `self`.
    words: set[str]  # All names, and constant text.


def keeps_pytorchs_padding(kind: type) -> bool:
    """True if a subclass of one of PyTorch's layers leaves all padding to that layer's code."""
    if kind.__module__.startswith("torch.ao."):
        return False  # Quantization finds them by their exact class.
    functions, words = _mentions(kind)
    if "pad" in functions or any(map(_SLIDING.fullmatch, functions)) or "padding_mode" in words:
        return False
    return not words or bool(words & {"forward", "_conv_forward"})


def padding_function(module: nn.Module, *, wraps: bool) -> str | None:
    """The name of a function that the module's code calls and that pads by itself, or None.

    Interpolation counts only if the new boundary `wraps`.
    """
    kind: type = type(module)
    functions, words = _mentions(kind)
    if "pad" in functions:
        return "pad"
    if "padding" in words and (sliding := sorted(filter(_SLIDING.fullmatch, functions))):
        return sliding[0]
    settings = {value for value in vars(module).values() if isinstance(value, str)}
    resizes = "interpolate" in functions or isinstance(module, nn.Upsample)
    return "interpolate" if wraps and resizes and RADIUS.keys() & (words | settings) else None


@functools.lru_cache(maxsize=1024)
def _mentions(kind: type) -> _Mentions:
    """The names that a class's `forward` uses, directly or through the functions that it names.

    Code from PyTorch, NumPy and anypad is not followed.
    """
    found, seen = _Mentions(set(), set()), set()
    waiting = [*_definitions(kind, "forward"), *_definitions(kind, "_conv_forward")]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not _is_the_models(function):
            continue
        seen.add(function)
        for code in _nested(function.__code__):
            found.words.update(code.co_names, code.co_varnames, _texts(code.co_consts))
            for before, step in itertools.pairwise(dis.get_instructions(code)):
                name = step.argval
                if step.opname == "LOAD_GLOBAL":
                    value = function.__globals__.get(name)
                    if inspect.isfunction(value) and _is_the_models(value):
                        waiting.append(value)
                    elif not getattr(value, "__module__", "").startswith("anypad"):
                        found.functions.add(getattr(value, "__name__", name))
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    owner = next(reversed([*_texts([before.argval])]), None)
                    if owner == "self":
                        waiting += _definitions(kind, name)
                    elif owner not in ("anypad", "np", "numpy"):
                        found.functions.add(name)
    return found


def _is_the_models(function: Any) -> bool:
    """True for a Python function from outside PyTorch, NumPy and anypad."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return inspect.isfunction(function) and package not in ("torch", "anypad", "numpy")


def _definitions(kind: type, name: str) -> list[Any]:
    """A method, and those that it overrides and may call."""
    found = [vars(each).get(name) for each in kind.__mro__]
    return [each for each in found if inspect.isfunction(each) or isinstance(each, staticmethod)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _texts(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _texts(constant)
