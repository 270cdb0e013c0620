"""Which threads work on a native job."""

import sys
import threading
from pathlib import Path
from typing import TypeAlias

from anypad import _settings

# How many, and whether they are those of PyTorch's OpenMP runtime. Its threads spin for
# milliseconds after each operation: borrowed they start at once, and otherwise they hold the cores.
Team: TypeAlias = tuple[int, bool]

_FORKED_WITHOUT_EXEC = 0x40


def _can_borrow_openmp() -> bool:
    """OpenMP hangs in a forked child. The engine sees later forks; this sees an earlier one."""
    status = Path("/proc/self/stat")
    if sys.platform != "linux" or not status.exists():
        return False
    flags = int(status.read_bytes().rpartition(b")")[2].split()[6])
    return not flags & _FORKED_WITHOUT_EXEC


_CAN_BORROW = _can_borrow_openmp()


def tensor_team() -> Team:
    return sys.modules["torch"].get_num_threads(), _CAN_BORROW


def array_team() -> Team:
    """Arrays borrow only a team that is there to take: each calling thread would get its own."""
    threads = _settings.get_num_threads()
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    is_main = threading.current_thread() is threading.main_thread()
    return threads, bool(_CAN_BORROW and is_main and torch_threads and torch_threads() == threads)
