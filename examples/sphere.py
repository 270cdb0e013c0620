"""An ordinary 2-D CNN learns advection on a HEALPix sphere, with and without `convert`."""

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from anypad import HEALPix
from anypad.nn import convert
from examples import save

N = 16  # Pixels along a face's side.
TURN = 0.8 * np.pi / (2 * N)  # The wind turns the globe eastwards by 0.8 of an equatorial pixel.


def pixel_centres() -> tuple[np.ndarray, np.ndarray]:
    """Latitudes and longitudes, each of (12, N, N)."""
    faces, rows, columns = np.indices((12, N, N))
    ring = (faces // 4 * N + rows + columns + 1) / N  # From 0 at the north pole to 4 at the south.
    length = np.minimum(np.minimum(ring, 4 - ring), 1)  # Of the ring, over the equator's.
    height = np.where(length < 1, np.sign(2 - ring) * (1 - length**2 / 3), (2 - ring) * 2 / 3)
    eighths = 2 * (faces % 4) + (faces // 4 != 1) + (columns - rows) / (N * length)
    return np.arcsin(height), eighths * np.pi / 4


def in_space(latitudes: np.ndarray, longitudes: np.ndarray) -> torch.Tensor:
    across = np.cos(latitudes)
    points = [across * np.cos(longitudes), across * np.sin(longitudes), np.sin(latitudes)]
    return torch.tensor(np.stack(points, -1), dtype=torch.float32)


LATITUDES, LONGITUDES = pixel_centres()
POINTS, UPWIND = in_space(LATITUDES, LONGITUDES), in_space(LATITUDES, LONGITUDES - TURN)
# Where each pixel lies, as weather networks are told. The grid repeats four times round the axis.
PLACES = torch.tensor(
    np.stack(
        [np.cos(LATITUDES), np.sin(LATITUDES), np.cos(4 * LONGITUDES), np.sin(4 * LONGITUDES)], 1
    )
).float()


def batch(spheres: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs of (spheres * 12, 5, N, N), with smooth fields, and those fields one step later."""
    waves = 5 * torch.randn(spheres, 1, 1, 3, 8)
    phases = 2 * np.pi * torch.rand(spheres, 1, 1, 1, 8)
    now, later = (
        (points @ waves + phases).cos().sum(-1).view(-1, 1, N, N) / 2 for points in (POINTS, UPWIND)
    )
    return torch.cat([now, PLACES.repeat(spheres, 1, 1, 1)], 1), later


def train(is_spherical: bool, steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Conv2d(5, 16, 3, padding=1), torch.nn.GELU()),
        *(torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.GELU()),
        torch.nn.Conv2d(16, 1, 1),
    )
    if is_spherical:
        convert(model, HEALPix(-4))  # The only line that knows of the sphere.
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        now, later = batch(2)
        optimiser.zero_grad()
        (model(now) - later).square().mean().backward()
        optimiser.step()
        schedule.step()
    return model


def errors(is_spherical: bool, steps: int = 1000) -> torch.Tensor:
    """The RMS error of each pixel, as (12, N, N)."""
    model, (now, later) = train(is_spherical, steps), batch(64)
    return (model(now) - later).detach().view(-1, 12, N, N).square().mean(0).sqrt()


def picture() -> Figure:
    figure = Figure((11, 3.3), layout="constrained")
    panels = figure.subplots(1, 2, subplot_kw={"projection": "mollweide"})
    east, north = np.meshgrid(np.linspace(-np.pi, np.pi, 360), np.linspace(-1, 1, 180) * np.pi / 2)
    nearest = torch.stack([(row @ POINTS.view(-1, 3).T).argmax(1) for row in in_space(north, east)])
    titles = ["Zero padding", "convert(model, HEALPix(-4))"]
    for panel, title, error in zip(panels, titles, map(errors, (False, True)), strict=True):
        mesh = panel.pcolormesh(east, north, error.flatten()[nearest], norm=LogNorm(0.005, 0.5))
        panel.set(
            title=f"{title}: RMS error {error.square().mean().sqrt():.3f}", xticks=[], yticks=[]
        )
    figure.colorbar(mesh, ax=panels, shrink=0.8, label="RMS error of one step")
    return figure


if __name__ == "__main__":
    save(picture(), "sphere.png")
