"""The adjoint as steps: the same list in reverse, with each read transposed.

Run unchanged, that list would add to the output's gradient, which belongs to the caller. That is
harmless in a library that never writes in place. For the others, `in_place` moves those sums
elsewhere, so that the gradient is never copied whole: the part that lies on the data becomes the
result, and each border that is added to gets a thin scratch buffer.

An adjoint has every operand but the fills. The steps that prepare them run forwards, and first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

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
    Track,
    Transposed,
    X,
    Y,
    grouped,
    zero_of,
)
from anypad._steps.schedule import input_of, output_of, schedule
from anypad._toolkit import Toolkit
from anypad._types import Box, Shape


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


class SplitScaling(NamedTuple):
    scaling: Step  # It runs forwards, and writes the scaled gradient into a new buffer.
    copy: Copy  # A plain one into that buffer, which the caller transposes.


def split_scalings(step: Step, number: int) -> list[SplitScaling]:
    """Splits the adjoint of a step that multiplies by operands into pairs: a scaling and a copy.

    The new buffers are numbered from `number`. The list is empty for any other step.
    """
    scalings: list[Step] = []
    if isinstance(step, Affine):
        scalings = [replace(step, reads=(Read(step.target), step.reads[1]), conjugates=True)]
    elif step.coefficients:
        reads = Read(step.target), *step.reads[step.addends :]
        scalings = [
            TermScaling(
                step.target,
                step.box,
                reads,
                axis=step.axis,
                is_after=step.is_after,
                spare=step.spare,
                border=step.border,
                term=term,
                coefficients=step.coefficients,
            )
            for term in range(step.addends - 1)  # The last addend is the fill.
        ]
    pairs = []
    for term, scaling in enumerate(scalings):
        scaled, read = Buffer(number + term, "scratch", step.box), step.reads[term]
        copy = Copy(scaled, step.box, (read,), step.axis, step.is_after, border=step.border)
        pairs.append(SplitScaling(replace(scaling, target=scaled), copy))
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
    operands: Sequence[object],
    kit: Toolkit,
    engine: EngineLimits | None,
    strides: Shape,
) -> Sequence[Action] | None:
    """The actions that compute the adjoint of a gradient with these strides.

    Returns None if the gradient is in half precision, and must be widened before it is summed.
    """
    if engine and not operands and engine.can_sum(plan):
        repeated = [engine.needs_rows and stride == 0 for stride in strides]
        found = _as_one_sum(plan, engine.fuses, repeated)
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
    repeated_axes = [axis for axis in plan.axes if repeated[axis.number]]
    # Along these the block stays broadcast, since each cell has one reader.
    unchanged = [axis.number for axis in repeated_axes if axis.padded_size == axis.size]
    if len(unchanged) == len(repeated_axes):
        return [Transposed(step, assigns=True, is_long=plan.has_long_sums)]
    spans = tuple(None if axis.number in unchanged else axis.span for axis in plan.axes)
    box = tuple(s or (start, start + 1) for s, (start, _) in zip(spans, plan.box, strict=True))
    block = Buffer(FIRST_FILL, "scratch", spans)
    return [
        Copy(block, box, (Read(output_of(plan)),)),
        Transposed(replace(step, target=block), assigns=True, is_long=plan.has_long_sums),
    ]


class _Part(NamedTuple):
    """The part of the output that one step writes, and the buffer that collects its gradient."""

    step: Step
    sums: Buffer


def in_place(
    plan: Plan, factors: Fills, operands: Sequence[object], kit: Toolkit, *, fuses: int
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
        actions.append(Copy(buffer, buffer.cells, (zero,)))

    # A constant border gets no buffer, since its gradient is discarded.
    parts = [_Part(first, input_of(plan))]
    readers = [each for each in transposed(steps) if each.read.buffer.number == Y]
    for step in borders:
        if transposed([step]) and any(_is_read(step, each) for each in readers):
            number += 1
            sums = Buffer(number, "scratch", step.box)
            parts.append(_Part(step, sums))
            actions.append(Copy(sums, step.box, (Read(step.target),)))

    for group in reversed(grouped([step for step in steps if step is not first])):
        reads = []
        for step in group:
            moved = _on_its_sums(step, parts)
            pairs = split_scalings(moved, number + 1)
            number += len(pairs)
            actions += [pair.scaling for pair in pairs]
            reads += transposed([pair.copy for pair in pairs] or [moved])
        actions += [each for each in reads if each.read.buffer.number != Y]
        of_output = [each for each in reads if each.read.buffer.number == Y]
        for part in parts:
            actions += [_onto(each, part) for each in of_output if _is_read(part.step, each)]
    return actions


def _on_its_sums(step: Step, parts: Sequence[_Part]) -> Step:
    """The step with the buffer that holds its gradient as its target."""
    for part in parts:
        if part.step is step:
            return replace(step, target=part.sums)
    return step


def _crop(plan: Plan, kit: Toolkit, fuses: int) -> list[Step]:
    """The steps that start `x` as the gradient on the data, with zeros where data was cropped."""

    # The reversed plan pads y, so its positions start at the first cell of y.
    shifts = [-axis.before for axis in plan.axes]

    def moved(box: Box) -> Box:
        return tuple((start + by, stop + by) for (start, stop), by in zip(box, shifts, strict=True))

    def segment(old: Segment, by: int) -> Segment:
        cycle = tuple(run._replace(source=run.source + by) for run in old.cycle)
        span = old.span[0] + by, old.span[1] + by
        return replace(old, span=span, cycle=cycle, anchor=old.anchor + by)

    def read(old: Read) -> Read:
        tracks = [
            Track(t.axis, tuple(segment(s, shifts[t.axis]) for s in t.segments)) for t in old.tracks
        ]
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
    return part.axis < each.step.border.axis and part.axis not in each.read.tracked_axes


def _onto(each: Transposed, part: _Part) -> Transposed:
    """Restricts a transposed read of the output to one part, and redirects it to its sums."""
    step, tracked = each.step, each.read.tracked_axes
    assert step.border is not None
    box = tuple(
        own if axis in tracked or axis == step.border.axis else span
        for axis, (own, span) in enumerate(zip(step.box, part.step.box, strict=True))
    )
    reads = tuple(
        replace(read, buffer=part.sums) if read is each.read else read for read in step.reads
    )
    return Transposed(replace(step, box=box, reads=reads), each.term)
