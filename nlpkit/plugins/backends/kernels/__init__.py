"""Kernels for predicting on an x86 CPU, over NumPy arrays. Numba compiles each once, to disk.

Tensors are float32. bf16 and int8 exist only inside a linear layer and in the cache, where NumPy
holds their bits as uint16 and uint8.
"""

import sys
from importlib import import_module
from importlib.util import find_spec

# Numba takes any folder named coverage, beside the user's script, for that package, and fails.
if "coverage" not in sys.modules and (_found := find_spec("coverage")) and not _found.origin:
    sys.modules["coverage"] = None  # type: ignore[assignment]
    import_module("numba")
    del sys.modules["coverage"]
