"""The compiled engine. Sizes count cells; strides and offsets count bytes.

An array is anything with the buffer protocol, or a DLPack capsule. A program checks its geometry
when it is made, and the arrays' bounds each time it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

HUGE_BYTES: int  # The smallest array that repays huge pages.

class Program:
    def __init__(self, code: Sequence[int], constants: bytes, isa: str, /) -> None:
        """csrc/program.h describes the code."""

    def run(self, find_team: Callable[[], tuple[int, bool]], /, *arrays: object) -> None:
        """A large job asks `find_team` for its number of threads, and whether they are OpenMP's."""

class Correlation:
    def __init__(self, code: Sequence[int], isa: str, /) -> None:
        """csrc/correlation.h describes the code."""

    def run(
        self, find_team: Callable[[], tuple[int, bool]], goal: int, /, *arrays: object
    ) -> None: ...

class Direct:
    """The direct entry for one type of array. _api/direct.py describes its first two arguments."""

    def __init__(
        self,
        arguments: object,
        library: object,
        isa: str,
        rows_before_tables: int,
        long_sum: int,
        /,
    ) -> None: ...
    def run(self, read: object, x: object, arguments: tuple[object, ...], out: object, /) -> Any:
        """The call's result, or None if it declines. It has then written nothing."""

    def sides(
        self, form: int, shape: tuple[int, ...], arguments: tuple[object, ...], /
    ) -> tuple[tuple[tuple[int, int, Any, Any], ...], dict[int, tuple[int, int]]] | None:
        """Each axis's two widths and two modes, and the widths as `pad_to` returns them."""

def split(
    arguments: tuple[object, object, object, object], kinds: Mapping[type, object], /
) -> tuple[bytes, list[Any]] | None:
    """Takes (sizes, mode, value, options) apart, or returns None if one holds an unknown type.

    It returns an exact description of all but the operands' values, and the operands.
    """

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
def xla_handler() -> object: ...
def xla_correlation_handler() -> object: ...
def configure_xla(isa: str, threads: int, /) -> None: ...
def count_cores() -> int: ...
def instruction_sets() -> list[str]: ...
