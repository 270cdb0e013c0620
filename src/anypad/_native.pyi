"""The compiled engine. Sizes count cells; strides and offsets count bytes.

An array is anything with the buffer protocol, or a DLPack capsule. Each job checks its geometry
when it is made, and the arrays' bounds when it runs.
"""

import enum
from collections.abc import Sequence
from typing import TypeAlias

_Run: TypeAlias = tuple[int, int, int]  # source (-1 for the fill), step, length
_Segment: TypeAlias = tuple[int, int, Sequence[_Run]]  # start, length, the runs that it repeats
_Axis: TypeAlias = tuple[int, int, int, int, Sequence[_Segment]]  # sizes, then strides, segments
_Term: TypeAlias = tuple[int, float]  # offset, weight
_Cell: TypeAlias = tuple[int, Sequence[_Term], float, bool]  # offset, terms, share, which fill

class Float(enum.Enum):
    float16 = ...
    bfloat16 = ...
    float32 = ...
    float64 = ...

class Move:
    @property
    def is_small(self) -> bool: ...
    def __init__(self, axes: Sequence[_Axis], cell: int, item: int, isa: str, /) -> None: ...
    def run(
        self, source: object, padded: object, fill: bytes, threads: int, openmp: bool, /
    ) -> None: ...

class Fold:
    def __init__(
        self, axes: Sequence[_Axis], cell: int, format: Float, is_long: bool, isa: str, /
    ) -> None: ...
    def run(self, source: object, padded: object, threads: int, openmp: bool, /) -> None: ...

class Blend:
    def __init__(
        self, loops: Sequence[tuple[int, int]], cells: Sequence[_Cell], format: Float, /
    ) -> None: ...
    def run(self, array: object, fills: Sequence[float], threads: int, openmp: bool, /) -> None: ...

def stack(
    items: Sequence[object],
    starts: Sequence[int],
    batch: object,
    fill: bytes,
    threads: int,
    openmp: bool,
    /,
) -> None: ...
def advise_huge_pages(array: object, /) -> None: ...
def count_cores() -> int: ...
def instruction_sets() -> list[str]: ...
