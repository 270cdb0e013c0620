"""Arrays that can be written: allocate once, then give each step to an engine that takes it."""

from __future__ import annotations  # So that defining an inner function evaluates none.

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anypad._backends.base import Backend, Batches, OpenPads, PreparedOpen
from anypad._backends.slots import Slots
from anypad._checks import type_name
from anypad._engines.base import Engine, Stage, actions_of, memory_of
from anypad._engines.native import engine as native
from anypad._engines.portable import in_place
from anypad._layout import Layout, overlaps_itself
from anypad._spec.fills import Fills, Job
from anypad._spec.plan import Plan
from anypad._steps.kinds import Action
from anypad._steps.spheres import spheres_of
from anypad._toolkit import is_number
from anypad._types import Array, Shape

# Takes an array of the wanted dtype and device, a shape, and its dense strides in cells.
Allocate: TypeAlias = Callable[[Array, Shape, Shape], Array]


def transposing_allocator(empty: Callable[..., Array], order: Shape) -> Allocate:
    """An allocator for a library whose `empty` takes no strides: it allocates, then transposes."""
    back = [order.index(axis) for axis in range(len(order))]
    return lambda like, shape, _: empty([shape[a] for a in order], like.dtype).transpose(back)


class MutableBackend(Backend):
    """The memory of arrays that can be written in place, and the engines that write it."""

    def __init__(self) -> None:
        super().__init__()
        self.pads = MutablePads(self)
        self.batches = MutableBatches(self)

    # A library defines these. It needs `is_c_order` and `fill_bytes` only if it has an exporter.

    def layout(self, x: Array) -> Layout:
        raise NotImplementedError

    def allocator(self, order: Shape) -> Allocate:
        """An allocator of arrays whose axes lie in memory in this order."""
        raise NotImplementedError

    def overlaps(self, x: Array, out: Array) -> bool:
        raise NotImplementedError

    def start_writing(self, y: Array, what: str) -> None:
        """Raises if `y` is read-only. It runs on every call, since a signature does not tell."""
        raise NotImplementedError

    def exporter(self, x: Array) -> native.BufferExport | None:
        """How to pass such an array to the native engine, or None if that cannot take it."""
        raise NotImplementedError

    def is_c_order(self, x: Array) -> bool:
        raise NotImplementedError

    def fill_bytes(self, number: complex, dtype: Any) -> bytes:
        raise NotImplementedError

    # The rest follows from those.

    def check_out(self, x: Array, plan: Plan, out: Array) -> None:
        if not self.is_own(out, x):
            raise TypeError(f"out is a {type_name(out)}, but x is a {type_name(x)}")
        if tuple(out.shape) != plan.padded_shape:
            raise ValueError(f"out has shape {tuple(out.shape)}, but needs {plan.padded_shape}")
        if out.dtype != x.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but needs that of x, {x.dtype}")
        if out.device != x.device:
            raise ValueError(f"out is on {out.device}, but needs to be with x, on {x.device}")

    def check_distinct_cells(self, y: Array, what: str) -> None:
        if overlaps_itself(self.layout(y)):
            raise ValueError(
                f"{what} has cells that share memory, as a broadcast view does. Copy it first"
            )

    def layout_allocator(self, layout: Layout) -> Callable[[Array], Array]:
        """A function that allocates this dense layout, with its argument's dtype and device."""
        allocate, shape, order = self.allocator(layout.order), layout.shape, layout.order
        strides = Layout.dense(shape, order, 1).strides
        return lambda like: allocate(like, shape, strides)

    def engine(self, x: Array, fills: Sequence[object] = ()) -> Engine | None:
        """The compiled engine for such an array and such fills, if there is one."""
        return self.native_engine(x)

    def native_engine(self, x: Array) -> Engine | None:
        exporter = self.exporter(x)
        if exporter is None:
            return None
        fill_bytes = functools.partial(self.fill_bytes, dtype=x.dtype)
        return native.Native(exporter, self.toolkit(x).info, x.itemsize, fill_bytes)

    def prepare_actions(
        self,
        like: Array,
        engine: Engine | None,
        actions: Sequence[Action],
        layouts: tuple[Layout | None, Layout],
        result: Layout,
        fills: Sequence[Array | complex] = (),
    ) -> Stage:
        """Divides actions between the engines, and returns a function of x, y and the fills.

        If x has no layout, only the portable engine may read it.
        """
        given = [layout.strides if layout else () for layout in layouts]
        given += [() if is_number(fill) else self.layout(fill).strides for fill in fills]
        memory = memory_of(actions, given, result)

        def is_taken(action: Action) -> bool:
            is_within_reach = layouts[0] is not None or not native.touches_x(action)
            return engine is not None and is_within_reach and engine.takes(action)

        groups = [(taken, [*group]) for taken, group in itertools.groupby(actions, is_taken)]
        if engine and len(groups) == 1 and is_taken(actions[0]):
            return engine.prepare(actions, memory, fills, is_whole=True)
        kit = self.toolkit(like)
        allocators = [self.layout_allocator(layout) for layout in memory.scratch]
        stages = [
            engine.prepare(group, memory, fills, is_whole=False)
            if engine and taken
            else in_place.prepare(kit, group)
            for taken, group in groups
        ]

        def run(x: Array, y: Array, *operands: Array | complex) -> None:
            scratch = [make(y) for make in allocators]
            for stage in stages:
                stage(x, y, *operands, *scratch)

        return run

    def stage(
        self, action: str, like: Array, job: Job, x: Layout | None, y: Layout
    ) -> Stage | None:
        """Prepares a whole job as a function of x, y and the operands.

        Returns None for an adjoint whose gradient must be widened before it is summed.
        """
        plan, fills, operands = job
        kit = self.toolkit(like)
        is_stored = x is None and action == "pad"
        if not is_stored and (spheres := spheres_of(plan)):  # View the face axis as two.
            view = functools.partial(spheres.view, kit)
            views = [*map(view, operands)]
            job = Job(spheres.plan, spheres.fills(fills, operands, views), views)
            source = None if x is None else spheres.layout(x)
            write = self.stage(action, view(like), job, source, spheres.layout(y))
            if write is None:
                return None
            return lambda x, *others: write(None if x is None else view(x), *map(view, others))
        engine = self.engine(like, operands)
        summer = None if is_stored else engine
        actions = actions_of(action, plan, fills, operands, kit, summer, y.strides)
        if actions is None:
            return None
        result = x if x and action == "pad_adjoint" else y
        return self.prepare_actions(like, engine, actions, (x, y), result, operands)

    def prepare_write(self, like: Array, job: Job, source: Layout | None, padded: Layout) -> Stage:
        """A stage that writes every cell of an output with the layout `padded`."""
        stage = None if 0 in padded.shape else self.stage("pad", like, job, source, padded)
        return stage or (lambda *_: None)


