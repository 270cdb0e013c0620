"""How far each stage has come after so many cells, and what it must keep.

A crop at the end holds cells back until the clip is known to be long enough. So each tensor has a
*least length*: the one that it would have if the clip ended now. Through a window that is
arithmetic. But the model's code works out its own pads and crops, and no recording shows how. Those
lengths get a `Law`, which is fitted to the recordings.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anypad.nn._clients.streaming.functions import ENDLESS
from anypad.nn._clients.streaming.nodes import RefusalError
from anypad.nn._clients.streaming.pipeline import Pipeline
from anypad.nn._clients.streaming.stages import (
    Count,
    Excerpt,
    Fixed,
    Generated,
    Running,
    Splice,
    Stage,
    larger,
    only_if,
    smaller,
)

VARIES = "does something that depends on the clip's length, which a stream does not know"
_LONGEST_START = 1 << 26
_MAX_DENOMINATOR = 1024
_BLOCK = 1 << 14  # Counts that are worked out at a time.


class Measure(NamedTuple):
    """The size of a stage, the length of one of its inputs, or where that leaves its source."""

    stage: int
    kind: Literal["size", "length", "stop"] = "size"
    operand: int = 0


Values: TypeAlias = tuple[int, ...]  # Those of one measure, in each recording.
Counts: TypeAlias = dict[int, Count]  # By the stage's name.


class Law(NamedTuple):
    """The least of some shifted measures, rounded down to a multiple. Or a ratio of one."""

    shifts: dict[Measure, int]
    multiple: int = 1
    offset: int = 0
    ratio: Fraction = Fraction(1)

    def value(self, measures: Mapping[Measure, Count]) -> Count:
        above, below = self.ratio.as_integer_ratio()
        terms = [(measures[each] * above + shift) // below for each, shift in self.shifts.items()]
        return reduce(smaller, terms or [0]) // self.multiple * self.multiple + self.offset


class Progress(NamedTuple):
    done: Counts  # The cells that each stage has made. For a fixed one, 1 or 0.
    kept: Counts  # The first of them that may be read again.


def running_in(pipeline: Pipeline) -> list[Running]:
    return [stage for stage in pipeline.stages if isinstance(stage, Running)]


def body_of(cells: Splice) -> Excerpt:
    assert cells.body is not None
    return cells.body


def total_stride(pipeline: Pipeline) -> int:
    """The period that the strides alone give. It needs no laws, and so only one recording."""
    rates, period = {pipeline.input.name: Fraction(1)}, 1
    for stage in running_in(pipeline):
        sources = [body_of(x).source.name for x in stage.inputs]
        for rate in [rates[name] for name in sources if name in rates]:
            period = math.lcm(period, (rate / stage.kernel.stride).denominator)
            rates[stage.name] = stage.rate(rate)
    return period


def measures_of(pipeline: Pipeline) -> dict[Measure, int]:
    found = {}
    for stage in running_in(pipeline):
        found[Measure(stage.name)] = stage.size
        for index, cells in enumerate(stage.inputs):
            found[Measure(stage.name, "length", index)] = cells.length
            found[Measure(stage.name, "stop", index)] = body_of(cells).stop
    return found


def certain(pipeline: Pipeline, cells: Count, measures: Mapping[Measure, Count]) -> Counts:
    """How many cells each stage can make from so many, without the end of the clip."""
    done: Counts = {}
    for stage in pipeline.stages:
        is_ready = _is_ready(stage, done)
        if not isinstance(stage, Running):
            done[stage.name] = is_ready
        elif counts := [*_available(stage, done, measures)]:
            done[stage.name] = only_if(is_ready, stage.count(reduce(smaller, counts)))
        else:
            own = measures[Measure(stage.name)] if isinstance(stage, Generated) else cells
            done[stage.name] = only_if(is_ready, larger(own, 0))
    return done


def _is_ready(stage: Stage, done: Counts) -> Count:
    """True once its fixed operands, and the heads of the others, have been made."""
    is_ready = not stage.is_late
    for x in stage.operands:
        for source, _, stop in x.head if isinstance(x, Splice) else [Excerpt(x, 0, 0)]:
            if isinstance(source, Running):
                is_ready = is_ready & (done[source.name] >= stop)
            else:
                is_ready = is_ready & done.get(source.name, True)  # Constants are not listed.
    return is_ready


def _available(stage: Running, done: Counts, measures: Mapping[Measure, Count]) -> Iterator[Count]:
    """For each running operand, how many of its cells are certain."""
    for index, cells in enumerate(stage.inputs):
        source, start, _ = body_of(cells)
        count = larger(done[source.name] - start, 0) if start else done[source.name]
        if (stop := measures.get(Measure(stage.name, "stop", index))) is not None:
            count = larger(smaller(count, stop - start), -cells.lead)
        yield cells.lead + count


def _depths(pipeline: Pipeline, *, is_late: bool) -> Counts:
    """For each running stage, how far from its start or its end the fixed ones read it."""
    found: Counts = {}
    for stage in pipeline.stages:
        if isinstance(stage, Fixed) and stage.is_late == is_late:
            for source, start, stop in _running_excerpts(stage):
                assert isinstance(source, Running)
                depth = source.size - start if is_late else stop
                found[source.name] = max(found.get(source.name, 0), depth)
    return found


def _running_excerpts(stage: Fixed) -> list[Excerpt]:
    excerpts = [excerpt for x in stage.operands if isinstance(x, Splice) for excerpt in x.head]
    return [excerpt for excerpt in excerpts if isinstance(excerpt.source, Running)]


class Timing:
    """Fits laws to the lengths in several recordings, and from those counts for any length."""

    def __init__(self, pipelines: Sequence[Pipeline]) -> None:
        """They have the same running stages. The last one is of the longest clip."""
        self.pipeline = pipeline = pipelines[0]
        self._stages = running_in(pipeline)
        found = [*map(measures_of, pipelines)]
        self._values = {key: tuple(each[key] for each in found) for key in found[0]}
        self._laws: dict[Measure, Law] = {}
        self._excess: Counts = {}  # Cells that a stage has beyond its own formula.
        self._rates = {Measure(pipeline.input.name): Fraction(1)}
        self._known = [Measure(pipeline.input.name)]  # The measures that a law may refer to.
        self.period = 1  # After so many cells, all the stages are in step again.
        for stage in self._stages[1:]:
            self._fit_stage(stage)
        self._tails = self._tail_depths(pipelines)
        self.is_periodic = all(stage.is_periodic and self.rate(stage) for stage in self._stages)
        self.steady = self._first(self._is_steady)  # From here on, pushes repeat with the period.
        heads = _depths(pipeline, is_late=False)
        needed = {
            stage.name: 2 + 2 * max(heads.get(stage.name, 0), self._tails.get(stage.name, 0))
            for stage in self._stages
            if self.rate(stage)
        }
        self.long = self._first(partial(self._is_long, needed))

    def rate(self, stage: Stage) -> Fraction:
        """Its cells for each cell of the clip."""
        return self._rates[Measure(stage.name)]

    def _fit_stage(self, stage: Running) -> None:
        size, rates = Measure(stage.name), set[Fraction]()
        if isinstance(stage, Generated):
            self._fit(stage, size, None)
        for index, cells in enumerate(stage.inputs):
            source, start, _ = body_of(cells)
            whole = Measure(source.name)
            stop, length = (Measure(stage.name, kind, index) for kind in ("stop", "length"))
            if self._values[stop] != self._values[whole]:
                self._fit(stage, stop, whole)
                if self._rates[whole] not in (0, self._rates[stop]):
                    raise RefusalError(stage.module, VARIES)
                whole = stop
            rates.add(self._rates[whole])
            self._fit(stage, length, whole, otherwise=Law({whole: cells.lead - start}))
        if len(rates) > 1:
            raise RefusalError(stage.module, VARIES)
        for rate in rates:
            self._rates[size] = stage.rate(rate)
            self._repeat(rate / stage.kernel.stride)
            given = self._values[Measure(stage.name, "length")]
            sizes = zip(self._values[size], map(stage.length, given), strict=True)
            self._excess[stage.name] = min(a - b for a, b in sizes)
            if (stage.kernel.stride, stage.spread) != (1, 1):
                self._known.append(size)

    def _repeat(self, rate: Fraction) -> None:
        """Lengthens the period, so that this rate gives whole cells in it."""
        self.period = math.lcm(self.period, rate.denominator)

    def _fit(
        self, stage: Stage, measure: Measure, own: Measure | None, otherwise: Law | None = None
    ) -> None:
        if (law := self._law(self._values[measure], own) or otherwise) is None:
            raise RefusalError(stage.module, VARIES)
        rate = min([self._rates[each] for each in law.shifts], default=Fraction(0))
        self._laws[measure], self._rates[measure] = law, rate * law.ratio
        self._repeat(rate / law.multiple / law.ratio.denominator)
        if law.multiple > 1:
            self._known.append(measure)

    def _law(self, values: Values, own: Measure | None) -> Law | None:
        """The simplest law that fits. Where several would, it gives the least length of them."""
        if len({*values}) == 1:
            return Law({}, offset=values[0])
        nearest = [own] if own else []
        for measures in (nearest, self._known):
            gaps = {
                m: {a - b for a, b in zip(values, self._values[m], strict=True)} for m in measures
            }
            if shifts := {m: min(gap) for m, gap in gaps.items() if len(gap) == 1}:
                return Law(shifts)
        # The code may have rounded one, as to pad to whole frames.
        multiple = math.gcd(*[value - values[0] for value in values])
        offset = values[0] % multiple
        for measure in [*nearest, *self._known]:
            gap = [a - offset - b for a, b in zip(values, self._values[measure], strict=True)]
            if max(gap) - min(gap) < multiple:
                return Law({measure: max(gap)}, multiple, offset)
        # The code may have taken the shorter of two tensors.
        sizes = [m for m in self._rates if m.kind == "size"]
        shifts = {m: 0 for m in sizes if min(np.subtract(self._values[m], values)) == 0}
        shortest = tuple(map(min, zip(*[self._values[m] for m in shifts], strict=True)))
        return Law(shifts) if shortest == values else self._by_ratio(values)

    def _by_ratio(self, values: Values) -> Law | None:
        """As a resampler ends its result, at `ceil(441 * length / 160)`."""
        for measure in self._known:
            given = self._values[measure]
            ratio = Fraction(values[-1] - values[0], given[-1] - given[0] or 1)
            ratio = ratio.limit_denominator(_MAX_DENOMINATOR)
            above, below = ratio.as_integer_ratio()
            gap = [a * below - b * above for a, b in zip(values, given, strict=True)]
            if ratio > 0 and max(gap) - min(gap) < below:
                return Law({measure: max(gap)}, ratio=ratio)
        return None

    def _tail_depths(self, pipelines: Sequence[Pipeline]) -> Counts:
        """A border may be wider at a length that was not recorded, if it varies at all."""
        found, stages = [_depths(each, is_late=True) for each in pipelines], self._stages
        depths = {stage: [each.get(stage.name, 0) for each in found] for stage in stages}
        for stage, (*near, far) in depths.items():
            if far > max(near) + self.period * self.rate(stage):
                raise RefusalError(stage.module, VARIES)
        return {
            stage.name: 2 * max(each) - min(each) for stage, each in depths.items() if any(each)
        }

    def _least_lengths(self, cells: Count) -> dict[Measure, Count]:
        found = {Measure(self.pipeline.input.name): cells}
        for stage in self._stages[1:]:
            lengths = []
            for index in range(len(stage.inputs)):
                for measure in (
                    Measure(stage.name, "stop", index),
                    Measure(stage.name, "length", index),
                ):
                    if measure in self._laws:
                        found[measure] = self._laws[measure].value(found)
                lengths.append(found[measure])
            size = Measure(stage.name)
            if lengths:
                found[size] = stage.length(reduce(larger, lengths)) + self._excess[stage.name]
            else:
                found[size] = self._laws[size].value(found)
        return found

    def progress(self, cells: int) -> Progress:
        if not cells:
            zeros = dict.fromkeys([stage.name for stage in self.pipeline.stages], 0)
            return Progress(zeros, zeros)
        lengths = self._least_lengths(cells)
        done = certain(self.pipeline, cells, lengths)
        kept = {**done}

        def keep(source: Stage, first: int) -> None:
            kept[source.name] = max(min(kept[source.name], first), 0)

        for stage in self.pipeline.stages:
            if isinstance(stage, Running):
                first, _ = stage.reads(done[stage.name], done[stage.name] + 1)
                for each in stage.inputs:
                    keep(body_of(each).source, body_of(each).start + max(first - each.lead, 0))
                if stage.name in self._tails:
                    keep(stage, lengths[Measure(stage.name)] - self._tails[stage.name])
            elif isinstance(stage, Fixed) and not (stage.is_late or done[stage.name]):
                for source, start, _ in _running_excerpts(stage):
                    keep(source, start)
        return Progress(done, kept)

    def outgrown(self, cells: int) -> Stage | None:
        """A stage that reads a table, such as of positions, which is too short for such a clip."""
        if self.is_periodic:
            return None
        lengths = self._least_lengths(cells)
        for stage in self._stages:
            for index, each in enumerate(stage.inputs):
                source = body_of(each).source
                stop = lengths.get(Measure(stage.name, "stop", index), 0)
                if not self.rate(source) and stop > lengths[Measure(source.name)]:
                    return stage
        return None

    def _is_long(self, needed: Counts, cells: int) -> bool:
        """If not, a recording may be ambiguous: an axis of one cell looks like a broadcast."""
        done, lengths = self.progress(cells).done, self._least_lengths(cells)
        return all(done[name] >= count for name, count in needed.items()) and all(
            lengths.get(Measure(stage.name, "stop", index), ENDLESS) - body_of(each).start > 1
            for stage in self._stages
            if self.rate(stage)
            for index, each in enumerate(stage.inputs)
        )

    def _is_steady(self, cells: int) -> bool:
        """True if no stage still feels the start of the clip."""
        done, kept = self.progress(cells)
        for stage in self.pipeline.stages:
            if isinstance(stage, Running) and self.rate(stage):
                first, _ = stage.reads(done[stage.name], done[stage.name] + 1)
                if not kept[stage.name] or any(first <= each.lead for each in stage.inputs):
                    return False
            elif isinstance(stage, Fixed) and not (stage.is_late or done[stage.name]):
                return False
        return True

    def _first(self, holds: Callable[[int], bool]) -> int:
        """The fewest cells after which something holds, which then holds for good."""
        most = 1
        while not holds(most):
            if (most := most * 4) > _LONGEST_START:
                raise RefusalError(None, f"reaches further than {_LONGEST_START} cells")
        return bisect.bisect(range(most), False, most // 4, key=holds)

    def latency(self) -> int:
        """The most cells that an output cell waits for, after those at its own place."""
        most, stop = 0, self.steady + self.period + 1
        outputs = [stage for stage in self.pipeline.outputs if isinstance(stage, Running)]
        for start in range(1, stop, _BLOCK):
            cells = np.arange(start, min(start + _BLOCK, stop))
            done = certain(self.pipeline, cells, self._least_lengths(cells))
            for stage in outputs:
                rate = self.rate(stage)
                own = -(-(done[stage.name] + 1) * rate.denominator // rate.numerator)
                most = max(most, int((cells + 1 - own).max()))
        return most
