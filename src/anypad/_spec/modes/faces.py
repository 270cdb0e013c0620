"""Grids of faces whose seams are given: any that a user lists, and those of a cube."""

import itertools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from anypad._checks import as_integer, check_flag
from anypad._spec.modes.grids import SIDES, FaceGrid, Seams
from anypad._types import AxisName

# Each face is its outward normal, the way that its columns grow, and the way that its rows grow.
CUBES = {
    "fv3": "+X+Y+Z +Y-X+Z +Z-X-Y -X-Z-Y -Y-Z+X -Z+Y+X",
    "belt": "+X+Y+Z +Y-X+Z -X-Y+Z -Y+X+Z -Z+Y+X +Z+Y-X",
    "opengl": "+X-Z-Y -X+Z-Y +Y+X+Z -Y+X-Z +Z+X-Y -Z-X-Y",
}


def _cube_seams(layout: str) -> Seams:
    # A direction in space is 1, 2 or 3, with its sign. A frame is the rows', columns' and normal.
    frames = [
        [int(face[i] + str("XYZ".index(face[i + 1]) + 1)) for i in (4, 2, 0)]
        for face in layout.split()
    ]
    sides = [
        ((face, side), frame[2], sign * frame[axis], frame[1 - axis])
        for face, frame in enumerate(frames)
        for side, (axis, sign) in SIDES.items()
    ]
    # Two sides are joined if each points along the normal of the other's face.
    return {
        here: (*there, along != other_along)
        for (here, normal, way, along), (there, other_normal, other_way, other_along) in (
            itertools.product(sides, sides)
        )
        if way == other_normal and other_way == normal
    }


_CUBE_SEAMS = {name: _cube_seams(layout) for name, layout in CUBES.items()}


@dataclass(frozen=True)
class CubedSphere(FaceGrid):
    """Continue each of the six faces of a cube into its neighbours.

    It is the mode of the rows and the columns together. The faces lie along `face_axis`, six for
    each sphere, and `layout` is "fv3", "belt" or "opengl". `corners` is "blend", or a number to
    fill with. An axis named by `vector_axis` holds the components along the columns and along the
    rows, which turn with the face.

    >>> faces = np.arange(6.0).reshape(6, 1, 1)
    >>> pad(faces, 1, CubedSphere(0), axes=(1, 2))[0]
    array([[4.5, 5. , 3. ],
           [4. , 0. , 1. ],
           [3. , 2. , 1.5]])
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

    `links` maps `(face, side)` to `(face, side, flipped)`, each seam once or both ways. A side is
    "top" (row 0), "bottom", "left" or "right", and `flipped` says that the indices along the two
    edges run opposite ways. Past a side with no link lies `outside`. The other arguments are those
    of `CubedSphere`.

    >>> strip = Faces(0, {(0, "right"): (1, "left", False)}, outside=-1)
    >>> pad(np.arange(2).reshape(2, 1, 1), 1, strip, axes=(1, 2))[0]
    array([[-1, -1, -1],
           [-1,  0,  1],
           [-1, -1, -1]])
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
        return int(self.links[-1][0][0]) + 1 if self.links else 1


def _read_link(link: Any) -> tuple[tuple[int, str], tuple[int, str], bool]:
    try:
        (face, side), (other_face, other_side, flipped) = link
    except (TypeError, ValueError):
        raise ValueError(
            f"a link must map (face, side) to (face, side, flipped), but got {link!r}"
        ) from None
    check_flag(flipped, "a link's flipped")
    return _read_side(face, side), _read_side(other_face, other_side), bool(flipped)


def _read_side(face: Any, side: Any) -> tuple[int, str]:
    if as_integer(face, "a link's face") < 0:
        raise ValueError(f"faces are numbered from 0, but a link names face {face}")
    if not isinstance(side, str) or side.lower() not in SIDES:
        raise ValueError(f"a link's side must be one of {[*SIDES]}, but got {side!r}")
    return int(face), side.lower()
