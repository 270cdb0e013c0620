"""Keeps pickles valid when code moves. A pickle names a class or a function by its module."""

import linecache
import sys
from typing import Any

# The private modules that pickles of 0.1.0 name, and that have moved since. Those that have not
# must stay, or be added here: _settings, compat._numpy, compat._torch, nn._convert, audit._audit,
# audit._report and audit._layers.
_MOVED = {"anypad._functional": "anypad", "anypad._rules": "anypad", "anypad._sizes": "anypad"}


def publish(module: str, *results: Any) -> None:
    """Makes new pickles name a public module for all that it exports, and for `results`."""
    names = vars(sys.modules[module])
    published = [*[names[name] for name in names["__all__"]], *results]
    _keep_source_findable(names.get("__file__", ""), published)
    for public in published:
        line = vars(public).get("__firstlineno__")
        public.__module__ = module
        if line is not None:  # Python 3.13 drops it when the module is set.
            public.__firstlineno__ = line


def _keep_source_findable(path: str, published: list[Any]) -> None:
    """`inspect` looks for a class in the file of the module that it names, through `linecache`.

    So the files that define the classes are appended to the cached lines of the public module's.
    """
    lines, starts = list(linecache.getlines(path)), {}
    for kind in [public for public in published if isinstance(public, type)]:
        if kind.__module__ not in starts:
            starts[kind.__module__] = len(lines)
            lines += linecache.getlines(getattr(sys.modules[kind.__module__], "__file__", ""))
        if "__firstlineno__" in vars(kind):
            kind.__firstlineno__ += starts[kind.__module__]  # type: ignore[attr-defined]
    linecache.cache[path] = 0, None, lines, path  # With no time, the entry is never reloaded.


def keep_old_modules() -> None:
    for old, new in _MOVED.items():
        sys.modules[old] = sys.modules[new]
