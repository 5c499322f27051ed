"""How much of the CPU this process may use."""

import os


def thread_count() -> int:
    """OMP_NUM_THREADS, or else the cores that the process is allowed on."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
