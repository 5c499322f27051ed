"""A model's scores on some rows."""

from dataclasses import dataclass, field
from typing import Any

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

    def summary(self) -> dict[str, Any]:
        keys = ("metrics", "baseline", "baseline_name", "rows", "rows_cut", "samples")
        return {key: getattr(self, key) for key in keys}
