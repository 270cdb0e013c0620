"""The tensors of one run, and how each reads those before it."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from anypad._backends.torch.private import has_storage, tree_leaves
from anypad._types import Shape
from anypad.nn._layers.sliding import Description, Extending
from anypad.nn._model.items import Regroup, Same, TensorRead

_MAX_NUMBERS = 64  # Up to this many, the values of a constant are looked at.


@dataclass(eq=False)
class Node:
    """A tensor between one write to it and the next, with the operation that made it."""

    shape: Shape
    dtype: torch.dtype
    reads: list[TensorRead] = field(default_factory=list)
    name: str = "a view"  # For messages.
    module: str = ""  # The name of the module that was running.
    settings: object = None  # The arguments that are no tensors and no sizes.
    what: "Description | None" = None  # Of a pad, a convolution, a pool or a resize.
    # Its function, if it is linear and its items leave out how it lays its cells.
    replay: Callable[[torch.Tensor], torch.Tensor] | None = None
    key: Hashable = None  # It names the call in a later run, if a client can replace it.
    is_constant: bool = True  # True if no argument of the model has any part in its values.
    is_copy: bool = False
    is_uniform: bool = False
    is_stored: bool = False  # True if a client keeps it whole, and does not compute it again.

    @property
    def is_floating(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def is_padding(self) -> bool:
        return isinstance(self.what, Extending)

    @property
    def source(self) -> "Node":
        """Its first operand."""
        return self.reads[0].source  # type: ignore[no-any-return]

    def feeding_pads(self) -> list["Node"]:
        """The pads that made its first operand, innermost first."""
        pads, node = list[Node](), self.source
        while node.reads and (node.is_copy or node.is_padding):
            if node.is_padding:
                pads.insert(0, node)
            node = node.source
        return pads


class _FirstView(NamedTuple):
    """The first tensor that was seen in a storage, which later views and writes refer to."""

    node: Node
    strides: Shape
    offset: int


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def inputs_in(arguments: object) -> list[torch.Tensor]:
    """The tensors among a model's arguments, each once, in the order of a graph's `inputs`."""
    return [*{id(x): x for x in tensors_in(arguments)}.values()]


class Graph:
    """It holds no tensor, so a run with values needs no more memory than usual."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self._tensors = WeakIdKeyDictionary()  # Each one's node, and its memory at that time.
        self._memories = WeakIdKeyDictionary()

    def append(self, node: Node) -> Node:
        node.is_constant &= all(each.source.is_constant for each in node.reads)
        self.nodes.append(node)
        return node

    def add(self, y: torch.Tensor, reads: Iterable[TensorRead] = (), **fields: Any) -> Node:
        """Records a tensor that an operation has made."""
        node = self.append(Node(tuple(y.shape), y.dtype, list(reads), **fields))
        memory = self._memories.setdefault(storage_of(y), _FirstView(node, *_strides_and_offset(y)))
        self._tensors[y] = node, memory
        return node

    def node(self, x: torch.Tensor) -> Node:
        """The present node of a tensor. One that the run has not made is a constant."""
        node, seen = self._tensors.get(x, (None, None))
        memory = self._memories.get(storage_of(x))
        if memory is None:
            is_readable = x.numel() <= _MAX_NUMBERS and not x.is_meta and _has_memory(x)
            return self.add(x, name="a constant", settings=repr(x.tolist() if is_readable else 0))
        if seen is memory:
            return node  # type: ignore[no-any-return]
        base, (strides, offset) = (
            memory.node,
            _strides_and_offset(x),
        )  # A write has changed it, or it is new.
        regroup = Regroup(memory.strides, strides, memory.offset - offset)
        is_same = (base.shape, memory.strides, memory.offset) == (x.shape, strides, offset)
        items = tuple(Same(dim) if is_same else regroup for dim in range(len(base.shape)))
        return self.add(x, [TensorRead(base, items)], is_copy=is_same)

    def write(self, y: torch.Tensor, part: Node) -> None:
        """Records that the write which made `part` also changes all other views of its memory."""
        memory, (strides, offset) = self._memories[storage_of(y)], _strides_and_offset(y)
        base, whole = memory.node, part
        if (base.shape, memory.strides, memory.offset) != (part.shape, strides, offset):
            regroup = Regroup(strides, memory.strides, offset - memory.offset)
            reads = [TensorRead(part, (regroup,) * y.ndim)]
            if y.numel() < math.prod(base.shape):
                axes = enumerate(zip(base.shape, memory.strides, strict=True))
                items = [Same(d, overwritten=_spacing(*a, part.shape, strides)) for d, a in axes]
                reads.append(TensorRead(base, tuple(items)))
            whole = replace(part, shape=base.shape, reads=reads, is_copy=False, is_uniform=False)
            whole.what = whole.key = whole.replay = None
            self.append(whole)
        self._memories[storage_of(y)] = memory = memory._replace(node=whole)
        self._tensors[y] = part, memory

    def leading_to(self, ends: Iterable[Node]) -> list[Node]:
        """These nodes and all that they depend on, in the order that they were made."""
        wanted = set(ends)
        for node in reversed(self.nodes):
            if node in wanted:
                wanted.update(each.source for each in node.reads)
        return [node for node in self.nodes if node in wanted]


def storage_of(x: torch.Tensor) -> Any:
    """Views share it, and so do the results of `detach` and `data`."""
    return x.untyped_storage() if _has_memory(x) else x


def _strides_and_offset(x: torch.Tensor) -> tuple[Shape, int]:
    return (x.stride(), int(x.storage_offset())) if _has_memory(x) else ((0,) * x.ndim, 0)


def _has_memory(x: torch.Tensor) -> bool:
    """False for a sparse tensor, and for one that a transform such as `vmap` has wrapped."""
    return x.layout == torch.strided and has_storage(x)


def _spacing(size: int, stride: int, part: Shape, strides: Shape) -> int:
    """Along one axis, every how many cells a part takes one, from end to end. 0 if it does not."""
    for length, step in zip(part, strides, strict=True):
        every = step // stride if stride and step % stride == 0 else 0
        if every and size // every <= length <= -(-size // every) and (length > 1 or size == 1):
            return every
    return int(size == 1)
