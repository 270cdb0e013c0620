"""A pretrained ResNet-50's first stages on a photograph: whole, blended, and by `run_tiled`."""

import itertools

import skimage.data
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from anypad.nn import run_tiled
from examples import save

TILE, OVERLAP, STRIDE = 128, 32, 8


def first_stages() -> torch.nn.Module:
    import transformers

    resnet = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    return torch.nn.Sequential(resnet.embedder, *resnet.encoder.stages[:2]).eval()


def photograph() -> torch.Tensor:
    """Scaled as the network was trained. Its size, 400 x 600, is no multiple of the tile's."""
    x = torch.from_numpy(skimage.data.coffee()).permute(2, 0, 1)[None] / 255
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (x - mean) / spread


def blended(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """The usual way: guess an overlap, and fade each tile into its neighbours."""
    rows, columns = (size // STRIDE for size in x.shape[2:])
    total, weights = torch.zeros(512, rows, columns), torch.zeros(rows, columns)
    starts = [range(0, size - OVERLAP, TILE) for size in x.shape[2:]]
    for top, left in itertools.product(*starts):
        y = model(x[..., top : top + TILE + OVERLAP, left : left + TILE + OVERLAP])[0]
        cells = [torch.arange(1, n + 1) for n in y.shape[1:]]
        fade = torch.outer(*[i.minimum(i.flip(0)).clamp(max=OVERLAP // STRIDE) for i in cells])
        box = [
            slice(a // STRIDE, a // STRIDE + n)
            for a, n in zip((top, left), fade.shape, strict=True)
        ]
        total[:, *box] += fade * y
        weights[*box] += fade
    return (total / weights)[None]


@torch.no_grad()
def features() -> dict[str, torch.Tensor]:
    model, x = first_stages(), photograph()
    return {"whole": model(x), "blended": blended(model, x), "tiled": run_tiled(model, x, TILE)}


def errors(found: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """At each place, the largest difference from the whole run, over its largest feature."""
    whole = found["whole"]
    return [(found[way] - whole)[0].abs().amax(0) / whole.max() for way in ("blended", "tiled")]


def picture() -> Figure:
    figure, found = Figure((13, 2.7), layout="constrained"), features()
    photo, whole, *panels = figure.subplots(1, 4, subplot_kw={"xticks": [], "yticks": []})
    photo.imshow(skimage.data.coffee())
    photo.set_title("Photograph by Rachel Michetti")
    whole.imshow(found["whole"][0].norm(dim=0), cmap="gray")
    whole.set_title("Its features, in one run")
    titles = [f"Blended over {OVERLAP} pixels", "run_tiled"]
    for panel, title, error in zip(panels, titles, errors(found), strict=True):
        image = panel.imshow(error.clamp(min=1e-7), norm=LogNorm(1e-7, 1), cmap="magma")
        panel.set_title(f"{title}: off by {error.max():.1g}")
    figure.colorbar(image, ax=panels, shrink=0.8, label="Difference / largest feature")
    return figure


if __name__ == "__main__":
    save(picture(), "tiles.png")
