"""`run_batch` on pretrained models, against the plain padded batch and the loop over items."""

import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anypad import pad_batch
from anypad.nn import run_batch
from benchmarks.timing import duration, header, row, seconds, spread

ITEMS, ROUNDS, RATE = 16, 5, 16_000
_random = random.Random(0)


def _clip(shortest: float, longest: float) -> torch.Tensor:
    return torch.randn(_random.randint(int(shortest * RATE), int(longest * RATE)))


def _image(shortest: int, longest: int) -> torch.Tensor:
    return torch.randn(3, _random.randint(shortest, longest), _random.randint(shortest, longest))


WAYS: dict[str, Callable[[Any, list[torch.Tensor]], list[Any]]] = {
    "run_batch": run_batch,
    "padded": lambda model, items: [model(pad_batch(items)[0])],
    "loop": lambda model, items: [model(x[None]) for x in items],
}


def _step(way: str, model: torch.nn.Module, items: list[torch.Tensor], *, trains: bool) -> None:
    with torch.set_grad_enabled(trains):
        results = WAYS[way](model, items)
        if trains:
            sum(result[0].square().mean() for result in results).backward()


def mixed_sizes() -> None:
    import transformers

    speech = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    resnet = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    header(
        f"{ITEMS} items, of new sizes at each call",
        *("Model", "Sizes", "Time", "Over the padded batch's", "Over the loop's"),
    )
    for name, model, sizes, item, trains in [
        ("wav2vec2", speech, "2 to 6 s", partial(_clip, 2, 6), False),
        ("wav2vec2", speech, "1 to 3 s", partial(_clip, 1, 3), False),
        ("wav2vec2", speech, "0.5 to 1 s", partial(_clip, 0.5, 1), False),
        ("ResNet-50", resnet, "160 to 320", partial(_image, 160, 320), False),
        ("ResNet-50", resnet, "96 to 160", partial(_image, 96, 160), False),
        ("ResNet-50", resnet, "32 to 64", partial(_image, 32, 64), False),
        ("wav2vec2, with gradients", speech, "0.5 to 1.5 s", partial(_clip, 0.5, 1.5), True),
        ("ResNet-50, with gradients", resnet, "96 to 160", partial(_image, 96, 160), True),
    ]:
        found: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(ROUNDS):
            items = [item() for _ in range(ITEMS)]
            for way in _random.sample([*WAYS], len(WAYS)):
                found[way].append(seconds(partial(_step, way, model, items, trains=trains), 1))
        ours, *peers = found.values()
        ratios = [[a / b for a, b in zip(ours, peer, strict=True)] for peer in peers]
        row(name, sizes, duration(statistics.median(ours)), *map(spread, ratios))
