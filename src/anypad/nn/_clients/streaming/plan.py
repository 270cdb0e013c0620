"""Finds out how to stream a model, from recordings of it on clips of several lengths.

A first recording, the *scout*, is made on longer and longer clips until the borders are a small
part of it. That gives the model's stride. Others are then made at lengths that fall differently on
that stride, and one far out. All must have the same stages, and their lengths give the timing.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from anypad.nn._clients.streaming.graph import PureGraph, leaves_of, map_result
from anypad.nn._clients.streaming.nodes import PureNode, RefusalError
from anypad.nn._clients.streaming.pipeline import Pipeline, pipeline_of
from anypad.nn._clients.streaming.recording import LoopError, ModelError, Recordings
from anypad.nn._clients.streaming.schedule import (
    Schedule,
    Tensors,
    constants_of,
    evaluated,
    schedule_of,
)
from anypad.nn._clients.streaming.stages import Running
from anypad.nn._clients.streaming.timing import (
    VARIES,
    Progress,
    Timing,
    body_of,
    certain,
    measures_of,
    running_in,
    total_stride,
)

# To try, until one is long enough. Most strides divide them.
_LENGTHS = 60, 960, 15_360, 245_760, 3_932_160
_FAR = 1 << 21  # Models that work out their sizes in single precision are still right here.
_FEWEST_CELLS = 8
_MAX_INSTRUCTIONS = 1 << 15  # Roughly, in the schedules that are kept.
_MAX_FIRST_PUSHES = 64


class UnlikeEndingError(Exception):
    """At a clip's true length, the model would not have made the cells that the stream has."""

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.place = place


class _Sample(NamedTuple):
    """The model on a clip of one length."""

    graph: PureGraph
    pipeline: Pipeline


