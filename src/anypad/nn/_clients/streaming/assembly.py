"""Collects the stages of a pipeline, and names each after all that its cells depend on."""

import collections
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

from anypad._types import Shape
from anypad.nn._clients.streaming.calls import Function
from anypad.nn._clients.streaming.graph import Node, RefusalError
from anypad.nn._clients.streaming.stages import Axis, Cells, Fixed, Piece, Running, Stage
from anypad.nn._model.recording.expansion import Layout

Value: TypeAlias = Fixed | Cells

WRAPS = "wraps the axis, so its first cells wait for the end of the clip"
APART = "takes the axis apart, or flattens it with another"


class Assembly:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._counts: collections.Counter[str] = collections.Counter()

    def _name(self, settings: Any, operands: Sequence[Value], *, is_constant: bool = False) -> int:
        text = repr((settings, [each.name for each in operands]))
        self._counts[text] += not is_constant  # Twins may differ at the end of the clip.
        return hash((text, self._counts[text]))

    def fixed(
        self,
        node: Node,
        layout: Layout,
        function: Function,
        operands: Sequence[Value],
        settings: Any,
    ) -> Fixed:
        cells = [each for each in operands if isinstance(each, Cells)]
        sources = [*operands, *[piece.source for each in cells for piece in each.head]]
        is_constant = all(getattr(x, "is_constant", isinstance(x, Cells)) for x in sources)
        stage = Fixed(
            name=self._name(
                (settings, layout.dense(layout.shape)), operands, is_constant=is_constant
            ),
            layout=layout,
            module=node.module,
            operands=operands,
            function=function,
            is_constant=is_constant,
            is_late=any(getattr(x, "is_late", False) for x in sources),
        )
        self.stages += [] if is_constant else [stage]
        return stage

    def stage(
        self,
        kind: type[Running],
        node: Node,
        axis: Axis,
        operands: Sequence[Value],
        settings: Any,
        shape: Shape | None = None,
        **fields: Any,
    ) -> Cells:
        """Adds a running stage, by default with the node's shape and function."""
        if any(each.is_late for each in operands):
            refuse(node, "uses the clip's last cells all along the axis")
        layout = node.layout if shape is None else node.layout.dense(shape)
        fields.setdefault("function_for", partial(_function_for, node, axis))
        name = self._name((settings, axis, layout.dense(axis.shape(layout.shape, 0))), operands)
        stage = kind(
            name=name, layout=layout, module=node.module, operands=operands, axis=axis, **fields
        )
        self.stages.append(stage)
        return Cells(layout, axis, body=Piece(stage, 0, stage.size))


def refuse(node: Node, reason: str) -> NoReturn:
    raise RefusalError(node.module, reason)


def _function_for(node: Node, axis: Axis, cells: int) -> Function:
    return node.resized(axis.shape(node.shape, cells)) if node.resized else node.function


def always(function: Function) -> Callable[..., Function]:
    return lambda *_: function
