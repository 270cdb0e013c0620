"""Works out a model's tiles from its trace, and refuses what tiles would get wrong.

The footprints of the outputs give the total stride and the halo. But a model may branch on a size,
so a tile of each length is traced too, and its `Outline` must be that of the whole.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Number
from typing import NamedTuple, NoReturn

import torch
from torch import nn

from anypad._api.convolution_sizes import per_axis
from anypad._backends.torch.private import tree_leaves
from anypad._types import Shape
from anypad.nn._clients.tiling.stored import StoredCall, StoringTrace, with_shapes
from anypad.nn._clients.tiling.tiles import Cut, Footprints, Tile, cuts, shape_in
from anypad.nn._model.footprints import Footprint, follow
from anypad.nn._model.graph import Node, tensors_in
from anypad.nn._model.items import Item, Reduce, Regroup, Resample, Same, Window
from anypad.nn._model.subject import ModelCopy
from anypad.nn._model.table import Args, Kwargs
from anypad.nn._model.trace import NeedsValuesError

_STRIDE_FACTORS = 1, 2, 4, 8, 16, 32, 64


def refuse(reason: str, axis: int | None = None, culprits: Iterable[str] = ()) -> NoReturn:
    where = "" if axis is None else f" along axis {axis}"
    names = sorted(culprits)
    names = [a for a in names if not any(a.startswith(f"{b}.") for b in names)]
    patterns = names[0] if len(names) == 1 else names
    part = f"Pass whole={patterns!r} to run that part on all of its input"
    raise ValueError(
        f"the model cannot be tiled exactly{where}: {reason}. "
        f"{part if names and all(names) else 'Run that part whole and tile the rest'}, or give the "
        "axis a tile_size of its whole length"
    )


class TilePlan:
    """The tiles of one input, and the calls that must be replaced on them.

    If no axis needs cutting, `tiles` holds one empty dict.
    """

    def __init__(
        self, model: nn.Module, args: Args, kwargs: Kwargs, tile_size: list[int], whole: list[str]
    ) -> None:
        self._copy, self.whole = ModelCopy(model, args, kwargs, keeps_hooks=True), whole
        self._trace_of = partial(StoringTrace, names=whole, original=model)
        self._trace = trace = self._traced(self._trace_of)
        graph, shape = trace.graph, self._copy.shape
        places = self._copy.find_space(graph)
        space, rest = self._copy.space, tuple(range(2, len(shape)))
        if 1 < len(tile_size) == len(rest) != len(space) and space[0] > 1:
            places, space = self._copy.find_space(graph, rest), rest
        self.calls, self.inputs = trace.calls, graph.inputs
        self._ends = [*graph.outputs, *[node for call in self.calls for node in call.inputs]]

        self._followed: dict[int, dict[Node, Footprint]] = {}  # For each axis that is cut.
        strides, lengths = {}, {}
        for axis, wanted in zip(space, per_axis(tile_size, len(space), "tile_size"), strict=True):
            footprints = follow(graph, places, axis, for_tiles=True)
            ends = [node for node in (*self._ends, *graph.inputs) if node in footprints]
            strides[axis] = math.lcm(*[footprints[node].stride for node in ends])
            lengths[axis] = -(-wanted // strides[axis]) * strides[axis]
            if lengths[axis] < shape[axis]:
                self._followed[axis] = footprints
        self.tiles: list[Tile] = [{}]
        if not self._followed:
            return
        self._cut = [index for index, node in enumerate(graph.inputs) if self.footprints(node)]
        self._outline = Outline(trace, self._cut)
        self._check_whole_run()
        self.outputs = graph.outputs
        self.output_footprints = [*map(self._footprints_of_output, graph.outputs)]
        statistics = {node.key: node for node in self._outline.nodes if self._is_statistic(node)}
        self.resizings = [node for node in self._outline.nodes if self.drifting(node)]
        # Each of these takes one pass over the tiles, in the order that the model reaches them.
        order = {node: number for number, node in enumerate(graph.nodes)}
        self.stops: list[Node | StoredCall] = sorted(
            [*statistics.values(), *[call for call in self.calls if call.outputs]],
            key=lambda stop: order[stop.outputs[0] if isinstance(stop, StoredCall) else stop],
        )
        self._gathered = [
            *[node.source for node in statistics.values()],
            *self._ends[len(self.outputs) :],
        ]
        by_axis = self._checked_cuts(lengths, strides)
        self.tiles = [
            dict(zip(by_axis, each, strict=True)) for each in itertools.product(*by_axis.values())
        ]

    def footprints(self, node: Node) -> Footprints:
        """The footprint of each axis that is cut, if this tensor still has the axis."""
        footprints = {axis: found[node] for axis, found in self._followed.items() if node in found}
        return {
            axis: footprint for axis, footprint in footprints.items() if footprint.dim is not None
        }

    def shape_in(self, tile: Tile, node: Node) -> Shape:
        return shape_in(tile, node.shape, self.footprints(node))

    def drifting(self, node: Node) -> Footprints:
        """The axes of a resize's input along which a tile would sample other places."""
        found, made = {}, self.footprints(node)
        if not node.reads:
            return {}
        for axis, footprint in self.footprints(node.source).items():
            if axis in made and isinstance(
                item := node.reads[0].items[footprint.dim or 0], Resample
            ):
                footprint = footprint.alone(node.source.shape, "")
                if item.scale * footprint.step != made[axis].step:
                    found[axis] = footprint
        return found

    def _traced(
        self, trace_of: Callable[[nn.Module], StoringTrace], size: Shape = ()
    ) -> StoringTrace:
        """Traces the model at one size. An error at the full size is the model's own."""
        try:
            return self._copy.run(trace_of, size)
        except Exception as error:
            trace = self._copy.trace
            if size and size != self._copy.size:
                refuse(
                    f"{trace.place} fails on a tile of {size} cells ({error})", None, [trace.module]
                )
            if isinstance(error, NeedsValuesError):
                raise NeedsValuesError(trace.module, trace.place) from error
            raise

    def _check_whole_run(self) -> None:
        results = {"the model": self._trace.result} | {c.module: c.result for c in self.calls}
        for name, result in results.items():
            kinds = (torch.Tensor,) if name == "the model" else (torch.Tensor, Number)
            for leaf in tree_leaves(result):
                if not (leaf is None or isinstance(leaf, kinds)):
                    raise TypeError(
                        f"the output of {name} holds a {type(leaf).__name__}, which cannot be cut "
                        "into tiles. Wrap it in a module that returns tensors"
                    )
        for axis, footprints in self._followed.items():
            ends = [footprints[node] for node in self._ends if node in footprints]
            if obstacle := next(filter(None, [each.obstacle for each in ends]), None):
                refuse(obstacle, axis, {name for footprint in ends for name in footprint.culprits})
            wraps = next(filter(None, [footprint.wrapped_by for footprint in ends]), None)
            closes = next(filter(None, [footprint.closed_by for footprint in ends]), None)
            if wraps and closes:
                raise ValueError(
                    f"the model cannot be tiled exactly along axis {axis}: {wraps} wraps it, but "
                    f"{closes} does not. convert(model, mode) gives them one mode. If one of them "
                    "only shifts windows, name its module in whole"
                )
            for node in self._outline.nodes:
                if (wraps or node.key is None) and axis in self.drifting(node):
                    refuse(f"{node.name} resizes the axis by no fixed ratio", axis)
        if self._trace.random:
            refuse(f"{self._trace.random[0]} draws random numbers")

    def _footprints_of_output(self, node: Node) -> Footprints:
        footprints = {}
        for axis, footprint in self.footprints(node).items():
            footprints[axis] = footprint.alone(
                node.shape, "its output flattens the axis with another"
            )
            if obstacle := footprints[axis].obstacle:
                refuse(obstacle, axis)
        return footprints

    def _is_statistic(self, node: Node) -> bool:
        """True if it reduces over the axes that are cut. Refuses one over only some."""
        footprints = self.footprints(node.source) if node.reads and node.key else {}
        items = {
            axis: node.reads[0].items[footprint.dim or 0] for axis, footprint in footprints.items()
        }
        summarised = [axis for axis, item in items.items() if isinstance(item, Reduce)]
        if summarised and len(summarised) < len(footprints):
            reason = f"{node.name} summarises it, but not the other axes that are cut"
            refuse(reason, summarised[0], [node.module])
        return bool(summarised)

    def _checked_cuts(
        self, lengths: dict[int, int], strides: dict[int, int]
    ) -> dict[int, list[Cut]]:
        """The cuts of each axis, checked by tracing a tile of each length.

        A model may pad its input to a multiple of more than its stride, so larger strides are tried
        too.
        """
        first: list[Node] = []
        for factor in _STRIDE_FACTORS:
            found = {a: self._cuts(a, lengths[a], factor * strides[a]) for a in self._followed}
            unlike = next(filter(None, map(self._first_unlike, _of_each_length(found))), None)
            if unlike is None:
                return found
            first = first or unlike
            if not any(node.is_padding for node in unlike) or any(
                2 * factor * strides[a] > lengths[a] for a in found
            ):
                break
        node = first[0]
        if node.is_stored:
            reason = f"an argument of {node.name} depends on the size, or it changes one in place"
            refuse(reason, None, [node.module.rpartition(".")[0]])
        refuse(f"what {node.name} does depends on the size or the position", None, [node.module])

    def _cuts(self, axis: int, length: int, stride: int) -> list[Cut]:
        wanted = [*self.output_footprints, *map(self.footprints, self._gathered)]
        targets = [footprints[axis] for footprints in wanted if axis in footprints]
        return cuts(self._copy.shape[axis], -(-length // stride) * stride, stride, targets)

    def _first_unlike(self, tile: Tile) -> list[Node]:
        """The first operation that differs between a tile and the whole, in both. Empty if none."""

        def stored(index: int) -> object:
            call = self.calls[index]
            return with_shapes(call.result, [self.shape_in(tile, node) for node in call.outputs])

        shape = self.shape_in(tile, self.inputs[0])
        size = tuple(shape[axis] for axis in self._copy.space)
        trace = self._traced(partial(self._trace_of, outputs=stored), size)
        outline = Outline(trace, self._cut)
        for whole, part in itertools.zip_longest(self._outline.nodes, outline.nodes):
            if whole is None or part is None or not self._is_alike(whole, part, outline, tile):
                return [node for node in (whole, part) if node is not None]
        ends = zip(self.outputs, self.output_footprints, strict=True)
        expected = [shape_in(tile, node.shape, footprints) for node, footprints in ends]
        found = [tuple(y.shape) for y in tensors_in(trace.result)]
        is_alike = expected == found and outline.outputs == self._outline.outputs
        return [] if is_alike else [Node((), torch.bool, name="the model's output")]

    def _is_alike(self, whole: Node, part: Node, outline: "Outline", tile: Tile) -> bool:
        if self._outline.describe(whole) != outline.describe(part):
            return False
        if whole.is_stored or (_only_broadcasts(whole) and not self.footprints(whole.source)):
            return True  # A statistic may be repeated over space.
        pairs = [(whole, part)]
        if not self.footprints(whole):  # An operand's size may differ only where the result's does.
            reads = zip(whole.reads, part.reads, strict=True)
            pairs += [(a.source, b.source) for a, b in reads]
        is_shaped = all(self.shape_in(tile, a) == b.shape for a, b in pairs)
        return is_shaped and _has_same_items(whole, part)


def _of_each_length(by_axis: dict[int, list[Cut]]) -> list[Tile]:
    """A few tiles that between them have every tile length of every axis."""
    kinds = {
        axis: [*{cut.high - cut.low: cut for cut in found}.values()]
        for axis, found in by_axis.items()
    }
    count = max(map(len, kinds.values()), default=0)
    return [{axis: found[i % len(found)] for axis, found in kinds.items()} for i in range(count)]


# Comparing the trace of a tile with that of the whole.


class _Provenance(NamedTuple):
    """How a tensor that is not cut was made. If it is the same in two runs, so are the values."""

    fingerprint: int
    is_uniform: bool  # True if all its cells are alike.


class Outline:
    """The operations on the inputs that are cut, with all that must not change with the size."""

    def __init__(self, trace: StoringTrace, cut: Iterable[int]) -> None:
        graph = trace.graph
        moving = {graph.inputs[index] for index in cut}
        self._provenances: dict[Node, _Provenance] = {}
        for node in graph.nodes:
            if (
                node in moving
                or node.is_stored
                or any(read.source in moving for read in node.reads)
            ):
                moving.add(node)
            else:
                self._provenances[node] = self._provenance(node)
        self.nodes = [
            n for n in graph.leading_to(graph.outputs) if n in moving and n not in trace.inner
        ]
        self._numbers = {node: number for number, node in enumerate(self.nodes)}
        self.outputs = [*map(self._reference, graph.outputs)]

    def _provenance(self, node: Node) -> _Provenance:
        """The fingerprint leaves out the sizes only where they cannot change the values."""
        operands = [self._provenances[read.source] for read in node.reads]
        items = [item for read in node.reads for item in read.items]
        is_uniform = node.is_uniform or (
            bool(operands) and all(each.is_uniform for each in operands) and all(map(_picks, items))
        )
        is_cellwise = bool(operands) and all(
            item == Same(getattr(item, "dim", 0)) for item in items
        )
        shapes = [node.shape, *[read.source.shape for read in node.reads]]
        sizes: object = None
        if not is_uniform:
            sizes = items if is_cellwise else (items, shapes)
        return _Provenance(hash(repr([node.name, node.settings, operands, sizes])), is_uniform)

    def _reference(self, node: Node) -> _Provenance | int | None:
        return self._provenances.get(node, self._numbers.get(node))

    def describe(self, node: Node) -> object:
        reads = node.reads[1:] if node.is_stored else node.reads
        return node.name, node.key, node.settings, [self._reference(read.source) for read in reads]


def _has_same_items(whole: Node, part: Node) -> bool:
    """A reshape is judged by its shapes, since at some sizes it leaves more axes whole."""
    old, new = ([item for read in node.reads for item in read.items] for node in (whole, part))
    return old == new or any(isinstance(item, Regroup) for item in (*old, *new))


def _only_broadcasts(node: Node) -> bool:
    """True if it has one operand, and at most repeats that along axes of length 1."""
    return len(node.reads) == 1 and all(
        isinstance(item, (Same, Resample)) and length in (1, node.shape[item.dim])
        for item, length in zip(node.reads[0].items, node.source.shape, strict=True)
    )


def _picks(item: Item) -> bool:
    """True if each output is one of the operand's cells, or computed from that alone."""
    if isinstance(item, Window):
        return not item.kernel.span and max(item.kernel.widths) <= 0
    is_kept = isinstance(item, Same) and item.overwritten is None
    return is_kept or isinstance(item, Regroup) or getattr(item, "copies", False)
