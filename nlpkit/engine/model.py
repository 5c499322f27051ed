"""A model that is ready to predict, to embed and to be evaluated."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import LIST_SEPARATOR, Column, EmbeddingTask, Row, Task, TaskState
from nlpkit.core.tokens import Array
from nlpkit.engine.data import Data, Dataset, as_row, input_dataset, iterate_rows, labelled_rows
from nlpkit.engine.headers import ColumnChoice
from nlpkit.engine.scoring import apply_metrics, metric_inputs
from nlpkit.engine.settings import Choices, flatten, pick

TEXT = Column("text", ("sentence", "query", "title", "content", "input", "文本", "标题", "内容"))

# Inputs are sorted by length within a chunk, so a larger one wastes less and holds more.
_CHUNK_ROWS = 4096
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
    def __init__(self, task: Task, choices: Choices, name: str, folder: Path) -> None:
        self.task = task
        self.name = name
        """The hub name or absolute path that loads it again."""
        self.folder = folder
        self.choices = choices
        self._batch_size = choices.model.predict_batch_size

    def predict(self, inputs: str | Iterable[str | Sequence[str]]) -> Any:
        """One output per input, in order. A bare string gives a bare output."""
        if isinstance(inputs, str):
            return next(self.stream([inputs]))
        return list(self.stream(inputs))

    def stream(self, inputs: Iterable[str | Sequence[str]]) -> Iterator[Any]:
        """As `predict`, reading the inputs and giving the outputs a chunk at a time."""
        self.task.require_predictions()
        return self._outputs(inputs)

    def read_inputs(self, data: Data, columns: ColumnChoice = None) -> Dataset:
        return input_dataset(data, self.task.input_columns, self.task.columns[-1:], columns)

    def embed(self, texts: str | Iterable[str], role: str | None = None) -> Array:
        """[texts, dimension] in float32. A bare string gives one vector."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], role)[0])
        none = np.zeros((0, self.dimension), np.float32)
        return np.concatenate([none, *self.embed_chunks(texts, role)])

    def embed_chunks(
        self, texts: Iterable[str | Sequence[str]], role: str | None = None
    ) -> Iterator[Array]:
        for chunk in _chunks(texts, [TEXT]):
            with self.task.backend.inference():
                vectors = self.embedder.embed([text for (text,) in chunk], self._batch_size, role)
            yield vectors

    @property
    def dimension(self) -> int:
        return self.embedder.dimension

    @cached_property
    def embedder(self) -> EmbeddingTask:
        task = self.task
        if isinstance(task, EmbeddingTask):
            return task
        kind: type[EmbeddingTask] = registry().load("task", registry().data["embedder"])
        settings = pick(kind.Settings, flatten([task.settings]))
        return kind(settings, task.backbone, task.tokenizer, None, TaskState())

    def evaluate(self, data: Data, columns: ColumnChoice = None) -> Evaluation:
        """Score a file, or rows of inputs and reference."""
        return self.evaluate_rows(labelled_rows(data, type(self.task), columns))

    def questions(self, rows: list[Row]) -> tuple[list[Row], list[Any]]:
        inputs, references = self.task.questions(self.task.expand(rows, self.task.settings))
        if len(inputs[0]) != len(self.task.input_columns):
            raise NlpkitError(
                f"The model reads {len(self.task.input_columns)} texts a row, and the data to "
                f"score has {len(inputs[0])}. Check its columns, or pass --columns."
            )
        for name, metric in self.choices.metrics.items():
            metric_inputs(name, metric, references, "reference")
        return inputs, references

    def evaluate_rows(self, rows: list[Row], calibrate: bool = False) -> Evaluation:
        inputs, references = self.questions(rows)
        outputs = [self.task.best_output(output) for output in self._outputs(inputs)]
        if calibrate:
            outputs = self.task.calibrate(outputs, references)
        metrics = self.choices.metrics
        scores, merit = apply_metrics(metrics, outputs, references)
        trivial = self.task.baseline(inputs)
        baseline = apply_metrics(metrics, trivial, references)[0] if trivial else {}
        samples = [
            {
                "input": " | ".join(inputs[n]).replace(LIST_SEPARATOR, " "),
                "output": outputs[n],
                "reference": references[n],
            }
            for n in range(0, len(inputs), -(-len(inputs) // _SAMPLES))
        ]
        return Evaluation(len(inputs), scores, baseline, self.task.baseline_name, samples, merit)

    def _outputs(self, inputs: Iterable[str | Sequence[str]]) -> Iterator[Any]:
        for chunk in _chunks(inputs, self.task.input_columns):
            with self.task.backend.inference():
                outputs = self.task.predict(chunk, self._batch_size)
            yield from outputs


def _chunks(inputs: Iterable[Any], columns: Sequence[Column]) -> Iterator[list[Row]]:
    def checked(n: int, value: Any) -> Row:
        try:
            return as_row(value if isinstance(value, list | tuple) else [value], columns)
        except NlpkitError as error:
            raise NlpkitError(f"Input {n}: {error}.") from error

    rows = (checked(n, value) for n, value in enumerate(iterate_rows(inputs), 1))
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        yield chunk
