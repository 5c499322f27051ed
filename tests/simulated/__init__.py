"""A GPU's code paths, run on CPU tensors, and a count of what they would ask of a GPU."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest


@dataclass
class Watch:
    names: list = field(default_factory=list)
    """The operations that launch a kernel. A replay is one, named "replay"."""
    uploads: int = 0
    reads: int = 0
    """Reads that make the host wait for all the work that it has queued."""
    late_reads: int = 0
    """Results of `read_later` that were collected."""

    @property
    def operations(self):
        return len(self.names)


def simulated_gpu(backend_name, precision="fp32", **settings):
    """Paddle has no bf16 or fp16 products on a CPU, so a model needs fp32 there."""
    if not find_spec(backend_name):
        pytest.skip(f"{backend_name} is not installed")
    kind = import_module(f"{__name__}.on_{backend_name}").Simulated
    return kind("gpu", precision, kind.Settings(**settings))


@contextmanager
def watching(backend):
    """Count what the enclosed code does on a simulated GPU."""
    backend.watches.append(watch := Watch())
    try:
        with backend.counting(watch):
            yield watch
    finally:
        backend.watches.pop()


class Simulation:
    """What the two frameworks' simulations share."""

    def __init__(self, *arguments):
        self.watches, self.replays = [], []
        """`replays` has how often each recording was replayed."""
        self.is_counting = True
        super().__init__(*arguments)

    def _has_gpu(self):
        return True

    def _gpu_has_bf16(self):
        return True

    def note(self, kind):
        for watch in self.watches if self.is_counting else ():
            setattr(watch, kind, getattr(watch, kind) + 1)

    def uncounted(self):
        return patch.object(self, "is_counting", False)

    def tensor(self, array):
        self.note("uploads")
        with self.uncounted():
            return super().tensor(array.copy())  # On a CPU, the two could share their memory.

    def parameter(self, array):
        self.note("uploads")
        with self.uncounted():
            return super().parameter(array)

    def read_later(self, x):
        with self.uncounted():
            values = self.numpy(x)

        def collect():
            self.note("late_reads")
            return values

        return collect

    def record(self, function, pool=None):
        run, number = self.capture(function, pool), len(self.replays)
        self.replays.append(0)

        def replay():
            self.replays[number] += 1
            for watch in self.watches:
                watch.names.append("replay")
            with self.uncounted():
                run()

        return replay

    def recording_pool(self):
        return {}

    @contextmanager
    def counting_reads(self, tensor_class, methods):
        def counted(method):
            def read(*arguments, **options):
                self.note("reads")
                with self.uncounted():
                    return method(*arguments, **options)

            return read

        if self.watches[1:]:  # The outer watch's hooks serve both.
            yield
            return
        hooks = {name: counted(getattr(tensor_class, name)) for name in methods}
        with patch.multiple(tensor_class, **hooks):
            yield
