"""The energy bands of a 1-D crystal, from one unit cell with Bloch's boundary.

The crystal is Kronig and Penney's: a well and a barrier in each cell, for which the bands are known
exactly. The equation is -u'' + V u = E u, with u(x + 1) = exp(ik) u(x).
"""

import numpy as np
from matplotlib.figure import Figure

from anypad import Circular, pad
from examples import save

BARRIER, WIDTH = 60.0, 0.25  # The barrier's height, and its share of the cell.


def bands(wavenumbers: np.ndarray, n: int = 200) -> np.ndarray:
    """The four lowest energies at each wavenumber. One call pads for all of them."""
    bloch = Circular(np.exp(1j * wavenumbers)[:, None, None])
    basis = np.broadcast_to(np.eye(n, dtype=complex), (len(wavenumbers), n, n))
    kinetic = -np.diff(pad(basis, {1: 1}, bloch), 2, axis=1) * n**2
    potential = np.where((np.arange(n) + 0.5) / n < WIDTH, BARRIER, 0)
    return np.linalg.eigvalsh(kinetic + np.diag(potential))[:, :4]


def exact_cosine(energy: np.ndarray) -> np.ndarray:
    """The cosine of the wavenumber at each energy. It passes 1 in the gaps between bands."""
    p, q = np.sqrt(energy + 0j), np.sqrt(energy - BARRIER + 0j)
    well, barrier = p * (1 - WIDTH), q * WIDTH
    mixing = (p / q + q / p) / 2 * np.sin(well) * np.sin(barrier)
    return (np.cos(well) * np.cos(barrier) - mixing).real


def picture() -> Figure:
    figure = Figure((6, 4.2), layout="constrained")
    axes = figure.subplots()
    energies = np.linspace(0.01, 175, 200_000)
    cosines = exact_cosine(energies)
    known = np.arccos(np.where(abs(cosines) <= 1, cosines, np.nan)) / np.pi
    line, _ = axes.plot(known, energies, -known, energies, color="0.3")
    wavenumbers = np.linspace(-np.pi, np.pi, 21)
    dots, *_ = axes.plot(wavenumbers / np.pi, bands(wavenumbers), "o", color="C1", markersize=5)
    axes.set(xlabel="Wavenumber k / π", ylabel="Energy", title="The bands of a 1-D crystal")
    figure.legend([line, dots], ["Exact", "Circular(exp(ik))"], loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    save(picture(), "bands.png")
