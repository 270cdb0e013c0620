"""Empties anypad's caches, so that the path of a call does not depend on the tests before it."""

import functools
import sys

from anypad._api import calls


@functools.lru_cache(1)
def _bounded_caches(module_count):
    """Those without a bound hold classes and registrations, which must be made only once."""
    modules = [module for name, module in [*sys.modules.items()] if name.startswith("anypad.")]
    values = [value for module in modules for value in vars(module).values()]
    caches = [value for value in values if type(value) is type(_bounded_caches)]
    return {cache for cache in caches if cache.cache_info().maxsize}


def forget_everything():
    calls.forget()
    for cache in _bounded_caches(len(sys.modules)):  # They are sought again after any import.
        cache.cache_clear()
    if shards := sys.modules.get("anypad._backends.dtensor.shards"):
        shards._RANKS.clear()
