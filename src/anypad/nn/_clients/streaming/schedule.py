"""The work of one push or flush as a flat list of calls, which is planned without any tensor.

Each call reads and writes *registers*, which are the keys of one dict. That starts as the stream's
state, in which a stage's name holds its value or the cells that it keeps.
"""

import itertools
from collections.abc import Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from anypad.nn._clients.streaming.nodes import RefusalError
from anypad.nn._clients.streaming.pipeline import Pipeline
from anypad.nn._clients.streaming.stages import Excerpt, Fixed, Running, Splice, Stage
from anypad.nn._clients.streaming.timing import Progress
from anypad.nn._model.recording.forms import Function

Register: TypeAlias = Hashable  # Only the name of a stage is a number.
Tensors: TypeAlias = dict[Register, Any]

_CHUNK = "chunk"


class Instruction(NamedTuple):
    function: Function
    operands: tuple[Register, ...]
    result: Register
    freed: list[Register]  # Those that it is the last to read.


class Schedule(NamedTuple):
    instructions: list[Instruction]
    outputs: list[Register]
    changes: dict[
        Register, Register
    ]  # For each entry of the state that changes, where its value is.

    def run(self, state: Tensors, chunk: Tensor | None) -> tuple[list[Tensor], Tensors]:
        """The outputs, and the next state. The given one stays as it is."""
        registers = {**state, _CHUNK: chunk}
        get = registers.__getitem__
        for function, operands, result, freed in self.instructions:
            registers[result] = function(*map(get, operands))
            for register in freed:
                del registers[register]
        outputs = [*map(get, self.outputs)]
        return outputs, {
            **state,
            **{name: registers[register] for name, register in self.changes.items()},
        }


class _Buffer(NamedTuple):
    """Some cells of a stage, and where they are."""

    register: Register
    start: int
    stop: int


def schedule_of(
    pipeline: Pipeline, before: Progress, after: Progress | None, constants: set[int]
) -> Schedule:
    """With no `after`, it ends the clip. `constants` names those that the state has."""
    return _ScheduleBuilder(before, constants).plan(pipeline, after)


def constants_of(pipeline: Pipeline) -> list[Fixed]:
    """Those that a stream holds: the ones that its other stages read."""
    operands = [x for stage in pipeline.stages for x in stage.operands]
    heads = [excerpt.source for x in operands if isinstance(x, Splice) for excerpt in x.head]
    found = [*operands, *heads, *pipeline.outputs]
    return [*{x.name: x for x in found if isinstance(x, Fixed) and x.is_constant}.values()]


def evaluated(constants: list[Fixed]) -> Tensors:
    builder = _ScheduleBuilder(Progress({}, {}), set())
    builder.changes = {each.name: builder.value(each) for each in constants}
    _, state = builder.finished([]).run({}, None)
    return state


