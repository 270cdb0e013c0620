"""Finds the matrix of a linear job, in time and memory that follow its nonzeros.

The steps run on an array of row numbers instead of cells. Row 0 is empty, and row n is the n-th
cell of the data. A copy moves numbers as it moves anything, and a step that computes makes a new
row for each of its cells, as a weighted sum of earlier rows.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from anypad._engines.portable import cells
from anypad._engines.portable.filters import taps_of, view_of_tap, weight_of_tap
from anypad._engines.portable.functional import Functional
from anypad._spec.fills import Fills
from anypad._spec.filters import Filter
from anypad._spec.modes.base import Reduction
from anypad._spec.plan import Plan
from anypad._steps.adjoint import prepares_operand
from anypad._steps.kinds import Copy, Step, Summary
from anypad._toolkit import Toolkit


def pad_matrix(kit: Toolkit, plan: Plan, factors: Fills) -> sparse.csr_array:
    numbers, rows = _padded_rows(kit, plan, factors)
    return _canonical(rows[numbers.ravel()])


def correlation_matrix(
    kit: Toolkit, plan: Plan, factors: Fills, filter: Filter, kernel: np.ndarray
) -> sparse.csr_array:
    numbers, rows = _padded_rows(kit, plan, factors)
    weights = {tap: weight_of_tap(kit, kernel, filter, tap) for tap in taps_of(filter)}
    taps = [tap for tap, weight in weights.items() if weight.any()] or [*weights][:1]
    shape = filter.result_shape(plan)
    reads = [np.broadcast_to(view_of_tap(kit, numbers, filter, tap), shape) for tap in taps]
    sums = _sums(np.stack(reads, -1), np.stack([weights[tap] for tap in taps], -1), rows.shape[0])
    return _canonical(sums @ rows)


def _padded_rows(kit: Toolkit, plan: Plan, factors: Fills) -> tuple[np.ndarray, sparse.csr_array]:
    """The number of each padded cell's row, and the rows."""
    rows = _Rows(math.prod(plan.shape))
    data = _count(1, rows.count).reshape(plan.shape)
    return _Numbering(kit, rows).pad(data, plan, factors), rows.of_data(kit.dtype)


class _Rows:
    def __init__(self, size: int) -> None:
        self.size, self.count = size, 1 + size
        self.made: list[sparse.csr_array] = []

    def add(self, numbers: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Makes rows that are sums along the last axis, and returns their numbers."""
        numbers, weights = np.broadcast_arrays(numbers, weights)
        self.made.append(_sums(numbers, weights, self.count))
        start, self.count = self.count, self.count + self.made[-1].shape[0]
        return _count(start, self.count).reshape(numbers.shape[:-1])

    def of_data(self, dtype: np.dtype) -> sparse.csr_array:
        """All the rows, with a column for each cell of the data."""
        size = self.size
        starts = np.concatenate([_count(0, 1), _count(0, size + 1)])
        given = sparse.csr_array((np.ones(size, dtype), _count(0, size), starts), (1 + size, size))
        if not self.made:
            return given
        for block in self.made:
            block.resize(block.shape[0], self.count)
        made = sparse.vstack(self.made, "csr")
        total = term = made[:, 1 : 1 + size]
        on_made = made[:, 1 + size :]
        while (term := on_made @ term).nnz:  # It ends, since a row reads only earlier ones.
            total = total + term
        return sparse.vstack([given, total], "csr")


class _Numbering(Functional):
    def __init__(self, kit: Toolkit, rows: _Rows) -> None:
        super().__init__(kit)
        self.rows = rows

    def with_kit(self, kit: Toolkit) -> Functional:
        return _Numbering(kit, self.rows)

    def compute(self, step: Step, find: cells.Find) -> np.ndarray:
        kit, border = self.kit, step.border
        if prepares_operand(step):
            return np.asarray(super().compute(step, find))
        found = cells.read_by(kit, step, find)
        terms = [i for i, read in enumerate(step.reads) if read.buffer.role != "fill"]
        if isinstance(step, Copy) or not terms:
            return found[0] if terms else np.zeros((1,) * kit.rank, np.int32)
        if isinstance(step, Summary):
            assert border is not None and isinstance(border.mode, Reduction)
            lines = np.swapaxes(found[0][..., None], border.axis, -1)
            return self.rows.add(lines, border.mode.share_of(kit.as_array(1), border.size))

        def weight(term: int) -> np.ndarray:
            """What the step gives if this read is 1, and the other reads of data are 0."""
            units = [kit.as_array(int(i == term)) if i in terms else f for i, f in enumerate(found)]
            return np.asarray(cells.computed(kit, step, units))

        numbers, weights = [found[term] for term in terms], [*map(weight, terms)]
        return self.rows.add(_stacked(numbers), _stacked(weights))


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*arrays), -1)


def _count(start: int, stop: int, step: int = 1) -> np.ndarray:
    """In 32 bits where they suffice, since some of SciPy's solvers take no others."""
    return np.arange(start, stop, step, dtype=np.int32 if stop < 2**31 else np.int64)


def _sums(numbers: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    """A matrix that takes weighted sums of `count` rows, one for each line along the last axis."""
    terms, data = numbers.shape[-1], np.broadcast_to(weights, numbers.shape).flatten()
    starts = _count(0, numbers.size + 1, terms)
    return sparse.csr_array((data, numbers.flatten(), starts), (len(starts) - 1, count))


def _canonical(matrix: sparse.csr_array) -> sparse.csr_array:
    matrix.sum_duplicates()  # This sorts the columns too.
    matrix.eliminate_zeros()
    return matrix
