"""The native engine as Python sees it: its threads, which steps it takes, and two ways to run them.

`Native` prepares some steps of an eager call, and the portable engine may do the rest.
`dense_program` writes a whole job as bytes, which a program that XLA has compiled runs by itself.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from operator import call
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np

from anypad import _native, _settings
from anypad._engines.base import JobMemory, Stage, actions_of, memory_of
from anypad._engines.native.programs import FORMATS, Encoded, encode, float_name, has_numbers
from anypad._layout import Layout
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Interpolation, Reduction, period_of
from anypad._spec.plan import Plan
from anypad._steps.kinds import (
    FIRST_FILL,
    Action,
    Buffer,
    Copy,
    Ramp,
    Step,
    Summary,
    Track,
    Transposed,
    X,
    Y,
    step_of,
)
from anypad._steps.spheres import spheres_of
from anypad._toolkit import LONG_SUM, DType, Toolkit, is_number
from anypad._types import Array, Shape

# The limits of a sweep, in csrc/sweep.h and csrc/kernels.h.
_MAX_RANK = 15
_MAX_TERMS = 8
# A sweep adds cells one by one in their own dtype, so a longer float32 sum would lose digits.
_MAX_ADDENDS = 64
# A sweep lists every run, so a track may repeat only this often, except on the border's axis.
_MAX_PERIODS = 64


# The number of threads, and whether to borrow them from PyTorch's OpenMP runtime. Its threads spin
# for milliseconds after each operation. Borrowed, they start at once. Otherwise they compete with
# ours for the cores.
Team: TypeAlias = tuple[int, bool]

_FLAGS_FIELD = 6  # Of /proc/self/stat, counted from the one after the name.
_FORKED_WITHOUT_EXEC = 0x40


def _can_borrow_openmp() -> bool:
    """True on Linux, unless this process is a forked child, in which OpenMP would hang.

    This detects a fork before the import. The engine itself detects later ones.
    """
    status = "/proc/self/stat"
    if sys.platform != "linux" or not os.path.exists(status):
        return False
    with open(status, "rb") as file:
        after_name = file.read().rpartition(b")")[2]  # The program's name may hold any character.
    flags = int(after_name.split()[_FLAGS_FIELD])
    return not flags & _FORKED_WITHOUT_EXEC


_CAN_BORROW = _can_borrow_openmp()


def tensor_team() -> Team:
    return sys.modules["torch"].get_num_threads(), _CAN_BORROW


def array_team() -> Team:
    """The threads for arrays other than tensors.

    They borrow OpenMP's only on the main thread, and only if PyTorch uses as many threads. OpenMP
    would start a separate team for each other calling thread.
    """
    threads = _settings.get_num_threads()
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    is_main = threading.current_thread() is threading.main_thread()
    return threads, bool(_CAN_BORROW and is_main and torch_threads and torch_threads() == threads)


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
            return len({fill.number for fill in action.reads[0].fills}) <= 1
        if isinstance(action, Transposed) and action.assigns:
            return float_name(self.dtype) in FORMATS
        step = step_of(action)
        if float_name(self.dtype) not in ("float32", "float64") or len(step.box) > _MAX_RANK:
            return False
        if step.addends > _MAX_TERMS or (step.coefficients and not has_numbers(step)):
            return False
        if self.dtype.bits < 64 and _addends(action) > _MAX_ADDENDS:
            return False
        return _takes_mode(action) and all(
            _has_few_runs(step, track) for read in step.reads for track in read.tracks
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
        self,
        actions: Sequence[Action],
        memory: JobMemory,
        fills: Sequence[Array],
        *,
        is_whole: bool,
    ) -> Stage:
        count = FIRST_FILL + len(fills) if is_whole else len(memory.strides)
        code, constants, walls = encode(actions, memory, self.dtype, self.itemsize, count)
        run, (export, team) = _native.Program(code, constants, _settings.isa).run, self.exporter
        # x may be a stored array or None, so it is exported only if it is read.
        export_x = export if any(map(touches_x, actions)) else _not_exported
        exports = [self.fill_bytes if is_number(fill) else export for fill in fills]
        exports += [export] * (count - FIRST_FILL - len(fills))
        if walls:
            cells = {
                b.number for a in actions for b in _buffers_read(step_of(a)) if not b.is_number
            }
            for index in range(len(fills)):
                if FIRST_FILL + index not in cells:  # It is only a coefficient, for the table.
                    exports[index] = _not_exported
            return lambda x, y, *more: run(
                team, export_x(x), export(y), *map(call, exports, more), walls.table(more)
            )
        if not exports:
            return lambda x, y: run(team, export_x(x), export(y))
        return lambda x, y, *more: run(team, export_x(x), export(y), *map(call, exports, more))


def _takes_mode(action: Action) -> bool:
    step = step_of(action)
    if step.border is None:
        return True
    mode = step.border.mode
    if mode.has_complex_weights:
        return False
    if isinstance(step, Summary):
        return isinstance(mode, Reduction) and mode.averages
    if isinstance(action, Ramp) and isinstance(mode, Interpolation) and not mode.is_straight:
        return False
    return step.border.width <= LONG_SUM  # The weights are a table, which grows with the width.


def _has_few_runs(step: Step, track: Track) -> bool:
    if len(track.segments) != 1:
        return False
    if step.border is not None and track.axis == step.border.axis:
        return True
    return step.shape[track.axis] <= _MAX_PERIODS * period_of(track.segments[0].cycle)


def _addends(action: Action) -> int:
    """Roughly how many gradient cells a transposed read adds into any one source cell."""
    if not isinstance(action, Transposed):
        return 0
    read, count = action.read, 1
    tracks = dict(read.tracks)
    for axis, length in enumerate(action.step.shape):
        if read.buffer.box[read.source_axis(axis)] is None:
            count *= length
        elif axis in tracks:
            count *= 1 + length // period_of(tracks[axis][0].cycle)
    return count


def _buffers_read(step: Step) -> list[Buffer]:
    return [buffer for read in step.reads for buffer in (read.buffer, *read.fills)]


def _not_exported(_: object) -> None:
    """Stands for a buffer that the program does not touch."""


def touches_x(action: Action) -> bool:
    step = step_of(action)
    return X in [step.target.number, *[read.buffer.number for read in step.reads]]


def dense_program(
    action: str, plan: Plan, fills: Fills, operands: Sequence[Array], kit: Toolkit, itemsize: int
) -> bytes | None:
    """A whole job on dense arrays in C order, as the bytes that csrc/xla.h describes."""
    shapes: list[Shape] = [plan.shape, plan.padded_shape, *[fill.shape for fill in operands]]
    layouts = [Layout.dense(shape, range(len(shape)), itemsize) for shape in shapes]
    program = _whole_program(action, plan, fills, operands, kit, layouts)
    if program is None:
        return None
    result = X if action == "pad_adjoint" else Y
    head = np.array([result, len(program.code), *program.code], np.int64)
    return head.tobytes() + program.constants


def _whole_program(
    action: str,
    plan: Plan,
    fills: Fills,
    operands: Sequence[object],
    kit: Toolkit,
    layouts: Sequence[Layout],
) -> Encoded | None:
    """A whole job as a program, or None if the engine does not take every step.

    `layouts` has the layouts of x, y and each operand.
    """
    spheres = spheres_of(plan)
    if spheres is not None:
        plan, layouts = spheres.plan, [*map(spheres.layout, layouts)]
        views = [SimpleNamespace(shape=layout.shape) for layout in layouts[FIRST_FILL:]]
        fills, operands = spheres.fills(fills, operands, views), views
    itemsize = layouts[X].itemsize
    engine = NativeSteps(kit.info, itemsize)
    actions = actions_of(action, plan, fills, operands, kit, engine, layouts[Y].strides)
    if actions is None or not all(map(engine.takes, actions)):
        return None
    result = layouts[X if action == "pad_adjoint" else Y]
    memory = memory_of(actions, [layout.strides for layout in layouts], result)
    program = encode(actions, memory, kit.info, itemsize, len(layouts))
    return None if program.walls else program  # Their table is made in Python, at each call.


def stack(
    exporter: BufferExport, items: Sequence[Array], starts: list[int], batch: Array, fill: bytes
) -> None:
    """Copies dense items into the slots of a dense batch, and fills the rest.

    `starts` has each item's offset within its slot, in bytes.
    """
    export, team = exporter
    _native.stack([*map(export, items)], starts, export(batch), fill, *team())
