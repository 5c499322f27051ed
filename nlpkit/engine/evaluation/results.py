"""A model's scores on some rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nlpkit.core.data import TaskData
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data import outputs
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import labelled_dataset
from nlpkit.engine.evaluation.classes import Breakdown, break_down
from nlpkit.engine.evaluation.intervals import quiet

_SAMPLES = 3


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metrics: dict[str, float]
    baseline: dict[str, float]
    baseline_name: str
    merit: float
    """Higher is better."""
    examples: list[dict[str, Any]] = field(default_factory=list)
    """Each row's input, output and reference."""
    rows_cut: int = 0
    """Rows whose input the model didn't read to its end."""
    kind: str = "label"
    """The kind of the examples' outputs."""

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self.examples[:: max(1, -(-len(self.examples) // _SAMPLES))]

    @property
    def breakdown(self) -> Breakdown | None:
        """The results by class, if the outputs are labels or entities."""
        return break_down(self.examples, self.kind)

    def results(self) -> Iterator[dict[str, Any]]:
        """For each row, its reference and the fields of `predict`'s record."""
        found = self.breakdown
        for n, example in enumerate(self.examples):
            results = {"reference": example["reference"], **outputs.results_of(example["output"])}
            if found:
                sureness = None if found.correct[n] else found.sureness(n)
                results |= {"correct": found.correct[n], "sureness": sureness}
            yield results

    def summary(self) -> dict[str, Any]:
        keys = ("metrics", "baseline", "baseline_name", "rows", "rows_cut", "samples")
        summary = {key: getattr(self, key) for key in keys}
        if found := self.breakdown:
            summary |= {"classes": found.classes, "confusion": found.confusion()}
        return summary


def check_output(path: str) -> None:
    """A .txt file would have no room for the inputs and the references."""
    outputs.checked_suffix(path, tuple(own for own in outputs.RECORD_SUFFIXES if own != ".txt"))


def write_results(
    path: str,
    evaluation: Evaluation,
    data: str,
    task: type[TaskData],
    columns: ColumnChoice = None,
    **reading: Any,
) -> None:
    """Each row of `data` with its results. If the task made other rows of it, those are written."""
    if not evaluation.examples:
        raise NlpkitError("This model makes no predictions to write. Leave out --output.")
    with quiet():  # about how the file is read, which has been said
        records = (
            [] if data == "-" else list(labelled_dataset(data, task, columns, **reading).records())
        )
    if len(records) != len(evaluation.examples):
        records = [{"input": example["input"]} for example in evaluation.examples]
    outputs.write_records(path, map(outputs.with_results, records, evaluation.results()))
