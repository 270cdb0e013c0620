"""Every private name of Dask's that anypad uses, and where its two kinds of array differ.

With `array.query-planning`, an array is an expression that Dask rewrites before it has a graph.
"""

import functools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph

from anypad._types import Array, Shape


def meta_of(x: Array) -> Array:
    """An empty array of the chunks' type."""
    meta = getattr(x, "_meta", None)
    return np.empty((0,) * x.ndim, x.dtype) if meta is None else meta


def settled(x: Array) -> Array:
    """`x`, optimised if it is an expression, so that its name is the one in its chunks' keys."""
    return x.optimize() if _is_expression(x) else x


def from_tasks(
    name: str, tasks: dict[Any, Any], inputs: Sequence[Array], chunks: Sequence[Shape], like: Array
) -> Array:
    """Builds a Dask array from tasks, with chunks of the type and dtype of `like`.

    The tasks may refer to the chunks of `inputs`, which must be `settled`.
    """
    meta = meta_from_array(like, len(chunks))
    if not _is_expression(inputs[0]):
        graph = HighLevelGraph.from_collections(name, tasks, inputs)
        return da.Array(graph, name, chunks, meta=meta)
    # Embed the inputs as plain tasks, since optimising them again would change their keys.
    whole = {key: task for x in inputs for key, task in x.__dask_graph__().items()} | tasks
    return type(inputs[0])(_expression_class()(name, whole, meta, tuple(chunks)))


def _is_expression(x: Array) -> bool:
    return hasattr(x, "expr")


@functools.cache
def _expression_class() -> Any:
    try:
        from dask.array._array_expr._expr import ArrayExpr
    except ImportError as error:
        raise NotImplementedError(
            "anypad does not know this Dask's array expressions. Set array.query-planning to False"
        ) from error

    class Tasks(ArrayExpr):
        operand: Any
        __qualname__ = "Tasks"  # So that pickle finds it, through __getattr__ below.
        _parameters = ["label", "tasks", "meta", "chunks"]  # noqa: RUF012

        @functools.cached_property
        def _name(self) -> Any:
            return self.operand("label")

        @property
        def deterministic_token(self) -> Any:
            return self._name

        @functools.cached_property
        def _meta(self) -> Any:
            return self.operand("meta")

        def _layer(self) -> Any:
            return self.operand("tasks")

    return Tasks


def __getattr__(name: str) -> Any:
    if name == "Tasks":
        return _expression_class()
    raise AttributeError(name)
