"""Finds the source cells of a face grid's border, and joins its steps into one buffer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from anypad._spec.modes.base import Run
from anypad._spec.plan import Border, Plan
from anypad._steps.kinds import Buffer, Copy, Read, Segment, Step, Track
from anypad._steps.operands import Operands
from anypad._steps.reaches import Reaches
from anypad._toolkit import resized
from anypad._types import Box, Shape, Span


class Scheduler(Protocol):
    """What `FaceSources` needs of the scheduler in `schedule`."""

    plan: Plan
    steps: list[Step]
    operands: Operands
    strips: dict[Hashable, Buffer]  # The edge strips made so far, which all borders share.
    is_halo: bool
    concatenates: bool

    def scratch(self, box: tuple[Span | None, ...]) -> Buffer: ...

    def read(
        self, x: Buffer, across: Reaches, box: Box, read: Read, held: Buffer | None
    ) -> Read: ...


@dataclass(frozen=True)
class FaceSources:
    """Makes the reads for one border of a face grid, and schedules any scratch that they need."""

    scheduler: Scheduler
    x: Buffer
    across: Reaches
    border: Border
    held: Buffer | None

    def data(
        self, box: Box, tracks: tuple[Track, ...], order: Shape | None, edge: tuple[int, bool]
    ) -> Read:
        """A read of the data along `tracks`.

        Every cell that the tracks read must lie near `edge`, which is an axis of the data and a
        flag that is True for the end of that axis.
        """
        scheduler, own = self.scheduler, self.border.mode.other_axes
        padded = [r.axis.number for r in self.across if r.borders and r.axis.number not in own]
        held = self.held if padded or scheduler.is_halo else None
        read = scheduler.read(self.x, self.across, box, Read(self.x, tracks, order), held)
        is_whole = all(self.across[axis].has_all_data for axis in own)
        if not (scheduler.concatenates and is_whole and (held is not None or not padded)):
            return read
        # Each read of an array costs the adjoint an addition the size of that array. So all borders
        # read one of four thin edge strips instead.
        narrowed = [(r.axis.number, r.span) for r in self.across if r.is_narrowed]
        key = read.buffer.number, *edge, *padded, *narrowed
        if key not in scheduler.strips:
            scheduler.strips[key] = self.strip(read.buffer, *edge)
        return replace(read, buffer=scheduler.strips[key])

    def strip(self, source: Buffer, axis: int, from_end: bool) -> Buffer:
        """Copies the data along one edge of each face to scratch, as deep as any border reads."""
        scheduler, own = self.scheduler, self.border.mode.other_axes
        depth = max(b.width for b in scheduler.plan.borders if b.axis in own)
        size = self.across[axis].axis.size
        span = (size - depth, size) if from_end else (0, depth)
        box = tuple(r.inner if r.axis.number in own else r.span for r in self.across)
        strip = scheduler.scratch(resized(box, axis, span))
        limit = None if self.border.can_branch else (size - depth, 1)
        track = axis, (Segment(span, (Run(span[0], 1, depth),), span[0], None, limit),)
        scheduler.steps.append(Copy(strip, resized(box, axis, span), (Read(source, (track,)),)))
        return strip

    def fill(self, field: str) -> Read:
        return self.scheduler.operands.read(self.across, self.border, field)

    def joined(self, steps: Sequence[Step], axis: int) -> Read:
        """Redirects the steps into one scratch buffer, side by side along `axis`, and reads it."""
        box = resized(steps[0].box, axis, (steps[0].box[axis][0], steps[-1].box[axis][1]))
        scratch = self.scheduler.scratch(box)
        self.scheduler.steps += [
            replace(step, target=scratch, axis=axis, is_after=True) for step in steps
        ]
        return Read(scratch)

    def whole(self, bands: Sequence[Sequence[Step]]) -> Read:
        """Joins all bands of the border in one scratch buffer, and returns a read of it."""
        face_axis, *_, rows, _ = self.border.mode.other_axes
        reads = [self.joined(band, face_axis) for band in bands]
        if len(reads) == 1:
            return reads[0]
        return self.joined([Copy(r.buffer, r.buffer.box, (r,)) for r in reads], rows)  # type: ignore[arg-type]
