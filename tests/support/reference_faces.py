"""Grids of faces, one cell at a time. It imports nothing from anypad.

A cube's ghost cell is found by folding its position in space over the edge. HEALPix is a table.
Each `cell` gives a list of (face, row, column, turn) to average, or None where three faces meet.
`turn` takes the source's components, along its columns and its rows, to those of the ghost cell.
"""

import functools

import numpy as np

X, Y, Z = np.eye(3, dtype=int)
CUBES = {  # The normal, the way that columns grow, and the way that rows grow.
    "fv3": [(X, Y, Z), (Y, -X, Z), (Z, -X, -Y), (-X, -Z, -Y), (-Y, -Z, X), (-Z, Y, X)],
    "belt": [(X, Y, Z), (Y, -X, Z), (-X, -Y, Z), (-Y, X, Z), (-Z, Y, X), (Z, Y, -X)],
    "opengl": [(X, -Z, -Y), (-X, Z, -Y), (Y, X, Z), (-Y, X, -Z), (Z, X, -Y), (-Z, -X, -Y)],
}
SAME = np.eye(2, dtype=int)


def depth(p, n):
    return max(-p, p - n + 1, 0)


@functools.cache
def cube_cell(layout, n, face, r, c, blends):
    a, b = depth(r, n), depth(c, n)
    if a and b:
        past_rows = cube_cell(layout, n, face, r, min(max(c, 0), n - 1), blends)
        past_columns = cube_cell(layout, n, face, min(max(r, 0), n - 1), c, blends)
        return past_rows * (a >= b) + past_columns * (b >= a) if blends else None
    # In half cells, so that the cube reaches from -n to n.
    normal, right, down = CUBES[layout][face]
    point, fold = n * normal + (2 * c + 1 - n) * right + (2 * r + 1 - n) * down, np.eye(3)
    if a or b:
        way = np.sign(r) * down if a else np.sign(c) * right
        fold = fold - np.outer(way + normal, way) + np.outer(way - normal, normal)
        hinge = n * (normal + way)
        point = hinge + fold @ (point - hinge)
    (found,) = [f for f, frame in enumerate(CUBES[layout]) if frame[0] @ point == n]
    there = np.array(CUBES[layout][found][1:])
    column, row = ((there @ point + n - 1) // 2).astype(int)
    return [(found, row, column, (np.array([right, down]) @ fold.T @ there.T).astype(int))]


def healpix_cell(n, face, r, c, blends):
    ring, a, b = "NES"[face // 4], depth(r, n), depth(c, n)
    region = "t" * (r < 0) + "b" * (r >= n) + "l" * (c < 0) + "r" * (c >= n)

    def at(name, shift, row=r % n, column=c % n):
        return [(4 * "NES".index(name) + (face + shift) % 4, row, column, SAME)]

    if not blends and region in (("tl", "br") if ring == "E" else ("tr", "bl")):
        return None
    if ring == "E" and region == "tl":
        first, second = at("N", 0, n - a, max(a - b - 1, 0)), at("N", -1, max(b - a - 1, 0), n - b)
        return first * (a >= b) + second * (b >= a)
    if ring == "E" and region == "br":
        first = at("S", -1, a - 1, min(n - a + b, n - 1))
        return first * (a >= b) + at("S", 0, min(n - b + a, n - 1), b - 1) * (b >= a)
    return {
        "": [at("N", 0), at("E", 0), at("S", 0)],
        "t": [at("N", 1, c, -1 - r), at("N", 0), at("E", 1)],
        "l": [at("N", -1, -1 - c, r), at("N", -1), at("E", 0)],
        "b": [at("E", 0), at("S", -1), at("S", -1, c, 2 * n - 1 - r)],
        "r": [at("E", 1), at("S", 0), at("S", 1, 2 * n - 1 - c, r)],
        "tl": [at("N", 2, -1 - r, -1 - c), None, at("N", 0)],
        "br": [at("S", 0), None, at("S", 2, 2 * n - 1 - r, 2 * n - 1 - c)],
        "tr": [at("N", 1), at("E", 1), at("S", 1)],
        "bl": [at("N", -1), at("E", -1), at("S", -1)],
    }[region][face // 4]


def padded(x, rows, columns, widths, side):
    """`side` is ("grid", layout, face axis, corners, vector axis). `widths` has two pairs."""
    _, layout, face_axis, corners, vector_axis = side
    faces, n = 12 if layout == "healpix" else 6, x.shape[rows]
    find = healpix_cell if layout == "healpix" else functools.partial(cube_cell, layout)
    axes = [face_axis, rows, columns, *([] if vector_axis is None else [vector_axis])]
    x = np.moveaxis(x, axes, range(len(axes)))
    y = np.empty((len(x), *[n + sum(pair) for pair in widths], *x.shape[3:]), x.dtype)
    for face, i, j in np.ndindex(y.shape[:3]):
        sources = find(n, face % faces, i - widths[0][0], j - widths[1][0], corners == "blend")
        if sources is None:
            y[face, i, j] = corners
            continue
        cells = [x[face - face % faces + f, r, c] for f, r, c, _ in sources]
        if vector_axis is not None:
            cells = [np.tensordot(s[3], cell, 1) for s, cell in zip(sources, cells, strict=True)]
        y[face, i, j] = cells[0] if len(cells) == 1 else (cells[0] + cells[1]) / 2
    return np.moveaxis(y, range(len(axes)), axes)
