"""Poisson's equation in a unit square, with a different wall on each side, solved directly.

`correlate_matrix` turns a stencil and its walls into the linear system.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse.linalg import spsolve

from anypad import Dirichlet, Neumann, Robin, Sides, correlate_matrix
from examples import save

SIZES = (16, 32, 64, 128)
# For each order of accuracy: the second difference, and the degree that the walls need to match it.
SCHEMES = {2: ([1, -2, 1], None), 4: (np.array([-1, 16, -30, 16, -1]) / 12, 4)}


def exact(y: np.ndarray | float, x: np.ndarray | float) -> np.ndarray:
    """Its Laplacian is -24 times itself."""
    return np.exp(y) * np.sin(5 * x + 0.5)


def walls(y: np.ndarray, x: np.ndarray, spacing: float, degree: int | None) -> list[Sides]:
    below = Dirichlet(exact(0, x), degree=degree)
    above = Robin(2, 1, 3 * exact(1, x), spacing, degree=degree)  # There, du/dn equals u.
    left = Neumann(5 * np.exp(y) * np.cos(0.5), spacing, degree=degree)
    right = Dirichlet(exact(y, 1), degree=degree)
    return [Sides(below, above), Sides(left, right)]


def solve(n: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The solution on n x n cells, and its error."""
    y, x = np.meshgrid(*[(np.arange(n) + 0.5) / n] * 2, indexing="ij", sparse=True)
    difference, degree = SCHEMES[order]
    laplacian = np.zeros((order + 1, order + 1))
    laplacian[order // 2] += difference
    laplacian[:, order // 2] += difference
    matrix, b = correlate_matrix((n, n), laplacian * n**2, walls(y, x, 1 / n, degree))
    u = spsolve(matrix, -24 * exact(y, x).ravel() - b).reshape(n, n)
    return u, u - exact(y, x)


def error(n: int, order: int) -> float:
    return np.abs(solve(n, order)[1]).max()


def picture() -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    field, convergence = figure.subplots(1, 2)
    image = field.imshow(solve(64, 4)[0], "RdBu_r", origin="lower", extent=(0, 1, 0, 1))
    image.set_clim(-np.e, np.e)
    figure.colorbar(image)
    field.set(title="Robin above, Dirichlet on the right", xlabel="Dirichlet", ylabel="Neumann")
    for order, name in zip(SCHEMES, ("5 points", "9 points, degree=4"), strict=True):
        errors = [error(n, order) for n in SIZES]
        (dots,) = convergence.loglog(SIZES, errors, "o", label=name)
        ideal = [errors[-1] * (SIZES[-1] / n) ** order for n in SIZES]
        convergence.loglog(SIZES, ideal, color=dots.get_color(), label=f"$1 / n^{order}$")
    convergence.set_xticks(SIZES, map(str, SIZES))
    convergence.minorticks_off()
    convergence.set(title="Largest error", xlabel="n, cells per side")
    convergence.legend()
    return figure


if __name__ == "__main__":
    save(picture(), "poisson.png")
