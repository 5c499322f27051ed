"""Train to the end, keeping the best checkpoint, and whatever is needed to resume."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from signal import SIGINT
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import PretrainingTask, Row
from nlpkit.core.tokens import Array
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.inference.model import Model
from nlpkit.engine.interruption import Interrupted, Signals
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Progress, Trainer, named_parameters
from nlpkit.engine.training.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass
class Standing:
    """How far a run has got."""

    step: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    owes_evaluation: bool = False
    best_step: int = 0
    best: Evaluation | None = None
    before_training: dict[str, float] = field(default_factory=dict)


class Fitting:
    """Every process runs it. Only the first has a `workspace`, and writes."""

    def __init__(
        self,
        model: Model,
        trainer: Trainer,
        dev: list[Row],
        recipe: TrainingSettings,
        workspace: Workspace | None,
        description: dict[str, Any],
    ) -> None:
        self._model, self._task, self._trainer, self._dev = model, model.task, trainer, dev
        self._recipe, self._workspace, self._description = recipe, workspace, description
        self._signals, self._in_step = Signals(), False
        self.standing = Standing()
        self._resume()
        self.resumed_from = self._saved_step = self.standing.step
        self._saved_at = time.monotonic()

    @contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """For `run`, and whatever comes between it and the end of the run."""
        with self._signals:
            try:
                yield
            except KeyboardInterrupt as stopped:
                if not self._in_step and self.standing.step:
                    with self._signals.held():
                        self._save()
                raise Interrupted(self._saved(), getattr(stopped, "number", SIGINT)) from None
            except Exception as error:
                if not self._in_step and self.standing.step > self._saved_step:
                    with suppress(NlpkitError):  # the disk may be what failed
                        self._save()
                if isinstance(error, NlpkitError) and self._saved_step:
                    raise NlpkitError(f"{error}\n{self._saved()}") from error
                raise

    def run(self, on_step: Callable[[Progress], None] | None) -> Standing:
        standing, signals, ops = self.standing, self._signals, self._task.backend
        if isinstance(self._task, PretrainingTask) and not standing.step:
            standing.before_training = self._model.evaluate_rows(self._dev).metrics
        while standing.owes_evaluation or standing.step < self._trainer.steps:
            if standing.owes_evaluation:
                self._evaluate()
                continue
            with signals.held():
                self._in_step = True
                progress = self._step()
                self._in_step = False
                stop = max(ops.exchange(signals.received))
                if not stop and self._is_time_to_save():
                    self._save()
            if stop := stop or (signals.received if ops.world == 1 else 0):
                raise Interrupted(number=stop)
            if on_step:
                on_step(progress)
        return standing

    def _saved(self) -> str:
        if not self._saved_step or not self._workspace:
            return "Stopped."
        return (
            f"Stopped. Step {self._saved_step} is saved in {self._workspace.path}, and the same "
            "command resumes from it."
        )

    def _step(self) -> Progress:
        standing, recipe = self.standing, self._recipe
        now = self._trainer.take_step(standing.step + 1)
        standing.step, standing.loss = now.step, now.loss
        standing.tokens += now.tokens
        standing.seconds += now.seconds
        is_due = now.step % recipe.eval_steps == 0 if recipe.eval_steps else now.ends_epoch
        standing.owes_evaluation = is_due or now.step == now.steps
        if self._workspace:
            self._workspace.log(step=now.step, epoch=now.epoch, loss=now.loss, lr=now.lr)
        return now

    def _is_time_to_save(self) -> bool:
        if self._recipe.save_steps:
            return self.standing.step % self._recipe.save_steps == 0
        return time.monotonic() - self._saved_at > 60 * self._recipe.save_minutes

    def _evaluate(self) -> None:
        standing = self.standing
        evaluation = self._model.evaluate_rows(self._dev, calibrate=True)
        scores = ", ".join(f"{name} {value:.3f}" for name, value in evaluation.metrics.items())
        logger.info("Dev at step %d: %s", standing.step, scores)
        # Any score beats one that is not a number, which no comparison would ever replace.
        best = standing.best
        is_best = best is None or math.isnan(best.merit) or evaluation.merit >= best.merit
        with self._signals.held():
            if self._workspace:
                self._workspace.log(step=standing.step, metrics=evaluation.metrics)
            standing.owes_evaluation = False
            if is_best:
                standing.best, standing.best_step = evaluation, standing.step
                if self._saved_step:
                    self._save()  # or it would go on naming a best model that has been replaced
                self._keep_as_best()

    def _keep_as_best(self) -> None:
        if self._workspace:
            self._workspace.folder.save(self._task, self._description)

    def _save(self) -> None:
        if self._workspace:
            ops, parameters = self._task.backend, named_parameters(self._task)
            arrays = {f"weights.{name}": ops.numpy(value) for name, value in parameters.items()}
            notes = {"standing": asdict(self.standing), "facts": self._task.facts}
            self._workspace.save_for_resuming(arrays | self._trainer.optimizer.state(), notes)
        self._saved_step, self._saved_at = self.standing.step, time.monotonic()

    def _resume(self) -> None:
        ops = self._task.backend
        arrays, notes = self._workspace.resume() if self._workspace else ({}, {})
        names, notes = ops.exchange((list(arrays), notes))[0]
        if not names:
            return
        shared: dict[str, Array] = {name: ops.exchange(arrays.get(name))[0] for name in names}
        for name, parameter in named_parameters(self._task).items():
            ops.assign(parameter, shared[f"weights.{name}"])
        self._trainer.optimizer.restore(shared)
        self._task.facts.update(notes["facts"])
        best = notes["standing"].pop("best")
        self.standing = Standing(**notes["standing"], best=best and Evaluation(**best))
        if self.standing.best_step == self.standing.step:
            self._keep_as_best()  # it may have been stopped between the two saves
        logger.info("Resuming after step %d of %d.", self.standing.step, self._trainer.steps)
