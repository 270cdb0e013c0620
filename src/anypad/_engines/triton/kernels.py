"""The GPU kernels. Each program takes a tile: some rows by a stretch of the innermost axis.

An axis is (size, padded size, stride, padded stride, priority, families), in cells. A family is a
run that may repeat: (start, end, period, length, source, step, fill). It covers the positions
`start + m * period + j` below `end`, for each `j` below `length`; they read `source + step * j`.
If its source is negative they hold the fill instead. Where fills meet, the highest priority wins.
"""

# mypy: ignore-errors
# Triton reads annotations as declarations, so only compile-time constants have them.
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl


@triton.jit
def _tile(columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(columns, COLUMNS)
    row = program // across * ROWS + tl.arange(0, ROWS)
    return row, program % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _read(position, axis, fill, priority):
    """The source's offset along one axis, and the fill that stands so far."""
    source = position * 0
    for f in tl.static_range(len(axis[5])):
        start, end, period, length, first, step, bits = axis[5][f]
        j = (position - start) % period
        is_inside = (position >= start) & (position < end) & (j < length)
        source = tl.where(is_inside, first + step * j, source)
        wins = is_inside & (first < 0) & (priority < axis[4])
        fill, priority = tl.where(wins, bits, fill), tl.where(wins, axis[4], priority)
    return source * axis[2], fill, priority


@triton.jit
def copy(x, y, outer, inner, rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """Writes each cell of `y` once. `outer` holds the other axes, innermost first."""
    row, column = _tile(inner[1], ROWS, COLUMNS, INDEX)
    rest, source, target = row, row * 0, row * 0
    row_fill, row_priority = tl.zeros([ROWS], tl.int64), tl.zeros([ROWS], tl.int32)
    for a in tl.static_range(len(outer)):
        position, rest = rest % outer[a][1], rest // outer[a][1]
        offset, row_fill, row_priority = _read(position, outer[a], row_fill, row_priority)
        source, target = source + offset, target + position * outer[a][3]
    offset, fill, priority = _read(
        column, inner, tl.zeros([COLUMNS], tl.int64), tl.zeros([COLUMNS], tl.int32)
    )

    is_written = (row < rows)[:, None] & (column < inner[1])[None, :]
    is_data = (row_priority == 0)[:, None] & (priority == 0)[None, :]
    bits = x.dtype.element_ty
    row_wins = row_priority[:, None] > priority[None, :]
    fills = tl.where(row_wins, row_fill.to(bits)[:, None], fill.to(bits)[None, :])
    cells = tl.load(x + source[:, None] + offset[None, :], is_written & is_data, other=fills)
    tl.store(y + target[:, None] + column[None, :] * inner[3], cells, is_written)


@triton.jit
def _reader(cell, axis, n):
    """How many padded positions read `cell` along one axis, and the offset of the n-th."""
    total, position = cell * 0, cell * 0
    for f in tl.static_range(len(axis[5])):
        start, end, period, length, first, step, _bits = axis[5][f]
        j = tl.where(step < 0, first - cell, cell - first)
        reads = (j >= 0) & (j < length) & (start + j < end)
        count = tl.where(reads, (end - start - j - 1) // period + 1, 0)
        is_nth = (n >= total) & (n < total + count)
        position = tl.where(is_nth, start + j + (n - total) * period, position)
        total += count
    return total, position * axis[3]


@triton.jit
def _row_reader(row, outer, n):
    """The same for a row, whose readers are the product of those along each outer axis."""
    total, offset, n = row * 0 + 1, row * 0, row * 0 + n
    for a in tl.static_range(len(outer)):
        cell, row = row % outer[a][0], row // outer[a][0]
        count, _ = _reader(cell, outer[a], 0)
        _, step = _reader(cell, outer[a], n % tl.maximum(count, 1))
        total, offset, n = total * count, offset + step, n // tl.maximum(count, 1)
    return total, offset


@triton.jit
def adjoint_sum(
    x, y, outer, inner, rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Each cell of `x` gathers its own sum from `y`, so there are no atomics and one order."""
    row, column = _tile(inner[0], ROWS, COLUMNS, INDEX)
    row_count, _ = _row_reader(row, outer, 0)
    count, _ = _reader(column, inner, 0)
    row_count, count = tl.where(row < rows, row_count, 0), tl.where(column < inner[0], count, 0)

    sums = tl.zeros([ROWS, COLUMNS], tl.float64 if y.dtype.element_ty == tl.float64 else tl.float32)
    for m in range(tl.max(row_count)):
        _total, row_offset = _row_reader(row, outer, m)
        for n in range(tl.max(count)):
            _count, offset = _reader(column, inner, n)
            is_read = (m < row_count)[:, None] & (n < count)[None, :]
            sums += tl.load(y + row_offset[:, None] + offset[None, :], is_read, 0).to(sums.dtype)

    rest, target = row, row * 0
    for a in tl.static_range(len(outer)):
        target, rest = target + rest % outer[a][0] * outer[a][2], rest // outer[a][0]
    is_written = (row < rows)[:, None] & (column < inner[0])[None, :]
    tl.store(
        x + target[:, None] + column[None, :] * inner[2], sums.to(x.dtype.element_ty), is_written
    )
