"""torch shows every operation to a dispatch mode, so all of a GPU's work can be counted."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from nlpkit.plugins.backends.torch.backend import TorchBackend
from simulated import Simulation, fused, watching
from simulated.graphs import Graph

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_NO_KERNEL = (
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.unsafe_split, aten.set_, aten.is_same_size, aten.promote_types),
)


def _waits(operation, args, kwargs):
    """Whether the host must know a tensor's values: for a number, or for the result's shape."""
    if operation.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operation.tags) and kwargs.get("output_size") is None


class _Counter(TorchDispatchMode):
    def __init__(self, backend, watch):
        super().__init__()
        self._backend, self._watch, self._number = backend, watch, None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, watch = kwargs or {}, self._watch
        if not self._backend.is_counting:
            pass
        elif operation is aten.lift_fresh.default:  # A tensor was made from the host's values.
            watch.uploads += 1
            self._number = args[0].data_ptr() if not args[0].ndim else None
        elif _waits(operation, args, kwargs):
            watch.reads += 1
        elif not operation.is_view and operation.overloadpacket not in _NO_KERNEL:
            watch.names.append(operation.overloadpacket.__name__)
            # In `x[:, 0] = 1`, the number travels as the kernel's argument.
            if operation is aten.fill_.Tensor or operation is aten.copy_.default:
                watch.uploads -= args[1].data_ptr() == self._number
            self._number = None
        return operation(*args, **kwargs)


class Simulated(Simulation, TorchBackend):
    _gpu_has_flash = True

    def __init__(self, *arguments):
        with patch.object(torch, "device", return_value=torch.device("cpu")):
            super().__init__(*arguments)

    def _seed_gpu(self, seed):
        torch.manual_seed(seed)

    def dropout(self, x, rate):
        """On a GPU, torch's dropout is this one operation."""
        with patch.object(functional, "dropout", lambda x, p: torch.native_dropout(x, p, True)[0]):
            return super().dropout(x, rate)

    def dot_product(self, *arguments, **options):
        attend = fused.scaled_dot_product_attention
        with patch.object(functional, "scaled_dot_product_attention", attend):
            return super().dot_product(*arguments, **options)

    def capture(self, function, pool):
        outer, self.watches = self.watches, []
        try:
            with Graph({} if pool is None else pool) as graph, watching(self) as watch:
                function()
        finally:
            self.watches = outer
        assert not watch.reads, "A capture can't read to the host."
        assert not watch.uploads, "A capture can't upload."
        return graph.replay

    @contextmanager
    def counting(self, watch):
        with self.counting_reads(torch.Tensor, ("numpy", "tolist")), _Counter(self, watch):
            yield
