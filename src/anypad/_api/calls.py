"""Runs a call, and remembers what was prepared for it.

An exact repeat finds its prepared call. A call that differs from an earlier one only in sizes and
fills finds its family. Any other is prepared from the start.
"""

import random
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from anypad import _native
from anypad._api.families import Family, family_of
from anypad._api.requests import Arguments, Reader, plan_call, prepare, read_halo
from anypad._api.splitting import KINDS, factors_among
from anypad._api.templates import Replay
from anypad._backends import recognise
from anypad._backends.base import Call
from anypad._symbolic import is_compiling
from anypad._types import Array

# A full cache is emptied, which costs less than keeping track of what is old.
_MAX_CALLS = 1024
_MAX_FAMILIES = 256
_calls: dict[Hashable, Any] = {}
_families: dict[Hashable, Family | None] = {}
_LARGE_BYTES = 1 << 20
_KEPT_SHARE = 1 / 32
_random = random.Random(0).random


def run(read: Reader, x: Any, arguments: Arguments, out: Array | None = None) -> Any:
    backend, x = recognise(x)
    signature: Any = backend.signature(x)
    if signature is None and backend.has_variables:
        from anypad._api import datasets

        return datasets.run(run, read, x, arguments, out)
    if signature is None and out is None:
        if backend.breaks_graph():
            return backend.eagerly(run)(read, x, arguments)
        define_operators()
        found = backend.shortcut(x, plan_call, read, arguments)
        if found is not None:
            return found
    if out is not None and signature is not None:
        target: Any = backend.signature(out) if type(out) is type(x) else None
        signature = signature + target[1:] if target and target[0] == signature[0] else None
    if signature is None or (parts := _native.split(arguments, KINDS)) is None:
        return prepare(read, backend, x, arguments, out)(x, out)
    call = _calls.get((read, signature, parts[0]))
    if call is not None:
        return call(x, out)

    exact, form, sizes, fills = parts  # An array may change, so a call with one has no `exact`.
    family_key = read, signature[0], form, out is None
    family = _families.get(family_key)
    replay: Replay | None = None
    cells: Sequence[Any] = ()
    if family is not None and not fills:
        replay = family.replay(arguments, sizes, signature[1:], fills)
    elif family is not None and (
        adopted := family.adopt(x, fills, out is not None or read is read_halo)
    ):
        cells, layouts = adopted
        replay_key = read, signature, form, sizes, layouts  # It serves other values of the fills.
        replay = _calls.get(replay_key)
        if replay is None:
            replay = family.replay(arguments, sizes, signature[1:] + layouts, fills)
            if replay is not None and _is_kept(replay):
                _keep(_calls, _MAX_CALLS, replay_key, replay)
    if replay is not None:
        if exact is not None and _is_kept(replay):
            _keep(_calls, _MAX_CALLS, (read, signature, exact), _as_call(replay, cells))
        return replay[0](replay, x, out, *cells)

    call = prepare(read, backend, x, arguments, out)
    if family_key not in _families:
        family = family_of(read, run, backend, x, factors_among(fills, arguments[1]))
        _keep(_families, _MAX_FAMILIES, family_key, family)
    if exact is not None:
        _keep(_calls, _MAX_CALLS, (read, signature, exact), call)
    return call(x, out)


def define_operators() -> None:
    """Under `torch.compile`, defines the operators by which its programs call back into `run`."""
    if is_compiling():
        import anypad._api.operators  # noqa: F401


def _is_kept(replay: Replay) -> bool:
    """Whether to cache a replay. Caching a small one costs more than making it again.

    Most are never needed twice, so a random share is cached. A call that repeats soon is too.
    """
    program = replay[1]
    return _random() < _KEPT_SHARE or (program is not None and program.traffic >= _LARGE_BYTES)


def _as_call(replay: Replay, cells: Sequence[Any]) -> Call:
    call = partial(replay[0], replay)
    return (lambda x, out: call(x, out, *cells)) if cells else call


def _keep(cache: dict[Hashable, Any], limit: int, key: Hashable, entry: Any) -> None:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = entry


def forget() -> None:
    """Empties the caches, as a change of engine or instruction set needs."""
    _calls.clear()
    _families.clear()