class MutablePads(OpenPads):
    backend: MutableBackend

    def prepare_open(
        self, action: str, x: Array, job: Job, out: Array | None = None
    ) -> PreparedOpen:
        if action == "fill_halo":
            return self._open_halo(x, job)
        if action == "pad_adjoint":
            return self._open_adjoint(x, job)
        return self._open_pad(x, job) if out is None else self._open_into(x, job, out)

    def _open_pad(self, x: Array, job: Job) -> PreparedOpen:
        source = self.backend.layout(x)
        padded = source.like(job.plan.padded_shape)
        make = self.backend.layout_allocator(padded)
        write = self.backend.prepare_write(x, job, source, padded)

        def pad(x: Array, _: None, *operands: Array | complex) -> Array:
            y = make(x)
            write(x, y, *operands)
            return y

        return pad

    def _open_into(self, x: Array, job: Job, out: Array) -> PreparedOpen:
        backend = self.backend
        backend.check_out(x, job.plan, out)
        backend.check_distinct_cells(out, "out")
        write = backend.prepare_write(x, job, backend.layout(x), backend.layout(out))

        def pad_into(x: Array, out: Array, *operands: Array | complex) -> Array:
            if backend.overlaps(x, out):
                raise ValueError(
                    "out overlaps x. To refresh the border around data that is already in place, "
                    "use fill_halo"
                )
            backend.start_writing(out, "out")
            write(x, out, *operands)
            return out

        return pad_into

    def _open_halo(self, y: Array, job: Job) -> PreparedOpen:
        backend = self.backend
        backend.check_distinct_cells(y, "the array")
        write = backend.stage("fill_halo", y, job, None, backend.layout(y))
        assert write is not None

        def fill_halo(y: Array, _: None, *operands: Array | complex) -> Array:
            backend.start_writing(y, "the array")
            write(None, y, *operands)
            return y

        return fill_halo

    def _open_adjoint(self, y: Array, job: Job) -> PreparedOpen:
        padded = self.backend.layout(y)
        source = padded.like(job.plan.shape)
        write = self.backend.stage("pad_adjoint", y, job, source, padded)
        if write is None:
            return self._open_widened_adjoint(y, job)
        make = self.backend.layout_allocator(source)

        def sum_back(y: Array, _: None, *factors: Array | complex) -> Array:
            x = make(y)
            write(x, y, *factors)
            return x

        return sum_back

    def _open_widened_adjoint(self, y: Array, job: Job) -> PreparedOpen:
        """Half precision is summed in float32, and rounded once."""
        kit = self.backend.toolkit(y)

        def widened(operands: Sequence[Array | complex]) -> list[Array | complex]:
            return [each if is_number(each) else kit.for_sums(each) for each in operands]

        wide = self._open_adjoint(kit.for_sums(y), job.with_values(widened(job.operands)))

        def sum_back(y: Array, _: None, *factors: Array | complex) -> Array:
            return kit.cast(wide(kit.for_sums(y), None, *widened(factors)), y.dtype)

        return sum_back


