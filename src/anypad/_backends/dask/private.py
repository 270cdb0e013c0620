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
from dask.task_spec import Alias, Task
from dask.typing import Key

from anypad._types import Shape


def meta_of(x: da.Array) -> np.ndarray:
    """An empty array of the chunks' type."""
    meta = getattr(x, "_meta", None)
    return np.empty((0,) * x.ndim, x.dtype) if meta is None else meta


def settled(x: da.Array) -> da.Array:
    """`x`, optimised if it is an expression, so that its name is the one in its chunks' keys."""
    return x.optimize() if _is_expression(x) else x  # type: ignore[attr-defined]


def from_tasks(
    name: str,
    tasks: dict[Key, Task | Alias],
    inputs: Sequence[da.Array],
    chunks: Sequence[Shape],
    like: np.ndarray,
) -> da.Array:
    """Builds a Dask array from tasks, with chunks of the type and dtype of `like`.

    The tasks may refer to the chunks of `inputs`, which must be `settled`.
    """
    meta = meta_from_array(like, len(chunks))
    if not _is_expression(inputs[0]):
        graph = HighLevelGraph.from_collections(name, tasks, inputs)  # type: ignore[arg-type]
        return da.Array(graph, name, chunks, meta=meta)
    # Embed the inputs as plain tasks, since optimising them again would change their keys.
    whole = {key: task for x in inputs for key, task in x.__dask_graph__().items()} | tasks
    expression = _expression_class()(name, whole, meta, tuple(chunks))
    return type(inputs[0])(expression)  # type: ignore[call-arg]


def _is_expression(x: da.Array) -> bool:
    return hasattr(x, "expr")


@functools.cache
def _expression_class() -> type:
    """An expression that holds finished tasks. Its base is imported only where it is used."""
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
        def _name(self) -> str:
            return str(self.operand("label"))

        @property
        def deterministic_token(self) -> str:
            return self._name

        @functools.cached_property
        def _meta(self) -> object:
            return self.operand("meta")

        def _layer(self) -> Any:
            return self.operand("tasks")

    return Tasks


def __getattr__(name: str) -> type:
    if name == "Tasks":
        return _expression_class()
    raise AttributeError(name)
