"""What the audit finds, and what to do about it, as text."""

import collections
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from anypad._types import Shape
from anypad.audit._layers import Layer, fault, wrapping_axes
from anypad.audit._paths import foveation
from anypad.audit._trace import LayerTrace, geometry_of
from anypad.nn._clients.conversion.convert import convert
from anypad.nn._model.subject import ModelCopy

_FAINT = 0.5  # A cell with less than this share of the usual paths is under-used.
_SPHERES = ("pole", "north_fold")
# Each fault's verb in the singular and the plural, and the rest of its sentence.
_FAULTS = {
    "seam": ("has", "have", "a stride that does not divide an axis that wraps, which makes a seam"),
    "unread": ("leaves", "leave", "the last cells of an axis unread"),
    "bias": (
        *("consumes", "consume"),
        "more padding on one side, which a network can learn as a bias in position",
    ),
}


def spelled(size: Shape) -> str:
    return "x".join(map(str, size))


def on_evenness(
    size: Shape,
    layers: Sequence[Layer],
    even_sizes: tuple[Shape | None, Shape | None],
    multiple: Shape | None = None,
) -> str:
    """Advice on layers that consume their padding unevenly, with input sizes that avoid it.

    `multiple` is given if the output does not keep in step with the input at `size`. It is a size
    at which it does.
    """
    counts = collections.Counter(
        kind for layer in layers for kind in {fault(layer, a) for a in range(len(layer.stride))}
    )
    findings = [
        f"{counts[kind]} of {len(layers)} layers {one if counts[kind] == 1 else many} {rest}"
        for kind, (one, many, rest) in _FAULTS.items()
        if counts[kind]
    ]
    if multiple is not None:
        findings.append("the output does not keep its size in step with the input's")
    if not findings:
        return f"At {spelled(size)}, every layer consumes its padding evenly. Keep this size."
    finding = f"At {spelled(size)}, {'; '.join(findings)}."
    if sizes := " or ".join(spelled(each) for each in even_sizes if each):
        return f"{finding} Use inputs of {sizes} instead."
    if multiple is not None:
        return f"{finding} Use inputs of {spelled(multiple)}, where it does."
    return (
        f"{finding} No size within a factor of two mends it and suits the model. Unless you "
        "mean it, as in a causal layer, pad both sides alike, and give strided layers an even "
        "kernel for even sizes and an odd one for odd sizes."
    )


def on_other_branches(last: Layer, aside: Sequence[str]) -> str:
    return (
        f"The foveation map ends at {last.name}, so it leaves out the paths through {len(aside)} "
        f"other layers, such as {aside[-1]}. To see them all, audit a model that ends in one "
        "convolution or pool."
    )


def on_borders(
    model_copy: ModelCopy, layers: Sequence[Layer], paths: np.ndarray, stride: Shape
) -> str:
    """Advice on cells near the border that have few paths to the output.

    It converts the copy in place, to see whether the suggested mode would help.
    """
    if not (faint := _faint_share(paths, stride)):
        return "No part of the input has under half the paths of its middle."
    finding = f"{_percent(faint)} of the input has under half the paths of its middle."
    mode = _gentler_mode(layers, paths.ndim)
    if mode is not None and (better := _faint_share_after(model_copy, mode, stride)) < faint:
        return (
            f"{finding} anypad.nn.convert(model, {mode!r}) brings that to "
            f"{_percent(better)}. If the border matters, do so, or use 'circular' on axes that "
            "wrap, and fine-tune."
        )
    if any(layer.uneven for layer in layers):
        return f"{finding} The layers that are marked above add to that."
    return (
        f"{finding} If every cell matters, pad the layers that do not pad, in a mode that reads "
        "the data."
    )


def on_strides(paths: np.ndarray, stride: Shape) -> str | None:
    """Advice on interior cells that strides leave with few paths, or None if there are none."""
    starts = [max(0, n - s) // 2 for n, s in zip(paths.shape, stride, strict=True)]
    middle = paths[tuple(slice(a, a + s) for a, s in zip(starts, stride, strict=True))]
    if middle.min() >= _FAINT * middle.max():
        return None
    share = f"1/{middle.max() / middle.min():.0f} of the" if middle.min() else "none of the"
    return (
        f"In the middle, strides leave some cells {share} paths of their neighbours. No boundary "
        "changes that. To even it out, make each kernel a multiple of its stride."
    )


def _percent(share: float) -> str:
    return f"{100 * share:.1g}%" if 0 < share < 0.005 else f"{share:.0%}"


def _faint_share(paths: np.ndarray, stride: Shape) -> float:
    """The share of input cells that have under half as many paths as the middle.

    Averaging over one total stride removes the strides' periodic pattern, and leaves the border's.
    """
    for axis, (size, period) in enumerate(zip(paths.shape, stride, strict=True)):
        period = min(period, size)
        means = sliding_window_view(paths, period, axis).mean(-1)
        paths = means.take(np.arange(size) - period // 2, axis, mode="clip")
    middle = paths[tuple(size // 2 for size in paths.shape)]
    return float((paths < _FAINT * middle * (1 - 1e-9)).mean())


def _gentler_mode(layers: Sequence[Layer], rank: int) -> str | tuple[str | None, ...] | None:
    """The mode to suggest: "symmetric" on each axis that can take it, or None if none can.

    An axis that wraps or crosses a pole keeps its mode. So does a causal one, where a mirror would
    show the layer the future.
    """
    kept = wrapping_axes(layers)
    for layer in layers:
        for axis in range(-len(layer.stride), 0):
            (before, after), mode = layer.padding[axis], layer.mode
            name = mode if isinstance(mode, str) else mode[axis]
            is_causal = before > 0 and after <= 0
            if is_causal or any(sphere in name for sphere in _SPHERES):
                kept.add(axis)
    modes = tuple(None if axis in kept else "symmetric" for axis in range(-rank, 0))
    if all(modes):
        return "symmetric"
    return modes if any(modes) else None


def _faint_share_after(
    model_copy: ModelCopy, mode: str | tuple[str | None, ...], stride: Shape
) -> float:
    try:
        convert(model_copy.model, mode)
        trace = model_copy.run(LayerTrace)
    except Exception:  # The model does not take that mode.
        return 1
    paths, _ = foveation(trace.graph, trace.ends[-1], geometry_of(trace.graph, model_copy.space))
    return 1 if paths is None else _faint_share(paths, stride)
