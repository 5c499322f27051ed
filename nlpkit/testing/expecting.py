"""What the checks share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend
from nlpkit.core.registry import registry


def expect(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(f"Broken: {promise}.")


def expect_alike(a: Any, b: Any, promise: str, tolerance: float = 2e-4) -> None:
    expect(_alike(a, b, tolerance), f"{promise}. Got {a!r:.300} and {b!r:.300}")


def _alike(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_alike(a[key], b[key], tolerance) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_alike(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float | np.ndarray):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=tolerance, atol=tolerance)
    return bool(a == b)


def backend_names(names: Sequence[str] | None = None) -> list[str]:
    found = list(names or (e.name for e in registry().entries("backend") if e.installed))
    expect(found, "a backend is installed")
    return found


def exact_backend(name: str, device: str = "cpu") -> Backend:
    backend: Backend = registry().load("backend", name)(device, "fp32")
    return backend
