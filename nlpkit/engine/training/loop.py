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
from nlpkit.core.task import Row
from nlpkit.core.tokens import Array
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.inference.model import Model
from nlpkit.engine.interruption import Interrupted, Signals
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Progress, StartedStep, Trainer, named_parameters
from nlpkit.engine.training.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass
class TrainerState:
    """How far a run has got. Resume checkpoints store these fields by name."""

    step: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    owes_evaluation: bool = False
    best_step: int = 0
    best: Evaluation | None = None
    before_training: dict[str, float] = field(default_factory=dict)


class TrainingLoop:
    """Every process runs the loop. Only the first has a `workspace` and writes files."""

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
        self._started: list[StartedStep] = []
        """The latest steps, which haven't been reported yet. `state` may not count them."""
        self.state = TrainerState()
        self._resume()
        self.resumed_from = self._saved_step = self.state.step
        self._saved_at = time.monotonic()

    @contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """Save a resume checkpoint if the enclosed code is interrupted or fails."""
        with self._signals:
            try:
                yield
            except KeyboardInterrupt as stopped:
                if not self._in_step and (self.state.step or self._started):
                    with self._signals.held(), self._explaining():
                        self._save()
                raise Interrupted(self._saved(), getattr(stopped, "number", SIGINT)) from None
            except Exception:
                if not self._in_step and self._last_started() > self._saved_step:
                    with suppress(NlpkitError):  # the disk may be what failed
                        self._save()
                with self._explaining():
                    raise

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except NlpkitError as error:
            if self._saved_step:
                raise NlpkitError(f"{error}\n{self._saved()}") from error
            raise

    def run(self, on_step: Callable[[Progress], None] | None) -> TrainerState:
        state, signals, ops = self.state, self._signals, self._task.backend
        if self._task.self_supervised and not state.step:
            state.before_training = self._model.evaluate_rows(self._dev).metrics
        while state.owes_evaluation or state.step < self._trainer.steps:
            if state.owes_evaluation:
                self._evaluate()
                continue
            with signals.held():
                done = self._step()
                stop = max((number for _, number in done), default=0)
                if not stop and self._is_time_to_save():
                    self._save()
            if stop := stop or (signals.received if ops.world == 1 else 0):
                raise Interrupted(number=stop)
            for progress, _ in done if on_step else ():
                on_step(progress)  # type: ignore[misc]
        return state

    def _saved(self) -> str:
        if not self._saved_step or not self._workspace:
            return "Stopped."
        return (
            f"Stopped. Step {self._saved_step} is saved in {self._workspace.path}, and the same "
            "command resumes from it."
        )

    def _last_started(self) -> int:
        return self._started[-1].step if self._started else self.state.step

    def _step(self) -> list[tuple[Progress, int]]:
        """Start a step, and finish those that are due. Every process finishes the same ones."""
        self._in_step = True
        now = self._trainer.start_step(self._last_started() + 1, lambda: self._signals.received)
        self._started.append(now)
        due = len(self._started) - (0 if self._precedes_evaluation(now) else self._trainer.lag)
        done, self._started = self._started[:due], self._started[due:]
        self._account_for(done)
        return [own.finish() for own in done]

    def _precedes_evaluation(self, now: StartedStep) -> bool:
        every = self._recipe.eval_steps
        is_due = now.step % every == 0 if every else now.ends_epoch
        return is_due or now.step == self._trainer.steps

    def _account_for(self, steps: list[StartedStep]) -> None:
        """If a step has diverged, `_in_step` stays set, and so nothing is saved."""
        self._in_step, state = True, self.state
        for started in (own for own in steps if own.step > state.step):
            now = started.finish()[0]
            state.step, state.loss = now.step, now.loss
            state.tokens += now.tokens
            state.seconds += now.seconds
            state.owes_evaluation = self._precedes_evaluation(started)
            if self._workspace:
                self._workspace.log(step=now.step, epoch=now.epoch, loss=now.loss, lr=now.lr)
        self._in_step = False

    def _is_time_to_save(self) -> bool:
        if self._recipe.save_steps:
            return self._last_started() % self._recipe.save_steps == 0
        return time.monotonic() - self._saved_at > 60 * self._recipe.save_minutes

    def _evaluate(self) -> None:
        state = self.state
        evaluation = self._model.evaluate_rows(self._dev, calibrate=True)
        scores = ", ".join(f"{name} {value:.3f}" for name, value in evaluation.metrics.items())
        logger.info("Dev at step %d: %s", state.step, scores)
        # A NaN score must be replaced explicitly, because every comparison with it is false.
        best = state.best
        is_best = best is None or math.isnan(best.merit) or evaluation.merit >= best.merit
        with self._signals.held():
            if self._workspace:
                self._workspace.log(step=state.step, metrics=evaluation.metrics)
            state.owes_evaluation = False
            if is_best:
                state.best, state.best_step = evaluation, state.step
                if self._saved_step:
                    self._save()  # Otherwise the checkpoint would describe the previous best.
                self._keep_as_best()

    def _keep_as_best(self) -> None:
        if self._workspace:
            self._workspace.save(self._task, self._description)

    def _save(self) -> None:
        self._account_for(self._started)  # The weights are already theirs.
        if self._workspace:
            ops, parameters = self._task.backend, named_parameters(self._task)
            arrays = {f"weights.{name}": ops.numpy(value) for name, value in parameters.items()}
            notes = {"standing": asdict(self.state), "facts": self._task.facts}
            self._workspace.save_for_resuming(arrays | self._trainer.optimizer.state(), notes)
        self._saved_step, self._saved_at = self.state.step, time.monotonic()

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
        self.state = TrainerState(**notes["standing"], best=best and Evaluation(**best))
        if self.state.best_step == self.state.step:
            self._keep_as_best()  # The run may have been stopped between the two saves.
        logger.info("Resuming after step %d of %d.", self.state.step, self._trainer.steps)
