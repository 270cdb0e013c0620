"""Pads a photograph in every mode, then times a volume's forward and backward pass."""

import statistics
import time

import numpy as np
import skimage.data
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import anypad.nn
from anypad import Dirichlet, Neumann, Pole
from examples import save

NAMES = "constant replicate reflect symmetric circular antireflect antisymmetric extrapolate"
MODES = {
    **{name: name for name in NAMES.split()},
    "Dirichlet(0.5)": Dirichlet(0.5),
    "Neumann(0.005)": Neumann(0.005),
    '[Pole(1), "circular"]': [Pole(1), "circular"],
    **{name: name for name in ("linear_ramp", "mean", "median", "minimum", "maximum")},
    '["reflect", "circular"]': ["reflect", "circular"],
    'Sides("replicate", 1)': anypad.Sides("replicate", 1),
}
WIDTH = 56


def picture() -> Figure:
    # The astronaut Eileen Collins, photographed by NASA; in the public domain.
    photo = skimage.data.astronaut()[:384:3, 32:416:3] / 255
    figure = Figure((12, 6.6), layout="constrained")
    for axes, (name, mode) in zip(figure.subplots(3, 6).flat, MODES.items(), strict=True):
        axes.imshow(np.clip(anypad.pad(photo, WIDTH, mode, axes=(0, 1)), 0, 1))
        edge = Rectangle((WIDTH - 0.5,) * 2, *photo.shape[:2], fill=False, color="white", lw=0.6)
        axes.add_patch(edge)
        axes.set_title(name)
        axes.set_axis_off()
    return figure


def race() -> dict[str, float]:
    """Median seconds of a forward and backward pass, once it is sure that the gradients agree."""
    x = torch.rand(1, 16, 64, 64, 64, requires_grad=True)
    upstream, padding = torch.rand(1, 16, 70, 68, 66), (1, 1, 2, 2, 3, 3)
    layers = {
        "anypad": anypad.nn.CircularPad3d(padding),
        "PyTorch": torch.nn.CircularPad3d(padding),
    }
    gradients, seconds = {}, {name: [] for name in layers}
    for _ in range(15):
        for name, layer in layers.items():
            start = time.perf_counter()
            (gradients[name],) = torch.autograd.grad(layer(x), x, upstream)
            seconds[name].append(time.perf_counter() - start)
    torch.testing.assert_close(*gradients.values())
    return {name: statistics.median(times) for name, times in seconds.items()}


if __name__ == "__main__":
    save(picture(), "modes.png")
    print("CircularPad3d on 1x16x64x64x64, forward and backward:")
    for library, median in race().items():
        print(f"  {library:8}{median * 1e3:6.1f} ms")
