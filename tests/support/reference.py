"""Padding one cell at a time, straight from the definitions. It imports nothing from anypad.

A side is a tuple: a name, then its arguments, such as ("constant", 3) or ("neumann", 2, 0.5).
"""

import numpy as np
import reference_faces

STATISTICS = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}
FOLDS = {  # By pivot and point, (c, d): row n - 1 + k, column i reads x[n - k - d, c - i].
    "T": {"T": (0, 1), "U": (-1, 1), "V": (0, 2), "F": (-1, 2)},
    "F": {"T": (-1, 0), "U": (-2, 0), "V": (-1, 1), "F": (-2, 1)},
}


def cell(line, p, side, width):
    """The value at position p of a line whose data lies at 0 to n - 1."""
    n, (name, *arguments) = len(line), side
    if 0 <= p < n:
        return line[p]
    k = -p if p < 0 else p - n + 1
    edge, inward = (0, 1) if p < 0 else (n - 1, -1)
    about_edge, about_wall = edge + inward * k, edge + inward * (k - 1)

    def at(position):
        return cell(line, position, side, width)

    if name in STATISTICS:
        near = line[::inward][: arguments[0]]
        return STATISTICS[name](near)
    if name in ("dirichlet", "neumann", "robin"):
        mirror = about_edge if arguments[-1] else about_wall
        return wall_cell(side, line[mirror], line[edge], abs(mirror - p), inward)
    if name in ("polynomial", "linear", "fitted"):
        return weighted_cell(side, line[::inward], k, inward)
    if name == "bloch":
        factor, offset, *on_grid = arguments
        other = at(p + inward * (n - sum(on_grid)))
        return (other - offset) / factor if p < 0 else factor * other + offset
    return {
        "constant": lambda: arguments[0],
        "replicate": lambda: line[edge],
        "reflect": lambda: at(about_edge),
        "symmetric": lambda: at(about_wall),
        "circular": lambda: at(p + inward * n),
        "antireflect": lambda: 2 * line[edge] - at(about_edge),
        "antisymmetric": lambda: -at(about_wall),
        "extrapolate": lambda: line[edge] + k * (line[edge] - line[edge + inward]),
        "signed_reflect": lambda: arguments[0] * at(about_edge),
        "signed_symmetric": lambda: arguments[0] * at(about_wall),
        "linear_ramp": lambda: line[edge] + (arguments[0] - line[edge]) * k / width,
    }[name]()


def wall_cell(side, mirror, edge, cells_apart, inward):
    name, *arguments, on_grid = side
    if name == "dirichlet":
        return 2 * arguments[0] - mirror
    gap = cells_apart * arguments[-1]
    if name == "neumann":
        return mirror - inward * gap * arguments[0]
    a, b, value, _ = arguments
    if on_grid:
        return mirror + gap * (value - a * edge) / b
    return (2 * gap * value + (2 * b - a * gap) * mirror) / (2 * b + a * gap)


def weighted_cell(side, cells, k, inward):
    """`cells` start at the edge. A polynomial is found by solving for its coefficients."""
    name, first, *rest = side
    if name == "linear":
        return rest[0] + sum(w * c for w, c in zip(first[k - 1], cells, strict=False) if w)
    powers, rows, values, ghost = np.arange(first + 1.0), [], [], k
    positions = -np.arange(first + 1.0)
    if name == "fitted":
        (wall, *arguments, on_grid), skipped = (
            rest[0],
            int(rest[0][0] == "dirichlet" and rest[0][-1]),
        )
        a, b, value, spacing = {
            "dirichlet": lambda: (1, 0, *arguments, 1),
            "neumann": lambda: (0, -inward, *arguments),
            "robin": lambda: arguments,
        }[wall]()
        rows, values = [a * (powers == 0) + b / spacing * (powers == 1)], [value]
        inset, cells = 0 if on_grid else 0.5, cells[skipped:]
        positions, ghost = positions[skipped:][:first] - inset, k - inset
    matrix = np.array([*rows, *[position**powers for position in positions]])
    weights = np.linalg.solve(matrix.T, ghost**powers)
    return sum(w * c for w, c in zip(weights, [*values, *cells], strict=False))


