"""The interface of a compiled engine. Steps that it does not take go to the portable engine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from anypad._layout import Layout
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._steps.adjoint import EngineLimits, adjoint_actions
from anypad._steps.kinds import FIRST_FILL, Action, Buffer, Step
from anypad._steps.schedule import schedule
from anypad._toolkit import Toolkit
from anypad._types import Shape

Stage: TypeAlias = Callable[..., None]  # Takes x, y, the operands, and any scratch buffers.


class JobMemory(NamedTuple):
    """The memory layout of a job's buffers."""

    strides: list[Shape]  # In bytes, by the buffer's number. A fill may lack its leading axes.
    scratch: list[Layout]
    order: Shape  # The axes of the result, from outermost to innermost.


class Engine(EngineLimits, Protocol):
    """A compiled engine, which says what steps it takes and prepares those to be run."""

    def takes(self, action: Action) -> bool: ...

    def prepare(
        self,
        actions: Sequence[Action],
        memory: JobMemory,
        fills: Sequence[object],
        *,
        is_whole: bool,
    ) -> Stage:
        """Prepares actions as a function of the buffers.

        Of `fills`, only the kinds are read. With `is_whole` no other engine has a part in the
        job, and no scratch is passed in.
        """


def actions_of(
    action: str,
    plan: Plan,
    fills: Fills,
    operands: Sequence[object],
    kit: Toolkit,
    engine: EngineLimits | None,
    strides: Shape,
) -> Sequence[Action] | None:
    """The actions of a job on writable arrays.

    `strides` are those of the padded array. Returns None for an adjoint whose gradient must be
    widened before it is summed.
    """
    if action == "pad_adjoint":
        return adjoint_actions(plan, fills, operands, kit, engine, strides)
    fuses = engine.fuses if engine and action == "pad" else 0
    return schedule(plan, fills, operands, fuses=fuses, is_halo=action == "fill_halo")


def memory_of(actions: Sequence[Action], given: Sequence[Shape], result: Layout) -> JobMemory:
    """Lays out a job's buffers, giving scratch the same order of axes as the result.

    `given` has the strides of x, y and the fills.
    """
    found: dict[int, Buffer] = {}
    for action in actions:
        target = action.target if isinstance(action, Step) else action.read.buffer
        if target.number >= FIRST_FILL:
            found[target.number] = target
    order = result.order
    scratch = [Layout.dense(found[n].shape, order, result.itemsize) for n in sorted(found)]
    return JobMemory([*given, *[layout.strides for layout in scratch]], scratch, order)