class StreamPlan:
    """All that the clips of one model and one kind of chunk share."""

    def __init__(self, recordings: Recordings, chunk: int) -> None:
        self.recordings = recordings
        try:
            self._graph, self._timing = self._found(chunk)
        except RefusalError as refusal:
            self._refuse(refusal)
        self._pipeline = pipeline = self._timing.pipeline
        self.latency, self.long = self._timing.latency(), self._timing.long
        # For each output, the axis that time has become.
        self.dims = [s.axis.dim if isinstance(s, Running) else None for s in pipeline.outputs]
        self._constants = constants_of(pipeline)
        self._names = {each.name for each in self._constants}
        self._progress = functools.lru_cache(2)(self._timing.progress)
        most = max(_MAX_INSTRUCTIONS // (3 * len(pipeline.stages)), 16)
        self._repeated = functools.lru_cache(min(most, 512))(self._schedule)
        self._first: dict[tuple[int, int], Schedule] = {}
        self.weights = [node.tensor for node in self._graph.nodes if node.tensor is not None]
        # A later clip has another copy of the model, but the stages name the modules of this one.
        self._place, self._outline = recordings.place, self._graph.outline

    def renewed(self, recordings: Recordings) -> "StreamPlan | None":
        """This plan for a later clip. Only a run of the code tells whether that has changed."""
        if recordings.kind == self.recordings.kind:
            with contextlib.suppress(ModelError, RefusalError):
                if recordings.graph(self._pipeline.input.size).outline == self._outline:
                    plan = copy.copy(self)
                    plan.recordings = recordings
                    return plan
        return None

    def __deepcopy__(self, memo: object) -> "StreamPlan":
        return self

    def _refuse(self, refusal: RefusalError) -> NoReturn:
        place, dim = self.recordings.place(refusal.module), self.recordings.dim
        raise ValueError(
            f"the model cannot be streamed along axis {dim}: {place} {refusal.reason}"
        ) from None

    def _recorded(self, length: int) -> _Sample:
        graph = self.recordings.graph(length)
        return _Sample(graph, pipeline_of(graph, self.recordings.dim))

    def _scouted(self, chunk: int) -> Pipeline:
        """The pipeline of a clip that is long enough to tell a border from the rest."""
        refusal, failure = None, None
        for base in _LENGTHS:
            for length in dict.fromkeys([base, base + 1, _rounded(base, 16 * chunk or 1)]):
                try:
                    if _is_roomy(pipeline := self._recorded(length).pipeline):
                        return pipeline
                    refusal = RefusalError(None, f"reaches further than {length // 4} cells")
                except ModelError as error:
                    failure = failure or error
                    continue
                except LoopError:
                    raise
                except RefusalError as error:
                    refusal = error
                break
        if refusal is not None:
            raise refusal
        assert failure is not None
        raise ValueError(
            f"the model fails on a clip of {_LENGTHS[0]} cells, and on all the longer ones that "
            f"were tried, in {self.recordings.place(failure.module)}: {failure.cause}"
        ) from failure.cause

    def _found(self, chunk: int) -> tuple[PureGraph, Timing]:
        scout = self._scouted(chunk)
        # The scout may have filled a cache, so that the model now runs in another way.
        found = [*self._recordings_near(scout.input.size, total_stride(scout))]
        first, *others = found
        length = first.pipeline.input.size
        if not any(isinstance(stage, Running) for stage in first.pipeline.outputs):
            raise RefusalError(None, "returns nothing that has the axis")
        if not others:
            raise RefusalError(None, f"takes clips of {length} cells, but no longer ones")
        try:
            for other in others:
                _check_alike(first, other)
        except RefusalError as refusal:
            if self.recordings.graph(length).outline != first.graph.outline:
                reason = "does something else each time that it runs, as with a random number"
                raise RefusalError(refusal.module, reason) from None
            raise
        return first.graph, Timing([each.pipeline for each in found])

    def _recordings_near(self, length: int, period: int) -> Iterator[_Sample]:
        """At a multiple of the period, next to that, between, and far out. The model may fail."""
        whole = _rounded(length, period)
        odd = whole + period + period * 5 // 13 + 2
        far = _rounded(max(_FAR, 2 * length), math.lcm(length, period))
        for each in dict.fromkeys([whole, length, whole + 1, whole - 1, odd]):
            yield from self._if_it_runs(each)
        yield from self._if_it_runs(whole + length + period)
        yield from self._if_it_runs(far + whole) or self._if_it_runs(far + length)

    def _if_it_runs(self, length: int) -> list[_Sample]:
        try:
            return [self._recorded(length)]
        except ModelError:
            return []

    def start(self) -> Tensors:
        """The state of a new clip."""
        return evaluated(self._constants)

    def result(self, outputs: list[Tensor]) -> object:
        """The outputs, in the containers that the model returns."""
        if type(self._graph.result) is PureNode:
            return outputs[0]
        found = iter(outputs)
        return map_result(lambda x: next(found) if type(x) is PureNode else x, self._graph.result)

    def push(self, cells: int, more: int) -> Schedule:
        """The work for `more` cells after so many. Past the start, it repeats with the period."""
        timing = self._timing
        if not timing.is_periodic:
            return self._schedule(cells, more)
        if cells >= timing.steady:
            return self._repeated(timing.steady + (cells - timing.steady) % timing.period, more)
        schedule = self._first.get((cells, more)) or self._schedule(cells, more)
        if len(self._first) < _MAX_FIRST_PUSHES:
            self._first[cells, more] = schedule
        return schedule

    def _schedule(self, cells: int, more: int) -> Schedule:
        if stage := self._timing.outgrown(cells + more):
            place = self._place(stage.module)
            raise ValueError(f"{place} has a table that is too short for {cells + more} cells")
        before, after = self._progress(cells), self._progress(cells + more)
        return schedule_of(self._pipeline, before, after, self._names)

    def flush(self, cells: int) -> Schedule:
        if not cells:
            return self.push(0, 0)
        before = self._progress(cells)
        try:
            pipeline = pipeline_of(self._graph_at(cells), self.recordings.dim, self._pipeline.crops)
            self._check_ending(pipeline, before)
            return schedule_of(pipeline, before, None, self._names)
        except RefusalError as error:
            raise UnlikeEndingError(self.recordings.place(error.module)) from None

    def _graph_at(self, cells: int) -> PureGraph:
        try:
            return self.recordings.graph(cells)
        except ModelError as error:
            place = self.recordings.place(error.module)
            raise ValueError(
                f"the model fails on a clip of {cells} cells, in {place}: {error.cause}"
            ) from error.cause

    def _check_ending(self, pipeline: Pipeline, before: Progress) -> None:
        """Raises unless all that the stream has made is in this pipeline too, before the end."""
        limits = certain(pipeline, pipeline.input.size, measures_of(pipeline))
        for stage in pipeline.stages:
            if before.done.get(stage.name, 0) > limits[stage.name]:
                raise RefusalError(stage.module)
        if len(pipeline.outputs) != len(self._pipeline.outputs):
            raise RefusalError(None)
        for old, new in zip(self._pipeline.outputs, pipeline.outputs, strict=True):
            if old.name != new.name and before.done.get(old.name, 1):
                raise RefusalError(_first_new(pipeline, self._pipeline))

    def whole(self, clip: Tensor) -> list[Tensor]:
        """The outputs for a whole clip."""
        try:
            graph = self._graph_at(clip.shape[self.recordings.dim])
        except RefusalError as refusal:
            self._refuse(refusal)
        values = {graph.input: clip}
        for node in graph.nodes:
            if node not in values:
                values[node] = node.function(*[values[each] for each in node.operands])
        return [values[node] for node in graph.outputs]


def _rounded(length: int, step: int) -> int:
    return -(-length // step) * step


def _is_roomy(pipeline: Pipeline) -> bool:
    return all(
        stage.size >= _FEWEST_CELLS
        and all(4 * body_of(x).length >= 3 * x.length for x in stage.inputs)
        for stage in running_in(pipeline)
    )


def _check_alike(first: _Sample, other: _Sample) -> None:
    for a, b in ((first.pipeline, other.pipeline), (other.pipeline, first.pipeline)):
        if {stage.name for stage in running_in(a)} - {stage.name for stage in b.stages}:
            raise RefusalError(_first_new(a, b), VARIES)
    if _returned(first) != _returned(other):
        raise RefusalError(None, "returns something that depends on the clip's length")


def _returned(sample: _Sample) -> object:
    """The names of the result's tensors, and its other leaves."""
    others = [None if type(x) is PureNode else x for x in leaves_of(sample.graph.result)]
    return [stage.name for stage in sample.pipeline.outputs], others


def _first_new(pipeline: Pipeline, known: Pipeline) -> torch.nn.Module | None:
    names = {stage.name for stage in known.stages}
    return next((s.module for s in running_in(pipeline) if s.name not in names), None)
