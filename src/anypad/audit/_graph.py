"""The tensors of one run that have paths from its input, and the steps between them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anypad._backends.torch.private import base_of
from anypad.audit import _aten_rules
from anypad.audit._layers import Margins
from anypad.audit._paths import Node, Rule, Step
from anypad.nn._tracing import operations
from anypad.nn._tracing.wiring import tensors_in


class Graph:
    def __init__(self, x: torch.Tensor) -> None:
        self.steps: list[Step] = []
        self._nodes: dict[int, Node] = {}
        self._alive: list[torch.Tensor] = []  # So that no id is used twice.
        self._pads: dict[Node, list[Margins]] = {}
        self.start = self._new(x)

    def _new(self, x: torch.Tensor) -> Node:
        self._alive.append(x)
        node = self._nodes[id(x)] = Node(len(self._alive), tuple(x.shape))
        return node

    def node(self, x: torch.Tensor) -> Node | None:
        """The current node of a tensor, or None if it does not depend on the input."""
        node, base = self._nodes.get(id(x)), self._nodes.get(id(base_of(x)))
        if base is not None and (node is None or node < base):  # Written since the view was made.
            geometry, lay = _geometry(x), _laid_like(base_of(x))
            node = self._new(x)
            rule = _aten_rules.linear(lambda whole: lay(whole).as_strided(*geometry), [base.shape])
            self.steps.append(Step("a view", [base], [node], rule))
        return node

    def pads_of(self, x: torch.Tensor) -> list[Margins]:
        """The explicit pads that made `x`, innermost first."""
        node = self.node(x)
        return [] if node is None else self._pads.get(node, [])

    def add(
        self,
        name: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        rule: Rule | None,
        pads: Sequence[Margins] = (),
    ) -> None:
        sources = [node for node in map(self.node, inputs) if node is not None]
        if sources:
            self.steps.append(Step(name, sources, [*map(self._new, outputs)], rule))
            self._pads[self.steps[-1].outputs[0]] = list(pads)

    def add_operation(self, name: str, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record one of ATen's operations."""
        kind, outputs = operations.name_of(operation), tensors_in(result)
        inputs = [x for x in tensors_in((args[kind == "copy" :], kwargs)) if self.node(x)]
        if not outputs or not (outputs[0].is_floating_point() or outputs[0].is_complex()):
            return  # Masks and indices carry no paths.
        if operations.is_factory(operation):
            return
        y = outputs[0]
        is_write = operations.is_write(operation)
        is_erased = kind in ("fill", "zero") or (kind == "copy" and not inputs)
        if is_write and is_erased and self.node(y):
            self.add(name, [y], [y], lambda counts: [0 * counts[0]])
        elif inputs:
            shapes = [self._nodes[id(x)].shape for x in inputs]
            rule = _aten_rules.for_operation(
                operation, args, kwargs, inputs, shapes, tuple(y.shape)
            )
            pads = self.pads_of(inputs[0]) if kind in operations.COPIES else []
            self.add(name, inputs, outputs, rule, pads)
        else:
            return
        if is_write and (base := base_of(y)) is not None:
            self._write_through(name, y, base)

    def _write_through(self, name: str, view: torch.Tensor, base: torch.Tensor) -> None:
        """Records that a write to `view` also changes its base tensor."""
        geometry, lay, shape = _geometry(view), _laid_like(base), tuple(base.shape)
        sources = [self._nodes[id(x)] for x in (view, base) if id(x) in self._nodes]

        def written(part: torch.Tensor, whole: torch.Tensor | None = None) -> torch.Tensor:
            result = lay(part.new_zeros(shape) if whole is None else whole)
            result.as_strided(*geometry).copy_(part)
            return result

        rule = _aten_rules.linear(written, [node.shape for node in sources])
        self.steps.append(Step(name, sources, [self._new(base)], rule))


def _geometry(x: torch.Tensor) -> tuple[Any, Any, Any]:
    return x.shape, x.stride(), x.storage_offset()


def _laid_like(base: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that copies values into the strides of `base`, so that its views apply to them."""
    shape, strides, _ = _geometry(base)
    return lambda values: values.new_empty_strided(shape, strides).copy_(values)
