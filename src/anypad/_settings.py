"""The choices that hold for the whole process: the engine, the instruction set and the threads.

The environment decides them when the package is imported. Only the number of threads can be set
later. Its default is what the process may really use, which in a container is less than the
machine has.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence

from anypad import _native
from anypad._checks import as_positive

_MAX_THREADS = 1024
# The files that hold a cgroup's quota and its period.
_CGROUP_1_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_CGROUP_2_FILES = ("cpu.max",)


def _from_environment(name: str, choices: Sequence[str], default: str) -> str:
    choice = os.environ.get(name, "").strip().lower() or default
    if choice not in choices:
        raise ValueError(f"{name} is {choice!r}, but on this machine it must be one of {choices}")
    return choice


def default_threads(root: str = "") -> int:
    """The cores that it may run on, capped by its container's quota and by OMP_NUM_THREADS."""
    limits = [_native.count_cores(), *_quotas(root)]
    # Process pools and cluster workers set this to keep libraries from oversubscribing. It may list
    # a number for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    return min(limits)


def _quotas(root: str) -> Iterator[int]:
    """The CPU quota of each cgroup that holds the process, rounded up to whole cores."""
    for line in _text_of(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = ("cpu", _CGROUP_1_FILES) if controllers else ("", _CGROUP_2_FILES)
        # A parent's quota holds too. A container may see its own cgroup as the mount's root.
        for folder in itertools.accumulate(f"{part}/" for part in group.split("/")):
            words = " ".join(_text_of(f"{root}/sys/fs/cgroup/{mount}{folder}{n}") for n in names)
            numbers = [int(word) for word in words.split() if word.isdecimal()]
            if len(numbers) == 2 and all(numbers):  # No quota is written as "max" or -1.
                quota, period = numbers
                yield math.ceil(quota / period)


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:  # Importing pathlib would add a tenth to our import.
            return os.fsdecode(file.read())
    except OSError:
        return ""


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
