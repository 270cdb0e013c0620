"""A registry of the public functions, for compiled programs and xarray's labels to call.

They are called for their caches, which serve sizes that change at each call. Backends may not
import them, since imports flow one way, so they register themselves here when they are imported.
"""

from collections.abc import Callable

from anypad._types import Array

FUNCTIONS: dict[str, Callable[..., Array]] = {}
