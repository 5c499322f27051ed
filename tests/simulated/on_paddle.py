"""Paddle has no hook for every operation, so less can be seen of it than of torch."""

from contextlib import contextmanager
from unittest.mock import patch

from nlpkit.plugins.backends.paddle.backend import PaddleBackend
from nlpkit.plugins.backends.paddle.importing import paddle
from simulated import Simulation

_READS = ("numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__index__")
_SHAPED_BY_DATA = ("nonzero", "masked_select", "unique")


class Simulated(Simulation, PaddleBackend):
    def __init__(self, *arguments):
        with patch.object(paddle, "set_device", lambda _: paddle.CPUPlace()):
            super().__init__(*arguments)

    def capture(self, function, pool):
        """A replay runs the function's Python again, so it can't show a baked-in number."""
        return function

    @contextmanager
    def counting(self, watch):
        to_tensor, is_outermost = paddle.to_tensor, not self.watches[1:]

        def upload(*arguments, **options):
            self.note("uploads")
            return to_tensor(*arguments, **options)

        with (
            self.counting_reads(paddle.Tensor, (*_READS, *_SHAPED_BY_DATA)),
            self.counting_reads(paddle, _SHAPED_BY_DATA),
            patch.object(paddle, "to_tensor", upload if is_outermost else to_tensor),
        ):
            yield
