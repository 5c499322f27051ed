"""A trained model, ready to predict and to be evaluated."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task
from nlpkit.engine.backends import start_backend
from nlpkit.engine.data import ColumnChoice, Data, check_row, labelled_rows
from nlpkit.engine.run_folder import RunFolder
from nlpkit.engine.scoring import apply_metrics
from nlpkit.engine.settings import Choices, MachineSettings, choose, pick, refuse_unknown

# Inputs are sorted by length within a chunk, so a larger one wastes less and holds more.
_BATCHES_PER_CHUNK = 32
_SAMPLES = 3


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metrics: dict[str, float]
    baseline: dict[str, float]
    baseline_name: str
    samples: list[dict[str, Any]]
    merit: float
    """Higher is better."""

    def summary(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("metrics", "baseline", "rows", "samples")}


class Model:
    def __init__(self, task: Task, choices: Choices) -> None:
        self.task = task
        self._choices = choices

    def predict(self, inputs: str | Iterable[str | Sequence[str]]) -> Any:
        """One output per input, in order. A bare string gives a bare output."""
        if isinstance(inputs, str):
            return next(self.stream([inputs]))
        return list(self.stream(inputs))

    def stream(self, inputs: Iterable[str | Sequence[str]]) -> Iterator[Any]:
        """As `predict`, reading the inputs and giving the outputs a chunk at a time."""
        batch_size = self._choices.model.predict_batch_size
        columns = self.task.columns[:-1]
        rows = (check_row(value, columns, f"Input {n}") for n, value in enumerate(inputs, 1))
        while chunk := list(islice(rows, batch_size * _BATCHES_PER_CHUNK)):
            with self.task.backend.inference():
                outputs = self.task.predict(chunk, batch_size)
            yield from outputs

    def evaluate(self, data: Data, columns: ColumnChoice = None) -> Evaluation:
        """Score a file, or rows of inputs and reference."""
        return self.evaluate_rows(self.examples(labelled_rows(data, type(self.task), columns)))

    def examples(self, rows: Sequence[Row]) -> list[Row]:
        """The rows, with any documents among them cut into examples."""
        whole = len(self.task.columns)
        cut = self.task.rows_from_document
        examples = [part for row in rows for part in ([row] if len(row) == whole else cut(row[0]))]
        if not examples:
            raise NlpkitError("The documents are too short to cut into examples.")
        return examples

    def evaluate_rows(self, rows: Sequence[Row]) -> Evaluation:
        inputs, references = [row[:-1] for row in rows], [row[-1] for row in rows]
        outputs = [self.task.best_output(output) for output in self.stream(inputs)]
        metrics = self._choices.metrics
        scores, merit = apply_metrics(metrics, outputs, references)
        trivial = self.task.baseline(inputs)
        baseline = apply_metrics(metrics, trivial, references)[0] if trivial else {}
        samples = [
            {"input": " | ".join(inputs[n]), "output": outputs[n], "reference": references[n]}
            for n in range(0, len(rows), -(-len(rows) // _SAMPLES))
        ]
        return Evaluation(len(rows), scores, baseline, self.task.baseline_name, samples, merit)


def load(path: str | Path, *, task: str | None = None, **settings: Any) -> Model:
    """Open a run folder. `settings` choose the backend, device, precision, decoder and so on."""
    given = {key: value for key, value in settings.items() if value is not None}
    stored = RunFolder(path).read()
    if task not in (None, stored.task):
        raise NlpkitError(f"{path} was trained for {stored.task}, not {task}. Leave out --task.")
    choices = choose(stored.task, stored.settings | given)
    machine = pick(MachineSettings, given)
    refuse_unknown(given, [machine, *choices.all_settings()], training=False)
    _, backend = start_backend(machine)
    tokenizer = registry().load("tokenizer", stored.settings["tokenizer"])
    backbone = registry().load("backbone", stored.backbone.config["model_type"])
    built = choices.task(
        choices.task_settings,
        backbone(stored.backbone, backend),
        tokenizer.load(RunFolder(path).path),
        choices.decoder,
        stored.state,
    )
    return Model(built, choices)
