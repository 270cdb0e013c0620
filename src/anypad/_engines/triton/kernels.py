"""The GPU kernels. Each program takes a tile: some rows by a stretch of the innermost axis.

An axis is ((size, padded size, stride, padded stride, priority), families), in cells. With no
families it is copied as it is. A family is a run that may repeat: (start, end, period, length,
source, step, and the two halves of a fill). It covers the positions `start + m * period + j` below
`end`, for each `j` below `length`; they read `source + step * j`. If its source is negative they
hold the fill instead. Where fills meet, the highest priority wins.

Triton compiles another kernel when an integer in a tuple is 1, is a multiple of 16 or outgrows
32 bits. So each one arrives as `2 * number + OFFSET`, which is always odd and always large.
"""

# mypy: ignore-errors
# Triton reads annotations as declarations, so only compile-time constants have them.
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl

OFFSET = tl.constexpr(2**62 + 1)
# An axis with at most this many families repeats only single cells, so it needs no division.
NARROW = tl.constexpr(3)


@triton.jit
def _decoded(codes, INDEX: tl.constexpr):
    return [tl.cast((code - OFFSET) >> 1, INDEX) for code in codes]


@triton.jit
def _tile(sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """The rows and columns of this program's tile, and masks of those within the array."""
    rows, columns = _decoded(sizes, INDEX)
    program, across = tl.program_id(0).to(INDEX), (columns + COLUMNS - 1) // COLUMNS
    row = program // across * ROWS + tl.arange(0, ROWS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)
    return row, column, row < rows, column < columns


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
def _split(row, size, IS_OUTERMOST: tl.constexpr):
    """A row's position along one axis, and its number among the axes outside that one."""
    position, rest = row, row
    if not IS_OUTERMOST:
        position, rest = row % size, row // size
    return position, rest


@triton.jit
def _read(position, axis, fill, priority):
    """The source and target offsets along one axis, and the winning fill and priority so far."""
    _size, _padded_size, stride, padded_stride, own = _decoded(axis[0], position.dtype)
    source = position
    for f in tl.static_range(len(axis[1])):
        start, end, period, length, first, step, low, high = _decoded(axis[1][f], position.dtype)
        j, is_inside = position - start, (position >= start) & (position < end)
        if len(axis[1]) > NARROW:
            j %= period
            is_inside &= j < length
        source = tl.where(is_inside, first + step * j, source)
        bits = (high.to(tl.int64) << 32) + low.to(tl.uint32).to(tl.int64)
        wins = is_inside & (first < 0) & (priority < own)
        fill, priority = tl.where(wins, bits.to(fill.dtype), fill), tl.where(wins, own, priority)
    return source * stride, position * padded_stride, fill, priority


@triton.jit(do_not_specialize_on_alignment=["x", "y"])
def copy(x, y, outer, inner, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """Writes each cell of `y` once. `outer` holds the other axes, innermost first."""
    row, column, is_row, is_column = _tile(sizes, ROWS, COLUMNS, INDEX)
    row_source, row_target, row_priority = row * 0, row * 0, row * 0
    row_fill = tl.zeros([ROWS], x.dtype.element_ty)
    for a in tl.static_range(len(outer)):
        position, row = _split(row, _decoded(outer[a][0], INDEX)[1], a == len(outer) - 1)
        here, there, row_fill, row_priority = _read(position, outer[a], row_fill, row_priority)
        row_source, row_target = row_source + here, row_target + there
    source, target, fill, priority = _read(
        column, inner, tl.zeros([COLUMNS], x.dtype.element_ty), column * 0
    )

    is_data = _both(is_row & (row_priority == 0), is_column & (priority == 0))
    fills = tl.where(row_priority[:, None] > priority[None, :], row_fill[:, None], fill[None, :])
    cells = tl.load(x + _offsets(row_source, source), is_data, other=tl.ravel(fills))
    tl.store(y + _offsets(row_target, target), cells, _both(is_row, is_column))


@triton.jit
def _reader(cell, axis, n):
    """How many padded positions read `cell` along one axis, and the offset of the n-th of them."""
    total, position = cell * 0 + (len(axis[1]) == 0), cell
    for f in tl.static_range(len(axis[1])):
        start, end, period, length, first, step, _low, _high = _decoded(axis[1][f], cell.dtype)
        j = tl.where(step < 0, first - cell, cell - first)
        if len(axis[1]) > NARROW:
            count = (end - start - j - 1) // period + 1
        else:
            count = j * 0 + tl.where(step == 0, end - start, 1)
        count = tl.where((j >= 0) & (j < length) & (start + j < end), count, 0)
        is_nth = (n >= total) & (n < total + count)
        position = tl.where(is_nth, start + j + (n - total) * period, position)
        total += count
    return total, position * _decoded(axis[0], cell.dtype)[3]


@triton.jit
def _row_reader(row, outer, n):
    """How many padded rows read a row, and the offset of the n-th of them.

    A row's readers are the Cartesian product of its readers along each outer axis.
    """
    total, offset, n = row * 0 + 1, row * 0, row * 0 + n
    for a in tl.static_range(len(outer)):
        cell, row = _split(row, _decoded(outer[a][0], row.dtype)[0], a == len(outer) - 1)
        count, _ = _reader(cell, outer[a], 0)
        _, step = _reader(cell, outer[a], n % tl.maximum(count, 1))
        total, offset, n = total * count, offset + step, n // tl.maximum(count, 1)
    return total, offset


@triton.jit(do_not_specialize_on_alignment=["x", "y"])
def adjoint_sum(
    x, y, outer, inner, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """Each cell of `x` gathers its own sum from `y`, in a fixed order and without atomics."""
    row, column, is_row, is_column = _tile(sizes, ROWS, COLUMNS, INDEX)
    row_count, _ = _row_reader(row, outer, 0)
    count, _ = _reader(column, inner, 0)
    row_count, count = tl.where(is_row, row_count, 0), tl.where(is_column, count, 0)

    sums = tl.zeros(
        [ROWS * COLUMNS], tl.float64 if y.dtype.element_ty == tl.float64 else tl.float32
    )
    # Not `range`, whose bound the interpreter of Triton 3.6 cannot read under NumPy 2.5.
    most_rows, most_columns = tl.max(row_count), tl.max(count)
    m = most_rows * 0
    while m < most_rows:
        _total, row_offset = _row_reader(row, outer, m)
        n = most_columns * 0
        while n < most_columns:
            _count, offset = _reader(column, inner, n)
            is_read = _both(m < row_count, n < count)
            sums += tl.load(y + _offsets(row_offset, offset), is_read, 0).to(sums.dtype)
            n += 1
        m += 1

    row_target = row * 0
    for a in tl.static_range(len(outer)):
        numbers = _decoded(outer[a][0], INDEX)
        cell, row = _split(row, numbers[0], a == len(outer) - 1)
        row_target += cell * numbers[2]
    target = _offsets(row_target, column * _decoded(inner[0], INDEX)[2])
    tl.store(x + target, sums.to(x.dtype.element_ty), _both(is_row, is_column))
