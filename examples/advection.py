"""A small CNN learns one step of advection on a periodic grid, with zero and circular padding."""

import torch
from matplotlib.figure import Figure

from anypad.nn import Conv2d
from examples import save

SIZE, VELOCITY = 24, (1.5, -0.75)  # In cells per step.


def batch(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Smooth periodic fields, and the same fields one step later: exact, by Fourier's shift."""
    ky, kx = torch.fft.fftfreq(SIZE)[:, None], torch.fft.rfftfreq(SIZE)
    spectra = torch.fft.rfft2(torch.randn(count, 1, SIZE, SIZE)) * 5 * (-60 * (ky**2 + kx**2)).exp()
    shift = torch.exp(-2j * torch.pi * (VELOCITY[0] * ky + VELOCITY[1] * kx))
    return torch.fft.irfft2(spectra), torch.fft.irfft2(spectra * shift)


def train(mode: str, steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    first, middle, last = (
        Conv2d(inputs, outputs, 3, padding="same", padding_mode=mode)
        for inputs, outputs in [(1, 8), (8, 8), (8, 1)]
    )
    model = torch.nn.Sequential(first, torch.nn.GELU(), middle, torch.nn.GELU(), last)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        now, later = batch(8)
        optimiser.zero_grad()
        (model(now) - later).square().mean().backward()
        optimiser.step()
        schedule.step()
    return model


def error_by_distance(mode: str, steps: int = 600) -> list[float]:
    """The RMS error of the cells at each distance from the border."""
    model, (now, later) = train(mode, steps), batch(256)
    squares = (model(now) - later).detach().square().mean((0, 1))
    inward = torch.arange(SIZE).minimum(torch.arange(SIZE).flip(0))
    distances = inward[:, None].minimum(inward)
    return [squares[distances == distance].mean().sqrt().item() for distance in range(8)]


def picture() -> Figure:
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for mode in ("zeros", "circular"):
        axes.semilogy(error_by_distance(mode), "o-", label=mode)
    axes.set(xlabel="Cells from the border", ylabel="RMS error", title="One step of advection")
    axes.legend(title="padding_mode")
    return figure


if __name__ == "__main__":
    save(picture(), "advection.png")
