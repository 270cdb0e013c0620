"""The work of one push or flush as a flat list of calls, which is planned without any tensor."""

import itertools
from collections.abc import Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from anypad.nn._clients.streaming.calls import Function
from anypad.nn._clients.streaming.pipeline import Pipeline
from anypad.nn._clients.streaming.stages import Cells, Fixed, Piece, Running, Stage
from anypad.nn._clients.streaming.timing import Progress

# A stage's name holds its value, or the cells that it keeps. Other slots are no numbers.
Slot: TypeAlias = Hashable
Tensors: TypeAlias = dict[Slot, Any]

_CHUNK = "chunk"


class DroppedError(Exception):
    """A stage reads cells that the stream has not kept."""


class Instruction(NamedTuple):
    function: Function
    operands: tuple[Slot, ...]
    result: Slot
    freed: list[Slot]  # Those that it is the last to read.


class Schedule(NamedTuple):
    instructions: list[Instruction]
    outputs: list[Slot]
    changes: list[tuple[Slot, Slot]]  # Where in the state each of these slots goes.

    def run(self, state: Tensors, chunk: Tensor | None) -> tuple[list[Tensor], Tensors]:
        """The outputs, and the next state. The given one stays as it is."""
        slots = {**state, _CHUNK: chunk}
        get = slots.__getitem__
        for function, operands, result, freed in self.instructions:
            slots[result] = function(*map(get, operands))
            for slot in freed:
                del slots[slot]
        outputs = [*map(get, self.outputs)]
        return outputs, {**state, **{name: slots[slot] for name, slot in self.changes}}


class _Held(NamedTuple):
    slot: Slot
    start: int
    stop: int


def schedule_of(
    pipeline: Pipeline, before: Progress, after: Progress | None, constants: set[int]
) -> Schedule:
    """With no `after`, it ends the clip. `constants` names those that the state has."""
    return _Planner(before, constants).plan(pipeline, after)


def constants_of(pipeline: Pipeline) -> list[Fixed]:
    """Those that a stream holds: the ones that its other stages read."""
    operands = [x for stage in pipeline.stages for x in stage.operands]
    heads = [piece.source for x in operands if isinstance(x, Cells) for piece in x.head]
    found = [*operands, *heads, *pipeline.outputs]
    return [*{x.name: x for x in found if isinstance(x, Fixed) and x.is_constant}.values()]


def evaluated(constants: list[Fixed]) -> Tensors:
    planner = _Planner(Progress({}, {}), set())
    planner.changes = {each.name: planner.value(each) for each in constants}
    return planner.finished([]).run({}, None)[1]


