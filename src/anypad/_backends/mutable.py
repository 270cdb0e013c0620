"""What NumPy and PyTorch share: allocate once, move the interior, then write the borders."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from anypad._backends.base import Backend, Call, Slots
from anypad._engines import in_place, native, segments
from anypad._engines.native import Port, Rewrite, Write
from anypad._fills import Fills, zero_fills
from anypad._layout import Layout, dense_strides, overlaps_itself
from anypad._modes.copying import Constant
from anypad._plan import Axis, Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Shape, type_name

Allocate = Callable[[Array], Array]  # Takes an array of the wanted dtype and device.


class MutableBackend(Backend):
    def layout(self, x: Array) -> Layout:
        raise NotImplementedError

    def is_c_order(self, x: Array) -> bool:
        raise NotImplementedError

    def allocator(self, x: Array, layout: Layout) -> Allocate:
        raise NotImplementedError

    def port(self, x: Array) -> Port | None:
        """None if the native engine cannot take the array."""
        raise NotImplementedError

    def fill_bytes(self, number: complex, x: Array) -> bytes:
        raise NotImplementedError

    def check_writable(self, y: Array, what: str) -> None:
        """Runs on every call, because it is no part of a signature."""
        raise NotImplementedError

    def check_distinct_cells(self, y: Array, what: str) -> None:
        if overlaps_itself(self.layout(y)):
            raise ValueError(
                f"{what} has cells that share memory, as a broadcast view does. Copy it first"
            )

    def overlap_test(self, x: Array, out: Array) -> Callable[[Array, Array], bool]:
        raise NotImplementedError

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            return self._prepare_into(x, plan, fills, out)
        padded = self.layout(x).like(plan.padded_shape)
        allocate, write = self.allocator(x, padded), self.writer(x, plan, fills, padded)

        def pad(x: Array, _: None) -> Array:
            y = allocate(x)
            write(x, y)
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

    def _prepare_into(self, x: Array, plan: Plan, fills: Fills, out: Array) -> Call:
        self.check_out(x, plan, out)
        self.check_distinct_cells(out, "out")
        overlaps = self.overlap_test(x, out)
        write = self.writer(x, plan, fills, self.layout(out))

        def pad_into(x: Array, out: Array) -> Array:
            self.check_writable(out, "out")
            if overlaps(x, out):
                raise ValueError(
                    "out overlaps x. To refresh the border around data that is already in place, "
                    "use fill_halo"
                )
            write(x, out)
            return out

        return pad_into

    def writer(self, x: Array, plan: Plan, fills: Fills, padded: Layout) -> Write:
        """Writes every cell of an output with the given layout."""
        if 0 in padded.shape:
            return lambda x, y: None
        kit, port = self.toolkit(x), self.port(x)
        fill, moved = self._shared_fill(x, plan.axes, fills) if port else (b"", 0)
        if port and 0 not in plan.shape and moved == len(plan.axes):
            return native.mover(port, plan, self.layout(x), padded, fill)
        if not plan.borders:
            return lambda x, y: in_place.assign(y, ..., x[plan.kept])
        if plan.crops:
            whole = MutableBackend.prepare_pad(self, x, plan.uncropped(), fills, None)
            return lambda x, y: in_place.assign(y, ..., whole(x, None)[plan.kept])

        if port and 0 not in plan.shape:
            place = native.mover(port, plan, self.layout(x), padded, fill)
        else:
            place, moved = lambda x, y: in_place.assign(y, plan.interior, x), 0
        steps = self._border_steps(x, kit, plan, plan.axes[moved:], fills, padded)

        def write(x: Array, y: Array) -> None:
            place(x, y)
            for step in steps:
                step(y)

        return write

    def _shared_fill(self, x: Array, axes: Sequence[Axis], fills: Fills) -> tuple[bytes, int]:
        """A native move takes one fill: that, and how many of the first axes it can finish."""
        shared = b""
        for count, axis in enumerate(axes):
            for border in axis.borders:
                fits = segments.is_movable(border)
                if isinstance(border.mode, Constant):
                    fill = fills[border.key]
                    bits = self.fill_bytes(fill, x) if is_number(fill) else None
                    shared = shared or bits or b""
                    fits = bits == shared
                if not fits:
                    return shared or bytes(x.itemsize), count
        return shared or bytes(x.itemsize), len(axes)

    def _border_steps(
        self, x: Array, kit: Toolkit, plan: Plan, axes: Sequence[Axis], fills: Fills, layout: Layout
    ) -> list[Rewrite]:
        port = self.port(x) if 0 not in plan.shape else None

        def step(axis: Axis) -> Rewrite | None:
            fill, moved = self._shared_fill(x, [axis], fills) if port else (b"", 0)
            if port and moved:
                return native.halo_mover(port, plan, axis, layout, fill)
            if port and native.can_cross_pole(axis, kit.info):
                return native.pole_mover(port, plan, axis, layout, kit.info)
            walls = (fills.get((axis.number, False), 0), fills.get((axis.number, True), 0))
            if port and native.can_blend(axis, kit.info) and all(map(is_number, walls)):
                return native.blender(port, plan, axis, layout, kit.info, walls)
            return None

        def portable(axis: Axis) -> Rewrite:
            return functools.partial(in_place.fill_axis, kit, plan, axis, fills)

        steps: list[Rewrite] = []
        for axis in [axis for axis in axes if axis.borders]:
            # One job for both sides passes over the array once; unlike sides need one each.
            if both := step(axis):
                steps.append(both)
                continue
            sides = [replace(axis, borders=(border,)) for border in axis.borders]
            found = [step(side) for side in sides]
            steps += (
                [job or portable(side) for job, side in zip(found, sides, strict=True)]
                if any(found)
                else [portable(axis)]
            )
        return steps

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        self.check_distinct_cells(y, "the array")
        steps = self._border_steps(y, self.toolkit(y), plan, plan.axes, fills, self.layout(y))

        def fill_halo(y: Array, _: None) -> Array:
            self.check_writable(y, "the array")
            for step in steps:
                step(y)
            return y

        return fill_halo

    def folder(self, y: Array, plan: Plan, source: Layout) -> Write:
        """Writes the adjoint of `y` into an array with the given layout."""
        kit, port = self.toolkit(y), self.port(y)
        if all(isinstance(border.mode, Constant) for border in plan.borders):
            crop = plan.reversed()  # Nothing is summed.
            write = self.writer(y, crop, zero_fills(crop), source)
            return lambda x, y: write(y, x)
        is_empty = 0 in plan.shape or 0 in plan.padded_shape
        if not port or is_empty or not segments.is_foldable(plan) or not native.can_fold(kit.info):
            return lambda x, y: in_place.adjoint(kit, x, y, plan)
        layout = self.layout(y)
        steps = list(zip(plan.axes, layout.strides, strict=True))
        if not any(axis.borders and axis.padded_size > 1 and not step for axis, step in steps):
            return native.folder(port, plan, source, layout, kit.info)

        # The gradient of a sum is one broadcast cell. Vectors need one real block of it.
        block = tuple(slice(None if axis.borders or step else 1) for axis, step in steps)
        dense = layout.like(tuple(y[block].shape))
        allocate = self.allocator(y, dense)
        repeated = [
            step * (size > 1) for size, step in zip(dense.shape, dense.strides, strict=True)
        ]
        fold = native.folder(port, plan, source, layout._replace(strides=tuple(repeated)), kit.info)

        def fold_broadcast(x: Array, y: Array) -> None:
            cells = allocate(y)
            cells[...] = y[block]
            fold(x, cells)

        return fold_broadcast

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        source = self.layout(y).like(plan.shape)
        allocate, fold = self.allocator(y, source), self.folder(y, plan, source)

        def adjoint(y: Array, _: None) -> Array:
            x = allocate(y)
            fold(x, y)
            return x

        return adjoint

    def _new_batch(self, items: Sequence[Array], shape: Shape) -> Array:
        first, shape = items[0], (len(items), *shape)
        strides = dense_strides(shape, range(len(shape)), first.itemsize)
        return self.allocator(first, Layout(shape, strides, first.itemsize))(first)

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        batch = self._new_batch(items, plans[0].padded_shape)
        slot = self.layout(batch[0, ...])
        for index, (x, plan, fill) in enumerate(zip(items, plans, fills, strict=True)):
            self.writer(x, plan, fill, slot)(x, batch[index, ...])
        return batch

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        first, shape = items[0], slots.shape
        batch, port = self._new_batch(items, shape), self.port(first)
        shortest = tuple(map(min, slots.lengths))
        is_ragged_once = len(shape) > 0 and shortest[1:] == shape[1:]
        if port and is_ragged_once and all(shortest) and all(map(self.is_c_order, items)):
            stride = self.layout(batch).strides[1]
            starts = [start * stride for start in slots.starts[0]]
            native.stack(port, items, starts, batch, self.fill_bytes(fill, first))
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
