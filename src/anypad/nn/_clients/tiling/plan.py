"""Works out a model's tiles from its trace, and refuses what tiles would get wrong."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import nn

from anypad._api.convolution_sizes import per_axis
from anypad._backends.torch.private import tree_leaves
from anypad._types import Shape
from anypad.nn._clients.tiling.likeness import Outline, has_same_items, only_broadcasts
from anypad.nn._clients.tiling.stored import StoredCall, StoringTrace, with_shapes
from anypad.nn._clients.tiling.tiles import Cut, Layout, Tile, cuts, shape_in
from anypad.nn._model.footprints import Footprint, follow
from anypad.nn._model.graph import Node, tensors_in
from anypad.nn._model.items import Reduce, Resample
from anypad.nn._model.subject import Subject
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
        self, model: nn.Module, args: Any, kwargs: Any, tile_size: Any, whole: list[str]
    ) -> None:
        self._subject, self.whole = Subject(model, args, kwargs, keeps_hooks=True), whole
        self._trace_of = partial(StoringTrace, names=whole, original=model)
        self._trace = trace = self._traced(self._trace_of)
        graph, shape = trace.graph, self._subject.shape
        places = self._subject.find_space(graph)
        space, rest = self._subject.space, tuple(range(2, len(shape)))
        if 1 < len(tile_size) == len(rest) != len(space) and space[0] > 1:
            places, space = self._subject.find_space(graph, rest), rest
        self.calls, self.inputs = trace.calls, graph.inputs
        self._ends = [*graph.outputs, *[node for call in self.calls for node in call.inputs]]

        self._tracks: dict[int, dict[Node, Footprint]] = {}
        strides, lengths = {}, {}
        for axis, wanted in zip(space, per_axis(tile_size, len(space), "tile_size"), strict=True):
            tracks = follow(graph, places, axis, for_tiles=True)
            ends = [node for node in (*self._ends, *graph.inputs) if node in tracks]
            strides[axis] = math.lcm(*[tracks[node].stride for node in ends])
            lengths[axis] = -(-wanted // strides[axis]) * strides[axis]
            if lengths[axis] < shape[axis]:
                self._tracks[axis] = tracks
        self.tiles: list[Tile] = [{}]
        if not self._tracks:
            return
        self._cut = [index for index, node in enumerate(graph.inputs) if self.layout(node)]
        self._outline = Outline(trace, self._cut)
        self._check_whole_run()
        self.outputs = graph.outputs
        self.layouts = [*map(self._output_layout, graph.outputs)]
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

    def layout(self, node: Node) -> Layout:
        """The track of each axis that is cut, if this tensor still has the axis."""
        tracks = {axis: found[node] for axis, found in self._tracks.items() if node in found}
        return {axis: track for axis, track in tracks.items() if track.dim is not None}

    def shape_in(self, tile: Tile, node: Node) -> Shape:
        return shape_in(tile, node.shape, self.layout(node))

    def drifting(self, node: Node) -> Layout:
        """The axes of a resize's input along which a tile would sample other places."""
        found, made = {}, self.layout(node)
        for axis, track in self.layout(node.source).items() if node.reads else ():
            if axis in made and isinstance(item := node.reads[0].items[track.dim or 0], Resample):
                track = track.alone(node.source.shape, "")
                if item.scale * track.step != made[axis].step:
                    found[axis] = track
        return found

    def _traced(
        self, trace_of: Callable[[nn.Module], StoringTrace], size: Shape = ()
    ) -> StoringTrace:
        """Traces the model at one size. An error at the full size is the model's own."""
        try:
            return self._subject.run(trace_of, size)
        except Exception as error:
            trace = self._subject.trace
            if size and size != self._subject.size:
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
        for axis, tracks in self._tracks.items():
            ends = [tracks[node] for node in self._ends if node in tracks]
            for obstacle in filter(None, [track.obstacle for track in ends]):
                refuse(obstacle, axis, {name for track in ends for name in track.culprits})
            wraps = next(filter(None, [track.wrapped_by for track in ends]), None)
            closes = next(filter(None, [track.closed_by for track in ends]), None)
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

    def _output_layout(self, node: Node) -> Layout:
        layout = {}
        for axis, track in self.layout(node).items():
            layout[axis] = track.alone(node.shape, "its output flattens the axis with another")
            if obstacle := layout[axis].obstacle:
                refuse(obstacle, axis)
        return layout

    def _is_statistic(self, node: Node) -> bool:
        """True if it reduces over the axes that are cut. Refuses one over only some."""
        layout = self.layout(node.source) if node.reads and node.key else {}
        items = {axis: node.reads[0].items[track.dim or 0] for axis, track in layout.items()}
        summarised = [axis for axis, item in items.items() if isinstance(item, Reduce)]
        if summarised and len(summarised) < len(layout):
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
            found = {a: self._cuts(a, lengths[a], factor * strides[a]) for a in self._tracks}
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
        layouts = [*self.layouts, *map(self.layout, self._gathered)]
        targets = [layout[axis] for layout in layouts if axis in layout]
        return cuts(self._subject.shape[axis], -(-length // stride) * stride, stride, targets)

    def _first_unlike(self, tile: Tile) -> list[Node]:
        """The first operation that differs between a tile and the whole, in both. Empty if none."""

        def stored(index: int) -> Any:
            call = self.calls[index]
            return with_shapes(call.result, [self.shape_in(tile, node) for node in call.outputs])

        shape = self.shape_in(tile, self.inputs[0])
        size = tuple(shape[axis] for axis in self._subject.space)
        trace = self._traced(partial(self._trace_of, outputs=stored), size)
        outline = Outline(trace, self._cut)
        for whole, part in itertools.zip_longest(self._outline.nodes, outline.nodes):
            if whole is None or part is None or not self._is_alike(whole, part, outline, tile):
                return [node for node in (whole, part) if node is not None]
        ends = zip(self.outputs, self.layouts, strict=True)
        expected = [shape_in(tile, node.shape, layout) for node, layout in ends]
        found = [tuple(y.shape) for y in tensors_in(trace.result)]
        is_alike = expected == found and outline.outputs == self._outline.outputs
        return [] if is_alike else [Node((), torch.bool, name="the model's output")]

    def _is_alike(self, whole: Node, part: Node, outline: Outline, tile: Tile) -> bool:
        if self._outline.describe(whole) != outline.describe(part):
            return False
        if whole.is_stored or (only_broadcasts(whole) and not self.layout(whole.source)):
            return True  # A statistic may be repeated over space.
        pairs = [(whole, part)]
        if not self.layout(whole):  # An operand's size may differ only where the result's does.
            reads = zip(whole.reads, part.reads, strict=True)
            pairs += [(a.source, b.source) for a, b in reads]
        is_shaped = all(self.shape_in(tile, a) == b.shape for a, b in pairs)
        return is_shaped and has_same_items(whole, part)


def _of_each_length(by_axis: dict[int, list[Cut]]) -> list[Tile]:
    """A few tiles that between them have every tile length of every axis."""
    kinds = {
        axis: [*{cut.high - cut.low: cut for cut in found}.values()]
        for axis, found in by_axis.items()
    }
    count = max(map(len, kinds.values()), default=0)
    return [{axis: found[i % len(found)] for axis, found in kinds.items()} for i in range(count)]
