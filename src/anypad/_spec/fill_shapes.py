"""Checks the shape of an array fill, and finds which span of each axis it covers."""

from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Axis, Border, Plan
from anypad._symbolic import holds_now
from anypad._types import Shape, Span


def fill_spans(
    shape: Shape, border: Border, plan: Plan, what: str = "fill"
) -> list[tuple[Span | None, bool]]:
    """For each axis, where a fill lies (None if it broadcasts), and whether it lacks corners."""
    rank, what = len(plan.axes), what if len(what) > 1 else f"coefficient {what}"
    if len(shape) > rank:
        raise ValueError(
            f"the {what} has shape {shape}, but the array has {rank} axes. A {what} is a number, "
            "or an array that broadcasts from the last axis"
        )
    if len(shape) == 1 < rank and plan.axes[-1].borders:
        raise ValueError(
            f"the {what} has shape {shape}, which is ambiguous when the last axis is padded. Give "
            "it two axes or more: a[None, :] runs along the last axis, and a[:, None] along the "
            "one before. For a colour, leave the channels out of axes="
        )
    spans: list[tuple[Span | None, bool]] = [(None, False)] * (rank - len(shape))
    for axis, length in zip(plan.axes[len(spans) :], shape, strict=True):
        choices = [] if holds_now(length == 1) else fitting_spans(axis, border, plan)
        fits = [c for c in choices if holds_now(c[0][1] - c[0][0] == length)][:1]
        if not (fits or holds_now(length == 1)):
            lengths = " or ".join(dict.fromkeys(["1", *[f"{b - a}" for (a, b), _ in choices]]))
            raise ValueError(
                f"the {what} of axis {border.axis} has shape {shape}, which does not fit an array "
                f"of shape {plan.shape}. It must broadcast: its length along axis {axis.number} "
                f"must be {lengths}"
            )
        spans.append(fits[0] if fits else (None, False))
    return spans


def fitting_spans(axis: Axis, border: Border, plan: Plan) -> list[tuple[Span, bool]]:
    """The spans that a fill of `border` may cover on one axis, and whether each lacks corners.

    If several have the fill's length, the first is used.
    """
    if isinstance(border.mode, FaceGrid) and axis.number in border.mode.plane:
        return []
    if axis.number == border.axis:
        return [] if border.mode.reads_data else [(border.uncropped_span, False)]
    is_earlier = axis.number < border.axis
    spans = [((0, axis.size), is_earlier)]
    if axis.borders and holds_now(axis.size == 0):
        spans = []  # It has no cell to make the corners from.
    if is_earlier:
        spans.append((axis.uncropped_span, False))
        # A mode that reads across this axis may need cells that were cropped.
        if not any(axis.number in other.mode.other_axes for other in plan.borders):
            spans.append((axis.span, False))
    return spans
