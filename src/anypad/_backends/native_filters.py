"""A correlation on arrays in the CPU's memory, which the native engine runs with no padded copy."""

from collections.abc import Callable, Sequence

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


class _SectionRunner:
    """The engine's job for one section, with the weights that the operands give its walls."""

    def __init__(self, section: filters.Section) -> None:
        self.section = section
        # One attribute, so that a thread never sees one table with the job of another.
        self.latest: tuple[object, _native.Correlation]
        self.latest = None, _native.Correlation(section.code, _settings.isa)

    def for_operands(self, operands: Sequence[Array | complex]) -> _native.Correlation:
        known_table, correlation = self.latest
        if self.section.walls and (table := self.section.walls.table(operands)) is not known_table:
            correlation = _native.Correlation(self.section.code_for(table), _settings.isa)
            self.latest = table, correlation
        return correlation


class NativeFilter:
    """One job, prepared for the layouts of `x` and of the result."""

    def __init__(
        self, backend: MutableBackend, x: Array, job: Job, filter: Filter, out: Array | None
    ) -> None:
        source, exporter = backend.layout(x), backend.exporter(x)
        assert exporter is not None
        result = source.like(filter.result_shape(job.plan)) if out is None else backend.layout(out)
        self.backend, self.dtype = backend, x.dtype
        self.export, self.team = exporter
        self.allocate = backend.layout_allocator(result)

        def slab(box: Box, layout: Layout) -> tuple[Callable[[Array], Array], Stage]:
            steps = [] if 0 in layout.shape else schedule(*job, fuses=1, box=box)
            engine = backend.engine(x, job.operands)
            write = backend.prepare_actions(
                x, engine, steps, (source, layout), layout, job.operands
            )
            return backend.layout_allocator(layout), write

        self.sections = [
            (_SectionRunner(section), [slab(*each) for each in section.slabs])
            for section in filters.sections_of(job, filter, backend.toolkit(x).info, source, result)
        ]

    def result(
        self,
        goal: int,
        x: Array,
        out: Array | None,
        weights: object,
        operands: Sequence[Array | complex],
    ) -> Array:
        """`weights` is a buffer with the cells of each kernel in turn, in C order."""
        if out is None:
            out = self.allocate(x)
        else:
            self.backend.filters.check_apart(x, out)
            self.backend.start_writing(out, "out")
        self.run(goal, x, out, weights, operands)
        return out

    def run(
        self, goal: int, x: Array, y: Array, weights: object, operands: Sequence[Array | complex]
    ) -> None:
        export, fill_bytes = self.export, self.backend.fill_bytes
        buffers = [export(x), export(y), weights]
        for each in operands:
            buffers.append(fill_bytes(each, self.dtype) if is_number(each) else export(each))
        for runner, slabs in self.sections:
            made = []
            for allocate, write in slabs:
                slab = allocate(x)
                write(x, slab, *operands)
                made.append(export(slab))
            runner.for_operands(operands).run(self.team, goal, *buffers, *made)
