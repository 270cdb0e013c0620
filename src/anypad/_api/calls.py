"""Runs a call: by the direct entry if that takes it, and else as it was planned the first time.

A call tries these ways in turn:

1. The direct entry, in C++, takes usual arguments whose modes only copy.
2. An array with no signature, such as one that is traced or has labels, is planned each time.
3. NumPy's own computed modes run with no plan, until the call has come often enough to repay one.
4. Any other call is prepared once, and kept under the array's signature and the arguments. The
   values of fills and factors are no part of that key, since `0.0 == -0.0`, and a tensor would keep
   its graph alive. `WithOperands` takes those anew each time.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from anypad import _native, _settings
from anypad._api import direct, unplanned
from anypad._api.operands import KINDS, WithOperands
from anypad._api.requests import Arguments, Reader, plan_call, prepare
from anypad._backends import recognise
from anypad._backends.base import Backend, PreparedOpen, ResultT
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._symbolic import is_compiling
from anypad._types import Array


class _Entries(dict[type, _native.Direct | None]):
    """The direct entry of each type of array that has one."""

    def __missing__(self, kind: type) -> _native.Direct | None:
        torch, library = sys.modules.get("torch"), None
        if kind is np.ndarray:
            library = direct.arrays()
        elif torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            from anypad._api.direct_tensors import tensors

            library = tensors(dispatch, remembered)
        entry = direct.entry_of(library) if library and _settings.engine != "portable" else None
        self[kind] = entry
        return entry


_KIND = 0  # A signature's first item, which `out` must share with `x`.
_MAX_CALLS = 1024
_calls: dict[Hashable, Any] = {}
_entries = _Entries()
_MISSING = object()


def dispatch(
    read: Reader,
    x: Array,
    sizes: object,
    mode: object = "constant",
    value: object = None,
    options: object = None,
    out: Array | None = None,
) -> Any:
    """Runs the call that `read` makes of these arguments. `requests.py` says what they are."""
    arguments = sizes, mode, value, options
    torch = sys.modules.get("torch")  # This is `is_compiling`, whose call would add a tenth.
    is_eager = torch is None or not torch.compiler.is_dynamo_compiling()
    if is_eager and (entry := _entries[type(x)]) is not None:
        y = entry.run(read, x, arguments, out)
        if y is not None:
            return y

    given, (backend, x) = x, recognise(x)
    if is_eager and x is not given and type(x) is np.ndarray:  # It was a list.
        return dispatch(read, x, sizes, mode, value, options, out)
    signature = backend.signature(x)
    if out is not None and signature is not None:
        target = backend.signature(out) if type(out) is type(x) else None
        signature = (signature, target) if target and target[_KIND] == signature[_KIND] else None
    if signature is None or (parts := _native.split(arguments, KINDS)) is None:
        return _run_uncached(read, backend, x, arguments, out)
    description, operands = parts
    key = read, signature, description
    call = _calls.get(key, 0)
    if type(call) is int:  # It counts the times that the call has been made with no plan.
        if is_eager and out is None:
            y = unplanned.run(_entries[type(x)], read, x, arguments, call)
            if y is not None:
                _keep(key, call + 1)
                return y
        make = WithOperands if operands else prepare
        call = _keep(key, make(read, backend, x, arguments, out))
    return call(x, out, arguments, operands) if operands else call(x, out)


def run(read: Reader, x: Array, arguments: Arguments, out: Array | None = None) -> Any:
    """`dispatch`, for a caller that passes on the arguments of another call."""
    sizes, mode, value, options = arguments
    return dispatch(read, x, sizes, mode, value, options, out)


def _run_uncached(
    read: Reader, backend: Backend, x: Array, arguments: Arguments, out: Array | None
) -> Any:
    if backend.has_labels:
        from anypad._api import labelled

        return labelled.run(run, read, backend, x, arguments, out)
    if out is None:
        if backend.compiler.breaks_graph():
            return backend.compiler.eagerly(run)(read, x, arguments)
        define_operators()
        found = backend.compiler.shortcut(x, plan_call, read, arguments)
        if found is not None:
            return found
    return prepare(read, backend, x, arguments, out)(x, out)


def planned(read: Reader, backend: Backend, x: Array, arguments: Arguments) -> tuple[Plan, Fills]:
    """Runs a call whose action is "plan". An array that is split may have a signature for that."""
    signature, parts = backend.plan_signature(x), _native.split(arguments, KINDS)
    if signature is None or parts is None:
        return prepare(read, backend, x, arguments, None)(x, None)  # type: ignore[no-any-return]
    description, operands = parts
    key = read, backend, signature, description
    make: Callable[..., PreparedOpen] = WithOperands if operands else prepare
    call = remembered(key, make, read, backend, x, arguments, None)
    return call(x, None, arguments, operands) if operands else call(x, None)  # type: ignore[no-any-return]


def define_operators() -> None:
    """Under `torch.compile`, defines the operators by which its programs call back into `run`."""
    if is_compiling():
        import anypad._api.operators  # noqa: F401


def _keep(key: Hashable, entry: ResultT) -> ResultT:
    if len(_calls) >= _MAX_CALLS:  # Emptying it costs less than keeping track of what is old.
        _calls.clear()
    _calls[key] = entry
    return entry


def remembered(key: Hashable, make: Callable[..., ResultT], *arguments: object) -> ResultT:
    """What `make` gave for this key. It is kept among the calls, and forgotten with them."""
    found: ResultT = _calls.get(key, _MISSING)
    return _keep(key, make(*arguments)) if found is _MISSING else found


def forget() -> None:
    """Empties the caches, as a change of engine or instruction set needs."""
    _calls.clear()
    _entries.clear()
