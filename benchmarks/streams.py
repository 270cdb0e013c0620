"""`stream` against a cache written by hand for each model, and against recomputing an overlap."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anypad.nn import stream
from benchmarks.timing import duration, header, race, row, seconds, spread

Push = Callable[[Tensor], Tensor]
RUNS = 5


class TCN(nn.Module):
    """Causal convolutions of doubling dilation, each with a skip."""

    def __init__(self, channels: int, layers: int = 10) -> None:
        super().__init__()
        convs = [nn.Conv1d(channels, channels, 3, dilation=2**i) for i in range(layers)]
        self.convs, self.reach = nn.ModuleList(convs), 2 * (2**layers - 1)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = x + F.relu(conv(F.pad(x, (2 * conv.dilation[0], 0))))
        return x


def tcn_by_hand(model: TCN) -> Push:
    convs: list[Any] = [*model.convs]
    kept = [torch.zeros(1, conv.in_channels, 2 * conv.dilation[0]) for conv in convs]

    def push(x: Tensor) -> Tensor:
        for index, conv in enumerate(convs):
            both = torch.cat([kept[index], x], -1)
            kept[index] = both[..., x.shape[-1] :]
            x = x + F.relu(conv(both))
        return x

    return push


def mimi_by_hand(decoder: Any) -> Push:
    """It keeps each left pad, and overlaps and adds each transposed convolution."""
    kept: dict[nn.Module, Tensor] = {}

    def run(layer: Any, x: Tensor) -> Tensor:
        if hasattr(layer, "block"):
            return x + through(layer.block, x)
        if (conv := getattr(layer, "conv", None)) is None:
            return layer(x)
        if conv.transposed:
            y, count = conv(x), x.shape[-1] * conv.stride[0]
            if layer in kept:
                y[..., : kept[layer].shape[-1]] += kept[layer]
            kept[layer] = y[..., count:] - conv.bias[:, None]
            return y[..., :count]
        if width := (conv.kernel_size[0] - 1) * conv.dilation[0]:
            x = torch.cat([kept[layer], x], -1) if layer in kept else F.pad(x, (width, 0))
            kept[layer] = x[..., -width:]
        return conv(x)

    def through(layers: Any, x: Tensor) -> Tensor:
        for layer in layers:
            x = run(layer, x)
        return x

    return partial(through, decoder.layers)


def with_overlap(model: nn.Module, reach: int, rate: int) -> Push:
    """Runs the model on each chunk and the `reach` cells before it, and keeps the new outputs."""
    kept: list[Tensor] = []

    def push(x: Tensor) -> Tensor:
        both = torch.cat([*kept, x], -1)
        kept[:] = [both[..., -reach:]]
        return model(both)[..., -x.shape[-1] * rate :]

    return push


def _cases() -> Iterator[tuple[str, str, Any, Any, tuple[int, int], int, int]]:
    import transformers

    for channels in (16, 64, 256):
        tcn = TCN(channels)
        name = f"TCN, {channels} channels"
        yield name, "10 ms at 16 kHz", tcn, tcn_by_hand, (channels, 160), tcn.reach, 1
    yield name, "1 sample", tcn, tcn_by_hand, (channels, 1), tcn.reach, 1
    mimi = transformers.AutoModel.from_pretrained("kyutai/mimi").decoder.decoder_seanet
    # Its transformer runs at 25 Hz, so a frame of codes is two cells here.
    yield "Mimi's decoder", "1 frame, 80 ms", mimi, mimi_by_hand, (512, 2), 8, 960
    yield "Mimi's decoder", "half a frame", mimi, mimi_by_hand, (512, 1), 8, 960


@torch.inference_mode()
def streams() -> None:
    cases = [*_cases()]
    columns = "Model", "Chunk", "Push", "Over the hand-written cache's", "Over the overlap's"
    header("One push, well into the clip", *columns)
    for name, chunk, model, by_hand, shape, reach, rate in cases:
        pushes = {
            "stream": stream(model).push,
            "by hand": by_hand(model),
            "overlap": with_overlap(model, reach, rate),
        }
        for x in torch.randn(1, shape[0], 2 * reach), *torch.randn(3, 1, *shape):
            ours, *others = [push(x) for push in pushes.values()]
            torch.testing.assert_close(others, [ours, ours], atol=1e-3, rtol=1e-3)
        runs = [race({way: partial(push, x) for way, push in pushes.items()}) for _ in range(RUNS)]
        ratios = [[run["stream"] / run[way] for run in runs] for way in ("by hand", "overlap")]
        row(
            name,
            chunk,
            duration(statistics.median(r["stream"] for r in runs)),
            *map(spread, ratios),
        )

    columns = "Model", "First push", "Flush", "Chunks of new lengths, over the hand-written cache's"
    header("What is planned", *columns)
    for name, _, model, by_hand, (channels, length), *_ in (cases[1], cases[-2]):
        s, push, x = stream(model), by_hand(model), torch.randn(1, channels, length)
        first, flushes, ratios = seconds(partial(s.push, x), 1), [], []
        for run in range(RUNS):
            chunks = [
                torch.randn(1, channels, length + more) for more in range(run, 8 * RUNS, RUNS)
            ]
            ours, theirs = (seconds(partial(_each, way, chunks), 1) for way in (s.push, push))
            ratios.append(ours / theirs)
            flushes.append(seconds(s.flush, 1))
            s.push(x)
        row(name, duration(first), duration(statistics.median(flushes)), spread(ratios))


def _each(push: Push, chunks: list[Tensor]) -> None:
    for x in chunks:
        push(x)
