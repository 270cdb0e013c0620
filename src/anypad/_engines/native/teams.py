"""Which threads work on a native job."""

import os
import sys
import threading
from typing import TypeAlias

from anypad import _settings

# The number of threads, and whether to borrow them from PyTorch's OpenMP runtime. Its threads spin
# for milliseconds after each operation. Borrowed, they start at once. Otherwise they compete with
# ours for the cores.
Team: TypeAlias = tuple[int, bool]

_FORKED_WITHOUT_EXEC = 0x40


def _can_borrow_openmp() -> bool:
    """True on Linux, unless this process is a forked child, in which OpenMP would hang.

    This detects a fork before the import. The engine itself detects later ones.
    """
    status = "/proc/self/stat"
    if sys.platform != "linux" or not os.path.exists(status):
        return False
    with open(status, "rb") as file:
        flags = int(file.read().rpartition(b")")[2].split()[6])
    return not flags & _FORKED_WITHOUT_EXEC


_CAN_BORROW = _can_borrow_openmp()


def tensor_team() -> Team:
    return sys.modules["torch"].get_num_threads(), _CAN_BORROW


def array_team() -> Team:
    """The threads for arrays other than tensors.

    They borrow OpenMP's only on the main thread, and only if PyTorch uses as many threads. OpenMP
    would start a separate team for each other calling thread.
    """
    threads = _settings.get_num_threads()
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    is_main = threading.current_thread() is threading.main_thread()
    return threads, bool(_CAN_BORROW and is_main and torch_threads and torch_threads() == threads)
