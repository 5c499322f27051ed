"""Break a labelling model's results down: by class, by confusion, and by how sure a mistake is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.labels import class_of, class_scores, comparable, item_set, label_text
from nlpkit.helpers.text import truth

NONE = "(none)"
"""Stands for the other side of a label or an entity that was missed, or given in excess."""


class Breakdown:
    def __init__(self, examples: Sequence[Mapping[str, Any]], kind: str) -> None:
        self._examples, self._kind = examples, kind
        outputs = [own["output"] for own in examples]
        values = [own.get("label") if isinstance(own, dict) else own for own in outputs]
        sides = [values, [own["reference"] for own in examples]]
        if kind == "labels":  # which may look like tags
            sides = [[frozenset(map(label_text, row)) for row in side] for side in sides]
        elif kind == "spans":
            sides = comparable(*sides)
        else:
            # 1 and "yes" are one class, which goes by the references' name for it.
            keys = [[label_text(label) for label in side] for side in sides]
            if all(truth(key) is not None for side in keys for key in side):
                keys = comparable(*keys)
            names = dict(zip([*keys[0], *keys[1]], [*sides[0], *sides[1]], strict=True))
            sides = [[label_text(names[key]) for key in side] for side in keys]
        self._predicted, self._wanted = (list(map(item_set, side)) for side in sides)
        self.classes = class_scores(self._predicted, self._wanted)
        """Each class's precision, recall, F1 and support, commonest first."""
        self.correct = [a == b for a, b in zip(self._predicted, self._wanted, strict=True)]

    def confusion(self) -> dict[str, dict[str, int]]:
        """For each class of the references, how often each class was predicted in its place."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for predicted, wanted in zip(self._predicted, self._wanted, strict=True):
            for reference, prediction in _matched(predicted, wanted):
                counts[reference][prediction] += 1
        return {name: dict(counts[name]) for name in [*self.classes, NONE] if name in counts}

    def matrix(self, most: int) -> tuple[list[str], list[list[int]]]:
        """The confusion of the `most` classes with the most mistakes, with references as rows."""
        counts, mistakes = self.confusion(), Counter(dict.fromkeys(self.classes, 0))
        for reference, row in counts.items():
            for prediction, count in row.items():
                if prediction != reference:
                    mistakes.update({reference: count, prediction: count})
        has_none = bool(mistakes.pop(NONE, 0))
        kept = dict(mistakes.most_common(most))
        names = [name for name in self.classes if name in kept] + [NONE] * has_none
        return names, [[counts.get(a, {}).get(b, 0) for b in names] for a in names]

    def sureness(self, row: int) -> float:
        """The highest probability that the model gave to anything that the reference denies."""
        output, wanted = self._examples[row]["output"], self._wanted[row]
        if self._kind == "spans":
            spans = output.get("label", ()) if isinstance(output, dict) else output
            wrong = (own for own in spans if (own["start"], own["end"], own["label"]) not in wanted)
            return float(max((own.get("score", 0) for own in wrong), default=0))
        if not isinstance(output, dict):
            return 0.0
        if self._kind == "label":
            return float(output.get("score", 0))
        found = {label_text(k): value for k, value in output.get("probabilities", {}).items()}
        differing = self._predicted[row] ^ wanted
        return float(max((abs(found.get(k, 0) - (k in wanted)) for k in differing), default=0))

    def surest_mistakes(self) -> list[int]:
        wrong = (n for n, is_right in enumerate(self.correct) if not is_right)
        return sorted(wrong, key=lambda n: -self.sureness(n))


def break_down(examples: Sequence[Mapping[str, Any]], kind: str) -> Breakdown | None:
    """None unless the outputs are a classifier's labels, or entities."""
    first = examples[0]["output"] if examples else None
    has_classes = isinstance(first, dict) and len(first.get("probabilities") or ()) > 1
    if examples and (kind in ("labels", "spans") or (kind == "label" and has_classes)):
        with suppress(NlpkitError, TypeError):  # a plugin's outputs may have a shape of their own
            return Breakdown(examples, kind)
    return None


def _matched(predicted: frozenset[Any], wanted: frozenset[Any]) -> Iterator[tuple[str, str]]:
    """Pairs of a reference's class and a prediction's.

    Two are confused if they alone differ in one place: in a row's labels, or at the same offsets.
    """
    yield from ((class_of(item), class_of(item)) for item in predicted & wanted)
    places: dict[Any, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((wanted - predicted, predicted - wanted)):
        for item in items:
            places[item[:2] if isinstance(item, tuple) else None][side].append(class_of(item))
    for missed, extra in places.values():
        if len(missed) == len(extra) == 1:
            yield missed[0], extra[0]
        else:
            yield from ((label, NONE) for label in missed)
            yield from ((NONE, label) for label in extra)
