"""Splits a face axis that holds several spheres into two axes: the spheres, and their faces.

A face grid has steps for each face that the axis holds. After the split the face axis holds only
one sphere, so the steps do not grow with the batch, and the batch may be symbolic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from anypad._layout import Layout
from anypad._spec.fills import Fills, shape_of
from anypad._spec.plan import Plan, whole_axis
from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Shape


@dataclass(frozen=True)
class Spheres:
    """Converts shapes, layouts, arrays and fills to the form with the face axis split."""

    axis: int  # Counted from the end, since a fill may lack its leading axes.
    faces: int
    plan: Plan  # With the axis split.

    def shape(self, shape: Shape) -> Shape:
        if len(shape) < -self.axis:
            return shape
        axis, length = len(shape) + self.axis, shape[self.axis]
        is_shared = isinstance(length, int) and length == 1
        spheres, faces = (1, 1) if is_shared else (length // self.faces, self.faces)
        return resized(shape, axis, spheres, faces)

    def layout(self, layout: Layout) -> Layout:
        shape, strides, itemsize = layout
        if len(shape) < -self.axis:
            return layout
        stride = strides[self.axis]
        strides = resized(strides, len(shape) + self.axis, stride * self.faces, stride)
        return Layout(self.shape(shape), strides, itemsize)

    def view(self, kit: Toolkit, array: Array) -> Array:
        """The array with its face axis split. That needs no copy, whatever the strides."""
        shape = shape_of(array)
        return array if len(shape) < -self.axis else kit.xp.reshape(array, self.shape(shape))

    def merged(self, kit: Toolkit, array: Array) -> Array:
        """The inverse of `view`."""
        shape, axis = tuple(array.shape), array.ndim + self.axis - 1
        return kit.xp.reshape(array, (*shape[:axis], shape[axis] * self.faces, *shape[axis + 2 :]))

    def fills(self, fills: Fills, operands: Sequence[object], views: Sequence[object]) -> Fills:
        """The fills of the split plan: keyed by its axes, with views in place of operands."""
        face_axis, found = len(self.plan.axes) + self.axis - 1, {}
        for (axis, is_after, field), fill in fills.items():
            same = [view for view, operand in zip(views, operands, strict=True) if operand is fill]
            moved = axis + 1 if axis >= face_axis else axis
            found[moved, is_after, field] = same[0] if same else fill
        return found


def spheres_of(plan: Plan) -> Spheres | None:
    """The split of a plan's face axis, or None if that axis does not hold several spheres.

    A cropped axis of known size gives None too, since only some of its faces need steps.
    """
    grid = plan.grid
    if grid is None:
        return None
    axis, faces = plan.axes[grid.face_axis], grid.faces  # type: ignore[call-overload]
    if not axis.is_symbolic and (axis.crops or axis.size <= faces):
        return None
    one = Plan(resized(plan.axes, axis.number, whole_axis(axis.number, faces)))
    split = one.batched(axis.size // faces, axis.number, is_symbolic=axis.is_symbolic)
    return Spheres(axis.number - len(plan.axes), faces, split)
