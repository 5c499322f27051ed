"""Two fast paths for torch on a GPU: flex attention, and CUDA graphs for the decoding step."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from nlpkit.core.backend import Backend, Heads, Tensor
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backends.attention import Group

# Capturing costs more than a step, so a shape must first show that it lasts.
_STEPS_BEFORE_CAPTURE = 2
_capturing = threading.Lock()  # torch captures on one stream


class FlexPlan:
    """Attention straight over the packed tokens, skipping the blocks that no query sees."""

    def __init__(
        self, ops: Backend, tokens: Tokens, heads: Heads, padded: Callable[[], Any]
    ) -> None:
        self._ops, self._tokens, self._heads, self._padded = ops, tokens, heads, padded

    @cached_property
    def padded(self) -> Any:
        """The usual plan, for attention with dropout, which flex attention lacks."""
        return self._padded()

    @cached_property
    def _blocks(self) -> Any:
        tokens, count = self._tokens, len(self._tokens.ids)
        owners, levels, reaches = map(
            self._ops.tensor, (tokens.owners, tokens.levels, tokens.reaches)
        )

        def sees(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (owners[i] == owners[j]) & ((levels[j] <= reaches[i]) | (i == j))

        make_blocks, _ = _flex(owners.is_cuda)
        return make_blocks(sees, None, None, count, count, device=owners.device)

    def attend(self, qkv: Tensor) -> Tensor:
        parts = qkv.view(1, len(qkv), 3, self._heads.count, -1).permute(2, 0, 3, 1, 4)
        attended = _flex(qkv.is_cuda)[1](*parts, block_mask=self._blocks, scale=self._heads.scale)
        return attended[0].transpose(0, 1).reshape(len(qkv), -1)


@cache
def _flex(compiled: bool) -> tuple[Any, Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # slow

    if not compiled:
        return create_block_mask, flex_attention
    return torch.compile(create_block_mask, dynamic=True), torch.compile(
        flex_attention, dynamic=True
    )


def record(step: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """A function that runs the step's kernels again, on whatever its tensors then hold."""
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return replay


@dataclass
class _Captured:
    steps: int = 0
    inputs: Sequence[Tensor] = ()
    replay: Callable[[], Tensor] | None = None


def captured(step: Callable[[], Tensor], x: Tensor, groups: Sequence[Group]) -> Tensor:
    """Run a cached step, from a recording once its shapes and its cache have stayed the same."""
    cache = groups[0].cache
    assert cache is not None
    inputs = [x]
    for group in groups:
        inputs += [group.mask, group.cache_cells, group.padding.pad, group.padding.unpad]
    shape = (
        *(None if tensor is None else tensor.shape for tensor in inputs),
        *(group.padding.shape for group in groups),
    )
    stores = [(store.data_ptr(), store.shape) for store in cache.stores.values()]
    if cache.recording is None or cache.recording[0] != stores:
        # The graphs can share their memory, as each one's output is copied before another runs.
        pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        cache.recording = stores, defaultdict(_Captured), pool
    _, by_shape, pool = cache.recording
    known: _Captured = by_shape[shape]
    known.steps += 1
    if known.steps <= _STEPS_BEFORE_CAPTURE:
        return step()
    if known.replay is None:
        known.inputs, known.replay = inputs, record(step, pool)
    for recorded, new in zip(known.inputs, inputs, strict=True):
        if recorded is not new:
            recorded.copy_(new)
    return known.replay()
