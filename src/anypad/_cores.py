"""How many threads the process can keep busy."""

import itertools
import math
import os
from collections.abc import Iterator

from anypad import _native

# The files that hold a cgroup's quota and its period, in each version.
_VERSION_1 = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_VERSION_2 = ("cpu.max",)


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
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = ("cpu", _VERSION_1) if controllers else ("", _VERSION_2)
        # A parent's quota holds too. A container may see its own cgroup as the mount's root.
        for folder in itertools.accumulate(f"{part}/" for part in group.split("/")):
            words = " ".join(_read(f"{root}/sys/fs/cgroup/{mount}{folder}{n}") for n in names)
            numbers = [int(word) for word in words.split() if word.isdecimal()]
            if len(numbers) == 2 and all(numbers):  # No quota is written as "max" or -1.
                yield math.ceil(numbers[0] / numbers[1])


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:  # Importing pathlib would add a tenth to our import.
            return os.fsdecode(file.read())
    except OSError:
        return ""
