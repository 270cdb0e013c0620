"""Blurring a periodic volume: a circular boundary gives the FFT's result."""

import numpy as np
from matplotlib.figure import Figure

from anypad import correlate, pad_to
from examples import save

RADIUS = 4
VOLUME = np.random.default_rng(0).random((24, 40, 48))
BELL = np.exp(-(np.mgrid[(slice(-RADIUS, RADIUS + 1),) * 3] ** 2).sum(0) / 8)
KERNEL = BELL / BELL.sum()


def by_padding(mode: str) -> np.ndarray:
    return correlate(VOLUME, KERNEL, mode)


def by_fft() -> np.ndarray:
    centred = np.roll(pad_to(KERNEL, VOLUME.shape)[0], -RADIUS, axis=(0, 1, 2))
    return np.fft.ifftn(np.fft.fftn(VOLUME) * np.fft.fftn(centred)).real


def picture() -> Figure:
    figure, truth = Figure((10, 3.2), layout="constrained"), by_fft()
    for axes, mode in zip(figure.subplots(1, 3), ("zeros", "reflect", "circular"), strict=True):
        blurred = by_padding(mode)
        axes.imshow(np.tile(blurred[12], (2, 2)), vmin=truth.min(), vmax=truth.max())
        axes.set_title(f"{mode}: {np.abs(blurred - truth).max():.0e} from the FFT")
        axes.set_axis_off()
    figure.suptitle("One slice, tiled two by two")
    return figure


if __name__ == "__main__":
    save(picture(), "periodic_filter.png")
