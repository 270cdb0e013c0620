"""Carries out steps without writing in place: a buffer grows by concatenation."""

from collections.abc import Sequence

from anypad._engines.portable import cells
from anypad._engines.portable.held import Held, Spans, offsets, static_spans
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.adjoint import prepares_operand, split_scalings, transposed
from anypad._steps.kinds import FIRST_FILL, ZERO, Buffer, Step, Transposed, X, Y, grouped
from anypad._steps.schedule import input_of, schedule
from anypad._steps.spheres import Spheres, spheres_of
from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Shape, Span


class Functional:
    """Runs steps, or their adjoint, by concatenation.

    A lazy library overrides the methods that touch cells, and inherits the order of work.
    """

    def __init__(self, kit: Toolkit, operands: Sequence[Array] = ()) -> None:
        self.kit, self.operands = kit, operands
        self.made: dict[int, Held] = {}

    def on_spheres(
        self, spheres: Spheres, array: Array, fills: Fills
    ) -> tuple["Functional", Array, Fills]:
        """The engine, the array and the operands, with the face axis split."""
        operands = distinct_fills(fills)
        split = spheres.fills(fills, operands, [self.split(spheres, fill) for fill in operands])
        return (
            self.with_kit(self.kit.with_rank(self.kit.rank + 1)),
            self.split(spheres, array),
            split,
        )

    def with_kit(self, kit: Toolkit) -> "Functional":
        return Functional(kit)

    def split(self, spheres: Spheres, array: Array) -> Array:
        return spheres.view(self.kit, array)

    def merged(self, spheres: Spheres, array: Array) -> Array:
        return spheres.merged(self.kit, array)

    def pad(self, x: Array, plan: Plan, fills: Fills) -> Array:
        """Pads `x`. The result is `x` itself, or a view of it, if the plan has no borders."""
        spheres = spheres_of(plan)
        if spheres is not None:
            engine, x, fills = self.on_spheres(spheres, x, fills)
            y = self.merged(spheres, engine.pad(x, spheres.plan, fills))
            return crop(self.kit, y, Plan((plan.axes[spheres.axis],)))
        self.made, self.operands = {X: Held(x, input_of(plan).box)}, distinct_fills(fills)
        self.run(schedule(plan, fills, self.operands, concatenates=True))
        return crop(self.kit, self.made[Y].array, plan)

    def find(self, buffer: Buffer) -> Held:
        if buffer.number in self.made:
            return self.made[buffer.number]
        fill = 0 if buffer.number == ZERO else self.operands[buffer.number - FIRST_FILL]
        return Held(fill if buffer.is_number else self.as_array(fill), buffer.box)

    def run(self, steps: list[Step]) -> None:
        made = self.made
        for group in grouped(steps):
            target, axis = group[0].target, group[0].axis
            held = made.get(target.number)
            parts = [self.make(step, self.find, held) for step in group]
            array = parts[0] if axis is None else self.grow(held, group, parts, axis)
            made[target.number] = Held(array, _box_after(group, None if held is None else held.box))

    def as_array(self, fill: Array) -> Array:
        return self.kit.as_array(fill)

    def compute(self, step: Step, find: cells.Find) -> Array:
        return cells.cells(self.kit, step, find)

    def make(self, step: Step, find: cells.Find, beside: Held | None) -> Array:
        """Computes the cells of a step's whole box. `beside` is what its buffer holds so far."""
        found = self.compute(step, find)
        if beside is not None and step.axis is not None:
            shape = resized(tuple(beside.array.shape), step.axis, step.shape[step.axis])
            return self.kit.broadcast(found, shape)
        is_data = step.target.number == Y and step.border is None
        return found if is_data else self.kit.broadcast(found, step.shape)

    def grow(self, held: Held | None, group: list[Step], parts: list[Array], axis: int) -> Array:
        """Concatenates a group's parts around what the buffer holds, and drops spare cells."""
        before = [part for step, part in zip(group, parts, strict=True) if not step.is_after]
        middle = [] if held is None else [held.array]
        joined = self.join(before, middle, parts[len(before) :], axis)
        lead, tail = _spare(group)
        if not (lead or tail):
            return joined
        # Crop now: Inductor fails on the strides of an array with spare cells along two axes.
        return self.kit.part(joined, axis, lead, lead + group[0].target.shape[axis])

    def join(
        self, before: list[Array], middle: list[Array], after: list[Array], axis: int
    ) -> Array:
        return self.kit.join([*before, *middle, *after], axis)

    def adjoint(self, y: Array, plan: Plan, factors: Fills) -> Array:
        """The adjoint of `pad`.

        It is left in float32 for half precision, and may be a view of `y`.
        """
        y, spheres = self.kit.for_sums(y), spheres_of(plan)
        for axis in plan.axes if spheres is None else [plan.axes[spheres.axis]]:
            if axis.is_symbolic and axis.crops:
                sides = zip(axis.surplus, (axis.before, axis.after), strict=True)
                counts = [c if axis.has_unknown_signs or width < 0 else None for c, width in sides]
                y = self.with_zeros(y, axis.number, *counts)
        if spheres is not None:
            engine, y, factors = self.on_spheres(spheres, y, factors)
            return self.merged(spheres, engine.adjoint(y, spheres.plan, factors))
        self.made, self.operands = {}, distinct_fills(factors)
        first, *steps = schedule(plan, factors, self.operands, concatenates=True)
        self.run([step for step in steps if prepares_operand(step)])
        steps = [step for step in steps if not prepares_operand(step)]
        sums = {Y: Held(y, plan.box)}
        # Additions to x are deferred until the part of y that lies on it is known, which is last.
        pending = self.run_backwards(steps, sums, {Y: first.box})
        x = input_of(plan).box
        held = Held(self.embedded(sums[Y].array, static_spans(self.kit, first.box), x), x)
        for action, gradient in pending:
            held = Held(self.add(held, action, gradient), x)
        return held.array

    def run_backwards(
        self, steps: list[Step], sums: dict[int, Held], boxes: dict[int, Spans]
    ) -> list[tuple[Transposed, Array]]:
        """Runs the transposed steps in reverse, and returns the additions to x that are pending.

        `sums` has each buffer's gradient, and `boxes` has the box that each held before the steps.
        """
        history, pending = [], []
        for group in grouped(steps):
            number = group[0].target.number
            history.append((group, boxes.get(number)))
            boxes[number] = _box_after(group, boxes.get(number))
        for group, box in history[::-1]:
            gradients = self.shrink(sums, group, box)
            scaled = []
            for step, gradient in zip(group, gradients, strict=True):
                scaled += self.scaled(step, gradient)
            for step, gradient in scaled:
                for action in transposed([step]):
                    buffer = action.read.buffer
                    if buffer.number == X:
                        pending.append((action, gradient))
                        continue
                    held = sums.get(buffer.number)
                    if held is None:
                        held = Held(self.zeros(gradient, buffer.shape), buffer.box)
                    sums[buffer.number] = Held(self.add(held, action, gradient), held.box)
        return pending

    def scaled(self, step: Step, gradient: Array) -> list[tuple[Step, Array]]:
        """Applies a step's factor or coefficients to its gradient, if it has any.

        Returns the steps that remain to be transposed, each with its gradient.
        """
        pairs = split_scalings(step, step.target.number)
        if not pairs:
            return [(step, gradient)]

        def find(buffer: Buffer) -> Held:
            return self.find(buffer) if buffer.role == "fill" else Held(gradient, step.box)

        return [(pair.copy, self.make(pair.scaling, find, None)) for pair in pairs]

    def shrink(self, sums: dict[int, Held], group: list[Step], box: Spans | None) -> list[Array]:
        """The transpose of `grow`. It leaves `box` in the buffer, and returns each step's part."""
        kit, target, axis = self.kit, group[0].target, group[0].axis
        whole = sums.pop(target.number).array
        if axis is None:
            return [whole]
        lead, tail = _spare(group)
        whole = self.with_zeros(whole, axis, lead or None, tail or None)
        origin = target.cells[axis][0] - lead

        def part(span: Span) -> Array:
            return kit.part(whole, axis, span[0] - origin, span[1] - origin)

        if box is not None:
            kept = box[axis]
            assert kept is not None
            sums[target.number] = Held(part(kept), box)
        # A constant's part is not cut out, which explicit sharding might not allow.
        return [part(step.box[axis]) if transposed([step]) else None for step in group]

    def zeros(self, like: Array, shape: Shape) -> Array:
        return self.kit.zeros(like, shape)

    def with_zeros(self, array: Array, axis: int, before: int | None, after: int | None) -> Array:
        """Concatenates `before` and `after` zeros along an axis. A count of None adds nothing."""
        lead, tail = [
            [] if count is None else [self.zeros(array, resized(tuple(array.shape), axis, count))]
            for count in (before, after)
        ]
        return self.join(lead, [array], tail, axis) if lead or tail else array

    def embedded(self, array: Array, box: Spans, held: Spans) -> Array:
        """Pads an array that holds `box` with zeros, until it holds `held`."""
        for axis, (span, whole) in enumerate(zip(box, held, strict=True)):
            found = offsets(self.kit, span, whole)
            if found is not None and whole is not None:
                counts = found[0], whole[1] - whole[0] - found[1]
                array = self.with_zeros(array, axis, *[c if c > 0 else None for c in counts])
        return array

    def add(self, held: Held, action: Transposed, gradient: Array) -> Array:
        """The gradient in `held`, plus the transpose of one read."""
        kit, total, border = self.kit, held.array, action.step.border
        if any(kit.is_static(length) and length == 0 for length in gradient.shape):
            return total
        # An addend is thin along its border's axis, so along that one it is added where it lies.
        if border is not None:
            own = border.axis
        else:
            own = action.read.tracks[0].axis if action.read.tracks else 0
        for box, addend in cells.spread(kit, action, gradient, held.box):
            axis = action.read.source_axis(own)
            found = offsets(kit, box[axis], held.box[axis]) if box else None
            addend = self.embedded(addend, resized(box, axis, None) if box else box, held.box)
            total = total + addend if found is None else kit.add_at(total, axis, found[0], addend)
        return total


def crop(kit: Toolkit, y: Array, plan: Plan) -> Array:
    """Cuts a symbolic axis, which was extended in full, down to what was asked for."""
    for axis in plan.axes:
        if axis.is_symbolic and axis.crops:
            part = kit.part_or_whole if axis.has_unknown_signs else kit.part
            start, _ = axis.surplus
            y = part(y, axis.number, start, start + axis.padded_size)
    return y


def _spare(group: list[Step]) -> tuple[int, int]:
    """The numbers of spare cells at the start and at the end of a group."""
    first, last = group[0], group[-1]
    return 0 if first.is_after else first.spare, last.spare if last.is_after else 0


def _box_after(group: list[Step], before: Spans | None) -> Spans:
    """What a buffer holds once a group of steps is done."""
    step, whole = group[0], group[0].target.box
    if step.axis is None:
        return tuple(None if s is None else span for span, s in zip(step.box, whole, strict=True))
    return whole if before is None else resized(before, step.axis, whole[step.axis])
