"""The HEALPix grid: twelve faces of equal area, in three rings from north to south."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anypad._checks import as_positive
from anypad._spec.modes.grids import FaceGrid, Region, Seams, Wedge, both_ways, round_corner
from anypad._types import Pair

_NORTH, _EQUATOR, _SOUTH = 0, 4, 8  # The first face of each ring.
_MAX_NSIDE = 1 << 14  # Its indices take 26 GB.
_SEAMS = both_ways(
    {
        (ring + k, side): (other_ring + (k + shift) % 4, other_side, False)
        for ring, side, other_ring, shift, other_side in [
            (_NORTH, "top", _NORTH, 1, "left"),
            (_NORTH, "bottom", _EQUATOR, 0, "top"),
            (_NORTH, "right", _EQUATOR, 1, "left"),
            (_SOUTH, "top", _EQUATOR, 1, "bottom"),
            (_SOUTH, "left", _EQUATOR, 0, "right"),
            (_SOUTH, "right", _SOUTH, 1, "bottom"),
        ]
        for k in range(4)
    }
)


@dataclass(frozen=True)
class HEALPix(FaceGrid):
    """Continue each of the twelve faces of a HEALPix sphere into its neighbours.

    >>> faces = np.arange(12.0).reshape(12, 1, 1)
    >>> pad(faces, 1, HEALPix(0), axes=(1, 2))[0]
    array([[2., 1., 1.],
           [3., 0., 5.],
           [3., 4., 8.]])

    It is the mode of two axes at once, the rows and the columns of the faces.

    Args:
        face_axis: The axis of the faces, with twelve for each sphere, in the layout of NVIDIA's
            earth2grid.
        corners: What a corner holds where three faces meet: "blend", which mixes the two neighbours
            and needs floating-point data, or a number to fill it with.

    Raises:
        ValueError: If `corners` is text other than "blend".
    """

    corners: Any = field(default="blend", kw_only=True)

    @property
    def seams(self) -> Seams:
        return _SEAMS

    @property
    def faces(self) -> int:
        return 12

    @property
    def has_wedges(self) -> bool:
        return True

    def wedge(self, seams: Seams, face: int, directions: Pair) -> Region:
        if _EQUATOR <= face < _SOUTH:
            wedge = super().wedge(seams, face, directions)
            assert isinstance(wedge, Wedge)
            return Wedge(wedge.past_rows, wedge.past_columns, slides=True)
        # A polar face sees the next of its ring there, by way of the equator.
        towards_equator = 1 if face < _EQUATOR else -1
        found = round_corner(seams, face, directions, directions.index(towards_equator))
        assert found is not None
        return found

    @staticmethod
    def indices(nside: int, *, nest: bool = False) -> np.ndarray:
        """The HEALPix pixel number of each cell of the twelve faces.

        >>> HEALPix.indices(2)[0]
        array([[ 0,  5],
               [ 4, 13]])

        `sky[..., indices]` turns a map into faces, and assigning to it turns them back.

        Args:
            nside: The length of a face's side, at most 16384.
            nest: True for a map in nested order, and False for one in ring order.

        Returns:
            An integer array of shape (12, nside, nside).

        Raises:
            ValueError: If `nside` is out of range, or is not a power of two in nested order.
        """
        n = as_positive(nside, "nside")
        if n > _MAX_NSIDE:
            raise ValueError(f"nside can be at most {_MAX_NSIDE}, but got {n}")
        if nest and n & (n - 1):
            raise ValueError(f"the nested order needs an nside that is a power of two, but got {n}")
        faces, rows, columns = np.indices((12, n, n), np.int64, sparse=True)
        if not nest:
            return _ring_indices(n, faces, rows, columns)
        # The bits of the two coordinates alternate. Both count from the face's southern corner.
        spread = sum(((n - 1 - rows) >> bit & 1) << 2 * bit for bit in range(n.bit_length()))
        return np.asarray(faces * n * n + spread + 2 * np.swapaxes(spread, 1, 2))


def _ring_indices(n: int, faces: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Pixels are numbered eastwards along each circle of latitude, from the north."""
    ring = faces // 4 * n + rows + columns + 1
    quarter = np.minimum(np.minimum(ring, 4 * n - ring), n)  # A quarter of the ring's pixels.
    polar = np.where(
        ring < n, 2 * quarter * (quarter - 1), 12 * n * n - 2 * quarter * (quarter + 1)
    )
    first = np.where(quarter < n, polar, 2 * n * (n - 1) + 4 * n * (ring - n))
    # In half pixels. The middle of an equatorial face is at a multiple of 90 degrees.
    longitude = (2 * (faces % 4) + (faces // 4 != 1)) * quarter + columns - rows
    return np.asarray(first + longitude // 2 % (4 * quarter))
