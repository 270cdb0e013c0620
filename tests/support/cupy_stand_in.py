"""What poses as CuPy where there is no GPU: NumPy, behind an array type of its own.

As CuPy does, it refuses to mix with NumPy's arrays, and has no `__array_namespace__`.
"""

import contextlib
import dataclasses
import functools
import types

import numpy as np


@dataclasses.dataclass(frozen=True)
class Device(contextlib.nullcontext):
    id: int = 0
    enter_result = None

    def synchronize(self):
        pass


class ndarray:
    __array_ufunc__ = None
    device = Device()

    def __init__(self, values):
        self.values = np.asarray(values)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.values, name)
        return _on_device(found) if callable(found) else _wrapped(found)

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array")

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.values.ctypes.data)

    def get(self):
        return self.values.copy()


def _wrapped(found):
    return ndarray(found) if isinstance(found, (np.ndarray, np.generic)) else found


def _unwrapped(given):
    if isinstance(given, np.ndarray):
        raise TypeError("a NumPy array among the operands")
    if isinstance(given, (list, tuple)):
        return type(given)(map(_unwrapped, given))
    return given.values if isinstance(given, ndarray) else given


def _on_device(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        options = {name: _unwrapped(option) for name, option in options.items()}
        return _wrapped(function(*_unwrapped(arguments), **options))

    return call


_OPERATORS = "add sub mul truediv floordiv mod pow and or"
for _name in [
    *[side + name for name in _OPERATORS.split() for side in ("", "r", "i")],
    *"neg abs eq ne lt le gt ge getitem setitem bool".split(),
]:
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


def _posing_as(original, name):
    module = types.ModuleType(name)
    for each in original.__all__:
        found = getattr(original, each)
        is_function = callable(found) and not isinstance(found, type)
        if not each.startswith("_"):
            setattr(module, each, _on_device(found) if is_function else found)
    return module


cupy = _posing_as(np, "cupy")
cupy.ndarray, cupy.linalg = ndarray, _posing_as(np.linalg, "cupy.linalg")
cupy.fft, cupy.cuda = _posing_as(np.fft, "cupy.fft"), types.ModuleType("cupy.cuda")
cupy.cuda.Device = lambda device=None: Device()
cupy.asarray = lambda x, dtype=None: ndarray(np.array(getattr(x, "values", x), dtype))
cupy.cuda.device = types.SimpleNamespace(Device=Device)
MODULES = {module.__name__: module for module in (cupy, cupy.linalg, cupy.fft, cupy.cuda)}
MODULES["cupy.cuda.device"] = cupy.cuda.device
