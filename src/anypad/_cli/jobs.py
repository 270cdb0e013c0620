"""What the flags ask of one array, and how to carry it out."""

from collections.abc import Callable
from typing import Any, TypeAlias

from anypad._api.padding import pad
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides
from anypad._spec.named import Padding
from anypad._types import Array, Shape

# The padding of each axis. `Constant(None)` stands for the default fill, which depends on the file.
Job: TypeAlias = dict[int, Padding]


def is_default(mode: Mode) -> bool:
    return isinstance(mode, Constant) and mode.value is None


def used_modes(job: Job) -> list[Mode]:
    return [mode for padding in job.values() for _, mode in padding.borders]


def with_modes(job: Job, change: Callable[[Mode], Mode]) -> Job:
    return {a: p._replace(modes=(change(p.modes[0]), change(p.modes[1]))) for a, p in job.items()}


def with_default(job: Job, fill: Any) -> Job:
    return with_modes(job, lambda mode: Constant(fill) if is_default(mode) else mode)


def cells_before(job: Job, axis: int) -> int:
    return job[axis].widths[0] if axis in job else 0


def padded_shape(shape: Shape, job: Job) -> Shape:
    return tuple(n + sum(job[axis].widths) if axis in job else n for axis, n in enumerate(shape))


def run(x: Array, job: Job, out: Array | None = None) -> Array:
    modes = {axis: Sides(*padding.modes) for axis, padding in with_default(job, 0).items()}
    return pad(x, {axis: padding.widths for axis, padding in job.items()}, modes, out=out)
