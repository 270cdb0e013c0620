"""Turns plans into jobs of the compiled engine, for plain arrays in host memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anypad import _native, _settings
from anypad._engines import borders, segments
from anypad._engines.segments import Loop
from anypad._engines.teams import Team
from anypad._layout import Layout
from anypad._modes.base import Map
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan, longitude_of
from anypad._toolkit import DType, HostToolkit
from anypad._types import Array

_JOBS = 512
_MAX_CELL_BYTES = 4096  # A longer stretch stays a loop, so that threads can share it.
_MAX_BLEND_WIDTH = 64  # A blend lists its cells. Wider borders are whole-array work anyway.
_SHORT_LOOP = 16
_TILE_ROWS = 128

Write: TypeAlias = Callable[[Array, Array], None]  # Takes the source, then the padded array.
Rewrite: TypeAlias = Callable[[Array], None]


class Port(NamedTuple):
    """How a library's arrays reach the compiled engine, and which threads work on them."""

    export: Callable[[Array], object]
    team: Callable[[], Team]


def can_fold(dtype: DType) -> bool:
    return dtype.is_inexact and _float_name(dtype) in _native.Float.__members__


def _is_blendable(axis: Axis, dtype: DType) -> bool:
    return dtype.name in ("float32", "float64") and all(
        isinstance(border.mode, Map)
        and border.mode.takes != "anything"
        and border.width <= _MAX_BLEND_WIDTH
        for border in axis.borders
    )


def can_blend(axis: Axis, dtype: DType) -> bool:
    return _is_blendable(axis, dtype) and not any(isinstance(b.mode, Pole) for b in axis.borders)


def can_cross_pole(axis: Axis, dtype: DType) -> bool:
    mode = axis.borders[0].mode
    if not isinstance(mode, Pole) or axis.borders[-1].mode != mode:
        return False
    return mode.takes == "anything" or _is_blendable(axis, dtype)


def mover(port: Port, plan: Plan, source: Layout, padded: Layout, fill: bytes) -> Write:
    """Writes the whole output. Borders that do not copy all get the one fill."""
    job, (export, team) = _move_job(plan, source, padded, _settings.isa), port
    run = job.run
    if job.is_small:  # Asking for a team would take as long as the work.
        return lambda x, y: run(export(x), export(y), fill, 1, False)
    return lambda x, y: run(export(x), export(y), fill, *team())


def folder(port: Port, plan: Plan, source: Layout, padded: Layout, dtype: DType) -> Write:
    job = _fold_job(plan, source, padded, _float_name(dtype), _settings.isa)
    run, (export, team) = job.run, port
    return lambda x, y: run(export(x), export(y), *team())


def halo_mover(port: Port, plan: Plan, axis: Axis, layout: Layout, fill: bytes) -> Rewrite:
    """Writes the borders of `axis` in place, across the padding of the axes before it."""
    jobs, (export, team) = _halo_jobs(plan, axis, layout, _settings.isa), port

    def move(y: Array) -> None:
        buffer = export(y)
        for job in jobs:
            job.run(buffer, buffer, fill, *team())

    return move


def pole_mover(port: Port, plan: Plan, axis: Axis, layout: Layout, dtype: DType) -> Rewrite:
    """As `halo_mover`, for an axis whose borders are one `Pole`."""
    move, (export, team) = halo_mover(port, plan, axis, layout, bytes(layout.itemsize)), port
    if axis.borders[0].mode.takes == "anything":
        return move
    negate = _blend_job(plan, axis, layout, dtype).run

    def move_and_negate(y: Array) -> None:
        move(y)
        negate(export(y), (0, 0), *team())

    return move_and_negate


def blender(
    port: Port, plan: Plan, axis: Axis, layout: Layout, dtype: DType, fills: tuple[Any, Any]
) -> Rewrite:
    """As `halo_mover`, for borders that are weighted sums."""
    run, (export, team) = _blend_job(plan, axis, layout, dtype).run, port
    return lambda y: run(export(y), fills, *team())


def stack(port: Port, items: Sequence[Array], starts: list[int], batch: Array, fill: bytes) -> None:
    """Dense items, each from its start, in bytes, within its slot of a dense batch."""
    _native.stack([*map(port.export, items)], starts, port.export(batch), fill, *port.team())


def _float_name(dtype: DType) -> str:
    """By name, because a byte-swapped dtype has the same kind and bits."""
    is_complex = dtype.name == f"complex{2 * dtype.bits}"
    return f"float{dtype.bits}" if is_complex else dtype.name


def _cells(loops: list[Loop], itemsize: int) -> tuple[list[Loop], int]:
    """Merged loops, and the bytes of their cell: channels that lie together move as one."""
    loops, cell = segments.merged(loops), itemsize
    if len(loops) > 1:
        last = loops[-1]
        is_adjacent = last.stride == last.padded_stride == itemsize
        if last.is_plain and is_adjacent and last.size * itemsize <= _MAX_CELL_BYTES:
            cell *= loops.pop().size
    return loops or [Loop(1, 1, cell, cell, [segments.straight(0, 0, 1)])], cell


