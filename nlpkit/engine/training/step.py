"""Training steps. Each depends only on its number and the seed, so a run can resume exactly."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from signal import SIGINT, SIGTERM

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Example, Row, Task
from nlpkit.core.tokens import Array
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.settings import TrainingSettings

logger = logging.getLogger(__name__)

# Batches are sorted by length within a pool. Only attention is padded, so a small pool is enough.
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
    preparing_seconds: float


@dataclass(frozen=True)
class StartedStep:
    """A step that a device may still be working on."""

    step: int
    ends_epoch: bool
    finish: Callable[[], tuple[Progress, int]]
    """Waits for it. Gives its progress, and a signal that any process has had, or 0."""


def batches(sizes: Array, size: int, seed: int, epoch: int) -> list[Array]:
    """The example indices of each batch in an epoch. `sizes` has each example's token count."""
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(sizes))
    pools = np.arange(len(order)) // (size * _BATCHES_PER_POOL)
    order = order[np.lexsort((sizes[order], pools))]
    return [order[n * size : (n + 1) * size] for n in rng.permutation(-(-len(order) // size))]


def learning_rate(step: int, steps: int, settings: TrainingSettings) -> float:
    """Linear warm-up, then linear decay. Steps count from 1, and none has a rate of 0."""
    warmup = int(settings.warmup * steps)
    return settings.lr * min(step / (warmup + 1), (steps - step + 1) / max(1, steps - warmup))


def named_parameters(task: Task) -> dict[str, Tensor]:
    return task.backbone.parameters | {f"task.{k}": v for k, v in task.parameters.items()}


class Trainer:
    def __init__(
        self, task: Task, examples: Sequence[Example] | RowStore[Row], settings: TrainingSettings
    ) -> None:
        self.task = task
        self._examples = examples
        self._settings = settings
        parameters = named_parameters(task).values()
        # Biases, norms and single numbers don't decay.
        self.optimizer = task.backend.optimizer(
            [
                ([p for p in parameters if len(p.shape) > 1], settings.weight_decay),
                ([p for p in parameters if len(p.shape) <= 1], 0.0),
            ],
            settings.clip,
        )
        if isinstance(examples, RowStore):  # Its rows are encoded a batch at a time.
            self._sizes = np.zeros(len(examples), np.int8)
        else:
            self._sizes = np.array([example.tokens for example in examples])
        self._per_epoch = math.ceil(len(examples) / settings.batch_size)
        self.steps = settings.max_steps or settings.epochs * self._per_epoch
        self._passes = settings.accumulate
        self._epoch: tuple[int, list[Array]] = (-1, [])

    @property
    def lag(self) -> int:
        """How many steps to start before finishing an earlier one, so that a device never idles."""
        return int(self.task.backend.arrays.on_device)

    def __iter__(self) -> Iterator[Progress]:
        started: list[StartedStep] = []
        for step in range(1, self.steps + 1):
            started.append(self.start_step(step))
            while len(started) > (self.lag if step < self.steps else 0):
                yield started.pop(0).finish()[0]

    def take_step(self, step: int) -> Progress:
        return self.start_step(step).finish()[0]

    def start_step(self, step: int, signal: Callable[[], int] = int) -> StartedStep:
        """`signal` gives the one that this process has had, which travels with the gradients."""
        began, ops = time.perf_counter(), self.task.backend
        epoch, index = divmod(step - 1, self._per_epoch)
        # Every process prepares the whole batch, and so knows its total weight by itself.
        batch = self._batch(epoch, index, (step - 1) / self.steps)
        prepared = time.perf_counter()
        weight = max(1, sum(example.weight for example in batch))
        whole, ends_epoch = self.task.couples_examples, index == self._per_epoch - 1
        loss = self._gather_gradients(
            batch if whole else batch[ops.rank :: ops.world], weight, step
        )
        lr, received = learning_rate(step, self.steps, self._settings), signal()
        signals = (SIGTERM, SIGINT) if ops.world > 1 else ()
        flags = [float(received == number) for number in signals]
        sums = ops.update(self.optimizer, lr, [0.0 if whole and ops.rank else loss, *flags])
        seconds = time.perf_counter() - began

        @cache
        def finish() -> tuple[Progress, int]:
            waiting = time.perf_counter()
            total, *counts = sums()
            progress = Progress(
                step,
                self.steps,
                epoch + 1,
                ends_epoch,
                loss=total,
                lr=lr,
                tokens=sum(example.tokens for example in batch),
                seconds=seconds + time.perf_counter() - waiting,
                preparing_seconds=prepared - began,
            )
            return progress, next((s for s, n in zip(signals, counts, strict=True) if n), 0)

        return StartedStep(step, ends_epoch, finish)

    def _batch(self, epoch: int, index: int, progress: float) -> list[Example]:
        settings, examples = self._settings, self._examples
        if self._epoch[0] != epoch:
            self._epoch = epoch, batches(self._sizes, settings.batch_size, settings.seed, epoch)
        numbers = self._epoch[1][index].tolist()
        if isinstance(examples, RowStore):
            batch = self.task.encode([examples[n] for n in numbers])
        else:
            batch = [examples[n] for n in numbers]
        rng = np.random.default_rng([settings.seed, epoch, index + 1])
        varied = [self.task.vary(example, rng, progress) for example in batch]
        return sorted(varied, key=lambda example: example.tokens)

    def _gather_gradients(self, batch: list[Example], weight: int, step: int) -> Tensor | float:
        ops, whole = self.task.backend, self.task.couples_examples
        seed = np.random.default_rng([self._settings.seed, step, ops.rank]).integers(2**31)
        while True:
            size = max(1, math.ceil(len(batch) / self._passes))
            try:
                with ops.training(int(seed)):
                    if whole:
                        self.task.passes = self._passes
                        return self._backward(batch, weight)
                    parts = (batch[n : n + size] for n in range(0, len(batch), size))
                    shares = [self._backward(part, weight) for part in parts]
                    return sum(shares[1:], shares[0]) if shares else 0.0
            except Exception as error:
                if not ops.is_out_of_memory(error):
                    raise
            self.optimizer.clear()
            # Processes that exchange vectors within the loss can't try again one at a time.
            if size == 1 or (whole and ops.world > 1):
                splitting = f"--set accumulate={2 * self._passes} or " * (size > 1)
                raise NlpkitError(
                    f"Out of memory. Add {splitting}--set recompute=true, lower max_length or "
                    "--batch-size, or use a smaller backbone."
                )
            self._passes *= 2
            logger.warning("Out of memory: each batch is now split into %d parts.", self._passes)

    def _backward(self, examples: list[Example], weight: int) -> Tensor:
        share = self.task.loss(examples) / weight
        self.optimizer.backward(share)
        return share
