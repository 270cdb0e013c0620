"""The way back into the public functions, for compiled programs and for xarray's labels.

Their caches serve sizes that change at each call. They lie above the backends, so they put
themselves here when they are imported.
"""

from collections.abc import Callable

from anypad._types import Array

FUNCTIONS: dict[str, Callable[..., Array]] = {}
