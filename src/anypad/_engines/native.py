"""Turns plans into jobs of the compiled engine, for plain arrays in host memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anypad import _native, _settings
from anypad._engines import borders, segments
from anypad._engines.segments import Loop
from anypad._layout import Layout
from anypad._modes.base import Map
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan
from anypad._toolkit import DType, Toolkit
from anypad._types import Array

_JOBS = 512
_MAX_CELL_BYTES = 4096  # A longer stretch stays a loop, so that threads can share it.
_MAX_BLEND_WIDTH = 64  # A blend lists its cells. Wider borders are whole-array work anyway.
_SHORT_LOOP = 16

Write: TypeAlias = Callable[[Array, Array], None]  # Takes the source, then the padded array.
Rewrite: TypeAlias = Callable[[Array], None]


class Port(NamedTuple):
    """How a library's arrays reach the compiled engine, and which threads work on them."""

    export: Callable[[Array], object]
    threads: Callable[[], int]
    borrow_openmp: bool


def can_fold(dtype: DType) -> bool:
    return dtype.is_inexact and _float_name(dtype) in _native.Float.__members__


def can_blend(axis: Axis, dtype: DType) -> bool:
    return dtype.name in ("float32", "float64") and all(
        isinstance(border.mode, Map)
        and not isinstance(border.mode, Pole)
        and border.mode.takes != "anything"
        and border.width <= _MAX_BLEND_WIDTH
        for border in axis.borders
    )


def mover(port: Port, plan: Plan, source: Layout, padded: Layout, fill: bytes) -> Write:
    """Writes the whole output. Borders that do not copy all get the one fill."""
    run, (export, threads, openmp) = _move_job(plan, source, padded, _settings.isa).run, port
    return lambda x, y: run(export(x), export(y), fill, threads(), openmp)


def folder(port: Port, plan: Plan, source: Layout, padded: Layout, dtype: DType) -> Write:
    job = _fold_job(plan, source, padded, _float_name(dtype), _settings.isa)
    run, (export, threads, openmp) = job.run, port
    return lambda x, y: run(export(x), export(y), threads(), openmp)


def halo_mover(port: Port, plan: Plan, axis: Axis, layout: Layout, fill: bytes) -> Rewrite:
    """Writes the borders of `axis` in place, across the padding of the axes before it."""
    run, (export, threads, openmp) = _halo_job(plan, axis, layout, _settings.isa).run, port
    return lambda y: run(export(y), export(y), fill, threads(), openmp)


def blender(
    port: Port, plan: Plan, axis: Axis, layout: Layout, dtype: DType, fills: tuple[Any, Any]
) -> Rewrite:
    """As `halo_mover`, for borders that are weighted sums."""
    run, (export, threads, openmp) = _blend_job(plan, axis, layout, dtype).run, port
    return lambda y: run(export(y), fills, threads(), openmp)


def _float_name(dtype: DType) -> str:
    return f"float{dtype.bits}" if dtype.kind == "complex" else dtype.name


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
    return _native.Fold(loops, cell, _native.Float[name], isa)


def _lines(plan: Plan, axis: Axis, other: Axis) -> tuple[int, int]:
    """The start and the length, on another axis, of what an axis's borders lie across."""
    return (0, other.padded_size) if other.number < axis.number else (other.before, other.size)


@functools.lru_cache(_JOBS)
def _halo_job(plan: Plan, axis: Axis, layout: Layout, isa: str) -> _native.Move:
    loops = []
    for number in layout.order:
        if number == axis.number:
            parts = [s for b in axis.borders for s in segments.border_segment(axis, b, axis.before)]
        else:
            start, length = _lines(plan, axis, plan.axes[number])
            parts = [segments.straight(start, start, length)]
        size, stride = layout.shape[number], layout.strides[number]
        loops.append(Loop(size, size, stride, stride, parts))
    loops, cell = _cells(loops, layout.itemsize)
    # A thin border on the innermost axis is quicker across the rows than along each one.
    if len(loops) > 1 and sum(part.length for part in loops[-1].segments) < _SHORT_LOOP:
        loops[-2:] = loops[-1], loops[-2]
    return _native.Move(loops, cell, layout.itemsize, isa)


@functools.lru_cache(_JOBS)
def _blend_job(plan: Plan, axis: Axis, layout: Layout, dtype: DType) -> _native.Blend:
    loops: list[tuple[int, int]] = []
    origin = 0
    for number in layout.order:
        if number != axis.number:
            start, length = _lines(plan, axis, plan.axes[number])
            stride = layout.strides[number]
            origin += start * stride
            if loops and loops[-1][1] == length * stride:
                length *= loops.pop()[0]
            loops.append((length, stride))
    if len(loops) > 1 and loops[-1][0] < min(_SHORT_LOOP, loops[-2][0]):
        loops[-2:] = loops[-1], loops[-2]
    stride = layout.strides[axis.number]
    cells = [
        (
            origin + (axis.start_of(border) + cell) * stride,
            [(origin + (axis.before + source) * stride, weight) for source, weight in terms],
            share,
            border.is_after,
        )
        for border in axis.borders
        for cell, (terms, share) in enumerate(_listed(border, dtype))
    ]
    return _native.Blend(loops or [(1, 0)], cells, _native.Float[dtype.name])


def _listed(border: Border, dtype: DType) -> list[tuple[list[tuple[int, float]], float]]:
    """Each cell's (source, weight) terms and its share of the fill."""
    assert isinstance(border.mode, Map)
    kit = Toolkit(np, np.dtype(dtype.name), dtype, None, 1)
    terms, k = borders.terms_of(kit, border._replace(axis=0), 0, border.width)
    weights = [np.broadcast_to(term.weight, k.shape).tolist() for term in terms]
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