class _Planner:
    def __init__(self, before: Progress, constants: set[int]) -> None:
        self._before, self._numbers = before, itertools.count()
        self._calls: list[Instruction] = []
        self._values: dict[int, Slot] = {name: name for name in constants}
        self._new: dict[Stage, _Held] = {}
        self._joined: dict[Stage, _Held] = {}  # The kept cells and the new ones, as one tensor.
        self._is_last = False
        self.changes: dict[Slot, Slot] = {}

    def plan(self, pipeline: Pipeline, after: Progress | None) -> Schedule:
        self._is_last = after is None
        for stage in pipeline.stages:
            start = self._before.done.get(stage.name, 0)
            if isinstance(stage, Running):
                stop = stage.size if after is None else after.done[stage.name]
                if stop > start:
                    is_input = stage is pipeline.input
                    slot = _CHUNK if is_input else self._made(stage, start, stop)
                    self._new[stage] = _Held(slot, start, stop)
            elif after and after.done[stage.name] and not start:
                assert isinstance(stage, Fixed)
                # A view would share its memory with the caller's chunk.
                self.changes[stage.name] = self._call(torch.clone, self.value(stage))
        for stage in pipeline.stages:
            if after and isinstance(stage, Running):
                self._keep(stage, after.kept[stage.name], after.done[stage.name])
        return self.finished([*map(self._output, pipeline.outputs)])

    def finished(self, outputs: list[Slot]) -> Schedule:
        needed = {*outputs, *self.changes.values()}
        for each in reversed(self._calls):
            each.freed.extend({*each.operands} - needed)
            needed.update(each.operands)
        return Schedule(self._calls, outputs, [*self.changes.items()])

    def _call(self, function: Function, *operands: Slot) -> Slot:
        self._calls.append(Instruction(function, operands, ("step", next(self._numbers)), []))
        return self._calls[-1].result

    def _output(self, stage: Stage) -> Slot:
        if isinstance(stage, Fixed):
            return self.value(stage)
        assert isinstance(stage, Running)
        if stage in self._new:
            return self._new[stage].slot
        return self._cells(Cells(stage.layout, stage.axis), 0, 0)

    def value(self, stage: Fixed) -> Slot:
        if self._before.done.get(stage.name):
            return stage.name
        if stage.name not in self._values:
            operands = [*self._operands(stage, 0, None)]
            self._values[stage.name] = self._call(stage.function, *operands)
        return self._values[stage.name]

    def _operands(self, stage: Stage, start: int, stop: int | None) -> Iterator[Slot]:
        for x in stage.operands:
            if isinstance(x, Fixed):
                yield self.value(x)
            else:
                yield self._cells(x, start, x.length if stop is None else stop)

    def _made(self, stage: Running, start: int, stop: int) -> Slot:
        first, last = stage.reads(start, stop)
        operands = [*self._operands(stage, max(first, 0), last)]
        function = stage.function(start, stop, is_last=self._is_last)
        if not stage.has_carry:
            return self._call(function, *operands)
        carry = stage.name, "carry"
        both = (
            self._call(function, carry, *operands)
            if start
            else self._call(partial(function, None), *operands)
        )
        self.changes[carry] = self._call(itemgetter(1), both)
        return self._call(itemgetter(0), both)

    def _cells(self, x: Cells, start: int, stop: int) -> Slot:
        parts = [self._piece(x, piece) for piece in x.pieces(start, stop, ends=self._is_last)]
        if not parts:
            shape, _, dtype, device = x.layout
            return self._call(
                partial(torch.empty, x.axis.shape(shape, 0), dtype=dtype, device=device)
            )
        return parts[0] if len(parts) == 1 else self._call(x.axis.join, *parts)

    def _piece(self, x: Cells, piece: Piece) -> Slot:
        source, start, stop = piece
        if isinstance(source, Fixed):
            held = _Held(self.value(source), 0, x.axis.length(source.layout.shape))
        else:
            assert isinstance(source, Running)
            held = self._holder(source, start, stop)
        if (start, stop) == held[1:]:
            return held.slot
        return self._call(x.axis.part(start - held.start, stop - held.start), held.slot)

    def _holder(self, stage: Running, start: int, stop: int) -> _Held:
        """A tensor that has these cells of a stage."""
        name, new = stage.name, self._new.get(stage)
        old = _Held(name, self._before.kept.get(name, 0), self._before.done.get(name, 0))
        if start < old.start:
            raise DroppedError(stage.module)
        if new is None or stop <= old.stop:
            return old
        if start >= new.start:
            return new
        if stage not in self._joined:
            slot = self._call(stage.axis.join, old.slot, new.slot)
            self._joined[stage] = _Held(slot, old.start, new.stop)
        return self._joined[stage]

    def _keep(self, stage: Running, start: int, stop: int) -> None:
        was = self._before.kept[stage.name], self._before.done[stage.name]
        if start == stop:
            if was[0] < was[1]:
                self.changes[stage.name] = self._call(type(None))
        elif (start, stop) != was:
            held = self._holder(stage, start, stop)
            # A view may share the caller's memory, or hold on to a long chunk.
            is_own = held is not self._new.get(stage)
            copies = not is_own or 2 * (stop - start) < held.stop - held.start
            part = stage.axis.part(start - held.start, stop - held.start, copies=copies)
            self.changes[stage.name] = self._call(part, held.slot)
