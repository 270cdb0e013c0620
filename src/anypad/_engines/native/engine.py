"""Which steps the native engine takes, and how arrays reach it."""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any, NamedTuple

from anypad import _native, _settings
from anypad._engines.base import Memory, Stage
from anypad._engines.native.programs import FORMATS, encode, float_name, has_numbers
from anypad._engines.native.teams import Team
from anypad._spec.modes.base import period_of
from anypad._spec.plan import Plan
from anypad._steps.kinds import (
    FIRST_FILL,
    Action,
    Copy,
    Ramp,
    Read,
    Step,
    Summary,
    Transposed,
    X,
    step_of,
)
from anypad._toolkit import LONG_SUM, DType, is_number
from anypad._types import Array

# The limits of a sweep, in csrc/sweep.h and csrc/kernels.h.
_MAX_RANK = 15
_MAX_TERMS = 8
# A sweep adds cells one by one in their own dtype, so a longer float32 sum would lose digits.
_MAX_ADDENDS = 64
# A sweep lists every run, so a track may repeat only this often, except on the border's axis.
_MAX_PERIODS = 64


class BufferExport(NamedTuple):
    """How a library's arrays reach the native engine, and which threads work on them."""

    export: Callable[[Array], object]
    team: Callable[[], Team]


class NativeSteps:
    """Says which steps the native engine takes. It needs only the dtype, and no array."""

    fuses = 1
    needs_rows = True

    def __init__(self, dtype: DType, itemsize: int) -> None:
        self.dtype, self.itemsize = dtype, itemsize

    def can_sum(self, plan: Plan) -> bool:
        return float_name(self.dtype) in FORMATS

    def takes(self, action: Action) -> bool:
        if isinstance(action, Copy):
            tracks = action.reads[0].tracks
            return len({s.fill.number for _, track in tracks for s in track if s.fill}) <= 1
        if isinstance(action, Transposed) and action.assigns:
            return float_name(self.dtype) in FORMATS
        step = step_of(action)
        if float_name(self.dtype) not in ("float32", "float64") or len(step.box) > _MAX_RANK:
            return False
        border = step.border
        mode: Any = border and border.mode
        if border is not None and mode.has_complex_weights:
            return False
        if step.coefficients and not has_numbers(step):
            return False
        if isinstance(step, Summary) and not mode.averages:
            return False
        if isinstance(action, Ramp) and not mode.is_straight:
            return False
        if (
            isinstance(action, Transposed)
            and self.dtype.bits < 64
            and _addends(action) > _MAX_ADDENDS
        ):
            return False
        if border is not None and not isinstance(step, Summary) and border.width > LONG_SUM:
            return False  # The weights are stored in a table, which grows with the width.
        return step.addends <= _MAX_TERMS and all(
            len(track) == 1
            and (
                (border is not None and axis == border.axis)
                or step.shape[axis] <= _MAX_PERIODS * period_of(track[0].cycle)
            )
            for read in step.reads
            for axis, track in read.tracks
        )


class Native(NativeSteps):
    """The native engine, bound to one dtype and to one library's buffer export."""

    def __init__(
        self,
        exporter: BufferExport,
        dtype: DType,
        itemsize: int,
        fill_bytes: Callable[[complex], bytes],
    ) -> None:
        super().__init__(dtype, itemsize)
        self.exporter, self.fill_bytes = exporter, fill_bytes

    def prepare(
        self, actions: Sequence[Action], memory: Memory, fills: Sequence[Any], *, is_whole: bool
    ) -> Stage:
        count = FIRST_FILL + len(fills) if is_whole else len(memory.strides)
        code, constants, walls = encode(actions, memory, self.dtype, self.itemsize, count)
        run, (export, team) = _native.Program(code, constants, _settings.isa).run, self.exporter
        # x may be a stored array or None, so it is exported only if it is read.
        export_x = export if any(map(touches_x, actions)) else lambda _: None
        exports = [self.fill_bytes if is_number(fill) else export for fill in fills]
        exports += [export] * (count - FIRST_FILL - len(fills))
        if walls:
            # A number that is only a coefficient needs no bytes, since it goes into the table.
            read = [r.buffer for action in actions for r in _all_reads(step_of(action))]
            cells = {buffer.number - FIRST_FILL for buffer in read if not buffer.is_number}
            exports = [e if i in cells or i >= len(fills) else type for i, e in enumerate(exports)]
            return lambda x, y, *more: run(
                team, export_x(x), export(y), *map(call, exports, more), walls.table(more)
            )
        if not exports:
            return lambda x, y: run(team, export_x(x), export(y))
        return lambda x, y, *more: run(team, export_x(x), export(y), *map(call, exports, more))


def _addends(action: Transposed) -> int:
    """Roughly how many gradient cells a transposed read adds into any one source cell."""
    read, count = action.read, 1
    tracks = dict(read.tracks)
    for axis, length in enumerate(action.step.shape):
        if read.buffer.box[read.source_axis(axis)] is None:
            count *= length
        elif axis in tracks:
            count *= 1 + length // period_of(tracks[axis][0].cycle)
    return count


def _all_reads(step: Step) -> list[Read]:
    fills = [s.fill for read in step.reads for _, track in read.tracks for s in track if s.fill]
    return [*step.reads, *map(Read, fills)]


def touches_x(action: Action) -> bool:
    step = step_of(action)
    return X in [step.target.number, *[read.buffer.number for read in step.reads]]


def stack(
    exporter: BufferExport, items: Sequence[Array], starts: list[int], batch: Array, fill: bytes
) -> None:
    """Copies dense items into the slots of a dense batch, and fills the rest.

    `starts` has each item's offset within its slot, in bytes.
    """
    export, team = exporter
    _native.stack([*map(export, items)], starts, export(batch), fill, *team())
