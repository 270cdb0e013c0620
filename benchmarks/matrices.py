"""Building a solver's matrix, beside SciPy's sum of Kronecker products."""

import functools

import numpy as np
import scipy.sparse as sp

from anypad import Dirichlet, correlate_matrix
from benchmarks.timing import duration, header, race, row, times


def by_kronsum(n: int, rank: int, *, is_periodic: bool) -> sp.csr_array:
    line = sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)).tolil()
    if is_periodic:
        line[0, -1] = line[-1, 0] = 1
    else:
        line[0, 0] = line[-1, -1] = -3
    return functools.reduce(functools.partial(sp.kronsum, format="csr"), [line.tocsr()] * rank)


def laplacian(rank: int) -> np.ndarray:
    distance = np.abs(np.indices((3,) * rank) - 1).sum(0)
    return (distance == 1) - 2.0 * rank * (distance == 0)


def matrices() -> None:
    header("A Laplacian as a CSR array", "Grid", "Boundary", "`kronsum`", "Ours", "Speed")
    for n, rank in (32, 2), (1024, 2), (128, 3):
        for name, mode in ("circular", "circular"), ("Dirichlet", Dirichlet(1.0)):
            theirs = functools.partial(by_kronsum, n, rank, is_periodic=name == "circular")
            ours = functools.partial(correlate_matrix, (n,) * rank, laplacian(rank), mode)
            assert (ours()[0] != theirs()).nnz == 0
            found = race({"theirs": theirs, "ours": ours}, 5)
            speed = times(found["theirs"] / found["ours"])
            row(f"{n}^{rank}", name, *map(duration, found.values()), speed)
