"""Results by class, against scikit-learn and seqeval."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import invoke

import nlpkit
from nlpkit.engine.evaluation.classes import NONE, break_down
from nlpkit.helpers.labels import groups

sklearn = pytest.importorskip("sklearn.metrics")
KEYS = ("precision", "recall", "f1", "support")
LABEL = st.sampled_from(["体育", "b", "O", "007"])
TAG = st.sampled_from(["O", "B-x", "I-x", "B-y", "I-y"])
few = settings(max_examples=40, deadline=None)


def pairs_of(values):
    return st.lists(st.tuples(values, values), min_size=1, max_size=12)


def broken_down(outputs, references, kind):
    examples = [{"output": a, "reference": b} for a, b in zip(outputs, references, strict=True)]
    return break_down(examples, kind)


def table(found):
    return np.array([[own[key] for own in found.classes.values()] for key in KEYS])


@few
@given(pairs_of(LABEL))
def test_classes_equal_scikit_learns(pairs):
    predicted, wanted = zip(*pairs, ("b", "b"), strict=True)
    outputs = [{"label": own, "probabilities": {"a": 0, "b": 1}} for own in predicted]
    found = broken_down(outputs, wanted, "label")
    names, matrix = found.matrix(20)
    assert set(names) == {*predicted, *wanted}
    options = {"labels": names, "zero_division": 0}
    theirs = sklearn.precision_recall_fscore_support(wanted, predicted, **options)
    assert table(found) == pytest.approx(np.array(theirs))
    if len(names) > 1:
        assert matrix == sklearn.confusion_matrix(wanted, predicted, labels=names).tolist()
    macro = sklearn.f1_score(wanted, predicted, average="macro", **options)
    scores = {"macro-f1": macro, "f1": macro, "accuracy": sklearn.accuracy_score(wanted, predicted)}
    assert nlpkit.score(list(scores), predicted, wanted) == pytest.approx(scores)


@few
@given(pairs_of(st.lists(LABEL, unique=True)))
def test_several_labels_equal_scikit_learns(pairs):
    predicted, wanted = zip(*pairs, (["b"], ["O", "b"]), strict=True)
    found = broken_down(predicted, wanted, "labels")
    a, b = ([[k in row for k in found.classes] for row in side] for side in (wanted, predicted))
    theirs = sklearn.precision_recall_fscore_support(a, b, zero_division=0)
    assert table(found) == pytest.approx(np.array(theirs))
    assert [sum(found.confusion().get(k, {}).values()) for k in found.classes] == list(theirs[3])
    scores = {
        "macro-f1": sklearn.f1_score(a, b, average="macro"),
        "f1": sklearn.f1_score(a, b, average="micro"),
        "accuracy": sklearn.accuracy_score(a, b),
    }
    assert nlpkit.score(list(scores), predicted, wanted, "labels") == pytest.approx(scores)


@few
@given(st.lists(pairs_of(TAG), max_size=5))
def test_entities_equal_seqevals(sentences):
    seqeval = pytest.importorskip("seqeval.metrics")
    sentences = [*sentences, [("B-x", "B-x"), ("O", "B-y")]]
    predicted, wanted = ([[pair[n] for pair in own] for own in sentences] for n in (0, 1))
    spans = (
        [[{"start": a, "end": b, "label": c} for a, b, c in groups(tags)] for tags in side]
        for side in (predicted, wanted)
    )
    theirs = seqeval.classification_report(wanted, predicted, output_dict=True, zero_division=0)
    for label, own in broken_down(*spans, "spans").classes.items():
        assert list(own.values()) == pytest.approx(list(theirs[label].values()))
    scores = {"f1": theirs["micro avg"]["f1-score"], "macro-f1": theirs["macro avg"]["f1-score"]}
    assert nlpkit.score(list(scores), predicted, wanted) == pytest.approx(scores)


@few
@given(pairs_of(st.integers(-50, 50).map(lambda n: n / 4)))
def test_numbers_equal_scikit_learns_and_scipys(pairs):
    predicted, wanted = zip(*pairs, (0.1, 0.2), (0.4, 0.3), strict=True)
    stats = pytest.importorskip("scipy.stats")
    scores = {
        "mae": sklearn.mean_absolute_error(wanted, predicted),
        "pearson": stats.pearsonr(wanted, predicted)[0],
    }
    assert nlpkit.score(list(scores), predicted, wanted) == pytest.approx(scores, abs=1e-9)


def test_entities_are_confused_only_at_the_same_offsets_and_the_surest_come_first():
    def span(start, label, **more):
        return {"start": start, "end": 5, "label": label, **more}

    outputs = [[span(0, "y", score=0.6)], [span(1, "x", score=0.9)], [], [span(0, "x", score=1)]]
    found = broken_down(outputs, [[span(0, "x")]] * 4, "spans")
    assert found.confusion() == {"x": {"y": 1, NONE: 2, "x": 1}, NONE: {"x": 1}}
    assert found.surest_mistakes() == [1, 0, 2]


def test_the_commands_and_the_report_show_the_classes(tiny_bert, tmp_path):
    odd, run, data = "<b>[red]甲", tmp_path / "run", tmp_path / "a.csv"
    rows = [
        (key + "你" * n, label) for n in range(20) for key, label in (("天", odd), ("地", "乙"))
    ]
    nlpkit.run("classify", rows, backbone=tiny_bert, out=run, max_steps=60, lr=3e-3, eval_steps=60)
    report = (run / "report.html").read_text("utf-8")
    assert "Confusion matrix" in report and "&lt;b&gt;[red]甲" in report and odd not in report

    data.write_text(f"id,text,label\na,天你,{odd}\nb,地你,乙\nc,天你你,乙\n", "utf-8")
    shown = invoke("evaluate", run, "--data", data, "--output", tmp_path / "out.csv").output
    assert odd in shown.partition("precision")[2] and "天你你" in shown.partition("surest")[2]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        written = [(own["id"], own["output"], own["correct"]) for own in csv.DictReader(file)]
    assert written == [("a", odd, "True"), ("b", "乙", "True"), ("c", odd, "False")]
    summary = json.loads(invoke("evaluate", run, "--data", data, "--json").stdout)
    assert summary["confusion"] == {"乙": {"乙": 1, odd: 1}, odd: {odd: 1}}
    assert summary["classes"]["乙"]["recall"] == 0.5
    assert "overwrite" in invoke("evaluate", run, "--data", data, "--output", data).output
