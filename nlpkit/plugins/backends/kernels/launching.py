"""Compile a kernel, and run it on the framework's own OpenMP threads.

Numba's `prange` would start threads of its own, which compete with the framework's as those spin.
"""

import ctypes
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.vectors import FEATURES

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_NOTE_WORDS = 256
_workers: dict[str, Any] = {}
_thread_counts: list[Callable[[], int]] = []

barrier, thread_number, team_size = (
    types.ExternalFunction(f"nlpkit_{name}", result())
    for name, result in zip(_SYMBOLS[1:], (types.void, types.int32, types.int32), strict=True)
)


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. It can't allocate or raise."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


@inlined
def my_share(count: int) -> range:
    """This thread's part of range(count)."""
    return range(
        count * thread_number() // team_size(), count * (thread_number() + 1) // team_size()
    )


def use_threads_of(library: str, count: Callable[[], int]) -> None:
    """Run kernels on the OpenMP that `library` links to. Only a process's first call counts."""
    if not _thread_counts:
        runtime = ctypes.CDLL(library)
        for name in _SYMBOLS:
            binding.add_symbol(f"nlpkit_{name}", ctypes.cast(runtime[name], ctypes.c_void_p).value)
        _thread_counts.append(count)


def most_threads() -> int:
    return _thread_counts[0]()


class _StoredKernel(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip Numba's loading of its whole library, which takes a fifth of the start-up time."""
        load: Any = getattr(self, "_load_overload", super().load_overload)
        try:
            found = load(signature, context)
        except Exception:  # a damaged file can raise anything
            found = None
            with suppress(OSError):
                self.flush()
        if found is None:
            _announce("That is needed once for each precision.")
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(signature, compiled)


@cache
def _announce(advice: str) -> None:
    logging.getLogger(__name__).info("Compiling kernels for this CPU. %s", advice)


@cache
def _version() -> str:
    """A hash of all the kernels' sources, as Numba checks only the stored function's file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + str(sorted(FEATURES)).encode()).hexdigest()[:12]


class Recording:
    """Launches, to be made again on the same arrays, without Python and by one team of threads."""

    current: ContextVar["Recording | None"] = ContextVar("recording", default=None)

    def __init__(self) -> None:
        self._notes: list[Array] = []
        """For each launch, the address of its code, and then its arguments as that reads them."""
        self.arguments: list[tuple[Any, ...]] = []

    def note(self, arguments: tuple[Any, ...]) -> int:
        self.arguments.append(arguments)
        self._notes.append(np.empty(_NOTE_WORDS, np.int64))
        return self._notes[-1].ctypes.data

    @cached_property
    def _table(self) -> Array:
        return np.stack(self._notes)

    def replay(self) -> None:
        kernel(_replay)(most_threads(), (self._table,))


def _replay(notes: Array) -> None:
    for n in range(len(notes)):
        _call_noted(notes[n].ctypes.data)
        barrier()


@cache
def kernel(worker: Callable[..., None], variant: str = "") -> Callable[[int, Any], None]:
    """A function of (threads, arguments) that calls `worker(*arguments)` on each thread.

    `variant` names the arguments' types. Each gets its own file, as processes that add to one at
    the same time can mix their entries up.
    """
    name = f"{worker.__name__}_{variant}_{_version()}"
    _workers[name] = inlined(worker)

    def fork(threads: int, arguments: tuple[Any, ...], note: int) -> None:
        _fork(name, threads, arguments, note)

    fork.__qualname__ = name
    launcher = numba.njit(nogil=True, **_OPTIONS)(fork)
    try:
        launcher._cache = _StoredKernel(fork)
    except RuntimeError:
        _announce("To keep them, set NUMBA_CACHE_DIR to a folder that can be written.")

    def launch(threads: int, arguments: tuple[Any, ...]) -> None:
        recording = Recording.current.get()
        launcher(threads, arguments, recording.note(arguments) if recording else 0)

    return launch


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _fork(_: Any, name: Any, threads: Any, arguments: Any, note: Any) -> Any:
    if not isinstance(name, types.Literal):
        return None
    worker = _workers[name.literal_value]
    worker.compile(arguments.types)
    compiled = worker.overloads[arguments.types]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, values[2])
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "entry")
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(entry.args[0]))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, unpacked)
        inner.ret_void()
        assert context.get_abi_sizeof(values[2].type) <= 8 * (_NOTE_WORDS - 1)
        with builder.if_then(cgutils.is_not_null(builder, values[3])):
            noted = builder.inttoptr(values[3], entry.type.as_pointer())
            builder.store(entry, noted)
            builder.store(values[2], builder.bitcast(cgutils.gep(builder, noted, 1), shared.type))
        operands = [entry, shared, values[1], values[1].type(0)]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(ir.Function(builder.module, kind, "nlpkit_GOMP_parallel"), operands)

    return types.void(name, types.int32, arguments, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def _call_noted(_: Any, note: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        entry = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]).as_pointer()
        noted = builder.inttoptr(values[0], entry.as_pointer())
        shared = builder.bitcast(cgutils.gep(builder, noted, 1), cgutils.voidptr_t)
        builder.call(builder.load(noted), [shared])

    return types.void(types.intp), emit