@functools.lru_cache(_JOBS)
def _move_job(plan: Plan, source: Layout, padded: Layout, isa: str) -> _native.Move:
    loops = segments.plan_loops(plan, source.strides, padded.strides)
    loops, cell = _cells([loops[axis] for axis in padded.order], source.itemsize)
    return _native.Move(loops, cell, source.itemsize, isa)


@functools.lru_cache(_JOBS)
def _fold_job(plan: Plan, source: Layout, padded: Layout, name: str, isa: str) -> _native.Fold:
    loops = segments.plan_loops(plan, source.strides, padded.strides)
    loops, cell = _cells([loops[axis] for axis in padded.order], source.itemsize)
    return _native.Fold(loops, cell, _native.Float[name], plan.has_long_sums, isa)


def _lines(axis: Axis, other: Axis) -> tuple[int, int]:
    """The start and the length, on another axis, of what an axis's borders lie across."""
    return (0, other.padded_size) if other.number < axis.number else (other.before, other.size)


@functools.lru_cache(_JOBS)
def _halo_jobs(plan: Plan, axis: Axis, layout: Layout, isa: str) -> list[_native.Move]:
    loops, first = [], axis.borders[0]
    for number in layout.order:
        other = plan.axes[number]
        start, length = _lines(axis, other)
        if number == axis.number:
            parts = [segments.halo_segment(axis, border) for border in axis.borders]
        elif isinstance(first.mode, Pole) and number == longitude_of(first):
            runs = borders.turned_runs(other.before, other.size, other.before - start, length)
            parts = [segments.Segment(start, length, runs)]
        else:
            parts = [segments.straight(start, start, length)]
        size, stride = layout.shape[number], layout.strides[number]
        loops.append(Loop(size, size, stride, stride, parts))
    loops, cell = _cells(loops, layout.itemsize)
    return [_native.Move(each, cell, layout.itemsize, isa) for each in _across_rows(loops)]


def _across_rows(loops: list[Loop]) -> list[list[Loop]]:
    """A short innermost loop is quicker inside out: each of its cells, across a tile of rows."""
    if len(loops) < 2 or sum(part.length for part in loops[-1].segments) >= _SHORT_LOOP:
        return [loops]
    *outer, rows, short = loops
    start, length, _ = rows.segments[0]
    if rows.segments != [segments.straight(start, start, length)] or length < 2 * _TILE_ROWS:
        return [[*outer, short, rows]]
    count, rest = divmod(length, _TILE_ROWS)

    def part(start: int, length: int, stride: int) -> Loop:
        size = start + length
        return Loop(size, size, stride, stride, [segments.straight(start, start, length)])

    tiles = [
        *outer,
        part(0, count, rows.stride * _TILE_ROWS),
        short,
        part(start, _TILE_ROWS, rows.stride),
    ]
    return (
        [tiles, [*outer, short, part(start + length - rest, rest, rows.stride)]]
        if rest
        else [tiles]
    )


@functools.lru_cache(_JOBS)
def _blend_job(plan: Plan, axis: Axis, layout: Layout, dtype: DType) -> _native.Blend:
    loops: list[tuple[int, int]] = []
    origin = 0
    for number in layout.order:
        if number != axis.number:
            start, length = _lines(axis, plan.axes[number])
            stride = layout.strides[number]
            origin += start * stride
            if loops and loops[-1][1] == length * stride:
                length *= loops.pop()[0]
            loops.append((length, stride))
    if len(loops) > 1 and loops[-1][0] < min(_SHORT_LOOP, loops[-2][0]):
        loops[-2:] = loops[-1], loops[-2]
    stride, cells = layout.strides[axis.number], []
    for border in axis.borders:
        for cell, (terms, share) in enumerate(_listed(border, dtype)):
            offset = origin + (axis.start_of(border) + cell) * stride
            reads = [(origin + (axis.before + source) * stride, weight) for source, weight in terms]
            if isinstance(border.mode, Pole):  # Its cells are moved first, and weighed in place.
                reads = [(offset, weight) for _, weight in reads]
            cells.append((offset, reads, share, border.is_after))
    return _native.Blend(loops or [(1, 0)], cells, _native.Float[dtype.name])


def _listed(border: Border, dtype: DType) -> list[tuple[list[tuple[int, float]], float]]:
    """Each cell's (source, weight) terms and its share of the fill."""
    assert isinstance(border.mode, Map)
    kit = HostToolkit(np.dtype(dtype.name), dtype, 1)
    terms, k = borders.terms_of(kit, replace(border, axis=0), 0, border.width)
    weights = [(np.ones_like(k) * term.weight).tolist() for term in terms]
    shares = border.mode.share(k, border.outward)
    return [
        (
            [
                (border.runs(term.cycle, cell, cell + 1)[0].source, weight[cell])
                for term, weight in zip(terms, weights, strict=True)
                if weight[cell] != 0
            ],
            share,
        )
        for cell, share in enumerate(
            np.broadcast_to(0 if shares is None else shares, k.shape).tolist()
        )
    ]
