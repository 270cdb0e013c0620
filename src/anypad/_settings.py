"""The choices that hold for the whole process: threads, engine and instruction set."""

import os
from collections.abc import Sequence

from anypad import _native
from anypad._checks import as_positive
from anypad._cores import default_threads

_MAX_THREADS = 1024


def _from_environment(name: str, choices: Sequence[str], default: str) -> str:
    choice = os.environ.get(name, "").strip().lower() or default
    if choice not in choices:
        raise ValueError(f"{name} is {choice!r}, but on this machine it must be one of {choices}")
    return choice


engine = _from_environment("ANYPAD_ENGINE", ["native", "portable", "triton"], "native")
isa = _from_environment("ANYPAD_ISA", _native.instruction_sets(), _native.instruction_sets()[-1])
_threads = min(default_threads(), _MAX_THREADS)
_native.configure_xla(isa, _threads)


def get_num_threads() -> int:
    """The most threads that one call on a NumPy or JAX array uses.

    >>> get_num_threads() >= 1
    True

    Returns:
        The limit. By default it is the number of cores that the process may use, within its
            container's CPU quota and `OMP_NUM_THREADS`.
    """
    return _threads


def set_num_threads(n: int) -> None:
    """Limit the threads of calls on NumPy and JAX arrays. Tensors follow PyTorch's setting.

    >>> before = get_num_threads()
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(before)

    Args:
        n: The most threads that one call may use, from 1 to 1024.

    Raises:
        ValueError: If `n` is outside that range.
    """
    global _threads
    count = as_positive(n, "the number of threads")
    if count > _MAX_THREADS:
        raise ValueError(f"the number of threads must be at most {_MAX_THREADS}, but got {count}")
    _threads = count
    _native.configure_xla(isa, count)
