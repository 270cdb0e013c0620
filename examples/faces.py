"""Draws the faces of each layout with their halos, and lists the links of ECCO's 13 tiles."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from anypad import CubedSphere, Faces, HEALPix, pad
from examples import save

N, WIDTH = 8, 3

# Tiles 0 to 5 have rows that grow northwards, 6 is the Arctic, and 7 to 12 lie on their sides.
ECCO = {
    **{(tile, "bottom"): (tile + 1, "top", False) for tile in (0, 1, 3, 4, 5)},
    **{(tile, "right"): (tile + 3, "left", False) for tile in (0, 1, 2)},
    **{(tile, "right"): (tile + 1, "left", False) for tile in (6, 7, 8, 10, 11)},
    **{(tile, "bottom"): (tile + 3, "top", False) for tile in (7, 8, 9)},
    **{(tile, "right"): (12 - tile, "top", True) for tile in (3, 4, 5)},
    **{(tile, "bottom"): (12 - tile, "left", True) for tile in (10, 11, 12)},
    (2, "bottom"): (6, "left", True),
    (6, "bottom"): (10, "left", True),
}

# For each picture, its grids: a title, the mode, how many faces it has, and how many fit in a row.
PICTURES = {
    "healpix": [("HEALPix", HEALPix(0), 12, 4)],
    "cubes": [(f'"{name}"', CubedSphere(0, name), 6, 6) for name in ("fv3", "belt", "opengl")],
    "ecco": [("ECCO's tiles", Faces(0, ECCO, outside=1), 13, 7)],
}


def colours(faces: int) -> np.ndarray:
    """Each face has its own colour, which is darkest in row 0 and fades along each row."""
    rows, columns = np.indices((N, N, 1))[:2] / (N - 1)
    own = colormaps["tab20"]([0, 2, 4, 6, 8, 10, 12, 16, 18, 14, 1, 3, 5])[:faces, None, None, :3]
    return (own + (1 - own) * 0.45 * columns) * (0.6 + 0.4 * rows)


def picture(name: str) -> Figure:
    grids = PICTURES[name]
    _, _, faces, across = grids[0]
    down = -(-faces // across)
    figure = Figure((1.5 * across, (1.5 * down + 0.3) * len(grids)), layout="constrained")
    for part, (title, mode, _, _) in zip(
        figure.subfigures(len(grids), squeeze=False).flat, grids, strict=True
    ):
        part.suptitle(title)
        for face, image in enumerate(pad(colours(faces), WIDTH, mode, axes=(1, 2))):
            axes = part.add_subplot(down, across, face + 1)
            axes.imshow(image, extent=(-WIDTH, N + WIDTH, N + WIDTH, -WIDTH))
            axes.add_patch(Rectangle((0, 0), N, N, fill=False, color="white"))
            axes.text(N / 2, N / 2, str(face), color="white", size=18, ha="center", va="center")
            axes.set_axis_off()
    return figure


if __name__ == "__main__":
    for name in PICTURES:
        save(picture(name), f"{name}.png")
