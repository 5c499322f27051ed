"""A model that is ready to predict, to embed and to be evaluated."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from heapq import nlargest
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.registry import registry
from nlpkit.core.task import (
    Column,
    EmbeddingTask,
    PretrainingTask,
    Row,
    Task,
    TaskState,
)
from nlpkit.core.tokens import Array
from nlpkit.engine.data.columns import UNLABELLED, ColumnChoice
from nlpkit.engine.data.outputs import READ
from nlpkit.engine.data.readers import Data, Rows, checked_rows, input_dataset, labelled_rows
from nlpkit.engine.evaluation.mistakes import find_mistakes
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.evaluation.scoring import apply_metrics, metric_inputs, mismatch
from nlpkit.engine.inference.read_ahead import tokenized_ahead
from nlpkit.engine.models.loading import load_task
from nlpkit.engine.settings import Choices, choose, make_metrics, pick

logger = logging.getLogger(__name__)

TEXT = Column("text", ("sentence", "query", "title", "content", "input", "文本", "标题", "内容"))

# Inputs are sorted by length within a chunk, so a larger one wastes less and holds more.
_CHUNK_ROWS, _GENERATED_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 512, 1_000_000
_CHUNK_VALUES = 250_000
_MOST_KEPT, _MEASURED = 20, 16


def load(model: str | Path, *, task: str | None = None, **settings: Any) -> "Model":
    """Open a run folder, or a published model by its name or folder.

    `settings` choose the backend, device, precision, decoder and so on.
    """
    built, choices, source = load_task(model, task, **settings)
    return Model(built, choices, source.lasting_name, source.folder)


class Model:
    def __init__(self, task: Task, choices: Choices, name: str, folder: Path) -> None:
        self.task = task
        self.name = name
        """The hub name or absolute path that loads it again."""
        self.folder = folder
        self.choices = choices.suited_to(task)
        self._batch_size = choices.model.predict_batch_size
        self._has_told_mismatch = False

    def predict(self, inputs: str | Iterable[Any]) -> Any:
        """One output per input, in order. A bare string gives a bare output."""
        outputs = list(self.stream(inputs))
        return outputs[0] if isinstance(inputs, str) else outputs

    def stream(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """As `predict`, reading the inputs and giving the outputs a chunk at a time."""
        return chain.from_iterable(self.predict_chunks(inputs))

    def predict_chunks(self, inputs: Iterable[Any]) -> Iterator[list[Any]]:
        """An output that is a dict gains `characters_read` if its input was not read whole."""
        self.task.require_predictions()

        def marked(task: Task, rows: list[Row], outputs: list[Any]) -> list[Any]:
            if not isinstance(outputs[0], dict):
                return outputs
            pairs = zip(outputs, task.characters_read(rows), strict=True)
            return [output if count is None else output | {READ: count} for output, count in pairs]

        return starmap(marked, self._output_chunks(inputs))

    def counted_chunks(self, inputs: Iterable[Any]) -> Iterator[list[tuple[Any, int | None]]]:
        """Each output, of any kind, with its input's `characters_read`."""
        self.task.require_predictions()
        return (
            list(zip(outputs, task.characters_read(rows), strict=True))
            for task, rows, outputs in self._output_chunks(inputs)
        )

    @property
    def results_per_input(self) -> int:
        return self.task.decoder.results if self.task.decoder else 1

    def varied(self, **settings: Any) -> "Model":
        """The same weights, with other settings for decoding."""
        choices = choose(self.choices.task_name, {**self.choices.values, **settings})
        task = copy.copy(self.task)
        task.settings, task.decoder = choices.task_settings, choices.decoder
        return Model(task, choices, self.name, self.folder)

    def read_inputs(self, data: Data, columns: ColumnChoice = None, **reading: Any) -> Rows:
        return input_dataset(
            data, self.task.input_columns, self.task.columns[-1:], columns, **reading
        )

    def characters_read(self, inputs: Iterable[Any]) -> list[int | None]:
        """How many characters `predict` reads of each input, or None where it reads them all."""
        chunks = _chunks(inputs, self.task.input_columns, _CHUNK_ROWS, self.task.columns[-1:])
        return [count for chunk in chunks for count in self.task.characters_read(chunk)]

    def characters_embedded(
        self, texts: Iterable[Any], role: str | None = None
    ) -> list[int | None]:
        """The same, for `embed`."""
        chunks = ([text for (text,) in chunk] for chunk in _chunks(texts, [TEXT], _CHUNK_ROWS))
        return [n for chunk in chunks for n in self.embedder.characters_embedded(chunk, role)]

    def embed(self, texts: str | Iterable[Any], role: str | None = None) -> Array:
        """[texts, dimension] in float32. A bare string gives one vector."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], role)[0])
        none = np.zeros((0, self.dimension), np.float32)
        return np.concatenate([none, *self.embed_chunks(texts, role)])

    def embed_chunks(self, texts: Iterable[Any], role: str | None = None) -> Iterator[Array]:
        def vectors(task: Any, rows: list[Row]) -> Any:
            return task.embed([text for (text,) in rows], self._batch_size, role)

        for task, chunk in tokenized_ahead(_chunks(texts, [TEXT], _CHUNK_ROWS), self.embedder):
            yield np.asarray(self._shared(chunk, partial(vectors, task)), np.float32)

    @property
    def dimension(self) -> int:
        return self.embedder.dimension

    @cached_property
    def embedder(self) -> EmbeddingTask:
        task = self.task
        if isinstance(task, EmbeddingTask):
            return task
        kind: type[EmbeddingTask] = registry().load("task", registry().data["embedder"])
        settings = pick(kind.Settings, {"max_length": getattr(task.settings, "max_length", None)})
        facts = {key: value for key, value in task.facts.items() if key == "long_texts"}
        return kind(settings, task.backbone, task.tokenizer, None, TaskState(facts=facts))

    def evaluate(self, data: Data, columns: ColumnChoice = None, **reading: Any) -> Evaluation:
        """Score a file, or rows of inputs and reference."""
        rows = labelled_rows(data, type(self.task), columns, **reading)
        return self.evaluate_rows(rows, strict=True)

    def metrics_for(self, references: Sequence[Any]) -> dict[str, Metric]:
        names = self.choices.model.metric
        if isinstance(self.task, EmbeddingTask):
            names = list(self.task.metrics_for(references, names))
        return make_metrics({**self.choices.values, "metric": list(names)})

    def mistakes(self, evaluation: Evaluation) -> dict[str, Any]:
        """Their count, and the worst by the first metric. A task with no outputs has none."""
        references = [example["reference"] for example in evaluation.examples]
        return (
            find_mistakes(self.metrics_for(references), evaluation.examples) if references else {}
        )

    def count_questions(self, rows: list[Row]) -> int:
        if isinstance(self.task, PretrainingTask):
            return len(self.task.expand(rows, self.task.settings))
        return len(self.questions(rows)[0])

    def questions(self, rows: list[Row]) -> tuple[list[Row], list[Any]]:
        inputs, references = self.task.questions(self.task.expand(rows, self.task.settings))
        if len(inputs[0]) != len(self.task.input_columns):
            raise NlpkitError(
                f"The model reads {len(self.task.input_columns)} texts a row, and the data to "
                f"score has {len(inputs[0])}. Check its columns, or pass --columns."
                + f" {UNLABELLED}"
                * (len(inputs[0]) < len(self.task.input_columns))
            )
        for name, metric in self.metrics_for(references).items():
            sample = metric_inputs(name, metric, references, "reference")[:1]
            if metric.takes is object:  # then only computing shows whether it suits them
                metric.compute(
                    [own[0] if metric.several_references else own for own in sample], sample
                )
        return inputs, references

    def evaluate_rows(
        self, rows: list[Row], calibrate: bool = False, strict: bool = False
    ) -> Evaluation:
        """Scores that mean nothing are refused if `strict`. A run says so once, and goes on."""
        task = self.task
        if isinstance(task, PretrainingTask):
            return self._measure(task, rows)
        inputs, references = self.questions(rows)
        metrics = self.metrics_for(references)
        outputs = None
        if isinstance(task, EmbeddingTask):
            outputs = task.retrieve(inputs, references, self.embed, calibrate)
        if outputs is None:
            chunks = (own for _, _, own in self._output_chunks(inputs))
            outputs = [self._scored_part(output, metrics) for own in chunks for output in own]
            outputs = task.calibrate(outputs, references) if calibrate else outputs
            counts = self.characters_read(inputs)
        else:
            counts = self.characters_embedded([row[0] for row in inputs], "query")
        if problem := mismatch(metrics, outputs, references, task.facts.get("labels", ())):
            if strict:
                raise NlpkitError(f"{problem} Use the model's names for them, or pass --columns.")
            if not self._has_told_mismatch:
                logger.warning("%s The model is poor, or the data names them otherwise.", problem)
            self._has_told_mismatch = True
        scores, merit = apply_metrics(metrics, outputs, references)
        baseline = {}
        if trivial := task.baseline(inputs):
            with suppress(NlpkitError):  # a copy of a long input may be more than a metric takes
                baseline = apply_metrics(metrics, trivial, references)[0]
        examples = [
            {"input": " | ".join(map(_shown, row)), "output": a, "reference": b}
            for row, a, b in zip(inputs, outputs, references, strict=True)
        ]
        cut = sum(count is not None for count in counts)
        return Evaluation(len(inputs), scores, baseline, task.baseline_name, merit, examples, cut)

    def _scored_part(self, output: Any, metrics: dict[str, Metric]) -> Any:
        """Every row's output is kept, so of many classes' values only the highest are."""
        output = self.task.best_output(output)
        if not isinstance(output, dict) or len(self.task.facts.get("labels") or [0]) <= _MOST_KEPT:
            return output
        read = {metric.reads for metric in metrics.values()}
        return {
            field: {
                label: value[label] for label in nlargest(_MOST_KEPT, value, key=value.__getitem__)
            }
            if isinstance(value, dict) and field not in read
            else value
            for field, value in output.items()
        }

    def _measure(self, task: PretrainingTask, documents: list[Row]) -> Evaluation:
        """Held-out losses and accuracies, with the same random choices every time."""
        ops, rng = task.backend, np.random.default_rng(0)
        rows = task.expand(documents, task.settings)
        examples = [task.vary(example, rng, 1.0) for example in task.encode(rows)]
        if not examples:
            raise NlpkitError("The held-out documents are too short to be measured.")
        mine = sorted(examples[ops.rank :: ops.world], key=lambda example: example.tokens)
        with ops.inference():
            parts = [task.measure(mine[n : n + _MEASURED]) for n in range(0, len(mine), _MEASURED)]
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        for part in chain.from_iterable(ops.exchange(parts)):
            for name, sum_and_count in part.items():
                totals[name] += sum_and_count
        scores = task.summarise({name: float(t / n) for name, (t, n) in totals.items() if n})
        return Evaluation(len(examples), scores, {}, task.baseline_name, -scores["loss"])

    def _output_chunks(self, inputs: Iterable[Any]) -> Iterator[tuple[Task, list[Row], list[Any]]]:
        """Each chunk's rows and outputs, with a view of the task that has them tokenized."""

        def outputs(task: Task, rows: list[Row]) -> list[Any]:
            return task.predict(rows, self._batch_size)

        size = _GENERATED_CHUNK_ROWS if self.task.predicts_tokens() else _CHUNK_ROWS
        size = min(
            size * self.task.backend.world,
            _CHUNK_VALUES // len(self.task.facts.get("labels") or [0]) or 1,
        )
        chunks = _chunks(inputs, self.task.input_columns, size, self.task.columns[-1:])
        for task, chunk in tokenized_ahead(chunks, self.task):
            yield task, chunk, self._shared(chunk, partial(outputs, task))

    def _shared(self, rows: list[Row], compute: Callable[[list[Row]], Any]) -> Any:
        """Each process computes its share, and all get every result, in order."""
        ops = self.task.backend
        mine = rows[ops.rank :: ops.world]
        results = self._within_memory(mine, compute) if mine else []
        if ops.world == 1:
            return results
        shares = ops.exchange(results)
        return [shares[n % ops.world][n // ops.world] for n in range(len(rows))]

    def _within_memory(self, rows: list[Row], compute: Callable[[list[Row]], Any]) -> Any:
        ops = self.task.backend
        while True:
            try:
                with ops.inference():
                    return compute(rows)
            except Exception as error:
                if not ops.is_out_of_memory(error):
                    raise
            if self._batch_size == 1:
                raise NlpkitError("Out of memory. Lower max_length, or use a smaller model.")
            self._batch_size //= 2
            logger.warning("Out of memory: predict_batch_size is now %d.", self._batch_size)


def _shown(cell: str | tuple[str, ...]) -> str:
    return cell if isinstance(cell, str) else " ".join(cell)


def _chunks(
    inputs: Any, columns: Sequence[Column], size: int, others: Sequence[Column] = ()
) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in checked_rows(inputs, columns, others):
        chunk.append(row)
        characters += sum(len("".join(cell)) for cell in row)
        if len(chunk) == size or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
