"""PyTorch layers with any boundary, and models whose padding leaves no trace.

`convert` gives a model another boundary. `run_tiled`, `run_batch` and `stream` give its answer in
tiles, in a batch of mixed sizes, and chunk by chunk.
"""

from anypad import _migrations
from anypad.nn._clients.batching.run import run_batch
from anypad.nn._clients.conversion.convert import convert, revert
from anypad.nn._clients.streaming.stream import stream
from anypad.nn._clients.tiling.run import run_tiled
from anypad.nn._layers.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from anypad.nn._layers.pads import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    Pad,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from anypad.nn._layers.pools import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Pad",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "convert",
    "revert",
    "run_batch",
    "run_tiled",
    "stream",
]

_migrations.keep_old_names(__name__)
