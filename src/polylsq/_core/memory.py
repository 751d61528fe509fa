"""The memory available to this process, for refusing a task that cannot fit."""

import contextlib
import math
import os
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def get_memory_limit() -> float:
    """The bytes of physical memory or a container's lower limit; infinite if both are unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # the text is "max" if there is no limit
            limits.append(int(Path(path).read_text("ascii")))
    return min(limit for limit in limits if limit > 0)
