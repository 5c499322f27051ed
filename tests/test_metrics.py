import json
from functools import cache

import pytest
import rouge
from hypothesis import assume, given
from hypothesis import strategies as st
from support import real_data

from nlpkit import NlpkitError, score

chinese = st.text("好学习天向上a1", min_size=1, max_size=12).map("好".__add__)


def one(metric, prediction, reference, **settings):
    return list(score(metric, [prediction], [reference], **settings).values())


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("rouge", [0.6154, 0.5455, 0.6154]), ("rouge-sets", [0.6667, 0.6, 0.6667]), ("bleu", [0.367])],
)
def test_repeats(metric, expected):
    assert one(metric, "好好好学习", "好好学习天天向上") == pytest.approx(expected, abs=1e-4)


def test_hand_worked_chinese():
    assert one("rouge", "今天天气很好", "今天天气不错")[0] == pytest.approx(4 / 6)
    assert one("rouge", "这篇文章内容是新颖的", "文章内容新颖")[:2] == pytest.approx([0.75, 4 / 7])


def test_units():
    assert one("rouge", "ありがとう", "ありがたい")[0] == pytest.approx(3 / 5)
    assert one("rouge", "ขอบใจ", "ขอบตา")[0] == pytest.approx(3 / 5)
    assert one("rouge", "加qq123", "加qq124")[0] == pytest.approx(5 / 6)
    assert one("rouge", "The cat sat.", "the cat ran")[:2] == pytest.approx([2 / 3, 1 / 2])
    assert one("rouge", "we met in 北京 last week", "we met in 北京 last year")[0] == 5 / 6
    assert one("rouge", "abc", "abd", unit="char")[0] == pytest.approx(2 / 3)
    assert one("rouge", "今天 很好", "今天 不错", unit="word")[0] == 0.5


@pytest.mark.parametrize("metric", ["rouge", "rouge-sets", "bleu"])
def test_empty_and_dot_predictions_score_nothing_and_count(metric):
    reference = "今天天气不错."
    scores = score(metric, ["", ".", reference], [reference] * 3)
    assert list(scores.values()) == pytest.approx([1 / 3] * len(scores))


def test_long_texts():
    text = "".join(chr(0x4E00 + n) for n in range(5000))
    assert one("rouge", text, text[2500:] + text[:2500])[2] == 0.5
    with pytest.raises(NlpkitError, match="--metric rouge"):
        one("rouge-sets", text, text)


@given(chinese, chinese)
def test_rouge_against_the_package_and_a_naive_lcs(a, b):
    @cache
    def lcs(i, j):
        if not i or not j:
            return 0
        return lcs(i - 1, j - 1) + 1 if a[i - 1] == b[j - 1] else max(lcs(i - 1, j), lcs(i, j - 1))

    [theirs] = rouge.Rouge(exclusive=False).get_scores(" ".join(a), " ".join(b))
    longest = 2 * lcs(len(a), len(b)) / (len(a) + len(b))
    expected = [theirs["rouge-1"]["f"], theirs["rouge-2"]["f"], longest]
    assert one("rouge", a, b) == pytest.approx(expected, abs=1e-6)


def test_exact_match_and_cer():
    scores = score(["exact-match", "cer"], ["你好", "天汽", "A"], ["你好", "天气好", "a"])
    assert scores == pytest.approx({"exact-match": 1 / 3, "cer": 3 / 6})


def test_both_rouges_together_keep_their_figures():
    scores = score(["rouge", "rouge-sets"], ["好好好学习"], ["好好学习天天向上"])
    assert (scores["rouge-1"], scores["rouge-sets/rouge-1"]) == pytest.approx((8 / 13, 2 / 3))


def test_mismatched_lengths_are_refused():
    with pytest.raises(NlpkitError, match="2 predictions and 1 references"):
        score("rouge", ["a", "b"], ["a"])


def test_the_lead_baseline_on_lcsts():
    rows = [json.loads(line) for line in real_data("lcsts/dev.json").read_bytes().splitlines()]
    scores = score("rouge", [row["content"][:30] for row in rows], [row["title"] for row in rows])
    assert (scores["rouge-1"], scores["rouge-2"]) == pytest.approx((0.228, 0.121), abs=1e-3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=30))
def test_label_metrics_against_scikit_learn_and_scipy(pairs):
    metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    predicted, wanted = map(list, zip(*pairs, strict=True))
    average = "binary" if {*predicted, *wanted} <= {0, 1} else "macro"
    varied = len(set(predicted)) > 1 and len(set(wanted)) > 1
    assume(set(predicted) & set(wanted))
    assert score(["accuracy", "f1", "spearman"], predicted, wanted) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(wanted, predicted),
            "f1": metrics.f1_score(wanted, predicted, average=average, zero_division=0),
            "spearman": stats.spearmanr(predicted, wanted).statistic if varied else 0,
        }
    )


def test_similar_counts_as_1():
    assert score("accuracy", ["similar", "dissimilar"], ["1", "1"]) == {"accuracy": 0.5}


def test_entity_f1_needs_both_ends_and_the_label():
    def spans(*found):
        return [{"start": start, "end": end, "label": label} for start, end, label in found]

    predicted = [spans((0, 2, "A"), (3, 5, "A"), (6, 7, "B")), []]
    wanted = [spans((0, 2, "A"), (3, 6, "A"), (6, 7, "A")), spans((0, 1, "A"))]
    assert score("f1", predicted, wanted) == {"f1": 2 / 7}


@pytest.mark.parametrize("prediction", [None, ["a", "b"], 7])
def test_what_is_not_text_is_refused(prediction):
    with pytest.raises(NlpkitError, match="can't score prediction 1"):
        score("rouge", [prediction], ["a"])


@pytest.mark.parametrize("tags", [["O O"], [["O", "B-LOC"]]])
def test_spans_are_not_compared_with_tags(tags):
    with pytest.raises(NlpkitError, match="Spans can't be compared"):
        score("f1", [[]], tags)


def test_the_best_of_several_references_counts():
    references = [["明日有雨", "今天天气不错"], "你好"]
    scores = score(["rouge", "exact-match", "cer"], ["今天天气很好", "你好"], references)
    assert scores["rouge-1"] == pytest.approx((4 / 6 + 1) / 2)
    assert (scores["exact-match"], scores["cer"]) == (0.5, 2 / 8)


def test_a_whole_float_is_the_same_label_as_its_integer():
    assert score("accuracy", [1, 2, 3, 4], [1.0, 2.0, 3.0, 4.5]) == {"accuracy": 0.75}


@pytest.mark.parametrize(
    ("metric", "values", "message"),
    [
        ("spearman", [1, float("nan"), 3], "prediction 2, which is missing or NaN"),
        ("f1", [["体育", "财经"]], "must hold tags, or spans.* not '体育'"),
        ("f1", [[{"text": "北京"}]], "must hold tags, or spans"),
    ],
)
def test_what_has_no_score_is_refused(metric, values, message):
    with pytest.raises(NlpkitError, match=message):
        score(metric, values, values)