class _ScheduleBuilder:
    """Its methods add the calls that something needs, and return the register that will have it."""

    def __init__(self, before: Progress, constants: set[int]) -> None:
        self._before, self._numbers = before, itertools.count()
        self._calls: list[Instruction] = []
        self._values: dict[int, Register] = {name: name for name in constants}
        self._new: dict[Stage, _Buffer] = {}
        self._joined: dict[Stage, _Buffer] = {}  # The kept cells and the new ones, as one tensor.
        self._is_last = False
        self.changes: dict[Register, Register] = {}

    def plan(self, pipeline: Pipeline, after: Progress | None) -> Schedule:
        self._is_last = after is None
        for stage in pipeline.stages:
            start = self._before.done.get(stage.name, 0)
            if isinstance(stage, Running):
                stop = stage.size if after is None else after.done[stage.name]
                if stop > start:
                    is_input = stage is pipeline.input
                    register = _CHUNK if is_input else self._made(stage, start, stop)
                    self._new[stage] = _Buffer(register, start, stop)
            elif after and after.done[stage.name] and not start:
                assert isinstance(stage, Fixed)
                # A view would share its memory with the caller's chunk.
                self.changes[stage.name] = self._call(torch.clone, self.value(stage))
        for stage in pipeline.stages:
            if after and isinstance(stage, Running):
                self._keep(stage, after.kept[stage.name], after.done[stage.name])
        return self.finished([*map(self._output, pipeline.outputs)])

    def finished(self, outputs: list[Register]) -> Schedule:
        needed = {*outputs, *self.changes.values()}
        for each in reversed(self._calls):
            each.freed.extend({*each.operands} - needed)
            needed.update(each.operands)
        return Schedule(self._calls, outputs, self.changes)

    def _call(self, function: Function, *operands: Register) -> Register:
        self._calls.append(Instruction(function, operands, ("result", next(self._numbers)), []))
        return self._calls[-1].result

    def _output(self, stage: Stage) -> Register:
        if isinstance(stage, Fixed):
            return self.value(stage)
        assert isinstance(stage, Running)
        if stage in self._new:
            return self._new[stage].register
        return self._cells(Splice(stage.layout, stage.axis), 0, 0)

    def value(self, stage: Fixed) -> Register:
        if self._before.done.get(stage.name):
            return stage.name
        if stage.name not in self._values:
            operands = [*self._operands(stage, 0, None)]
            self._values[stage.name] = self._call(stage.function, *operands)
        return self._values[stage.name]

    def _operands(self, stage: Stage, start: int, stop: int | None) -> Iterator[Register]:
        for x in stage.operands:
            if isinstance(x, Fixed):
                yield self.value(x)
            else:
                yield self._cells(x, start, x.length if stop is None else stop)

    def _made(self, stage: Running, start: int, stop: int) -> Register:
        first, last = stage.reads(start, stop)
        operands = [*self._operands(stage, max(first, 0), last)]
        function = stage.function(start, stop, is_last=self._is_last)
        if not stage.has_carry:
            return self._call(function, *operands)
        carry = stage.name, "carry"
        if start:
            both = self._call(function, carry, *operands)
        else:
            both = self._call(partial(function, None), *operands)
        self.changes[carry] = self._call(itemgetter(1), both)
        return self._call(itemgetter(0), both)

    def _cells(self, x: Splice, start: int, stop: int) -> Register:
        parts = [
            self._excerpt(x, excerpt) for excerpt in x.excerpts(start, stop, ends=self._is_last)
        ]
        if not parts:
            shape, layout = x.axis.shape(x.layout.shape, 0), x.layout
            return self._call(partial(torch.empty, shape, dtype=layout.dtype, device=layout.device))
        return parts[0] if len(parts) == 1 else self._call(x.axis.join, *parts)

    def _excerpt(self, x: Splice, excerpt: Excerpt) -> Register:
        source, start, stop = excerpt
        if isinstance(source, Fixed):
            buffer = _Buffer(self.value(source), 0, x.axis.length(source.layout.shape))
        else:
            assert isinstance(source, Running)
            buffer = self._buffer_with(source, start, stop)
        if (start, stop) == (buffer.start, buffer.stop):
            return buffer.register
        return self._call(x.axis.part(start - buffer.start, stop - buffer.start), buffer.register)

    def _buffer_with(self, stage: Running, start: int, stop: int) -> _Buffer:
        """A tensor that has these cells of a stage."""
        name, new = stage.name, self._new.get(stage)
        old = _Buffer(name, self._before.kept.get(name, 0), self._before.done.get(name, 0))
        if start < old.start:
            raise RefusalError(stage.module, "reads cells that the stream has not kept")
        if new is None or stop <= old.stop:
            return old
        if start >= new.start:
            return new
        if stage not in self._joined:
            register = self._call(stage.axis.join, old.register, new.register)
            self._joined[stage] = _Buffer(register, old.start, new.stop)
        return self._joined[stage]

    def _keep(self, stage: Running, start: int, stop: int) -> None:
        """Leaves these cells of a stage in the state."""
        old_start, old_stop = self._before.kept[stage.name], self._before.done[stage.name]
        if start == stop:
            if old_start < old_stop:
                self.changes[stage.name] = self._call(lambda: None)
        elif (start, stop) != (old_start, old_stop):
            buffer = self._buffer_with(stage, start, stop)
            # A view may share the caller's memory, or hold on to a long chunk.
            is_own = buffer is not self._new.get(stage)
            copies = not is_own or 2 * (stop - start) < buffer.stop - buffer.start
            part = stage.axis.part(start - buffer.start, stop - buffer.start, copies=copies)
            self.changes[stage.name] = self._call(part, buffer.register)
