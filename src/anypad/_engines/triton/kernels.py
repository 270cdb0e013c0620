"""The GPU kernels. Each program takes a tile of rows by columns.

The columns are the inner axes, flattened, and the rows are the outer ones. A cell's offset is its
row's plus its column's, so a tile works out few offsets for the cells that it moves.

An axis is ((length, stride, padded stride), families), in cells. Its length is that of the array
that is written. With no families it is copied as it is. A family is a run that may repeat: (start,
end, period, length, source, step). It covers the positions `start + m * period + j` below `end`,
for each `j` below `length`. They read `source + step * j`, or hold the fill if that is negative.
"""

# mypy: ignore-errors
# Triton reads annotations as declarations, so only compile-time constants have them.
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl

# An axis with at most this many families repeats only single cells, so it needs no division.
NARROW = tl.constexpr(3)


@triton.jit
def _divided(number, divisor):
    """The quotient of two numbers that are not negative. Unsigned division is the shorter."""
    if number.dtype == tl.int32:
        quotient = (number.to(tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    else:
        quotient = number // divisor
    return quotient


@triton.jit
def _tile(sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """The rows and columns of this program's tile, and masks of those within the array."""
    program = tl.program_id(0).to(INDEX)
    across = (tl.cast(sizes[1], INDEX) + COLUMNS - 1) // COLUMNS
    down = _divided(program, across)
    row = down * ROWS + tl.arange(0, ROWS)
    column = (program - down * across) * COLUMNS + tl.arange(0, COLUMNS)
    return row, column, row < sizes[0], column < sizes[1]


@triton.jit
def _offsets(rows, columns):
    """The offset of each cell of a tile.

    They are flattened, so that neighbouring threads take neighbouring columns, whatever the strides
    are.
    """
    return tl.ravel(rows[:, None] + columns[None, :])


@triton.jit
def _both(is_row, is_column):
    return tl.ravel(is_row[:, None] & is_column[None, :])


@triton.jit
def _positions(index, axes):
    """Where a flat index lies along each axis. The innermost comes first."""
    positions = ()
    for a in tl.static_range(len(axes) - 1):
        rest = _divided(index, axes[a][0][0])
        positions, index = positions + (index - rest * axes[a][0][0],), rest  # noqa: RUF005
    return positions + (index,)  # noqa: RUF005


@triton.jit
def _read(index, axes):
    """The source and target offsets of rows or columns, and which of them do not hold the fill."""
    positions = _positions(index, axes)
    source, target, lowest = index * 0, index * 0, index * 0
    for a in tl.static_range(len(axes)):
        cell = positions[a]
        for f in tl.static_range(len(axes[a][1])):
            start, _end, period, length, first, step = axes[a][1][f]
            j = positions[a] - start
            is_inside = j >= 0  # Families come in order, so a later one takes over at its start.
            if len(axes[a][1]) > NARROW:
                j -= _divided(j, period) * period
                is_inside &= j < length
            cell = tl.where(is_inside, first + step * j, cell)
        source += cell * axes[a][0][1]
        target += positions[a] * axes[a][0][2]
        lowest |= cell
    return source, target, lowest >= 0


@triton.jit(do_not_specialize_on_alignment=["x", "y"])
def copy(
    x, y, fill, outer, inner, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Writes each cell of `y` once. `fill` has the bits of a cell."""
    row, column, is_row, is_column = _tile(sizes, ROWS, COLUMNS, INDEX)
    row_source, row_target, is_data_row = _read(row, outer)
    source, target, is_data = _read(column, inner)
    is_read = _both(is_row & is_data_row, is_column & is_data)
    cells = tl.load(x + _offsets(row_source, source), is_read, tl.cast(fill, x.dtype.element_ty))
    tl.store(y + _offsets(row_target, target), cells, _both(is_row, is_column))


@triton.jit
def _reader(cell, axis, n):
    """How many padded positions read `cell` along one axis, and the offset of the n-th of them."""
    total, position = cell * 0 + (len(axis[1]) == 0), cell
    for f in tl.static_range(len(axis[1])):
        start, end, period, length, first, step = axis[1][f]
        j = (cell - first) * tl.where(step < 0, -1, 1)
        if len(axis[1]) > NARROW:
            count = _divided(end - start - j - 1 + period, period)
        else:
            count = j * 0 + tl.where(step == 0, end - start, 1)
        count = tl.where((j >= 0) & (j < tl.minimum(length, end - start)), count, 0)
        position = tl.where(n >= total, start + j + (n - total) * period, position)
        total += count
    return total, position * axis[0][2]


@triton.jit
def _most_readers(cells, axes):
    """For each axis, the most readers of a cell of this tile. Also their product."""
    most, product = (), tl.full([], 1, cells[0].dtype)
    for a in tl.static_range(len(axes)):
        count = tl.full([], 1, cells[0].dtype)
        if len(axes[a][1]) > 0:
            count = tl.maximum(tl.max(_reader(cells[a], axes[a], 0)[0]), 1)
        most, product = most + (count,), product * count  # noqa: RUF005
    return most, product


@triton.jit
def _readers(cells, axes, most, n):
    """The offset of each cell's n-th reader, and whether it has one.

    The readers are the Cartesian product of those along each axis, so `n` has a digit for each.
    """
    offset, exists = cells[0] * 0, cells[0] >= 0
    for a in tl.static_range(len(axes)):
        digit = n * 0
        if len(axes[a][1]) > 0:
            rest = _divided(n, most[a])
            digit, n = n - rest * most[a], rest
        count, step = _reader(cells[a], axes[a], digit)
        offset, exists = offset + step, exists & (digit < count)
    return offset, exists


@triton.jit
def _targets(cells, axes):
    offset = cells[0] * 0
    for a in tl.static_range(len(axes)):
        offset += cells[a] * axes[a][0][1]
    return offset


@triton.jit(do_not_specialize_on_alignment=["x", "y"])
def adjoint_sum(
    x, y, fill, outer, inner, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Each cell of `x` gathers its own sum from `y`, in a fixed order and without atomics."""
    row, column, is_row, is_column = _tile(sizes, ROWS, COLUMNS, INDEX)
    rows, columns = _positions(row, outer), _positions(column, inner)
    most_by_row, row_turns = _most_readers(rows, outer)
    most_by_column, turns = _most_readers(columns, inner)

    sums = tl.zeros(
        [ROWS * COLUMNS], tl.float64 if y.dtype.element_ty == tl.float64 else tl.float32
    )
    # Not `range`, whose bound the interpreter of Triton 3.6 cannot read under NumPy 2.5.
    m = row_turns * 0
    while m < row_turns:
        row_offset, row_exists = _readers(rows, outer, most_by_row, m)
        n = turns * 0
        while n < turns:
            offset, exists = _readers(columns, inner, most_by_column, n)
            is_read = _both(is_row & row_exists, is_column & exists)
            sums += tl.load(y + _offsets(row_offset, offset), is_read, 0).to(sums.dtype)
            n += 1
        m += 1
    target = _offsets(_targets(rows, outer), _targets(columns, inner))
    tl.store(x + target, sums.to(x.dtype.element_ty), _both(is_row, is_column))
