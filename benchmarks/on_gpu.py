"""CUDA tensors, beside `F.pad` and a device copy."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import anypad
from anypad import _settings
from benchmarks.cases import CASES, MODES, Case, gradient_call
from benchmarks.timing import header, race, row, times

REPEATS = 20  # Launches per wait, so that waiting is not what is timed.


def finished(call: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(REPEATS):
            call()
        torch.accelerator.synchronize()

    return run


def measure(case: Case, mode: str) -> list[str]:
    x = torch.from_numpy(case.data()).cuda()
    pads = {
        "ours": lambda x: anypad.pad(x, case.pairs, mode),
        "peer": lambda x: F.pad(x, case.flat, mode),
    }
    y = pads["peer"](x)
    target, cells = torch.empty_like(y), []
    for calls in (
        {name: lambda pad=pad: pad(x) for name, pad in pads.items()},
        {name: gradient_call(pad, x, y) for name, pad in pads.items()},
    ):
        torch.testing.assert_close(calls["ours"](), calls["peer"]())
        calls["copy"] = lambda: target.copy_(y)
        results = race({name: finished(call) for name, call in calls.items()})
        cells += [
            times(results["peer"] / results["ours"]),
            f"{results['copy'] / results['ours']:.0%}",
        ]
    return cells


def gpu() -> None:
    header(
        f"{torch.cuda.get_device_name()}, with ANYPAD_ENGINE={_settings.engine}",
        *("Case", "Forward, against `F.pad`", "Of a copy's speed"),
        *("Backward, against `F.pad`", "Of a copy's speed"),
    )
    for case in CASES:
        for mode in MODES:
            row(f"{case.name}, {mode}", *measure(case, mode))
