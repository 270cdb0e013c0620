"""The main table: forward, backward and out=, beside the peers and the copy limit."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import anypad
from benchmarks.cases import CASES, MODES, PEERS, Case, backward_calls, forward_calls
from benchmarks.timing import duration, fastest, header, race, row, summary, threads, times

CHART = Path("output/speed.png")


def into_calls(case: Case, mode: str, x: np.ndarray) -> dict:
    pairs = case.pairs
    out, full = anypad.pad(x, pairs), anypad.pad(x, pairs)
    source, target = torch.from_numpy(full), torch.from_numpy(out)
    tensor = torch.from_numpy(x)
    return {
        "array out": lambda: anypad.pad(x, pairs, mode, out=out),
        "tensor out": lambda: anypad.pad(tensor, pairs, mode, out=target),
        "threaded copy": lambda: target.copy_(source),
        "plain copy": lambda: np.copyto(out, full),
    }


def measure(case: Case, mode: str, *, with_jax: bool) -> tuple[list[str], dict[str, float]]:
    """The fastest peers and their times, then the ratios."""
    x = case.data()
    forward = race(forward_calls(case, mode, x, with_jax=with_jax))
    backward = race(backward_calls(case, mode, torch.from_numpy(x), with_jax=with_jax))
    into = race(into_calls(case, mode, x))
    ahead, back = fastest(forward, PEERS), fastest(backward, PEERS)
    limit = min(into["threaded copy"], into["plain copy"])
    peers = [f"{ahead} {duration(forward[ahead])}", f"{back} {duration(backward[back])}"]
    return [*peers, duration(limit)], {
        "Forward, arrays, against the fastest peer": forward[ahead] / forward["array"],
        "Forward, tensors, against the fastest peer": forward[ahead] / forward["tensor"],
        "Backward, against the fastest peer": backward[back] / backward["tensor"],
        "Time with out=, arrays, over a copy's": into["array out"] / limit,
        "Time with out=, tensors, over a copy's": into["tensor out"] / limit,
        "Forward, arrays, against numpy.pad": forward["NumPy"] / forward["array"],
    }


def summarise(title: str, results: dict[str, dict[str, float]]) -> None:
    header(title, "Measure", "Geometric mean (range)")
    for measure_name in next(iter(results.values())):
        row(measure_name, summary(ratios[measure_name] for ratios in results.values()))


def core() -> None:
    header(
        "Each case",
        "Case",
        "Forward peer",
        "Array",
        "Tensor",
        "Backward peer",
        "Tensor",
        "Copy",
        "Array out=",
        "Tensor out=",
    )
    results = {}
    for case in CASES:
        for mode in MODES:
            (ahead, back, copy), ratios = measure(case, mode, with_jax=True)
            results[f"{case.name}, {mode}"] = ratios
            cells = [times(ratio) for ratio in ratios.values()]
            row(f"{case.name}, {mode}", ahead, *cells[:2], back, cells[2], copy, *cells[3:5])
    summarise("All cases", results)
    draw(results)


def one_thread() -> None:
    """JAX is left out, because its thread pool is fixed when it starts."""
    with threads(1):
        results = {
            f"{case.name}, {mode}": measure(case, mode, with_jax=False)[1]
            for case in CASES
            for mode in MODES
        }
    summarise("All cases, with one thread", results)


def draw(results: dict[str, dict[str, float]]) -> None:
    figure, axes = plt.subplots(figsize=(8, 6.5), layout="constrained")
    for measure_name, marker in zip(next(iter(results.values())), "os^", strict=False):
        ratios = [case[measure_name] for case in results.values()]
        axes.plot(ratios, list(results), marker, label=measure_name.partition(", against")[0])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.set_xlabel("Speed against the fastest of NumPy, PyTorch and JAX")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=100)
