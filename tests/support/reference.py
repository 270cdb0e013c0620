"""Padding one cell at a time, straight from the definitions. It imports nothing from anypad.

A side is a tuple: a name, then its arguments, such as ("constant", 3) or ("neumann", 2, 0.5).
"""

import numpy as np

STATISTICS = {"mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max}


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
    return {
        "constant": lambda: arguments[0],
        "replicate": lambda: line[edge],
        "reflect": lambda: at(about_edge),
        "symmetric": lambda: at(about_wall),
        "circular": lambda: at(p + inward * n),
        "antireflect": lambda: 2 * line[edge] - at(about_edge),
        "antisymmetric": lambda: -at(about_wall),
        "extrapolate": lambda: line[edge] + k * (line[edge] - line[edge + inward]),
        "dirichlet": lambda: 2 * arguments[0] - line[about_wall],
        "neumann": lambda: line[about_wall] - inward * (2 * k - 1) * arguments[1] * arguments[0],
        "linear_ramp": lambda: line[edge] + (arguments[0] - line[edge]) * k / width,
    }[name]()


def pole_cell(x, index, axis, p, side, longitudes_before, longitudes):
    _, longitude_axis, on_grid, sign = side
    n = x.shape[axis]
    row = (-p if p < 0 else p - n + 1) - (0 if on_grid else 1)
    index = list(index)
    index[axis] = row if p < 0 else n - 1 - row
    column = index[longitude_axis] - longitudes_before
    index[longitude_axis] = longitudes_before + (column + longitudes // 2) % longitudes
    return x[tuple(index)] if sign == 1 else -x[tuple(index)]


def pad(x, widths, sides):
    """`widths` and `sides` hold one (before, after) pair per axis."""
    shape, grown = x.shape, [(max(0, before), max(0, after)) for before, after in widths]
    for axis, (before, after) in enumerate(grown):
        n = x.shape[axis]
        y = np.empty((*x.shape[:axis], before + n + after, *x.shape[axis + 1 :]), x.dtype)
        for index in np.ndindex(y.shape):
            p = index[axis] - before
            side, width = (sides[axis][0], before) if p < 0 else (sides[axis][1], after)
            if side[0] == "pole" and not 0 <= p < n:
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
