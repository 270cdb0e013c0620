"""Runs a call, and remembers what was prepared for it.

An exact repeat finds its prepared call. A call that differs from an earlier one only in sizes and
fills finds its family. Any other is prepared from the start.
"""

from collections.abc import Hashable
from typing import Any

from anypad import _native
from anypad._api.families import Family, family_of
from anypad._api.requests import Arguments, Reader, prepare
from anypad._api.splitting import KINDS
from anypad._backends import recognise
from anypad._types import Array

# A full cache is emptied, which costs less than keeping track of what is old.
_MAX_CALLS = 1024
_MAX_FAMILIES = 256
_calls: dict[Hashable, Any] = {}
_families: dict[Hashable, Family | None] = {}


def run(read: Reader, x: Any, arguments: Arguments, out: Array | None = None) -> Any:
    backend, x = recognise(x)
    signature: Any = backend.signature(x)
    if signature is not None and out is not None:
        target: Any = backend.signature(out) if type(out) is type(x) else None
        signature = signature + target[1:] if target and target[0] == signature[0] else None
    parts = None if signature is None else _native.split(arguments, KINDS)
    if parts is None:
        return prepare(read, backend, x, arguments, out)(x, out)
    form, sizes, values, fills = parts
    key = read, signature, form, sizes, values
    call = _calls.get(key)
    if call is not None:
        return call(x, out)

    family_key = read, signature[0], form, out is None
    family = _families.get(family_key)
    if family is not None and not fills:
        call = family.bind(arguments, sizes, signature[1:], fills)
    elif family is not None and (adopted := family.adopt(x, fills)):
        cells, layouts = adopted
        bound_key = read, signature, form, sizes, layouts
        bound = _calls.get(bound_key)
        if bound is None and (
            bound := family.bind(arguments, sizes, signature[1:] + layouts, fills)
        ):
            _keep(_calls, _MAX_CALLS, bound_key, bound)
        if bound is not None:
            return bound(x, out, *cells)
    if call is None:
        call = prepare(read, backend, x, arguments, out)
        if family_key not in _families:
            _keep(_families, _MAX_FAMILIES, family_key, family_of(read, run, backend, x))
    if values is not None:  # An array may change, so a call that holds one is not kept.
        _keep(_calls, _MAX_CALLS, key, call)
    return call(x, out)


def _keep(cache: dict[Hashable, Any], limit: int, key: Hashable, entry: Any) -> None:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = entry


def forget() -> None:
    """Empties the caches, as a change of engine or instruction set needs."""
    _calls.clear()
    _families.clear()
