"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nlpkit.core.task import Example, Task
from nlpkit.engine.settings import TrainingSettings

# Only attention pads, and only among neighbours in a batch, so a little sorting is enough.
_BATCHES_PER_POOL = 4


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    epoch: int
    ends_epoch: bool
    loss: float
    lr: float
    tokens: int
    seconds: float


def batches(examples: Sequence[Example], size: int, seed: int, epoch: int) -> list[list[Example]]:
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(examples))
    grouped = []
    for start in range(0, len(order), size * _BATCHES_PER_POOL):
        pool = [examples[n] for n in order[start : start + size * _BATCHES_PER_POOL]]
        pool.sort(key=lambda example: example.tokens)
        grouped += [pool[n : n + size] for n in range(0, len(pool), size)]
    return [grouped[n] for n in rng.permutation(len(grouped))]


def learning_rate(step: int, steps: int, settings: TrainingSettings) -> float:
    """Linear warm-up, then linear decay. Steps count from 1, and none has a rate of 0."""
    warmup = int(settings.warmup * steps)
    return settings.lr * min(step / (warmup + 1), (steps - step + 1) / max(1, steps - warmup))


def train(
    task: Task, examples: Sequence[Example], settings: TrainingSettings
) -> Iterator[Progress]:
    """Take one optimizer step per item. Time spent between items isn't counted."""
    parameters = [*task.backbone.parameters.values(), *task.parameters.values()]
    # Biases and norms, the vectors, don't decay.
    optimizer = task.backend.optimizer(
        [
            ([p for p in parameters if len(p.shape) > 1], settings.weight_decay),
            ([p for p in parameters if len(p.shape) == 1], 0.0),
        ],
        settings.clip,
    )
    per_epoch = math.ceil(len(examples) / settings.batch_size)
    steps = settings.max_steps or settings.epochs * per_epoch
    for step in range(1, steps + 1):
        started = time.perf_counter()
        epoch, index = divmod(step - 1, per_epoch)
        if index == 0:
            epoch_batches = batches(examples, settings.batch_size, settings.seed, epoch)
        batch = epoch_batches[index]
        weight = sum(example.weight for example in batch)
        rng = np.random.default_rng([settings.seed, epoch, index + 1])
        loss, size = 0.0, math.ceil(len(batch) / settings.accumulate)
        with task.backend.training(int(rng.integers(2**31))):
            for start in range(0, len(batch), size):
                share = task.loss(batch[start : start + size], rng) / weight
                optimizer.backward(share)
                loss += task.backend.numpy(share).item()
        lr = learning_rate(step, steps, settings)
        optimizer.step(lr)
        tokens = sum(example.tokens for example in batch)
        seconds = time.perf_counter() - started
        yield Progress(step, steps, epoch + 1, index == per_epoch - 1, loss, lr, tokens, seconds)
