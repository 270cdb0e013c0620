"""A sound wave in a periodic cube. Each step is one stencil of seven points, and one subtraction.

The same solver runs on `correlate`, on SciPy, and on NumPy's slices of a padded copy.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure

from anypad import correlate
from examples import save

SIZE, STEPS, COURANT = 128, 240, 0.5
# 2u + COURANT**2 times the Laplacian of u.
KERNEL = scipy.ndimage.generate_binary_structure(3, 1) * np.float32(COURANT**2)
KERNEL[1, 1, 1] = 2 - 6 * COURANT**2

Stencil = Callable[[np.ndarray, np.ndarray], object]


def by_correlate(u: np.ndarray, out: np.ndarray) -> None:
    correlate(u, KERNEL, "circular", out=out)


def by_scipy(u: np.ndarray, out: np.ndarray) -> None:
    scipy.ndimage.correlate(u, KERNEL, out, "wrap")


def by_slices(u: np.ndarray, out: np.ndarray) -> None:
    grid = np.pad(u, 1, "wrap")
    np.add(grid[2:, 1:-1, 1:-1], grid[:-2, 1:-1, 1:-1], out)
    for neighbours in grid[1:-1, 2:, 1:-1], grid[1:-1, :-2, 1:-1]:
        out += neighbours
    for neighbours in grid[1:-1, 1:-1, 2:], grid[1:-1, 1:-1, :-2]:
        out += neighbours
    out *= KERNEL[0, 1, 1]
    out += KERNEL[1, 1, 1] * u


STENCILS = {"anypad.correlate": by_correlate, "NumPy's slices": by_slices, "SciPy": by_scipy}


def pulse(n: int) -> np.ndarray:
    z, y, x = np.meshgrid(*[np.arange(n, dtype="f4") / n] * 3, indexing="ij", sparse=True)
    return np.exp(-((z - 0.5) ** 2 + (y - 0.35) ** 2 + (x - 0.2) ** 2) / 0.04**2)


def solve(start: np.ndarray, steps: int, stencil: Stencil = by_correlate) -> Iterator[np.ndarray]:
    """The field after each step, from rest. Three buffers take turns."""
    u, earlier, later = start.copy(), np.empty_like(start), np.empty_like(start)
    stencil(u, earlier)
    earlier /= 2
    for _ in range(steps):
        stencil(u, later)
        later -= earlier
        earlier, u, later = u, later, earlier
        yield u


def picture(n: int = SIZE) -> Figure:
    figure, shown = Figure((12, 3.4), layout="constrained"), [n // 4, n // 2, n, 3 * n // 2]
    planes = [u[n // 2].copy() for u in solve(pulse(n), shown[-1])]
    for axes, step in zip(figure.subplots(1, len(shown)), shown, strict=True):
        plane = planes[step - 1]
        largest = abs(plane).max()
        axes.imshow(
            plane, "RdBu_r", vmin=-largest, vmax=largest, origin="lower", extent=(0, 1, 0, 1)
        )
        axes.set(title=f"t = {step * COURANT / n:g}", xlabel="x", ylabel="y")
    figure.suptitle("Pressure at z = 1/2. What leaves on one side comes back on the other")
    return figure


def compare(n: int = SIZE, steps: int = STEPS) -> None:
    runs = {}
    for name, stencil in STENCILS.items():
        start, began = pulse(n), time.perf_counter()
        *_, last = solve(start, steps, stencil)
        runs[name] = (time.perf_counter() - began) / steps, last
    ours, expected = runs["anypad.correlate"]
    for name, (seconds, last) in runs.items():
        print(
            f"{name:17}{seconds * 1e3:6.2f} ms a step, {seconds / ours:4.1f} times as long; "
            f"it differs by {abs(last - expected).max():.0e}"
        )


if __name__ == "__main__":
    compare()
    save(picture(), "wave.png")
