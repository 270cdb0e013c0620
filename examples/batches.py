"""A pretrained ResNet-50 on photographs of different sizes: padded plainly, and by `run_batch`."""

from typing import Any

import skimage.data
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from anypad import pad_batch
from anypad.nn import run_batch
from examples import save

PHOTOGRAPHS = {
    "NASA": skimage.data.astronaut()[:, 60:420],
    "Stefan van der Walt": skimage.data.chelsea(),
    "Rachel Michetti": skimage.data.coffee(),
    "SpaceX": skimage.data.rocket()[100:, 170:470],
}
WAYS = "Plain padded batch", "run_batch"


def scaled(photograph: Any) -> torch.Tensor:
    """As the network was trained."""
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (torch.from_numpy(photograph).permute(2, 0, 1) / 255 - mean) / spread


@torch.no_grad()
def errors(model: torch.nn.Module, step: int = 1) -> list[list[tuple[torch.Tensor, float]]]:
    """For each way and photograph, the error of the last features at each place, and pooled."""
    items = [scaled(photograph[::step, ::step]) for photograph in PHOTOGRAPHS.values()]
    alone = [[y[0] for y in model(x[None]).values()] for x in items]
    plain = zip(*model(pad_batch(items)[0]).values(), strict=True)
    exact = [result.values() for result in run_batch(model, items)]
    return [[*map(_error, way, alone)] for way in (plain, exact)]


def _error(found: Any, expected: Any) -> tuple[torch.Tensor, float]:
    (features, pooled), (own, own_pooled) = found, expected
    difference = features[:, : own.shape[1], : own.shape[2]] - own
    places = difference.norm(dim=0) / own.norm(dim=0).mean()
    return places, float((pooled - own_pooled).norm() / own_pooled.norm())


def picture() -> Figure:
    import transformers

    found = errors(transformers.AutoModel.from_pretrained("microsoft/resnet-50").eval())
    figure = Figure((11, 6.6), layout="constrained")
    widths = [photograph.shape[1] / photograph.shape[0] for photograph in PHOTOGRAPHS.values()]
    photos, *rows = figure.subplots(
        3, 4, width_ratios=widths, subplot_kw={"xticks": [], "yticks": []}
    )
    for panel, (credit, photograph) in zip(photos, PHOTOGRAPHS.items(), strict=True):
        panel.imshow(photograph)
        panel.set_title(f"{photograph.shape[0]} x {photograph.shape[1]}, {credit}", fontsize=10)
    for panels, way, row in zip(rows, WAYS, found, strict=True):
        panels[0].set_ylabel(way, fontsize=11)
        for panel, (places, pooled) in zip(panels, row, strict=True):
            image = panel.imshow(places.clamp(min=1e-7), norm=LogNorm(1e-7, 1), cmap="magma")
            panel.set_title(f"Pooled: off by {pooled:.2g}", fontsize=10)
    figure.colorbar(
        image, ax=[*rows[0], *rows[1]], label="Difference from the photograph alone / mean feature"
    )
    return figure


if __name__ == "__main__":
    save(picture(), "batches.png")
