"""Find the rows that a model got wrong, worst first, and mark where each differs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein, Prefix

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.engine.data.outputs import as_text, scored_text
from nlpkit.engine.evaluation.classes import break_down
from nlpkit.engine.evaluation.intervals import Examples, quiet
from nlpkit.engine.evaluation.scoring import apply_metrics, both_inputs
from nlpkit.helpers.labels import comparable, label_list

Runs = list[tuple[str, bool]]
"""A text split into parts. Each part is paired with True if the other side differs there."""

_SHOWN, _LONGEST_SHOWN, _CONTEXT = 50, 600, 100
_MOST_CONFUSED = 20


@quiet()
def find_mistakes(metrics: Mapping[str, Metric], examples: Examples) -> dict[str, Any]:
    name, metric = next(iter(metrics.items()))
    outputs = [example["output"] for example in examples]
    references = [example["reference"] for example in examples]
    predicted, wanted = both_inputs(name, metric, outputs, references)
    kind = metric.output_kind or "label"
    # A classifier's labels, such as stars, are compared as numbers. Other scores are ranked.
    are_classes = kind != "number" and all(isinstance(output, dict) for output in outputs)
    are_classes = are_classes and metric.predicted_field(outputs) == "label"
    are_ranked = metric.reads == "score" and not are_classes
    if metric.reads == "score":  # a correlation says nothing of one row
        a, b = (np.array(list(map(float, side))) for side in (predicted, wanted))
        gaps = _rank_gaps(a, b) if are_ranked else abs(a - b)
        merits = {n: -gap for n, gap in enumerate(gaps.tolist()) if gap}
    else:
        pairs = enumerate(zip(predicted, wanted, strict=True))
        differing = (n for n, pair in pairs if not _is_same(metric, *pair))
        only = {name: metric}
        merits = {n: apply_metrics(only, [outputs[n]], [references[n]])[1] for n in differing}
        perfect = 1 if metric.higher_is_better else 0
        merits = {n: merit for n, merit in merits.items() if merit != perfect}
    order, more = sorted(merits, key=merits.__getitem__), dict[str, Any]()
    if found := break_down(examples, kind):
        names, counts = found.matrix(_MOST_CONFUSED)
        more = {"classes": found.classes, "confused": names, "confusion": counts}
    is_by_sureness = found is not None and metric.reads != "score"
    if found and is_by_sureness:
        order.sort(key=lambda n: -found.sureness(n))
    shown = [_marked(examples[n], kind, are_ranked) for n in order[:_SHOWN]]
    told = {"count": len(merits), "rows": len(examples), "ranked": are_ranked, "worst": shown}
    return told | more | {"surest": is_by_sureness}


def _rank_gaps(predicted: Any, wanted: Any) -> Any:
    """How many places lie between each row's two ranks. Tied rows may come in any order."""
    (a_first, a_past), (b_first, b_past) = (
        [np.searchsorted(np.sort(own), own, side) for side in ("left", "right")]
        for own in (predicted, wanted)
    )
    # A model that gives every row one score ranks none of them, so each takes the middle place.
    place = (a_first + a_past - 1) / 2
    return np.maximum(b_first - place, place - (b_past - 1)).clip(0)


def _is_same(metric: Metric, prediction: Any, reference: Any) -> bool:
    if metric.several_references:
        return prediction in reference
    if metric.takes is object:
        with suppress(NlpkitError):  # a plugin's metric may take other kinds of value
            prediction, reference = comparable([prediction], [reference])
    return bool(prediction == reference)


def _marked(example: Mapping[str, Any], kind: str, is_ranked: bool) -> dict[str, Any]:
    output, reference = example["output"], example["reference"]
    value = output.get("label", output) if isinstance(output, dict) else output
    if kind in ("labels", "texts", "spans"):
        item_kind = kind if kind == "spans" else "text"
        a, b = (
            [_shortened(as_text([item], item_kind)) for item in label_list(side)]
            for side in (value, reference)
        )
        sides = [_items(a, b), _items(b, a)]
    elif isinstance(value, str) and (value is output or kind != "label"):
        options = reference if isinstance(reference, list) and reference else [reference]
        nearest = min(map(str, options), key=lambda text: Levenshtein.distance(text, value))
        sides = _edits(value, nearest)
    else:
        shown = "score" if is_ranked and kind != "number" else "label"
        reference = reference.get(shown, reference) if isinstance(reference, dict) else reference
        output = {shown: output[shown]} if is_ranked and isinstance(output, dict) else output
        lines = (scored_text(side, kind).replace("\t", "  ") for side in (output, reference))
        sides = [[(_shortened(line), True)] for line in lines]
    return {"input": _shortened(example["input"]), "output": sides[0], "reference": sides[1]}


def _shortened(text: str, start: int = 0) -> str:
    end = start + _LONGEST_SHOWN
    return "…" * bool(start) + text[start:end] + "…" * (len(text) > end)


def _items(own: list[str], others: list[str]) -> Runs:
    return [run for item in own for run in ((item, item not in others), ("  ", False))]


def _edits(output: str, reference: str) -> list[Runs]:
    """Long texts are shown from a little before their first difference."""
    same = Prefix.similarity(output, reference)
    start = same - _CONTEXT if same > _LONGEST_SHOWN - _CONTEXT else 0
    output, reference = _shortened(output, start), _shortened(reference, start)
    edits = Levenshtein.opcodes(output, reference)
    return [
        [(output[edit.src_start : edit.src_end], edit.tag != "equal") for edit in edits],
        [(reference[edit.dest_start : edit.dest_end], edit.tag != "equal") for edit in edits],
    ]