def pole_cell(x, index, axis, p, side, longitudes_before, longitudes):
    name, longitude_axis, *options, sign = side
    n, index = x.shape[axis], list(index)
    k, column = -p if p < 0 else p - n + 1, index[longitude_axis] - longitudes_before
    if name == "fold":
        c, d = FOLDS[options[0]][options[1]]
        index[axis], column = n - k - d, c - column
    else:
        row = k if options[0] else k - 1
        index[axis], column = row if p < 0 else n - 1 - row, column + longitudes // 2
    index[longitude_axis] = longitudes_before + column % longitudes
    return x[tuple(index)] if sign == 1 else -x[tuple(index)]


def grid_axis(x, axis, grown, sides):
    """The rows come first. The columns' borders lie over theirs, but read only the data."""
    rows, columns = [a for a, pair in enumerate(sides) if pair[0][0] == "grid"]
    if axis == rows:
        return reference_faces.padded(x, rows, columns, [grown[rows], (0, 0)], sides[axis][0])
    n, (before, _) = x.shape[columns], grown[columns]
    data = x.take(range(grown[rows][0], grown[rows][0] + n), rows)
    y = reference_faces.padded(data, rows, columns, [grown[rows], grown[columns]], sides[axis][0])
    y[(*[slice(None)] * columns, slice(before, before + n))] = x
    return y


def pad(x, widths, sides):
    """`widths` and `sides` hold one (before, after) pair per axis."""
    shape, grown = x.shape, [(max(0, before), max(0, after)) for before, after in widths]
    for axis, (before, after) in enumerate(grown):
        if sides[axis][0][0] == "grid":
            x = grid_axis(x, axis, grown, sides)
            continue
        n = x.shape[axis]
        y = np.empty((*x.shape[:axis], before + n + after, *x.shape[axis + 1 :]), x.dtype)
        for index in np.ndindex(y.shape):
            p = index[axis] - before
            side, width = (sides[axis][0], before) if p < 0 else (sides[axis][1], after)
            if side[0] in ("pole", "fold") and not 0 <= p < n:
                lead = grown[side[1]][0] if side[1] < axis else 0
                y[index] = pole_cell(x, index, axis, p, side, lead, shape[side[1]])
            else:
                y[index] = cell(x[(*index[:axis], slice(None), *index[axis + 1 :])], p, side, width)
        x = y
    kept = [
        slice(max(0, -before), size - max(0, -after))
        for size, (before, after) in zip(x.shape, widths, strict=True)
    ]
    return x[(*kept, ...)]


def copied(x, widths, sides):
    """The same as `pad` for modes that copy, but quick enough for large arrays."""
    for axis, ((before, after), pair) in enumerate(zip(widths, sides, strict=True)):
        n = x.shape[axis]
        numbered = [("constant", -1 - i) if s[0] == "constant" else s for i, s in enumerate(pair)]
        sources = pad(np.arange(n), [(before, after)], [numbered])
        x = x.take(np.maximum(sources, 0), axis)
        for i, side in enumerate(pair):
            if side[0] == "constant":
                x[(*[slice(None)] * axis, sources == -1 - i)] = side[1]
    return x


def copied_adjoint(y, shape, widths, sides):
    """The adjoint of modes that copy, summed in double precision."""
    size = int(np.prod(shape))
    dropped = [[("constant", size) if s[0] == "constant" else s for s in pair] for pair in sides]
    sources = copied(np.arange(size).reshape(shape), widths, dropped)
    sums = np.zeros(size + 1, np.result_type(y, np.float64))
    np.add.at(sums, sources.ravel(), y.ravel())
    return sums[:size].reshape(shape)
