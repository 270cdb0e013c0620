"""Runs and cycles, which say what a border reads in a few numbers, however wide it is."""

from typing import NamedTuple, TypeAlias


class Run(NamedTuple):
    """`length` consecutive cells that read `source`, `source + step`, ..."""

    source: int
    step: int
    length: int

    def last(self) -> int:
        return self.source + self.step * (self.length - 1)

    def span(self) -> tuple[int, int]:
        """The range of sources, as for a slice."""
        return (self.last(), self.source + 1) if self.step < 0 else (self.source, self.last() + 1)


# Runs that follow each other, and then start again.
Cycle: TypeAlias = tuple[Run, ...]


def cell_at(source: int) -> Cycle:
    return (Run(source, 0, 1),)


def period_of(cycle: Cycle) -> int:
    return sum(run.length for run in cycle)


def cut(cycle: Cycle, phase: int, count: int) -> list[Run]:
    """The runs of `count` cells that start `phase` cells into a cycle; one period at most."""
    period = period_of(cycle)
    if period == 1:
        return [Run(cycle[0].source, 0, count)]
    # A narrow border is told apart without a remainder, which would cost a tracer dearly.
    skipped = phase + period if phase < 0 else phase
    if not 0 <= skipped < period:
        skipped = phase % period
    wanted = count if count <= period else period
    runs = []
    for run in (*cycle, *cycle):
        if skipped >= run.length:
            skipped -= run.length
            continue
        length = wanted if wanted <= run.length - skipped else run.length - skipped
        runs.append(Run(run.source + skipped * run.step, run.step, length))
        skipped, wanted = 0, wanted - length
        if wanted == 0:
            break
    return runs
