"""Two vocoders on small chunks: each chunk alone, and through `stream`."""

from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from anypad.nn import stream
from examples import save


class Vocoder(NamedTuple):
    model: nn.Module
    features: Tensor
    axis: int  # Time, in the features.
    sample_rate: int


class Run(NamedTuple):
    whole: Tensor
    naive: Tensor
    streamed: Tensor
    latency: int | None


@torch.no_grad()
def mimi() -> Vocoder:
    """The convolutions of Mimi's pretrained decoder, on the codes of a rising tone."""
    import transformers

    codec = transformers.AutoModel.from_pretrained("kyutai/mimi").eval()
    decoder, features = codec.decoder.decoder_seanet, []
    time = torch.arange(15_360) / 24_000
    phase = 2 * torch.pi * (110 * time + 60 * time**2)
    tone = sum(0.1 / harmonic * torch.sin(harmonic * phase) for harmonic in range(1, 9))
    with decoder.register_forward_pre_hook(lambda _, args: features.append(args[0])):
        codec(torch.as_tensor(tone)[None, None])
    return Vocoder(decoder, features[0], -1, 24_000)


def hifigan(channels: int = 512, frames: int = 40) -> Vocoder:
    """Its latency and the places of its clicks do not depend on its weights."""
    import transformers

    torch.manual_seed(0)
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=channels)
    model = transformers.SpeechT5HifiGan(config).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return Vocoder(model, 3 * torch.randn(1, frames, 80), 1, 16_000)


@torch.no_grad()
def compared(vocoder: Vocoder, frames: int) -> Run:
    model, features, axis, _ = vocoder
    chunks = torch.split(features, frames, axis)
    s = stream(model, axis=axis)
    streamed = torch.cat([*map(s.push, chunks), s.flush()], -1)
    naive = torch.cat([*map(model, chunks)], -1)
    return Run(model(features).flatten(), naive.flatten(), streamed.flatten(), s.latency)


def picture() -> Figure:
    figure = Figure((11, 5), layout="constrained")
    cases = ("Mimi's decoder, pretrained", mimi(), 2), ("HiFi-GAN, random weights", hifigan(), 5)
    for (above, below), (name, vocoder, frames) in zip(figure.subplots(2, 2).T, cases, strict=True):
        run = compared(vocoder, frames)
        time = 1000 * torch.arange(len(run.whole)) / vocoder.sample_rate
        frame = 1000 * len(run.whole) / vocoder.sample_rate / vocoder.features.shape[vocoder.axis]
        assert run.latency is not None
        latency = f"latency {run.latency} frames, or {run.latency * frame:g} ms"
        print(f"{name}: {latency}")
        seam = (time - 2 * frames * frame).abs() < 10
        above.plot(time[seam], run.naive[seam], color="C3", linewidth=1, label="Each chunk alone")
        above.plot(time[seam], run.streamed[seam], color="C0", linewidth=1, label="stream")
        title = f"{name}\nChunks of {frames * frame:g} ms; {latency}"
        above.set(title=title, ylabel="Sound at a seam")
        for sound, color in (run.naive, "C3"), (run.streamed, "C0"):
            error = (sound - run.whole).abs().view(-1, 16).amax(1) / run.whole.std()
            below.semilogy(time[::16], error, color=color, linewidth=0.9)
        below.set(xlabel="Time in ms", ylabel="Error / spread", ylim=(1e-8, 30))
    figure.legend(handles=above.lines, loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    save(picture(), "streams.png")
