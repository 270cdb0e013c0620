"""PyTorch layers with any boundary."""

from anypad import _pickles
from anypad.nn._conv import Conv1d, Conv2d, Conv3d
from anypad.nn._conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from anypad.nn._convert import convert
from anypad.nn._functional import _Boundary
from anypad.nn._graphs import _GraphCall
from anypad.nn._pads import (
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
from anypad.nn._pools import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from anypad.nn._run_tiled import run_tiled
from anypad.nn._subclasses import _blank_module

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
    "run_tiled",
]

_pickles.publish(__name__, _blank_module, _Boundary, _GraphCall)  # Converted models name these.
