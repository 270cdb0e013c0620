"""The heat equation in a unit cube: periodic in y and x, with two walls in z.

The wall at z = 0 is held at a temperature, and the one at z = 1 at a slope.
"""

import numpy as np
from matplotlib.figure import Figure

from anypad import Dirichlet, Neumann, Sides, fill_halo, pad, unpad
from examples import save

TEMPERATURE, SLOPE, DURATION = 1.0, -0.5, 0.01
SIZES = (8, 16, 32, 64)


def exact(n: int, time: float) -> np.ndarray:
    z, y, x = np.meshgrid(*[(np.arange(n) + 0.5) / n] * 3, indexing="ij", sparse=True)
    wave = np.sin(np.pi / 2 * z) * np.sin(2 * np.pi * y) * np.cos(2 * np.pi * x)
    return TEMPERATURE + SLOPE * z + wave * np.exp(-8.25 * np.pi**2 * time)


def solve(n: int) -> np.ndarray:
    modes = [Sides(Dirichlet(TEMPERATURE), Neumann(SLOPE, spacing=1 / n)), "circular", "circular"]
    grid = pad(exact(n, 0), 1)  # One buffer serves every step.
    u = unpad(grid, 1)
    steps = n**2 // 4
    for _ in range(steps):
        fill_halo(grid, 1, modes)
        around = grid[2:, 1:-1, 1:-1] + grid[1:-1, 2:, 1:-1] + grid[1:-1, 1:-1, 2:]
        around += grid[:-2, 1:-1, 1:-1] + grid[1:-1, :-2, 1:-1] + grid[1:-1, 1:-1, :-2]
        u += DURATION / steps * n**2 * (around - 6 * u)
    return u


def error(n: int) -> float:
    return np.sqrt(np.mean((solve(n) - exact(n, DURATION)) ** 2))


def picture() -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    field, convergence = figure.subplots(1, 2)
    figure.colorbar(field.imshow(solve(32)[:, 8], origin="lower", extent=(0, 1, 0, 1)))
    field.set(title="Temperature near y = 1/4", xlabel="x", ylabel="z")
    errors = [error(n) for n in SIZES]
    convergence.loglog(SIZES, errors, "o", label="RMS error")
    convergence.loglog(SIZES, [errors[-1] * (SIZES[-1] / n) ** 2 for n in SIZES], label="1 / n²")
    convergence.set_xticks(SIZES, map(str, SIZES))
    convergence.minorticks_off()
    convergence.set(title="Convergence", xlabel="n, cells per side")
    convergence.legend()
    return figure


if __name__ == "__main__":
    save(picture(), "heat.png")
