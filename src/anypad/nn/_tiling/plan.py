"""Works out a model's tiles from its trace, and refuses what tiles would get wrong."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from anypad._backends.torch.private import tree_leaves
from anypad._types import Shape
from anypad.nn._resizing import Resizing
from anypad.nn._tiling.tiles import Cut, Layout, Tile, cuts, shape_in
from anypad.nn._tracing.layers import resizing_scale
from anypad.nn._tracing.statistics import Statistic
from anypad.nn._tracing.subject import Subject
from anypad.nn._tracing.trace import Trace
from anypad.nn._tracing.tracks import Track
from anypad.nn._tracing.wiring import Link, Value, tensors_in

_STRIDE_FACTORS = 1, 2, 4, 8, 16, 32, 64


def _refuse(reason: str, axis: int | None = None) -> NoReturn:
    where = "" if axis is None else f" along axis {axis}"
    raise ValueError(
        f"the model cannot be tiled exactly{where}: {reason}. Run that part whole and tile the "
        "rest, or give the axis a tile_size of its whole length"
    )


class TilePlan:
    """The tiles of one input, and the calls that must be replaced on them.

    If no axis needs cutting, `tiles` holds one empty dict.
    """

    def __init__(
        self, model: nn.Module, shape: Shape, dtype: torch.dtype, tile_size: Sequence[int]
    ) -> None:
        self._subject = Subject(model, shape, keeps_hooks=True, dtype=dtype)
        self._trace = trace = self._traced(self._subject.size)
        self._tensors = tensors_in(trace.result)
        self._ends = [trace.wiring.value(y) for y in self._tensors]
        ends = [value for value in self._ends if value is not None]
        self._links = trace.wiring.leading_to(ends)

        self._tracks: dict[int, dict[Value, Track]] = {}
        strides, lengths = {}, {}
        for axis, wanted in enumerate(tile_size, 2):
            tracks = trace.wiring.tracks(axis, for_tiles=True)
            strides[axis] = math.lcm(*[tracks[value].stride for value in ends])
            lengths[axis] = -(-wanted // strides[axis]) * strides[axis]
            if lengths[axis] < shape[axis]:
                self._tracks[axis] = tracks
        if self._tracks:
            self._check_whole_run(ends)
            if shape[1] > max(tile_size) and self._has_windows_on_channels():
                warnings.warn(
                    f"run_tiled takes axis 1 of {shape} for channels and does not cut it, but the "
                    "model treats it as spatial. Give x as (batch, channels, *spatial), as in "
                    "x[None] for an image with no batch axis",
                    stacklevel=4,
                )
        self.shapes = [tuple(y.shape) for y in self._tensors]
        self.dtypes = [y.dtype for y in self._tensors]
        self.layouts = [*map(self._output_layout, self._ends)]
        self.statistics = [link for link in self._links if self._is_statistic(link)]
        self.resizings = [link for link in self._links if self.drifting(link)]

        by_axis = self._checked_cuts(lengths, strides)
        self.tiles = [
            dict(zip(by_axis, each, strict=True)) for each in itertools.product(*by_axis.values())
        ]

    def layout(self, value: Value | None) -> Layout:
        """The track of each axis that is cut, if this tensor still has the axis."""
        tracks = {axis: found[value] for axis, found in self._tracks.items() if value is not None}
        return {axis: track for axis, track in tracks.items() if track.dim is not None}

    def drifting(self, link: Link) -> Layout:
        """The axes of an interpolation's input along which a tile would sample other places."""
        if not isinstance(link.what, Resizing):
            return {}
        given, made = link.inputs[0], self.layout(link.outputs[0])
        found = {}
        for axis, track in self.layout(given).items():
            if track.dim is not None and track.dim >= 2:
                track, rank = track.alone(given.shape, ""), len(given.shape) - 2
                lengths = track.length, made[axis].length
                scale, _ = resizing_scale(link.what, (track.dim or 0) - 2, rank, lengths)
                if scale * track.step != made[axis].step:
                    found[axis] = track
        return found

    def _traced(self, size: Shape) -> Trace:
        """Traces the model at one size.

        An error at the full size is the model's own and is raised as it is, unless it comes from
        reading values on the meta device. Any other error means that the model cannot be tiled.
        """
        traces: list[Trace] = []

        def trace_of(model: nn.Module, x: torch.Tensor) -> Trace:
            traces.append(Trace(model, x))
            return traces[0]

        try:
            return self._subject.run(size, trace_of)
        except Exception as error:
            place = traces[0].place
            if size != self._subject.size:
                _refuse(f"{place} fails on a tile of {size} cells ({error})")
            if "meta" in str(error).lower():
                _refuse(f"{place} reads the values of a tensor, which a trace does not have")
            raise

    def _has_windows_on_channels(self) -> bool:
        tracks = self._trace.wiring.tracks(1).values()
        return any(track.obstacle is None and any(track.reach) for track in tracks)

    def _check_whole_run(self, ends: list[Value]) -> None:
        for leaf in tree_leaves(self._trace.result):
            if not (leaf is None or isinstance(leaf, torch.Tensor)):
                raise TypeError(
                    f"the model's output holds a {type(leaf).__name__}, which cannot be put "
                    "together from tiles. Wrap the model in a module that returns tensors"
                )
        for axis, tracks in self._tracks.items():
            for obstacle in filter(None, [tracks[value].obstacle for value in ends]):
                _refuse(obstacle, axis)
            wraps = next(filter(None, [tracks[value].wrapped_by for value in ends]), None)
            closes = next(filter(None, [tracks[value].closed_by for value in ends]), None)
            if wraps and closes:
                raise ValueError(
                    f"the model cannot be tiled exactly along axis {axis}: {wraps} wraps it, but "
                    f"{closes} does not. convert(model, mode, functional=True) gives them one mode"
                )
            for link in self._links:
                if wraps and axis in self.drifting(link):
                    _refuse(f"{link.name} resizes an axis that wraps by no fixed ratio", axis)
        if self._trace.random:
            _refuse(f"{self._trace.random[0]} draws random numbers")

    def _output_layout(self, value: Value | None) -> Layout:
        layout = {}
        for axis, track in self.layout(value).items():
            assert value is not None
            layout[axis] = track.alone(value.shape, "its output flattens the axis with another")
            if obstacle := layout[axis].obstacle:
                _refuse(obstacle, axis)
        return layout

    def _is_statistic(self, link: Link) -> bool:
        """True if a link reduces over the axes that are cut. Refuses one over only some."""
        if not isinstance(link.what, Statistic):
            return False
        layout = self.layout(link.inputs[0])
        summarised = [axis for axis, track in layout.items() if track.dim in link.what.axes]
        if summarised and len(summarised) < len(layout):
            _refuse(
                f"{link.name} summarises it, but not the other axes that are cut", summarised[0]
            )
        return bool(summarised)

    def _checked_cuts(
        self, lengths: dict[int, int], strides: dict[int, int]
    ) -> dict[int, list[Cut]]:
        """The cuts of each axis, checked by tracing a tile of each length.

        A model may pad its input to a multiple of more than its stride, so larger strides are tried
        too.
        """
        unlike = None
        for factor in _STRIDE_FACTORS:
            found = {a: self._cuts(a, lengths[a], factor * strides[a]) for a in self._tracks}
            name = next(filter(None, map(self._first_unlike, _of_each_length(found))), None)
            if name is None:
                return found
            unlike = unlike or name
            if not name.endswith("pad()") or any(
                2 * factor * strides[a] > lengths[a] for a in found
            ):
                break
        _refuse(f"what {unlike} does depends on the size or the position")

    def _cuts(self, axis: int, length: int, stride: int) -> list[Cut]:
        layouts = [*self.layouts, *[self.layout(link.inputs[0]) for link in self.statistics]]
        targets = [layout[axis] for layout in layouts if axis in layout]
        return cuts(self._subject.shape[axis], -(-length // stride) * stride, stride, targets)

    def _first_unlike(self, tile: Tile) -> str | None:
        """The name of the first operation that differs between a tile and the whole, or None.

        A model may do anything with its input's size, so the two traces must be compared.
        """
        size = [*self._subject.shape]
        for axis, cut in tile.items():
            size[axis] = cut.high - cut.low
        trace = self._traced(tuple(size[2:]))
        tensors = tensors_in(trace.result)
        links = trace.wiring.leading_to(trace.wiring.values(tensors))
        for whole, part in itertools.zip_longest(self._links, links):
            if whole is None or part is None or not self._is_alike(whole, part, tile):
                return (whole or part).name
        expected = [shape_in(tile, *each) for each in zip(self.shapes, self.layouts, strict=True)]
        origins = trace.wiring.origins(tensors), self._trace.wiring.origins(self._tensors)
        is_alike = expected == [tuple(y.shape) for y in tensors] and origins[0] == origins[1]
        return None if is_alike else "the model's output"

    def _is_alike(self, whole: Link, part: Link, tile: Tile) -> bool:
        def shapes(values: list[Value]) -> list[Any]:
            return [shape_in(tile, value.shape, self.layout(value)) for value in values]

        if (whole.name, whole.key, whole.settings) != (part.name, part.key, part.settings):
            return False
        if whole.spreads and not self.layout(whole.inputs[0]):
            return True  # A statistic is repeated over space.
        # An input's size may differ only where the output has an axis that is cut.
        compared = slice(None) if not self.layout(whole.outputs[0]) else slice(0)
        found = [value.shape for value in (*part.inputs[compared], *part.outputs)]
        return shapes([*whole.inputs[compared], *whole.outputs]) == found


def _of_each_length(by_axis: dict[int, list[Cut]]) -> list[Tile]:
    """A few tiles that between them have every tile length of every axis."""
    kinds = {
        axis: [*{cut.high - cut.low: cut for cut in found}.values()]
        for axis, found in by_axis.items()
    }
    count = max(map(len, kinds.values()), default=0)
    return [{axis: found[i % len(found)] for axis, found in kinds.items()} for i in range(count)]
