"""Grids of faces whose seams are given: any that a user lists, and those of a cube."""

import itertools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from anypad._checks import as_integer, check_flag
from anypad._spec.modes.grids import SIDES, FaceGrid, Seams
from anypad._types import AxisName

# Each face is three directions in space: its outward normal, and the ways that its columns and its
# rows grow.
CUBES = {
    "fv3": "+X+Y+Z +Y-X+Z +Z-X-Y -X-Z-Y -Y-Z+X -Z+Y+X",
    "belt": "+X+Y+Z +Y-X+Z -X-Y+Z -Y+X+Z -Z+Y+X +Z+Y-X",
    "opengl": "+X-Z-Y -X+Z-Y +Y+X+Z -Y+X-Z +Z+X-Y -Z-X-Y",
}

_DIRECTIONS = {"+X": 1, "+Y": 2, "+Z": 3, "-X": -1, "-Y": -2, "-Z": -3}


class _CubeSide(NamedTuple):
    """One side of a face. A direction in space is 1, 2 or 3, with its sign."""

    face: int
    name: str
    normal: int  # Of its face.
    outward: int  # From the middle of the face to this side.
    along: int


def _cube_seams(layout: str) -> Seams:
    sides = []
    for face, text in enumerate(layout.split()):
        normal, columns, rows = [_DIRECTIONS[text[at : at + 2]] for at in (0, 2, 4)]
        for name, (axis, sign) in SIDES.items():
            across, along = (rows, columns) if axis == 0 else (columns, rows)
            sides.append(_CubeSide(face, name, normal, sign * across, along))
    # Two sides are joined if each points along the normal of the other's face.
    return {
        (here.face, here.name): (there.face, there.name, here.along != there.along)
        for here, there in itertools.product(sides, sides)
        if here.outward == there.normal and there.outward == here.normal
    }


_CUBE_SEAMS = {name: _cube_seams(layout) for name, layout in CUBES.items()}


@dataclass(frozen=True)
class CubedSphere(FaceGrid):
    """Continue each of the six faces of a cube into its neighbours.

    >>> faces = np.arange(6.0).reshape(6, 1, 1)
    >>> pad(faces, 1, CubedSphere(0), axes=(1, 2))[0]
    array([[4.5, 5. , 3. ],
           [4. , 0. , 1. ],
           [3. , 2. , 1.5]])

    It is the mode of two axes at once, the rows and the columns of the faces.

    Args:
        face_axis: The axis of the faces, with six for each sphere.
        layout: The order and orientation of the faces: "fv3", "belt" (E3SM, DLWP-CS) or "opengl"
            (cube maps).
        corners: What a corner holds where three faces meet: "blend", which mixes the two neighbours
            and needs floating-point data, or a number to fill it with.
        vector_axis: An axis of length 2 that holds the components of a vector, along the columns
            and along the rows. They are rotated with the face.

    Raises:
        ValueError: If `layout` or `corners` is unknown.
    """

    layout: str = "fv3"
    _: KW_ONLY
    corners: Any = "blend"
    vector_axis: AxisName = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.layout, str) or self.layout.lower() not in CUBES:
            raise ValueError(
                f"CubedSphere's layout must be one of {[*CUBES]}, but got {self.layout!r}"
            )

    @property
    def name(self) -> str:
        return "cubed_sphere"

    @property
    def seams(self) -> Seams:
        return _CUBE_SEAMS[self.layout.lower()]

    @property
    def faces(self) -> int:
        return 6

    @property
    def has_wedges(self) -> bool:
        return True


@dataclass(frozen=True)
class Faces(FaceGrid):
    """Continue square faces into each other, across the seams that `links` lists.

    >>> strip = Faces(0, {(0, "right"): (1, "left", False)}, outside=-1)
    >>> pad(np.arange(2).reshape(2, 1, 1), 1, strip, axes=(1, 2))[0]
    array([[-1, -1, -1],
           [-1,  0,  1],
           [-1, -1, -1]])

    It is the mode of two axes at once, the rows and the columns of the faces.

    Args:
        face_axis: The axis of the faces.
        links: A dict from `(face, side)` to `(face, side, flipped)`, with each seam once or both
            ways. A side is "top" (row 0), "bottom", "left" or "right". `flipped` says that the
            indices along the two edges run opposite ways.
        corners: What a corner holds where three faces meet: "blend", which mixes the two neighbours
            and needs floating-point data, or a number to fill it with.
        vector_axis: An axis of length 2 that holds the components of a vector, along the columns
            and along the rows. They are rotated with the face.
        outside: The fill beyond a side that has no link.

    Raises:
        ValueError: If a link is malformed, or two links contradict each other.
    """

    links: Any  # It is kept as sorted pairs, so that the mode can be hashed.
    _: KW_ONLY
    corners: Any = "blend"
    vector_axis: AxisName = None
    outside: Any = 0

    fill_field: ClassVar[str] = "outside"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.links, (Mapping, list, tuple)):
            raise TypeError(f"links must be a dict, but got {self.links!r}")
        seams: dict[tuple[int, str], tuple[int, str, bool]] = {}
        for link in self.links.items() if isinstance(self.links, Mapping) else self.links:
            here, there, flipped = _read_link(link)
            for side, end in [(here, (*there, flipped)), (there, (*here, flipped))]:
                if seams.setdefault(side, end) != end:
                    raise ValueError(
                        f"the links contradict each other: they join {side} to {seams[side]}, "
                        f"and to {end}"
                    )
        object.__setattr__(self, "links", tuple(sorted(seams.items())))

    @property
    def seams(self) -> Seams:
        return dict(self.links)

    @property
    def faces(self) -> int:
        return 1 + max([face for (face, _), _ in self.links]) if self.links else 1


def _read_link(link: Any) -> tuple[tuple[int, str], tuple[int, str], bool]:
    try:
        (face, side), (other_face, other_side, flipped) = link
    except (TypeError, ValueError):
        raise ValueError(
            f"a link must map (face, side) to (face, side, flipped), but got {link!r}"
        ) from None
    check_flag(flipped, "a link's flipped")
    return _read_side(face, side), _read_side(other_face, other_side), bool(flipped)


def _read_side(given: object, side: object) -> tuple[int, str]:
    face = as_integer(given, "a link's face")
    if face < 0:
        raise ValueError(f"faces are numbered from 0, but a link names face {face}")
    if not isinstance(side, str) or side.lower() not in SIDES:
        raise ValueError(f"a link's side must be one of {[*SIDES]}, but got {side!r}")
    return int(face), side.lower()
