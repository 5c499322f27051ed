"""A model's scores on some rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nlpkit.engine.data.outputs import results_of
from nlpkit.engine.evaluation.classes import Breakdown, break_down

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
            results = {"reference": example["reference"], **results_of(example["output"])}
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
