"""Arrays that can be written: allocate once, then give each step to an engine that takes it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anypad._backends.base import Backend, Prepared, PreparedOpen, closed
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


def transposing_allocator(empty: Callable[[list[int], Any], Array], order: Shape) -> Allocate:
    """An allocator for a library whose `empty` takes no strides: it allocates, then transposes."""
    back = [order.index(axis) for axis in range(len(order))]
    return lambda like, shape, _: empty([shape[a] for a in order], like.dtype).transpose(back)


class MutableBackend(Backend):
    """The base of backends whose arrays can be written in place."""

    def layout(self, x: Array) -> Layout:
        raise NotImplementedError

    def is_c_order(self, x: Array) -> bool:
        raise NotImplementedError

    def allocator(self, order: Shape) -> Allocate:
        """An allocator of arrays whose axes lie in memory in this order."""
        raise NotImplementedError

    def exporter(self, x: Array) -> native.BufferExport | None:
        """How to pass such an array to the native engine, or None if that cannot take it."""
        raise NotImplementedError

    def fill_bytes(self, number: complex, dtype: Any) -> bytes:
        raise NotImplementedError

    def start_writing(self, y: Array, what: str) -> None:
        """Raises if `y` is read-only. It runs on every call, since a signature does not tell."""
        raise NotImplementedError

    def overlaps(self, x: Array, out: Array) -> bool:
        raise NotImplementedError

    def check_distinct_cells(self, y: Array, what: str) -> None:
        if overlaps_itself(self.layout(y)):
            raise ValueError(
                f"{what} has cells that share memory, as a broadcast view does. Copy it first"
            )

    def engine(self, x: Array, fills: Sequence[Any] = ()) -> Engine | None:
        """The compiled engine for such an array and such fills, if there is one."""
        return self.native_engine(x)

    def native_engine(self, x: Array) -> Engine | None:
        exporter = self.exporter(x)
        if exporter is None:
            return None
        fill_bytes = functools.partial(self.fill_bytes, dtype=x.dtype)
        return native.Native(exporter, self.toolkit(x).info, x.itemsize, fill_bytes)

    def layout_allocator(self, layout: Layout) -> Callable[[Array], Array]:
        """A function that allocates this dense layout, with its argument's dtype and device."""
        allocate, shape, order = self.allocator(layout.order), layout.shape, layout.order
        strides = Layout.dense(shape, order, 1).strides
        return lambda like: allocate(like, shape, strides)

    def prepare_actions(
        self,
        like: Array,
        engine: Engine | None,
        actions: Sequence[Action],
        layouts: tuple[Layout | None, Layout],
        result: Layout,
        fills: Sequence[Any] = (),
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
        if engine and len(groups) == 1 and groups[0][0]:
            return engine.prepare(actions, memory, fills, is_whole=True)
        kit, allocators = (
            self.toolkit(like),
            [self.layout_allocator(layout) for layout in memory.scratch],
        )
        stages = [
            engine.prepare(group, memory, fills, is_whole=False)
            if engine and taken
            else in_place.prepare(kit, group)
            for taken, group in groups
        ]

        def run(x: Array, y: Array, *operands: Any) -> None:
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
        (plan, fills, operands), kit = job, self.toolkit(like)
        is_stored = x is None and action == "pad"
        if not is_stored and (spheres := spheres_of(plan)):
            view = functools.partial(spheres.view, kit)
            views = [*map(view, operands)]
            job = Job(spheres.plan, spheres.fills(fills, operands, views), views)
            split = self.stage(action, view(like), job, x and spheres.layout(x), spheres.layout(y))
            return split and (
                lambda x, *others: split(x if x is None else view(x), *map(view, others))
            )
        engine = self.engine(like, operands)
        summer = None if is_stored else engine
        actions = actions_of(action, plan, fills, operands, kit, summer, y.strides)
        result = x if x and action == "pad_adjoint" else y
        return (
            None
            if actions is None
            else self.prepare_actions(like, engine, actions, (x, y), result, operands)
        )

    def prepare_write(self, like: Array, job: Job, source: Layout | None, padded: Layout) -> Stage:
        """A stage that writes every cell of an output with the layout `padded`."""
        stage = None if 0 in padded.shape else self.stage("pad", like, job, source, padded)
        return stage or (lambda *_: None)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Prepared:
        return self.prepare("pad", x, plan, fills, out)

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Prepared:
        return self.prepare("fill_halo", y, plan, fills, None)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        return self.prepare("pad_adjoint", y, plan, factors, None)

    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None
    ) -> Prepared:
        job = Job.of(plan, fills)
        return closed(self.prepare_open(action, x, job, out), job.operands)

    def prepare_open(self, action: str, x: Array, job: Job, out: Array | None) -> PreparedOpen:
        if action != "pad":
            return (self._open_halo if action == "fill_halo" else self._open_adjoint)(x, job)
        if out is not None:
            return self._open_into(x, job, out)
        source = self.layout(x)
        padded = source.like(job.plan.padded_shape)
        make, write = self.layout_allocator(padded), self.prepare_write(x, job, source, padded)

        def pad(x: Array, _: None, *operands: Any) -> Array:
            y = make(x)
            write(x, y, *operands)
            return y

        return pad

    def check_out(self, x: Array, plan: Plan, out: Array) -> None:
        if not self.is_own(out, x):
            raise TypeError(f"out is a {type_name(out)}, but x is a {type_name(x)}")
        if tuple(out.shape) != plan.padded_shape:
            raise ValueError(f"out has shape {tuple(out.shape)}, but needs {plan.padded_shape}")
        if out.dtype != x.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but needs that of x, {x.dtype}")
        if out.device != x.device:
            raise ValueError(f"out is on {out.device}, but needs to be with x, on {x.device}")

    def start_writing_out(self, x: Array, out: Array) -> None:
        if self.overlaps(x, out):
            raise ValueError(
                "out overlaps x. To refresh the border around data that is already in place, "
                "use fill_halo"
            )
        self.start_writing(out, "out")

    def _open_into(self, x: Array, job: Job, out: Array) -> PreparedOpen:
        self.check_out(x, job.plan, out)
        self.check_distinct_cells(out, "out")
        write = self.prepare_write(x, job, self.layout(x), self.layout(out))

        def pad_into(x: Array, out: Array, *operands: Any) -> Array:
            self.start_writing_out(x, out)
            write(x, out, *operands)
            return out

        return pad_into

    def _open_halo(self, y: Array, job: Job) -> PreparedOpen:
        self.check_distinct_cells(y, "the array")
        write = self.stage("fill_halo", y, job, None, self.layout(y))
        assert write is not None

        def fill_halo(y: Array, _: None, *operands: Any) -> Array:
            self.start_writing(y, "the array")
            write(None, y, *operands)
            return y

        return fill_halo

    def _open_adjoint(self, y: Array, job: Job) -> PreparedOpen:
        kit, padded = self.toolkit(y), self.layout(y)
        source = padded.like(job.plan.shape)
        write = self.stage("pad_adjoint", y, job, source, padded)
        if write is None:  # Half precision is summed in float32, and rounded once.

            def widened(operands: Sequence[Any]) -> list[Any]:
                return [each if is_number(each) else kit.for_sums(each) for each in operands]

            wide = self._open_adjoint(kit.for_sums(y), job.with_values(widened(job.operands)))
            return lambda y, _, *factors: kit.cast(
                wide(kit.for_sums(y), None, *widened(factors)), y.dtype
            )
        make = self.layout_allocator(source)

        def sum_back(y: Array, _: None, *factors: Any) -> Array:
            x = make(y)
            write(x, y, *factors)
            return x

        return sum_back

    def new_batch(self, items: Sequence[Array], shape: Shape) -> Array:
        first, shape = items[0], (len(items), *shape)
        return self.layout_allocator(Layout.dense(shape, range(len(shape)), first.itemsize))(first)

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        batch = self.new_batch(items, plans[0].padded_shape)
        slot = self.layout(batch[0, ...])
        for index, (x, plan, fill) in enumerate(zip(items, plans, fills, strict=True)):
            job = Job.of(plan, fill)
            self.prepare_write(x, job, self.layout(x), slot)(x, batch[index, ...], *job.operands)
        return batch

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        items, slots = slots.cropped(items)
        first, shape = items[0], slots.shape
        batch, exporter = self.new_batch(items, shape), self.exporter(first)
        shortest = tuple(map(min, slots.lengths))
        is_ragged_once = len(shape) > 0 and shortest[1:] == shape[1:]
        if exporter and is_ragged_once and all(shortest) and all(map(self.is_c_order, items)):
            stride = self.layout(batch).strides[1]
            starts = [start * stride for start in slots.starts[0]]
            native.stack(exporter, items, starts, batch, self.fill_bytes(fill, first.dtype))
            return batch
        cell = self.toolkit(first).as_array(fill)
        for index, x in enumerate(items):
            box = slots.box(index)
            for axis, span in enumerate(box):
                if span.start > 0:
                    batch[(index, *box[:axis], slice(span.start))] = cell
                if span.stop < shape[axis]:
                    batch[(index, *box[:axis], slice(span.stop, None))] = cell
            batch[(index, *box, ...)] = x
        return batch
