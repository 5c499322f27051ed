"""Replay a decoding step's layers from a CUDA graph, which saves launching each kernel."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.attention import Plan

# Capturing costs more than a step, so a shape is captured only once it has repeated.
_STEPS_BEFORE_CAPTURE = 2
_capturing = threading.Lock()  # torch captures on one stream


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


def captured(step: Callable[[], Tensor], x: Tensor, plans: Sequence[Any]) -> Tensor:
    """Run a step, from a recording if it is cached and its shapes and stores have repeated."""
    is_padded = plans and isinstance(plans[0], Plan) and isinstance(plans[0].layout, list)
    cache = plans[0].layout[0].cache if is_padded else None
    if cache is None or not cache.stores:
        return step()
    groups = [*plans[0].layout, *(plan.layout for plan in plans[1:])]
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
