"""The memory and the process-wide settings that decide how fast a framework runs on the CPU."""

import ctypes
import math
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.tokens import Array

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_SLAB_BYTES = 64 << 20


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, only to fault its pages in again next step."""
    if platform.libc_ver()[0] == "glibc" and not any(k.startswith("MALLOC_") for k in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array aligned to a cache line, as a load across two lines takes twice the time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    address = ctypes.addressof(
        ctypes.c_char.from_buffer(memory.data)
    )  # NumPy's own ways are slower
    return np.ndarray(shape, dtype, memory, -address % 64)


class HugePages:
    """Memory for packed weights, which can stream faster from 2 MB pages than from 4 KB ones.

    Most weights are smaller than a page, so they share slabs. A slab is freed with its last one.
    """

    def __init__(self) -> None:
        self._slab: Callable[[], mmap.mmap | None] = lambda: None
        self._used, self._lock = 0, threading.Lock()

    def empty(self, shape: tuple[int, ...]) -> Array:
        size = -(-math.prod(shape) // 16) * 64  # whole cache lines of float32
        with self._lock:
            if (slab := self._slab()) is None or self._used + size > len(slab):
                slab = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE)
                with suppress(OSError):  # Linux may be built without them.
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._slab, self._used = weakref.ref(slab), 0
            self._used += size
            return np.ndarray(shape, np.float32, slab, self._used - size)


def keep_few_kernels() -> None:
    """Limit oneDNN's cache of 1,024 kernels, one a shape, as packed batches' shapes vary."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


@cache
def cpu_flags() -> frozenset[str]:
    """The words of /proc/cpuinfo, which include the CPU's maker and its instruction sets."""
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().split() if path.exists() else ())


def mkl_cpu_type(flags: frozenset[str]) -> str | None:
    """The MKL_DEBUG_CPU_TYPE that lets an old MKL use an AMD CPU's vector instructions."""
    if "AuthenticAMD" not in flags:
        return None
    if {"avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl"} <= flags:
        return "7"
    return "5" if {"avx2", "fma"} <= flags else None


def has_bf16() -> bool:
    """Whether the CPU has bf16 instructions, and oneDNN is allowed to use them."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "ALL")).upper()
    allowed = any(name in limit for name in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return allowed and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu_flags())