class MutableBatches(Batches):
    backend: MutableBackend

    def empty(self, items: Sequence[Array], shape: Shape) -> Array:
        first, whole = items[0], (len(items), *shape)
        layout = Layout.dense(whole, range(len(whole)), first.itemsize)
        return self.backend.layout_allocator(layout)(first)

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        backend, batch = self.backend, self.empty(items, plans[0].padded_shape)
        slot = backend.layout(batch[0, ...])
        for index, (x, plan, own) in enumerate(zip(items, plans, fills, strict=True)):
            job = Job.of(plan, own)
            write = backend.prepare_write(x, job, backend.layout(x), slot)
            write(x, batch[index, ...], *job.operands)
        return batch

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        items, slots = slots.cropped(items)
        backend, first, shape = self.backend, items[0], slots.shape
        batch, exporter = self.empty(items, shape), backend.exporter(first)
        shortest = tuple(map(min, slots.lengths))
        is_ragged_once = len(shape) > 0 and shortest[1:] == shape[1:]
        if exporter and is_ragged_once and all(shortest) and all(map(backend.is_c_order, items)):
            stride = backend.layout(batch).strides[1]
            starts = [start * stride for start in slots.starts[0]]
            native.stack(exporter, items, starts, batch, backend.fill_bytes(fill, first.dtype))
            return batch
        cell = backend.toolkit(first).as_array(fill)
        for index, x in enumerate(items):
            box = slots.box(index)
            for axis, span in enumerate(box):
                if span.start > 0:
                    batch[(index, *box[:axis], slice(span.start))] = cell
                if span.stop < shape[axis]:
                    batch[(index, *box[:axis], slice(span.stop, None))] = cell
            batch[(index, *box, ...)] = x
        return batch
