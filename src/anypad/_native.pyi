"""The compiled engine. Sizes count cells; strides and offsets count bytes.

An array is anything with the buffer protocol, or a DLPack capsule. A program checks its geometry
when it is made, and the arrays' bounds each time it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

HUGE_BYTES: int  # The smallest array that repays huge pages.

class Program:
    traffic: int  # The bytes that one run moves.

    def __init__(self, code: Sequence[int], constants: bytes, isa: str, /) -> None:
        """csrc/program.h describes the code."""

    def run(self, find_team: Callable[[], tuple[int, bool]], /, *arrays: object) -> None:
        """A large job asks `find_team` for its number of threads, and whether they are OpenMP's."""

class Templates:
    def add(
        self,
        instructions: Sequence[tuple[int, int, int]],
        inputs: int,
        outputs: Sequence[Sequence[int]],
        constants: bytes,
        isa: str,
        label: object,
        /,
    ) -> None:
        """Each output is a list of instructions. The first gives a program's code, or is empty."""

    def find(self, sizes: bytes, tuples: tuple[tuple[int, ...], ...], /) -> list[Any] | None:
        """The label of the first tape whose guards hold, its program, and its other outputs.

        The inputs are `sizes`, and then each tuple's length and entries.
        """

def split(
    arguments: tuple[Any, Any, Any, Any], kinds: Mapping[type, Any], /
) -> tuple[bytes | None, bytes, bytes, tuple[Any, ...]] | None:
    """Takes (sizes, mode, value, options) apart, or returns None if one holds an unknown type.

    It returns an exact description (None if a fill is an array), their form, the integers of the
    sizes, and the fills. Calls of equal form differ only in those integers and fills.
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
def configure_xla(isa: str, threads: int, /) -> None: ...
def count_cores() -> int: ...
def instruction_sets() -> list[str]: ...
