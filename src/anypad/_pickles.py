"""The names that pickles use. A pickle names a class or a function by its module."""

import sys
from typing import Any

# The private modules that pickles of 0.1.0 name, and that have moved since. Those that have not
# must stay, or be added here: _settings, compat._numpy, compat._torch, nn._convert, audit._audit,
# audit._report and audit._layers.
_MOVED = {"anypad._functional": "anypad", "anypad._rules": "anypad", "anypad._sizes": "anypad"}


def publish(module: str, *results: Any) -> None:
    """Makes new pickles name a public module for all that it exports, and for `results`."""
    names = vars(sys.modules[module])
    for public in (*[names[name] for name in names["__all__"]], *results):
        public.__module__ = module


def keep_old_modules() -> None:
    for old, new in _MOVED.items():
        sys.modules[old] = sys.modules[new]
