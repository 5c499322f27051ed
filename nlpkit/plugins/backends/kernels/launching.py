"""Compile a kernel, and run it on the framework's own OpenMP threads.

Numba's `prange` would start threads of its own, which compete with the framework's as those spin.
"""

import ctypes
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nlpkit.plugins.backends.kernels.vectors import FEATURES

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_workers: dict[str, Any] = {}

barrier, thread_number, team_size = (
    types.ExternalFunction(f"nlpkit_{name}", result())
    for name, result in zip(_SYMBOLS[1:], (types.void, types.int32, types.int32), strict=True)
)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It can't allocate or raise."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


@inlined
def my_share(count: int) -> range:
    """This thread's part of range(count)."""
    return range(
        count * thread_number() // team_size(), count * (thread_number() + 1) // team_size()
    )


@cache
def _version() -> str:
    """Numba notices a change only in the file of the function that it stores."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + str(sorted(FEATURES)).encode()).hexdigest()[:12]


class Team:
    """The threads of one framework. `library` is a loaded one that links to its OpenMP."""

    def __init__(self, library: str, size: Callable[[], int]) -> None:
        runtime = ctypes.CDLL(library)
        self._addresses = [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in _SYMBOLS]
        self._launchers: dict[tuple[Any, str], Any] = {}
        self.size = size

    def run(self, worker: Callable[..., None], variant: str, threads: int, *arguments: Any) -> None:
        """Call `worker(*arguments)` on each thread. `variant` names the arguments' types."""
        if (worker, variant) not in self._launchers:
            for name, address in zip(_SYMBOLS, self._addresses, strict=True):
                binding.add_symbol(f"nlpkit_{name}", address)
            self._launchers[worker, variant] = _launcher(worker, variant)
        self._launchers[worker, variant](threads, arguments)


def _launcher(worker: Callable[..., None], variant: str) -> Any:
    # A file for each variant, as processes that add to one at once can mix their entries up.
    name = f"{worker.__name__}_{variant}_{_version()}"
    _workers[name] = inlined(worker)

    def launch(threads: int, arguments: tuple[Any, ...]) -> None:
        _fork(name, threads, arguments)

    launch.__qualname__ = name
    launcher = numba.njit(nogil=True, **_OPTIONS | {"_nrt": True})(launch)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles
        launcher.enable_caching()
    return launcher


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _fork(_: Any, name: Any, threads: Any, arguments: Any) -> Any:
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
        operands = [entry, shared, values[1], values[1].type(0)]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(ir.Function(builder.module, kind, "nlpkit_GOMP_parallel"), operands)

    return types.void(name, types.int32, arguments), emit
