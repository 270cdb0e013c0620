"""The adjoint as steps: the same list in reverse, with each read transposed.

Run unchanged, that list would add to the output's gradient, which belongs to the caller. That is
harmless in a library that never writes in place. For the others, `in_place` moves those sums
elsewhere, so that the gradient is never copied whole: the part that lies on the data becomes the
result, and each border that is added to gets a thin scratch buffer.

An adjoint has every operand but the fills. The steps that prepare them run forwards, and first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._spec.planning import reversed_plan
from anypad._steps.kinds import (
    FIRST_FILL,
    Action,
    Affine,
    Buffer,
    Copy,
    Read,
    Segment,
    Step,
    TermScaling,
    Transposed,
    X,
    Y,
    grouped,
    zero_of,
)
from anypad._steps.schedule import input_of, output_of, schedule
from anypad._toolkit import Toolkit
from anypad._types import Shape


class EngineLimits(Protocol):
    """The properties of a compiled engine that decide which steps an adjoint is made of."""

    fuses: int  # The most fills that one of its copies can have.
    needs_rows: bool  # True if its adjoint sum is slow on a gradient that is broadcast.

    def can_sum(self, plan: Plan) -> bool:
        """True if the engine can run the transpose of a fused copy, as one adjoint sum."""


def linear_steps(plan: Plan, *, fuses: int = 0) -> list[Step]:
    """The steps of a plan whose fills are zero."""
    return schedule(plan, {}, [], fuses=fuses)


def prepares_operand(step: Step) -> bool:
    """True if a step writes a buffer that is made from fills or factors alone."""
    return step.target.role == "fill"


def split_scalings(step: Step, number: int) -> list[tuple[Step, Copy]]:
    """Splits the adjoint of a step that multiplies by operands into pairs: a scaling and a copy.

    A scaling runs forwards, and writes the scaled gradient into a new buffer. Those are numbered
    from `number`. The copy is a plain one into that buffer, and the caller transposes it. The list
    is empty for any other step.
    """
    scalings: list[Step] = []
    if isinstance(step, Affine):
        scalings = [replace(step, reads=(Read(step.target), step.reads[1]), conjugates=True)]
    elif step.coefficients:
        reads = Read(step.target), *step.reads[step.addends :]
        where = step.axis, step.is_after, step.spare, step.border
        scalings = [
            TermScaling(step.target, step.box, reads, *where, term, coefficients=step.coefficients)
            for term in range(step.addends - 1)  # The last addend is the fill.
        ]
    pairs = []
    for term, scaling in enumerate(scalings):
        scaled, read = Buffer(number + term, "scratch", step.box), step.reads[term]
        copy = Copy(scaled, step.box, (read,), step.axis, step.is_after, 0, step.border)
        pairs.append((replace(scaling, target=scaled), copy))
    return pairs


def transposed(group: Sequence[Step]) -> list[Transposed]:
    """Transposes each read of the steps that a gradient flows through, which excludes fills."""
    return [
        Transposed(step, term)
        for step in group
        for term, read in enumerate(step.reads)
        if read.buffer.role != "fill"
    ]


def adjoint_actions(
    plan: Plan,
    factors: Fills,
    operands: Sequence[Any],
    kit: Toolkit,
    engine: EngineLimits | None,
    strides: Shape,
) -> Sequence[Action] | None:
    """The actions that compute the adjoint of a gradient with these strides.

    Returns None if the gradient is in half precision, and must be widened before it is summed.
    """
    if engine and not operands and engine.can_sum(plan):
        found = _as_one_sum(plan, engine.fuses, [engine.needs_rows and not s for s in strides])
        if found:
            return found
    if kit.info.is_half and not plan.only_fills:
        return None
    return in_place(plan, factors, operands, kit, fuses=engine.fuses if engine else 0)


def _as_one_sum(plan: Plan, fuses: int, repeated: Sequence[bool]) -> list[Action] | None:
    """The adjoint as a single adjoint sum, or None if the plan is not one fused copy.

    `repeated` says along which axes the gradient is broadcast, as the gradient of `sum` is. Vector
    loads need contiguous rows, so one block of such a gradient is copied to dense scratch first.
    """
    if plan.only_fills or plan.grid or 0 in plan.shape or 0 in plan.padded_shape:
        return None
    step, *others = linear_steps(plan, fuses=fuses)
    if others:
        return None
    axes = list(zip(plan.axes, repeated, strict=True))
    is_block = [is_repeated and axis.padded_size != axis.size for axis, is_repeated in axes]
    if not any(is_block):
        return [Transposed(step, assigns=True, is_long=plan.has_long_sums)]
    spans = [None if r and not b else a.span for (a, r), b in zip(axes, is_block, strict=True)]
    block = Buffer(FIRST_FILL, "scratch", tuple(spans))
    box = tuple(s or (a.span[0], a.span[0] + 1) for s, a in zip(spans, plan.axes, strict=True))
    dense = Copy(block, box, (Read(output_of(plan)),))
    return [
        dense,
        Transposed(replace(step, target=block), assigns=True, is_long=plan.has_long_sums),
    ]


def in_place(
    plan: Plan, factors: Fills, operands: Sequence[Any], kit: Toolkit, *, fuses: int
) -> list[Action]:
    """The adjoint as actions that write into `x` and scratch buffers, and never into `y`."""
    actions: list[Action] = [*_crop(plan, kit, fuses)]
    if plan.only_fills:
        return actions
    steps = schedule(plan, factors, operands)
    number = max(FIRST_FILL + len(operands) - 1, *[step.target.number for step in steps])
    actions += [step for step in steps if prepares_operand(step)]
    steps = [step for step in steps if not prepares_operand(step)]
    first, *borders = [step for step in steps if step.target.number == Y]
    scratch = {step.target.number: step.target for step in steps if step.target.number != Y}
    zero = Read(zero_of(len(plan.axes)))
    for buffer in scratch.values():
        actions.append(Copy(buffer, tuple(span or (0, 1) for span in buffer.box), (zero,)))

    # Pair each part of the output with the buffer that accumulates its gradient. A constant border
    # gets none, since its gradient is discarded.
    parts: list[tuple[Step, Buffer]] = [(first, input_of(plan))]
    readers = [each for each in transposed(steps) if each.read.buffer.number == Y]
    for step in borders:
        if transposed([step]) and any(_is_read(step, each) for each in readers):
            number += 1
            parts.append((step, Buffer(number, "scratch", step.box)))
            actions.append(Copy(parts[-1][1], step.box, (Read(step.target),)))

    for group in reversed(grouped([step for step in steps if step is not first])):
        moved = [replace(s, target=next((b for p, b in parts if p is s), s.target)) for s in group]
        reads = []
        for step in moved:
            pairs = split_scalings(step, number + 1)
            number += len(pairs)
            actions += [scaling for scaling, _ in pairs]
            reads += transposed([copy for _, copy in pairs] or [step])
        actions += [each for each in reads if each.read.buffer.number != Y]
        for part, buffer in parts:
            for each in reads:
                if each.read.buffer.number == Y and _is_read(part, each):
                    actions.append(_onto(each, part, buffer))
    return actions


def _crop(plan: Plan, kit: Toolkit, fuses: int) -> list[Step]:
    """The steps that start `x` as the gradient on the data, with zeros where data was cropped."""

    # The reversed plan pads y, so its positions start at the first cell of y.
    shifts = [-axis.before for axis in plan.axes]

    def moved(box: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(s and (s[0] + by, s[1] + by) for s, by in zip(box, shifts, strict=True))

    def segment(old: Segment, by: int) -> Segment:
        cycle = tuple(run._replace(source=run.source + by) for run in old.cycle)
        span = old.span[0] + by, old.span[1] + by
        return replace(old, span=span, cycle=cycle, anchor=old.anchor + by)

    def read(old: Read) -> Read:
        tracks = [(a, tuple(segment(s, shifts[a]) for s in track)) for a, track in old.tracks]
        return Read(output_of(plan), tuple(tracks)) if old.buffer.number == X else old

    return [
        Copy(input_of(plan), moved(step.box), (read(step.reads[0]),), step.axis, step.is_after)
        for step in linear_steps(reversed_plan(plan, kit), fuses=fuses)
    ]


def _is_read(part: Step, each: Transposed) -> bool:
    """True if the read `each` touches the part of the output that the step `part` wrote.

    A step reads the data and the borders of earlier axes. A track reads only the data.
    """
    assert each.step.border is not None
    if part.axis is None:
        return True
    return part.axis < each.step.border.axis and part.axis not in dict(each.read.tracks)


def _onto(each: Transposed, part: Step, buffer: Buffer) -> Transposed:
    """Restricts a transposed read of the output to one part, and redirects it to `buffer`."""
    step, tracked = each.step, dict(each.read.tracks)
    assert step.border is not None
    box = tuple(
        own if axis in tracked or axis == step.border.axis else span
        for axis, (own, span) in enumerate(zip(step.box, part.box, strict=True))
    )
    reads = tuple(
        replace(read, buffer=buffer) if read is each.read else read for read in step.reads
    )
    return Transposed(replace(step, box=box, reads=reads), each.term)
