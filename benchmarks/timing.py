"""Times contenders against each other, and prints the tables."""

import contextlib
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

import anypad

Contenders = Mapping[str, Callable[[], object]]

BURST_SECONDS = 0.008


def race(contenders: Contenders, rounds: int = 9) -> dict[str, float]:
    """Each contender's median seconds per call.

    They take turns, in a shuffled order, so that a slow spell of the machine falls on all alike.
    A turn is one untimed call, which takes over the caches, then a burst of timed ones.
    """
    calls = {}
    for name, call in contenders.items():
        call()
        calls[name] = max(1, round(BURST_SECONDS / seconds(call, 2)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    gc.disable()
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            contenders[name]()
            samples[name].append(seconds(contenders[name], calls[name]))
    gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def seconds(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = anypad.get_num_threads(), torch.get_num_threads()
    anypad.set_num_threads(count)
    torch.set_num_threads(count)
    yield
    anypad.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def duration(value: float) -> str:
    if value >= 1:
        return f"{value:.1f} s"
    return f"{value * 1e3:.3g} ms" if value >= 0.9995e-3 else f"{value * 1e6:.3g} µs"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def summary(ratios: Iterable[float]) -> str:
    values = list(ratios)
    mean = statistics.geometric_mean(values)
    return f"{times(mean)} ({times(min(values))} to {times(max(values))})"


def spread(ratios: Sequence[float]) -> str:
    return f"{times(statistics.median(ratios))} ({times(min(ratios))} to {times(max(ratios))})"


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def fastest(results: Mapping[str, float], names: Sequence[str]) -> str:
    return min((name for name in names if name in results), key=results.__getitem__)
