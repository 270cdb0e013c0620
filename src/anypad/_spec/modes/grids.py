"""The kind of boundary that joins square faces into a surface, such as a sphere.

A face grid is the mode of two axes at once, its *plane*: the rows and the columns. Around each
face lie eight regions, named by a direction (down, right) in which each entry is -1, 0 or 1. A
grid says only which sides are joined. What each region holds follows from that, by walking across
the seams: where the two ways round a corner end on the same face, four faces meet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

from anypad._checks import AdvisedError
from anypad._spec.modes.base import Choices, FindAxis, Mode
from anypad._symbolic import holds_now
from anypad._types import AxisName, Pair, Shape

# Each side, as an axis of the plane and a direction along it.
SIDES = {"top": (0, -1), "bottom": (0, 1), "left": (1, -1), "right": (1, 1)}
_SIDE_TOWARDS = {way: side for side, way in SIDES.items()}
_CORNERS = (-1, -1), (-1, 1), (1, -1), (1, 1)

# From (face, side) to (face, side, flipped), with each seam both ways.
Seams: TypeAlias = Mapping[tuple[int, str], tuple[int, str, bool]]


class Neighbour(NamedTuple):
    """A face, as it lies when it is unfolded beside another.

    The cell at position (r, c), modulo n, is found by reversing r and c as `flips` says, and then
    exchanging them if `swaps`.
    """

    face: int
    swaps: bool
    flips: tuple[bool, bool]

    def then(self, other: "Neighbour") -> "Neighbour":
        """A neighbour of this neighbour."""
        down, right = other.flips[::-1] if self.swaps else other.flips
        flips = self.flips[0] != down, self.flips[1] != right
        return Neighbour(other.face, self.swaps != other.swaps, flips)


class Wedge(NamedTuple):
    """A corner where three faces meet. Each of two neighbours gives the half that is nearer to it.

    The edge cell of each is repeated up to the diagonal, where they are averaged. With `slides`,
    the cells next to the edge cell are used instead, so that the edge cell lies on the diagonal.
    """

    past_rows: Neighbour
    past_columns: Neighbour
    slides: bool = False


Region: TypeAlias = Neighbour | Wedge | str  # A string is the field of the fill that it holds.


def neighbour(seams: Seams, face: int, axis: int, direction: int) -> Neighbour | None:
    link = seams.get((face, _SIDE_TOWARDS[axis, direction]))
    if link is None:
        return None
    other_face, other_side, flips_along = link
    other_axis, other_direction = SIDES[other_side]
    flips_across = direction == other_direction
    flips = (flips_across, flips_along) if axis == 0 else (flips_along, flips_across)
    return Neighbour(other_face, swaps=axis != other_axis, flips=flips)


def round_corner(seams: Seams, face: int, directions: Pair, first_axis: int) -> Neighbour | None:
    """Where a walk ends that crosses one seam along `first_axis`, and then one along the other."""
    first = neighbour(seams, face, first_axis, directions[first_axis])
    axis = 1 - first_axis
    if first is None:
        return None
    direction = -directions[axis] if first.flips[axis] else directions[axis]
    second = neighbour(seams, first.face, first_axis if first.swaps else axis, direction)
    return None if second is None else first.then(second)


def both_ways(links: Seams) -> dict[tuple[int, str], tuple[int, str, bool]]:
    return {**links, **{(g, t): (f, s, flipped) for (f, s), (g, t, flipped) in links.items()}}


@dataclass(frozen=True)
class FaceGrid(Mode):
    """A subclass defines the seams, the field `corners`, and `vector_axis` if it takes vectors."""

    face_axis: AxisName
    _plane: Pair | None = field(default=None, repr=False, kw_only=True)  # A plan sets it.

    def __post_init__(self) -> None:
        super().__post_init__()
        corners = self.corners  # type: ignore[attr-defined]
        if corners is None or (isinstance(corners, str) and corners != "blend"):
            raise ValueError(
                f"{type(self).__name__}'s corners must be 'blend' or a number, but got {corners!r}"
            )

    @property
    def seams(self) -> Seams:
        raise NotImplementedError

    @property
    def faces(self) -> int:
        raise NotImplementedError

    def for_profile(self, size: int) -> Mode:
        return self

    def for_coefficients(self) -> Mode | None:
        return None if self.operands else self.within(())

    @property
    def has_wedges(self) -> bool:
        """True if three faces meet at some corner."""
        seams = self.seams
        for face, _ in seams:
            for directions in _CORNERS:
                ends = [round_corner(seams, face, directions, axis) for axis in (0, 1)]
                if ends[0] is not None and ends[1] is not None and ends[0] != ends[1]:
                    return True
        return False

    def region(self, seams: Seams, face: int, directions: Pair) -> Region:
        if 0 in directions:
            axis = 0 if directions[0] else 1
            return neighbour(seams, face, axis, directions[axis]) or "outside"
        one, other = [round_corner(seams, face, directions, axis) for axis in (0, 1)]
        if one is None or other is None or one == other:
            return one or other or "outside"
        return self.wedge(seams, face, directions) if self._blends else "corners"

    def wedge(self, seams: Seams, face: int, directions: Pair) -> Region:
        """What a corner holds where three faces meet."""
        first, second = [neighbour(seams, face, axis, directions[axis]) for axis in (0, 1)]
        assert first is not None and second is not None
        return Wedge(first, second)

    @classmethod
    def operand_fields(cls) -> dict[str, Choices]:
        return {**super().operand_fields(), "corners": ("blend",)}

    @property
    def _blends(self) -> bool:
        return "corners" not in self.operands

    @property
    def components(self) -> Any:
        """The axis that holds a vector's components, or None."""
        return getattr(self, "vector_axis", None)

    @property
    def plane(self) -> Pair:
        assert self._plane is not None
        return self._plane

    @property
    def only_copies(self) -> bool:
        return self.components is None and not (self._blends and self.has_wedges)

    @property
    def arithmetic(self) -> tuple[str, str]:
        if self.components is not None:
            return "turns vectors", "leave out vector_axis"
        return "blends the corners where three faces meet", "fill them, as in corners=0"

    @property
    def wraps(self) -> bool:
        return True

    def plain_copy(self, missing: object) -> Mode:
        return self.within(()).with_operands(dict.fromkeys(self.operand_fields(), missing))

    def within(self, axes: Sequence[AxisName]) -> Self:
        """An array with no axis of components is a scalar field."""
        is_scalar = self.components is not None and self.components not in axes
        return self.with_operands({"vector_axis": None}) if is_scalar else self

    def widest_border(self, size: int) -> int:
        return size

    @property
    def other_axes(self) -> tuple[Any, ...]:
        vectors = () if self.components is None else (self.components,)
        return self.face_axis, *vectors, *(self._plane or ())

    def with_axis_numbers(self, find: FindAxis) -> Self:
        name = type(self).__name__
        axes: dict[str, Any] = {"face_axis": find(self.face_axis, f"{name}'s face_axis")}
        if self.components is not None:
            axes["vector_axis"] = find(self.components, f"{name}'s vector_axis")
        if self._plane is not None:
            axes["_plane"] = find(self._plane[0], name), find(self._plane[1], name)
        return replace(self, **axes)

    def on_plane(self, axes: Sequence[int], pairs: Mapping[int, Pair]) -> Self:
        """The grid with its plane, which is two of the axes that it is the mode of."""
        if self._plane is not None:
            return self
        plane = [axis for axis in axes if len(axes) == 2 or axis not in self.other_axes]
        if len(plane) > 2:  # One mode may serve a list of widths for all axes.
            plane = [axis for axis in plane if holds_now(abs(pairs[axis][0]) + abs(pairs[axis][1]))]
        if len(plane) != 2 or any(axis in self.other_axes for axis in plane):
            raise AdvisedError(
                f"{type(self).__name__} must be the mode of exactly two axes, the rows and the "
                f"columns of its faces, but it was given to axes {[*axes]}, and its faces lie "
                f"along axis {self.face_axis}.",
                "Name the two, as in axes=(-2, -1)",
                "Name the two, as in --axes=-2,-1",
            )
        return replace(self, _plane=(min(plane), max(plane)))

    def check_shape(self, shape: Shape, pairs: Mapping[int, Pair]) -> None:
        name, (rows, columns) = type(self).__name__, self.plane
        face_axis: Any = self.face_axis
        if face_axis == self.components:
            raise ValueError(f"{name}'s face_axis and vector_axis are both axis {face_axis}")
        if holds_now(shape[rows] != shape[columns]):
            raise ValueError(
                f"{name} needs square faces, but axes {rows} and {columns} have lengths "
                f"{shape[rows]} and {shape[columns]}"
            )
        if holds_now(shape[face_axis] % self.faces != 0):
            raise ValueError(
                f"{name} has {self.faces} faces, so the length of its face_axis must be a multiple "
                f"of {self.faces}, but axis {face_axis} has length {shape[face_axis]}"
            )
        if self.components is not None and holds_now(shape[self.components] != 2):
            raise ValueError(
                f"{name}'s vector_axis must hold 2 components, but axis {self.components} has "
                f"length {shape[self.components]}"
            )
        for axis in [axis for axis in (face_axis, self.components) if axis is not None]:
            if any(holds_now(width > 0) for width in pairs.get(axis, ())):
                raise AdvisedError(
                    f"axis {axis} holds {name}'s {'faces' if axis == face_axis else 'vectors'}, "
                    "so it cannot be padded.",
                    "Name the rows and columns, as in axes=(-2, -1)",
                    "Name the rows and columns, as in --axes=-2,-1",
                )
