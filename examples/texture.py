"""A generator learns a texture, and one call of `convert` makes its output tile with no seam."""

import skimage.data
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from anypad.audit import find_seam
from anypad.nn import convert
from examples import save

CHANNELS, PATCH = 24, 7


class Block(torch.nn.Module):
    """Like many public models, it pads and interpolates in its own code."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(CHANNELS, CHANNELS, 3)
        self.norm = torch.nn.BatchNorm2d(CHANNELS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return F.leaky_relu(self.norm(self.conv(F.pad(x, (1, 1, 1, 1), mode="reflect"))))


def latents(count: int, size: int) -> torch.Tensor:
    return torch.randn(count, CHANNELS, size, size)


def patch_distance(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Compares the histograms of random filters' responses, at three scales."""
    total = torch.zeros(())
    for scale in (1, 2, 4):
        filters = torch.randn(16, 3, PATCH, PATCH) / PATCH
        filters[:6] = torch.randn(6, 3, 1, 1) / PATCH**2  # These see colour alone.
        responses = [F.conv2d(F.avg_pool2d(x, scale), filters, stride=2) for x in (made, real)]
        ours, theirs = (y.transpose(0, 1).flatten(1).sort().values for y in responses)
        total = total + (ours - theirs).abs().mean()
    return total


def train(steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    # Stained tissue, from the Center for Microscopy and Molecular Imaging.
    tissue = torch.from_numpy(skimage.data.immunohistochemistry()).permute(2, 0, 1)[None] / 255
    crops = (
        F.avg_pool2d(tissue, 2).unfold(2, 64, 8).unfold(3, 64, 8)[0].flatten(1, 2).transpose(0, 1)
    )
    head = torch.nn.Conv2d(CHANNELS, 3, 1), torch.nn.Sigmoid()
    model = torch.nn.Sequential(Block(), Block(), Block(), *head)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        patch_distance(model(latents(8, 8)), crops[torch.randint(len(crops), (8,))]).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def samples(steps: int = 500) -> list[tuple[torch.Tensor, str | None]]:
    """Before and after the conversion: an image, and the module at which it gets a seam."""
    with torch.enable_grad():
        model = train(steps)
    z = latents(1, 16)
    before = model(z)[0], find_seam(model, z)
    convert(model, "circular")
    return [before, (model(z)[0], find_seam(model, z))]


def picture() -> Figure:
    figure = Figure((9, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
    titles = ["As trained", 'convert(model, "circular")']
    for panel, title, (image, _) in zip(panels, titles, samples(), strict=True):
        panel.imshow(image.tile(2, 2).permute(1, 2, 0))
        panel.set_title(title)
    return figure


if __name__ == "__main__":
    save(picture(), "texture.png")
