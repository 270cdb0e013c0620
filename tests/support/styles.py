"""Small models that pad in the ways of timm's models and of vocoders."""

import torch
import torch.nn.functional as F
from torch import nn


class RepGhost(nn.Module):
    """Two branches, which `reparameterize` merges by padding a kernel."""

    def __init__(self):
        super().__init__()
        self.wide, self.point = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 1, bias=False)

    def forward(self, x):
        return self.wide(x) + (0 if self.point is None else self.point(x))

    def reparameterize(self):
        merged = nn.Conv2d(3, 3, 3, padding=1)
        merged.weight.data = self.wide.weight + F.pad(2 * self.point.weight, [1] * 4) / 2
        merged.bias.data, self.wide, self.point = self.wide.bias, merged, None


class EfficientViT(nn.Module):
    """Linear attention, whose values get a column of ones."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 12, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, x):
        q, k, v = self.first(x).view(len(x), 2, 6, -1).mT.chunk(3, -1)
        y = q.exp() @ (k.exp().mT @ F.pad(v, (0, 1), value=1.0))
        return self.last((y[..., :-1] / y[..., -1:]).mT.reshape(len(x), 4, *x.shape[2:]))


class Blur(nn.Module):
    def forward(self, x):
        taps = x.new_tensor([1, 2, 1]) / 4
        kernel = taps.outer(taps).expand(x.shape[1], 1, 3, 3)
        return F.conv2d(F.pad(x, [1] * 4, mode="reflect"), kernel, stride=2, groups=x.shape[1])


class ChannelAttention(nn.Module):
    """ECA: a convolution along the channels."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        return x * self.conv(x.mean((2, 3))[:, None]).sigmoid().view(len(x), -1, 1, 1)


def blurred_resnet():
    stem = nn.Conv2d(3, 6, 7, 2, 3), nn.MaxPool2d(3, 1, 1), Blur()
    return nn.Sequential(*stem, ChannelAttention(), nn.Conv2d(6, 3, 3, padding=1))


class SameConv(nn.Conv2d):
    """TensorFlow's "same", with weights that are standardised at each call."""

    def forward(self, x):
        widths = []
        for size, kernel, stride in zip(x.shape[2:], self.kernel_size, self.stride, strict=True):
            total = max(kernel - 1 - (size - 1) % stride, 0)
            widths = [total // 2, total - total // 2, *widths]
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return F.conv2d(F.pad(x, widths), weight, self.bias, self.stride)


class MixNet(nn.Module):
    """Each group of channels has a kernel of its own size."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([SameConv(1, 2, size, 2) for size in (3, 5, 7)])

    def forward(self, x):
        return torch.cat([conv(y) for conv, y in zip(self.convs, x.split(1, 1), strict=True)], 1)


class Vocos(nn.Module):
    """It overlaps and adds its frames with `fold`, and crops the result."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 18, 7, padding=3)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        size, spectrum = (1, 4 * x.shape[-1] + 12), torch.complex(*self.conv(x).chunk(2, 1))
        frames = torch.fft.irfft(spectrum, dim=1) * self.window[:, None]
        squares = self.window.square().expand(1, x.shape[-1], -1).mT
        y, envelope = (F.fold(each, size, (1, 16), stride=(1, 4)) for each in (frames, squares))
        return y[:, 0, 0, 6:-6] / envelope.squeeze()[6:-6]


class Denoiser(nn.Module):
    """It masks a spectrogram, which has one frame more than the period."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(9, 9, 3, padding=1)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        spectrum = torch.stft(x, 16, 4, window=self.window, return_complex=True)
        return torch.istft(
            spectrum * self.conv(spectrum.abs()).sigmoid(), 16, 4, window=self.window
        )
