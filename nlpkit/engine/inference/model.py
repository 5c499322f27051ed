"""A model that is ready to predict, to embed and to be evaluated."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from heapq import nlargest
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.registry import registry
from nlpkit.core.task import Column, EmbeddingTask, PretrainingTask, Retrieval, Row, Task, TaskState
from nlpkit.core.tokens import Array
from nlpkit.engine.data.cells import cell_text, row_characters
from nlpkit.engine.data.columns import UNLABELLED, ColumnChoice
from nlpkit.engine.data.conversations import is_conversation
from nlpkit.engine.data.formats.python_rows import plain
from nlpkit.engine.data.outputs import N_BEST, results_of, with_count
from nlpkit.engine.data.readers import Data, Rows, checked_rows, input_dataset, labelled_rows
from nlpkit.engine.evaluation import ranking
from nlpkit.engine.evaluation.mistakes import find_mistakes
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.evaluation.scoring import apply_metrics, metric_inputs, mismatch
from nlpkit.engine.models.loading import load_task
from nlpkit.engine.settings import Choices, choose, make_metrics, pick

logger = logging.getLogger(__name__)

Embed = Callable[[Sequence[str], str | None], Array]

TEXT = Column("text", ("sentence", "query", "title", "content", "input", "文本", "标题", "内容"))

# Inputs are sorted by length within a chunk, so a larger one wastes less and holds more.
_CHUNK_ROWS, _GENERATED_CHUNK_ROWS, _CHUNK_CHARACTERS = 4096, 512, 1_000_000
_CHUNK_PROBABILITIES = 250_000
# A device idles between chunks, and its batches are limited by their tokens sooner than their rows.
_DEVICE_CHUNKS, _DEVICE_BATCH_ROWS, _BATCH_ROWS = 4, 4096, 64
_LIKELIEST_KEPT, _MEASURED_AT_ONCE = 20, 16


def load(model: str | Path, *, task: str | None = None, **settings: Any) -> "Model":
    """Open a run folder, or a published model by its name or folder.

    `settings` choose the backend, device, precision, decoder and so on.
    """
    built, choices, source = load_task(model, task, **settings)
    return Model(built, choices, source.lasting_name, source.folder)


def read_texts(data: Data, columns: ColumnChoice = None, **reading: Any) -> Rows:
    """Rows of one text each, to embed, to index or to search for."""
    return input_dataset(data, [TEXT], [], columns, **reading)


class Model:
    def __init__(self, task: Task, choices: Choices, name: str, folder: Path) -> None:
        self.task = task
        self.name = name
        """The hub name or absolute path that loads it again."""
        self.folder = folder
        self.choices = choices.suited_to(task)
        on_device = task.backend.arrays.on_device
        self._chunks_at_once = _DEVICE_CHUNKS if on_device else 1
        most_rows = _DEVICE_BATCH_ROWS if on_device else _BATCH_ROWS
        self.batch_size = choices.model.predict_batch_size or most_rows
        self._has_told_mismatch = False

    def predict(self, inputs: str | Iterable[Any]) -> Any:
        """One output per input, in order. A bare string or conversation gives a bare output."""
        is_bare = isinstance(inputs, str) or is_conversation(inputs, self.task.input_columns)
        outputs = list(self.stream(inputs))
        return outputs[0] if is_bare else outputs

    def stream(self, inputs: Iterable[Any]) -> Iterator[Any]:
        """As `predict`, reading the inputs and giving the outputs a chunk at a time.

        An output that is a dict gains `characters_read` if its input was not read whole.
        """
        self.task.require_predictions()

        def marked(rows: list[Row]) -> list[Any]:
            if not isinstance((outputs := self._outputs(rows))[0], dict):
                return outputs
            return list(map(with_count, outputs, self.task.characters_read(rows)))

        return chain.from_iterable(map(marked, self._input_chunks(inputs)))

    def stream_text(self, one_input: Any) -> Iterator[str]:
        """One input's text, in pieces as it is generated. Joined, they are `predict`'s output.

        An output that may still change, as beam search's can, comes whole at the end. Nothing is
        computed between pieces, so leaving the loop stops the work.
        """
        if not self.task.decoder:
            raise NlpkitError(f"{self.choices.task_name} doesn't generate text. Use `predict`.")
        [[row]] = self._input_chunks([one_input])
        return self.text_pieces(row) or (self.predict([own])[0] for own in [row])

    def text_pieces(self, row: Row) -> Iterator[str] | None:
        """As `stream_text`, or None if only the whole output is final."""
        ops = self.task.backend
        if ops.world > 1 or (pieces := self.task.text_pieces(row)) is None:
            return None

        def next_piece() -> str | None:
            with ops.inference():  # which the caller's own code must not run in
                return next(pieces, None)

        return iter(next_piece, None)

    def result_chunks(self, inputs: Iterable[Any]) -> Iterator[list[dict[str, Any]]]:
        """The fields that each input's record gains: "output", and whatever stands beside it."""
        self.task.require_predictions()
        for rows in self._input_chunks(inputs):
            outputs = map(self._labelled, self._outputs(rows))
            results = list(map(results_of, outputs, self.task.characters_read(rows)))
            if self.results_per_input > 1:
                results = [own | {N_BEST: len(own["output"])} for own in results]
            yield results

    @property
    def output_kind(self) -> str:
        return self.task.output_kind or self.task.columns[-1].kind or "label"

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
        chunks = self._input_chunks(inputs)
        return [count for chunk in chunks for count in self.task.characters_read(chunk)]

    def characters_embedded(
        self, texts: Iterable[Any], role: str | None = None
    ) -> list[int | None]:
        """How many characters `embed` reads of each text, or None where it reads them all."""
        chunks = ([text for (text,) in chunk] for chunk in _chunks(texts, [TEXT], _CHUNK_ROWS))
        return [n for chunk in chunks for n in self.embedder.characters_embedded(chunk, role)]

    def embed(self, texts: str | Iterable[Any], role: str | None = None) -> Array:
        """[texts, dimension] in float32. A bare string gives one vector."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], role)[0])
        none = np.zeros((0, self.dimension), np.float32)
        return np.concatenate([none, *self.embed_chunks(texts, role)])

    def embed_chunks(self, texts: Iterable[Any], role: str | None = None) -> Iterator[Array]:
        def vectors(rows: list[Row]) -> Array:
            return self.embedder.embed([text for (text,) in rows], self.batch_size, role)

        for chunk in _chunks(texts, [TEXT], _CHUNK_ROWS * self._chunks_at_once):
            yield np.asarray(self._shared(chunk, vectors), np.float32)

    def embed_passages(
        self, texts: Sequence[str], embed: Embed | None = None
    ) -> tuple[list[list[tuple[int, int]]], Array]:
        """Each document's passages, as starts and ends, and a vector for every passage."""
        spans = self.embedder.passages(texts)
        parts = (text[a:b] for text, own in zip(texts, spans, strict=True) for a, b in own)
        return spans, (embed or self.embed)(list(parts), "document")

    def prompted(self, prompts: Mapping[str, str]) -> "Model":
        """The same model, which embeds with these prompts by role."""
        if prompts == self.embedder.role_prompts:
            return self
        model = copy.copy(self)
        model.embedder = copy.copy(self.embedder)
        model.embedder.role_prompts = prompts
        return model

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

    def evaluate(
        self,
        data: Data,
        columns: ColumnChoice = None,
        *,
        corpus: Data | None = None,
        corpus_column: ColumnChoice = None,
        **reading: Any,
    ) -> Evaluation:
        """Score a file, or rows of inputs and reference. Queries search the `corpus`, if given."""
        rows = labelled_rows(data, type(self.task), columns, **reading)
        if corpus is None:
            return self.evaluate_rows(rows, strict=True)
        if not (retrieval := self._retrieval(rows)):
            raise NlpkitError(
                "A corpus is searched by an embedding model, for rows of a query and its right "
                "text that have no label. Leave out --corpus."
            )
        answer = self.task.columns[1]
        column = Column(TEXT.name, ("content", answer.name, *answer.aliases, *TEXT.aliases))
        texts = input_dataset(corpus, [column], [], corpus_column).rows()
        return self._search(retrieval, (text for (text,) in texts), self.embed)

    def _retrieval(self, rows: list[Row]) -> Retrieval | None:
        if not isinstance(task := self.task, EmbeddingTask):
            return None
        chosen = self.choices.model.metric if "metric" in self.choices.values else []
        return task.retrieval(task.expand(rows, task.settings), chosen)

    def _search(
        self, retrieval: Retrieval, corpus: Iterable[str] | None, embed: Embed
    ) -> Evaluation:
        metrics = self.metrics_for(list(retrieval.answers.values()))
        queries, documents = list(retrieval.answers), ranking.documents_of(retrieval, corpus)
        vectors, passages = embed(queries, "query"), partial(self.embed_passages, embed=embed)
        search = partial(ranking.nearest, self.embedder.similarity, vectors, documents, passages)
        cut = sum(count is not None for count in self.characters_embedded(queries, "query"))
        return ranking.evaluate_search(retrieval, documents, metrics, search, cut)

    def metrics_for(self, references: Sequence[Any]) -> dict[str, Metric]:
        names = self.choices.model.metric
        if isinstance(self.task, EmbeddingTask):
            names = list(self.task.metrics_for(references, names))
        metrics = make_metrics({**self.choices.values, "metric": names})
        for metric in metrics.values():
            metric.output_kind = self.output_kind
        return metrics

    def mistakes(self, evaluation: Evaluation) -> dict[str, Any]:
        """Count the wrong outputs, and find the worst ones by the first metric."""
        references = [example["reference"] for example in evaluation.examples]
        if not references:
            return {}
        return find_mistakes(self.metrics_for(references), evaluation.examples)

    def count_questions(self, rows: list[Row]) -> int:
        if self.task.self_supervised:
            return len(self.task.expand(rows, self.task.settings))
        return len(self.questions(rows)[0])

    def questions(self, rows: list[Row]) -> tuple[list[Row], list[Any]]:
        if retrieval := self._retrieval(rows):
            self.metrics_for(answers := list(retrieval.answers.values()))
            return [(query, own[0]) for query, own in retrieval.answers.items()], answers
        inputs, references = self.task.questions(self.task.expand(rows, self.task.settings))
        references = plain(references)
        if (found := len(inputs[0])) != (needed := len(self.task.input_columns)):
            raise NlpkitError(
                f"The model reads {needed} texts a row, and the data to score has {found}. Check "
                "its columns, or pass --columns." + f" {UNLABELLED}" * (found < needed)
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
        """If outputs and references share no label, `strict` refuses. Otherwise it warns once."""
        task = self.task
        if task.self_supervised:
            return self._measure(cast(PretrainingTask, task), rows)
        if retrieval := self._retrieval(rows):
            embed = _remembering(self.embed) if calibrate else self.embed
            if calibrate:
                self.embedder.calibrate_search(task.expand(rows, task.settings), embed)
            return self._search(retrieval, None, embed)
        inputs, references = self.questions(rows)
        metrics = self.metrics_for(references)
        chunks = map(self._outputs, self._input_chunks(inputs))
        outputs = [self._scored_part(output, metrics) for own in chunks for output in own]
        outputs = task.calibrate(outputs, references) if calibrate else outputs
        counts = self.characters_read(inputs)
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
            {"input": " | ".join(cell_text(v, " ") for v in row), "output": a, "reference": b}
            for row, a, b in zip(inputs, outputs, references, strict=True)
        ]
        cut = sum(count is not None for count in counts)
        name, kind = task.baseline_name, self.output_kind
        return Evaluation(len(inputs), scores, baseline, name, merit, examples, cut, kind)

    def _labelled(self, output: Any) -> Any:
        """A dict may hold its value under the reference column's name. The engine reads "label"."""
        name = self.task.columns[-1].name
        if isinstance(output, dict) and name in output and "label" not in output:
            return {"label" if key == name else key: value for key, value in output.items()}
        return output

    def _scored_part(self, output: Any, metrics: dict[str, Metric]) -> Any:
        """An evaluation holds every row's output, so it keeps only the likeliest of many labels."""
        output, read = self.task.best_output(output), {own.reads for own in metrics.values()}
        if not isinstance(output, dict):
            return plain(output)
        for field in (output.keys() & {"probabilities", "logits"}) - read:
            if isinstance(values := output[field], dict) and len(values) > _LIKELIEST_KEPT:
                kept = nlargest(_LIKELIEST_KEPT, values, key=values.__getitem__)
                output = output | {field: {label: values[label] for label in kept}}
        return plain(output | self._labelled(output))

    def _measure(self, task: PretrainingTask, documents: list[Row]) -> Evaluation:
        """Held-out losses and accuracies, with the same random choices every time."""
        ops, rng = task.backend, np.random.default_rng(0)
        rows = task.expand(documents, task.settings)
        examples = [task.vary(example, rng, 1.0) for example in task.encode(rows)]
        if not examples:
            raise NlpkitError("The held-out documents are too short to be measured.")
        mine = sorted(examples[ops.rank :: ops.world], key=lambda example: example.tokens)
        with ops.inference():
            starts = range(0, len(mine), _MEASURED_AT_ONCE)
            parts = [task.measure(mine[n : n + _MEASURED_AT_ONCE]) for n in starts]
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        for part in chain.from_iterable(ops.exchange(parts)):
            for name, sum_and_count in part.items():
                totals[name] += sum_and_count
        scores = task.summarise({name: float(t / n) for name, (t, n) in totals.items() if n})
        return Evaluation(len(examples), scores, {}, task.baseline_name, -scores["loss"])

    def _input_chunks(self, inputs: Iterable[Any]) -> Iterator[list[Row]]:
        task = self.task
        each = _GENERATED_CHUNK_ROWS if task.predicts_tokens() else _CHUNK_ROWS
        size = each * self._chunks_at_once * task.backend.world
        if labels := task.facts.get("labels"):  # an output may have a probability for each
            size = min(size, _CHUNK_PROBABILITIES // len(labels) or 1)
        return _chunks(inputs, task.input_columns, size, task.columns[-1:])

    def _outputs(self, rows: list[Row]) -> list[Any]:
        return list(self._shared(rows, lambda mine: self.task.predict(mine, self.batch_size)))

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
            if self.batch_size == 1:
                raise NlpkitError("Out of memory. Lower max_length, or use a smaller model.")
            self.batch_size = min(self.batch_size, max(len(rows), _BATCH_ROWS)) // 2
            logger.warning("Out of memory: predict_batch_size is now %d.", self.batch_size)


def _remembering(embed: Embed) -> Embed:
    """Fitting a threshold and searching need mostly the same vectors."""
    known: dict[tuple[str, str | None], Array] = {}

    def remembered(texts: Sequence[str], role: str | None) -> Array:
        new = [text for text in dict.fromkeys(texts) if (text, role) not in known]
        known.update(zip(((text, role) for text in new), embed(new, role), strict=True))
        return np.stack([known[text, role] for text in texts])

    return remembered


def _chunks(
    inputs: Any, columns: Sequence[Column], size: int, others: Sequence[Column] = ()
) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in checked_rows(inputs, columns, others):
        chunk.append(row)
        characters += row_characters(row)
        if len(chunk) == size or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
