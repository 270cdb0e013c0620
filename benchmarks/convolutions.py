"""A convolution's forward and backward pass, and its memory, beside PyTorch's own layer."""

import itertools
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

import anypad.nn
from benchmarks.timing import duration, header, race, row, times

SHAPES = [(8, 64, 56, 56), (2, 16, 32, 32, 32)]


def step_of(layer: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
    upstream, leaves = torch.rand_like(x), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), leaves, upstream)


def saved_bytes(layer: torch.nn.Module, x: torch.Tensor) -> int:
    """What autograd keeps for the backward pass, beyond the input and the weights."""
    saved: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    held_anyway = {tensor.data_ptr() for tensor in (x, *layer.parameters())}
    return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in held_anyway)


def peak_bytes(step: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def megabytes(*sizes: int) -> str:
    return " / ".join(f"{size / 1e6:.1f}" for size in sizes)


def convolutions() -> None:
    header(
        "A 3-wide convolution, forward and backward; memory in MB, as PyTorch's / ours",
        *("Layer", "Input", "PyTorch", "Ours", "Speed", "Saved copy", "Peak"),
        "Peak of 8 with ReLUs",
    )
    kinds, modes = ("dense", "depthwise"), ("circular", "reflect")
    for shape, kind, mode in itertools.product(SHAPES, kinds, modes):
        # After a ReLU, as in most networks: only an input that autograd holds saves the copy.
        x, channels = torch.rand(shape, requires_grad=True).relu(), shape[1]
        options = {"padding": 1, "padding_mode": mode, "groups": 1 if kind == "dense" else channels}
        layers = [
            getattr(library, f"Conv{x.ndim - 2}d")(channels, channels, 3, **options)
            for library in (torch.nn, anypad.nn)
        ]
        steps = [step_of(layer, x) for layer in layers]
        stacks = [torch.nn.Sequential(*[layer, torch.nn.ReLU()] * 8) for layer in layers]
        peer, ours = race(dict(zip(("peer", "ours"), steps, strict=True)), 31).values()
        row(
            f"{kind}, {mode}",
            "x".join(map(str, shape)),
            *(duration(peer), duration(ours), times(peer / ours)),
            megabytes(*[saved_bytes(layer, x) for layer in layers]),
            megabytes(*map(peak_bytes, steps)),
            megabytes(*[peak_bytes(step_of(stack, x)) for stack in stacks]),
        )
