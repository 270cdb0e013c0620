"""A correlation on arrays in the CPU's memory, which the native engine runs with no padded copy."""

from collections.abc import Callable, Sequence
from typing import Any

from anypad import _native, _settings
from anypad._backends.mutable import MutableBackend
from anypad._engines.base import Stage
from anypad._engines.native import filters
from anypad._layout import Layout
from anypad._spec.fills import Job
from anypad._spec.filters import Filter
from anypad._steps.schedule import schedule
from anypad._toolkit import is_number
from anypad._types import Array, Box


def takes(backend: MutableBackend, x: Array, job: Job, filter: Filter) -> bool:
    """True if the engine takes such an array."""
    is_empty = 0 in (*job.plan.shape, *filter.result_shape(job.plan))
    return (
        not (is_empty or filter.needs_passes)
        and backend.exporter(x) is not None
        and filters.takes(backend.toolkit(x).info)
    )


def _runner(section: filters.Section) -> Callable[[Sequence[Any]], Callable[..., None]]:
    """Gives the engine's function for a section, with the weights of the operands' walls."""
    latest = None, _native.Correlation(section.code, _settings.isa).run

    def with_walls(operands: Sequence[Any]) -> Callable[..., None]:
        nonlocal latest
        table, known = section.walls.table(operands) if section.walls else None, latest
        if table is not None and table is not known[0]:
            known = latest = table, _native.Correlation(section.code_for(table), _settings.isa).run  # type: ignore[assignment]
        return known[1]

    return with_walls


class NativeFilter:
    """One job, prepared for the layouts of `x` and of the result."""

    def __init__(
        self, backend: MutableBackend, x: Array, job: Job, filter: Filter, out: Array | None
    ) -> None:
        source, exporter = backend.layout(x), backend.exporter(x)
        assert exporter is not None
        result = source.like(filter.result_shape(job.plan)) if out is None else backend.layout(out)
        self.backend, self.dtype, (self.export, self.team) = backend, x.dtype, exporter
        self.allocate = backend.layout_allocator(result)

        def slab(box: Box, layout: Layout) -> tuple[Callable[[Array], Array], Stage]:
            steps = [] if 0 in layout.shape else schedule(*job, fuses=1, box=box)
            engine = backend.engine(x, job.operands)
            write = backend.prepare_actions(
                x, engine, steps, (source, layout), layout, job.operands
            )
            return backend.layout_allocator(layout), write

        self.sections = [
            (_runner(section), [slab(*each) for each in section.slabs])
            for section in filters.sections_of(job, filter, backend.toolkit(x).info, source, result)
        ]

    def result(
        self, goal: int, x: Array, out: Array | None, weights: object, operands: Sequence[Any]
    ) -> Array:
        """`weights` is a buffer with the cells of each kernel in turn, in C order."""
        if out is None:
            out = self.allocate(x)
        else:
            self.backend.check_apart(x, out)
            self.backend.start_writing(out, "out")
        self.run(goal, x, out, weights, operands)
        return out

    def run(self, goal: int, x: Array, y: Array, weights: object, operands: Sequence[Any]) -> None:
        export, fill_bytes = self.export, self.backend.fill_bytes
        buffers = [export(x), export(y), weights]
        for each in operands:
            buffers.append(fill_bytes(each, self.dtype) if is_number(each) else export(each))
        for runner, slabs in self.sections:
            made = []
            for allocate, write in slabs:
                write(x, slab := allocate(x), *operands)
                made.append(export(slab))
            runner(operands)(self.team, goal, *buffers, *made)
