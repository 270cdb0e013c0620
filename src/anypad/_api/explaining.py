"""Prints the steps of a call on a NumPy array, for people who read or change the core.

Each is written as an assignment to slices of the extension, whose data starts at 0:

    y[-1:5, -2:6] = x[3:4 | 0:4 | 0:1, (0) | 0:6]
    y[-1:5, -2:0] = -1 * y[-1:5, 0:2 reversed] + 2 * fill2

`|` separates the runs that one axis reads, and `...` says that they repeat. A fill is in
parentheses, and `w(k)` is a weight that changes with the distance from the edge.
"""

import numpy as np

from anypad._api import requests
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.operands import fills_of
from anypad._engines.base import actions_of
from anypad._spec.fills import distinct_fills
from anypad._spec.modes.base import Run
from anypad._spec.modes.names import Modes
from anypad._steps.kinds import (
    ZERO,
    Action,
    Affine,
    Buffer,
    Copy,
    Ramp,
    Read,
    Segment,
    Step,
    Summary,
    step_of,
)
from anypad._toolkit import DType, HostToolkit
from anypad._types import Box, Widths


def steps_of(x: np.ndarray, widths: Widths, mode: Modes, *, adjoint: bool = False) -> str:
    """What `pad`, or `pad_adjoint`, hands to the engine, one line for each action."""
    kit, engine = NUMPY.toolkit(x), NUMPY.engine(x)
    read = requests.read_adjoint if adjoint else requests.read_pad
    request = read(
        requests.ArrayInfo(x.shape, NUMPY.dimensions(x), kit), (widths, mode, None, None)
    )
    plan = requests.plan_of(request, kit)
    fills = fills_of(NUMPY, x, plan, request.modes, kit)
    operands = distinct_fills(fills)
    actions = actions_of(request.action, plan, fills, operands, kit, engine, x.strides)
    if actions is None:
        return steps_of(kit.for_sums(x), widths, mode, adjoint=True)
    return "\n".join(map(_line, actions))


def _line(action: Action) -> str:
    step = step_of(action)
    written = _slices(Read(step.target), step.box)
    box = step.read_box if isinstance(step, Summary) else step.box
    reads = [_slices(read, box) for read in step.reads]
    if not isinstance(action, Step):
        weight = "" if isinstance(step, Copy) else f"{_weights(step)[action.term]} * "
        return f"{reads[action.term]} {'=' if action.assigns else '+='} {weight}{written}"
    if isinstance(step, Copy):
        return f"{written} = {reads[0]}"
    assert step.border is not None
    if isinstance(step, Affine):
        factor = f"conj({reads[1]})" if step.conjugates else reads[1]
        return f"{written} = affine({', '.join([reads[0], factor, *reads[2:]])})"
    if isinstance(step, (Ramp, Summary)):
        return f"{written} = {step.border.mode.name}({', '.join(reads)})"
    if step.coefficients:
        given = ", ".join(reads[step.addends :])
        return f"{written} = {' + '.join(f'w({given}) * {r}' for r in reads[: step.addends])}"
    terms = [f"{weight} * {read}" for weight, read in zip(_weights(step), reads, strict=True)]
    return f"{written} = {' + '.join(terms)}"


def _weights(step: Step) -> list[str]:
    """Each read's weight as text: a number, or `w(k)` if it varies with distance from the edge."""
    border = step.border
    assert border is not None
    if isinstance(step, Summary):
        return [f"{border.mode.share_of(1, border.size):g}"]  # type: ignore[attr-defined]
    kit = HostToolkit(np.float64, DType("float64", "float", 64), len(step.box))
    weights = step.weights(lambda axis, start, stop: kit.count(axis, start, min(stop, start + 64)))
    return [f"{values[0]:g}" if len(values) == 1 else "w(k)" for values in map(np.unique, weights)]


def _slices(read: Read, box: Box) -> str:
    if not any(read.buffer.box):
        return _name(read.buffer)
    tracks = dict(read.tracks)
    entries = {
        read.source_axis(axis): " | ".join(map(_segment, tracks[axis]))
        if axis in tracks
        else f"{start}:{stop}"
        for axis, (start, stop) in enumerate(box)
    }
    listed = [entries[axis] if span else ":" for axis, span in enumerate(read.buffer.box)]
    return f"{_name(read.buffer)}[{', '.join(listed)}]" + (f".T{read.order}" if read.order else "")


def _segment(segment: Segment) -> str:
    if segment.fill is not None:
        return f"({_name(segment.fill)})"
    runs = segment.runs()
    start, stop = segment.span
    repeats = sum(run.length for run in runs) < stop - start
    text = " | ".join(map(_run, runs))
    return f"{text} ..." if repeats else text


def _run(run: Run) -> str:
    start, stop = run.span()
    is_reversed = run.step < 0 and run.length > 1
    return f"{start}:{stop} reversed" if is_reversed else f"{start}:{stop}"


def _name(buffer: Buffer) -> str:
    if buffer.number == ZERO:
        return "0"
    return buffer.role if buffer.role in ("x", "y") else f"{buffer.role}{buffer.number}"
