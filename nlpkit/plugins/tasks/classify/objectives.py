"""What a classifier learns: one class, several labels or a number."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.labels import label_text
from nlpkit.plugins.tasks.classify.cross_encoders import SCORE_FUNCTIONS, score_function
from nlpkit.plugins.tasks.classify.problems import (
    Cell,
    Problem,
    number,
    one_label,
    several_labels,
    wrong_column,
)

MULTI_LABEL = "multi_label_classification"
"""transformers' name for the problem."""

# A label with fewer dev rows than this takes the threshold that suits all the labels together.
_LEAST_TO_FIT = 10


class Objective(ABC):
    kind: str
    metrics: tuple[str, ...]
    baseline_name = "commonest label"

    def __init__(self, facts: dict[str, Any], settings: Any) -> None:
        self.facts, self.settings = facts, settings
        self.labels: list[str] = facts["labels"]
        self._places = {label_text(label): n for n, label in enumerate(self.labels)}

    @classmethod
    @abstractmethod
    def study(cls, cells: Sequence[Cell], settings: Any) -> dict[str, Any]:
        """Facts from the training labels."""

    @abstractmethod
    def reference(self, cell: Cell) -> Any:
        """A row's label, as metrics take it."""

    @abstractmethod
    def losses(self, ops: Backend, logits: Tensor, references: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def output(self, logits: Array) -> Any: ...

    def initial_bias(self) -> Array:
        return np.zeros(len(self.labels))

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        return outputs

    def _by_label(self, values: Array) -> dict[str, float]:
        return dict(zip(self.labels, values.tolist(), strict=True))

    def _weights(self) -> Array:
        weights = self.facts.get("class_weights") or {}
        return np.array([weights.get(label, 1) for label in self.labels], np.float32)


class OneClass(Objective):
    """It also stands for a published model that scores a pair."""

    kind = "label"

    def __init__(self, facts: dict[str, Any], settings: Any) -> None:
        super().__init__(facts, settings)
        self.metrics = ("spearman",) if len(self.labels) == 1 else ("accuracy", "f1")
        self._score_function = score_function(facts)

    @classmethod
    def study(cls, cells: Sequence[Cell], settings: Any) -> dict[str, Any]:
        counts = _count(list(map(one_label, cells)))
        if len(counts) < 2:
            raise NlpkitError(wrong_column(counts))
        balanced = {label: len(cells) / len(counts) / count for label, count in counts.items()}
        return {
            "labels": sorted(counts),
            "commonest": counts.most_common(1)[0][0],
            "class_weights": _class_weights(settings.class_weights, balanced),
        }

    def reference(self, cell: Cell) -> str:
        return one_label(cell)

    def losses(self, ops: Backend, logits: Tensor, references: Sequence[Any]) -> Tensor:
        classes = np.array([self._places[label_text(label)] for label in references])
        if not self.facts.get("class_weights"):
            return ops.cross_entropy(logits, classes)
        classes, weights = ops.arrays.upload(classes, self._weights()[classes])
        return ops.cross_entropy(logits, classes) * ops.arrays.tensor(weights)

    def output(self, logits: Array) -> dict[str, Any]:
        name, more = self._score_function, {}
        if name == "Identity" and len(logits) > 1 and self.facts.get("activation_fn"):
            # sentence-transformers gives these logits, or with apply_softmax the probabilities.
            name, more = "Softmax", {"logits": self._by_label(logits)}
        scores = SCORE_FUNCTIONS[name](logits)
        output = {"label": self.labels[logits.argmax()], "score": float(scores.max())}
        return output | {"probabilities": self._by_label(scores)} | more


class SeveralLabels(Objective):
    """A sigmoid for each label, and a threshold at which the label is given."""

    kind = "labels"
    metrics = ("macro-f1", "f1", "accuracy")

    @classmethod
    def study(cls, cells: Sequence[Cell], settings: Any) -> dict[str, Any]:
        rows = [several_labels(cell, settings.label_separator) for cell in cells]
        if not (counts := _count(list(chain(*rows)))):
            raise NlpkitError("No training row has a label, so there is nothing to learn.")
        if len(counts) > max(20, len(rows)):
            raise NlpkitError(wrong_column(Counter(cells)))
        odds = {label: count / max(1, len(rows) - count) for label, count in counts.items()}
        balanced = {label: 1 / own for label, own in odds.items()}
        return {
            "labels": sorted(counts),
            "problem": MULTI_LABEL,
            "commonest": [counts.most_common(1)[0][0]],
            "class_weights": _class_weights(settings.class_weights, balanced),
            "odds": odds,
            "thresholds": dict.fromkeys(sorted(counts), 0.5),
            "always_labelled": all(rows),
        }

    def reference(self, cell: Cell) -> list[str]:
        return several_labels(cell, self.settings.label_separator)

    def initial_bias(self) -> Array:
        """Starting at each label's frequency saves the first steps from learning that."""
        odds = self.facts.get("odds") or {}
        return np.log([odds.get(label, 1) for label in self.labels] * self._weights())

    def losses(self, ops: Backend, logits: Tensor, references: Sequence[Any]) -> Tensor:
        present = self._indicators(references)
        weights = np.where(present, self._weights(), np.float32(1))
        targets, weights = ops.arrays.upload(present.astype(np.int64).ravel(), weights.ravel())
        # A sigmoid is a softmax of the logit and zero.
        column = logits.reshape([-1, 1])
        losses = ops.cross_entropy(ops.concat([column * 0, column], axis=1), targets)
        return losses * ops.arrays.tensor(weights)

    def output(self, logits: Array) -> dict[str, Any]:
        return self._decided(self._by_label(SCORE_FUNCTIONS["Sigmoid"](logits)))

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        # Of many labels, an evaluation keeps only each row's likeliest.
        found = [output["probabilities"] for output in outputs]
        scores = np.array([[own.get(label, 0.0) for label in self.labels] for own in found])
        present = self._indicators(references)
        shared = best_threshold(scores.ravel(), present.ravel())
        self.facts["thresholds"] = {
            label: best_threshold(own, wanted) if wanted.sum() >= _LEAST_TO_FIT else shared
            for label, own, wanted in zip(self.labels, scores.T, present.T, strict=True)
        }
        return list(map(self._decided, found))

    def _decided(self, probabilities: dict[str, float]) -> dict[str, Any]:
        likeliest = sorted(probabilities, key=lambda label: -probabilities[label])
        if (threshold := self.settings.threshold) is not None:
            chosen = [label for label in likeliest if probabilities[label] >= threshold]
        else:
            fitted = self.facts["thresholds"]
            chosen = [label for label in likeliest if probabilities[label] >= fitted[label]]
            chosen = chosen or likeliest[: self.facts["always_labelled"]]
        labels = [label for label in several_labels(tuple(chosen)) if self._knows(label)]
        return {"label": labels, "probabilities": probabilities}

    def _knows(self, label: str) -> bool:
        return label_text(label) in self._places

    def _indicators(self, references: Sequence[Any]) -> Array:
        present = np.zeros((len(references), len(self.labels)), bool)
        for row, labels in zip(present, references, strict=True):
            row[[self._places[label_text(label)] for label in filter(self._knows, labels)]] = True
        return present


class Number(Objective):
    """The head predicts a standard score, so the labels may be on any scale."""

    kind = "number"
    metrics = ("spearman", "pearson", "mae")
    baseline_name = "mean"

    @classmethod
    def study(cls, cells: Sequence[Cell], settings: Any) -> dict[str, Any]:
        values = np.array(list(map(number, cells)))
        if not np.ptp(values):
            raise NlpkitError(wrong_column(Counter(cells)))
        if settings.class_weights:
            raise NlpkitError("Regression has no classes. Leave out class_weights.")
        mean, deviation = float(values.mean()), float(values.std())
        facts = {"labels": ["score"], "problem": "regression", "commonest": mean}
        return facts | {"scale": [mean, deviation]}

    def reference(self, cell: Cell) -> float:
        return number(cell)

    def losses(self, ops: Backend, logits: Tensor, references: Sequence[Any]) -> Tensor:
        mean, deviation = self.facts["scale"]
        [targets] = ops.arrays.upload(((np.array(references) - mean) / deviation).astype("f4"))
        errors = logits.reshape([-1]) - ops.arrays.tensor(targets)
        return errors * errors

    def output(self, logits: Array) -> float:
        mean, deviation = self.facts["scale"]
        return float(f"{mean + deviation * logits[0]:.7g}")


OBJECTIVES: dict[Problem, type[Objective]] = {
    "single-label": OneClass,
    "multi-label": SeveralLabels,
    "regression": Number,
}


def objective_for(facts: dict[str, Any], settings: Any) -> Objective:
    has_threshold = settings.threshold is not None
    if facts.get("thresholds") or (has_threshold and facts["problem"] == MULTI_LABEL):
        return SeveralLabels(facts, settings)
    if has_threshold:
        raise NlpkitError("Only a multi-label classifier takes a threshold.")
    return (Number if facts.get("scale") else OneClass)(facts, settings)


def best_threshold(scores: Array, present: Array) -> float:
    """The threshold with the highest F1, halfway between two scores."""
    if not present.any():
        return 0.5
    order = np.argsort(-scores)
    ranked = np.append(scores[order], 0)
    f1 = 2 * np.cumsum(present[order]) / (np.arange(1, len(order) + 1) + present.sum())
    last = np.where(ranked[:-1] > ranked[1:], f1, -1).argmax()
    return float(ranked[last : last + 2].mean())


def _count(labels: Sequence[str]) -> Counter[str]:
    spellings: dict[str, str] = {}  # 1 and 1.0 are one class
    return Counter(spellings.setdefault(label_text(label), label) for label in labels)


def _class_weights(given: Any, balanced: dict[str, float]) -> dict[str, float] | None:
    if not isinstance(given, dict):
        return balanced if given else None
    names = {label_text(label): label for label in balanced}
    if unknown := [label for label in given if label_text(label) not in names]:
        raise NlpkitError(
            f"class_weights names {unknown[0]!r}, which no training row has. The labels are "
            f"{', '.join(sorted(balanced)):.200}."
        )
    return {names[label_text(label)]: weight for label, weight in given.items()}
