"""Integers that record the arithmetic that is done with them, so that it can be replayed.

Planning a call is arithmetic on sizes, with branches. Run once on these integers, it leaves a
*tape*: a list of instructions in which each branch has become a guard. The native engine replays
the tape on other sizes in under a microsecond, and its result holds wherever all guards do.

Whatever needs a number's value, such as `range`, a dict or NumPy, adds a guard that the number
has that very value. So a tape may be less general than it could be, but never wrong.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# In the order of `Operation` in csrc/tape.cpp. Guards give no value.
_GUARDS = ("less", "at_most", "equal", "unequal")
_OPERATIONS = ("input", "constant", "add", "sub", "mul", "floordiv", "mod", "min", "max", *_GUARDS)
_COMPUTE: dict[str, Callable[[Any, Any], Any]] = {"min": min, "max": max}


class Tape:
    def __init__(self) -> None:
        # (operation, a, b), each with its own position. Repeated work is recorded once.
        self.instructions: dict[tuple[int, int, int], int] = {}
        self.inputs = 0

    def input(self, value: int) -> Any:
        """The next input, which has `value` this time. It is used as an int is."""
        self.inputs += 1
        return Recorded(self, self.record("input", self.inputs - 1, 0), value)

    def record(self, operation: str, a: int, b: int) -> int:
        instruction = _OPERATIONS.index(operation), a, b
        return self.instructions.setdefault(instruction, len(self.instructions))

    def position(self, number: Any) -> int:
        """Which instruction gives a number."""
        if isinstance(number, Recorded):
            return number.position
        return self.record("constant", operator.index(number), 0)


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Recorded) else number


def _pinned(number: Any) -> Any:
    return operator.index(number) if isinstance(number, Recorded) else number


def _arithmetic(name: str) -> tuple[Any, Any]:
    return lambda a, b: Recorded.apply(name, a, b), lambda a, b: Recorded.apply(name, b, a)


class Recorded:
    """An integer on a tape. It does not subclass int, whose value C code reads with no guard."""

    __slots__ = ("position", "tape", "value")

    def __init__(self, tape: Tape, position: int, value: int) -> None:
        self.tape, self.position, self.value = tape, position, value

    @staticmethod
    def apply(name: str, a: Any, b: Any) -> Any:
        compute = _COMPUTE.get(name) or getattr(operator, name)
        if type(a) not in (int, Recorded) or type(b) not in (int, Recorded):
            return compute(_pinned(a), _pinned(b))
        number, other = (a, b) if type(a) is Recorded else (b, a)
        if type(other) is int and (name in ("add", "mul") or (name == "sub" and other is b)):
            if other == (1 if name == "mul" else 0):
                return number
            if other == 0:
                return 0
        tape = number.tape
        position = tape.record(name, tape.position(a), tape.position(b))
        return Recorded(tape, position, compute(_value(a), _value(b)))

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")

    def __neg__(self) -> Any:
        return Recorded.apply("sub", 0, self)

    def __abs__(self) -> Any:
        return Recorded.apply("max", self, -self)

    def __truediv__(self, other: Any) -> Any:
        return _pinned(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / _pinned(self)

    def _is_less(self, a: Any, b: Any) -> Any:
        if type(a) not in (int, Recorded) or type(b) not in (int, Recorded):
            return _pinned(a) < _pinned(b)
        holds = _value(a) < _value(b)
        guard, low, high = ("less", a, b) if holds else ("at_most", b, a)
        self.tape.record(guard, self.tape.position(low), self.tape.position(high))
        return holds

    def __lt__(self, other: Any) -> Any:
        return self._is_less(self, other)

    def __gt__(self, other: Any) -> Any:
        return self._is_less(other, self)

    def __le__(self, other: Any) -> Any:
        return self._is_less(other, self) ^ True

    def __ge__(self, other: Any) -> Any:
        return self._is_less(self, other) ^ True

    def __eq__(self, other: object) -> Any:
        if type(other) not in (int, Recorded):
            return _pinned(self) == other
        holds = self.value == _value(other)
        self.tape.record("equal" if holds else "unequal", self.position, self.tape.position(other))
        return holds

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.tape.record("equal", self.position, self.tape.position(self.value))
        return self.value

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_pinned, inputs), **options)

    def __repr__(self) -> str:
        return repr(self.value)
