"""What the checks share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Tensor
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
    if isinstance(a, float | np.floating | np.ndarray):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=tolerance, atol=tolerance)
    return bool(a == b)


@contextmanager
def expect_all_trained(ops: Backend, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    before = {name: ops.numpy(value) for name, value in parameters.items()}
    yield
    idle = [k for k, value in parameters.items() if np.array_equal(ops.numpy(value), before[k])]
    expect(not idle, f"gradients reach every parameter, but not {', '.join(idle[:5])}")


def backend_names(names: Sequence[str] | None = None) -> list[str]:
    found = list(names or (e.name for e in registry().entries("backend") if e.installed))
    expect(found, "a backend is installed")
    return found


def exact_backend(name: str, device: str = "cpu") -> Backend:
    backend: Backend = registry().load("backend", name)(device, "fp32")
    return backend
