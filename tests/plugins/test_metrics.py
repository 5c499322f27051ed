import json
from functools import cache

import numpy as np
import pandas as pd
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
        ("f1", [[{"start": 0, "end": 2, "label": "LOC"}, "体育"]], "or spans.* not '体育'"),
        ("f1", [[{"text": "北京"}]], "must hold labels, tags, or spans"),
    ],
)
def test_what_has_no_score_is_refused(metric, values, message):
    with pytest.raises(NlpkitError, match=message):
        score(metric, values, values)


@pytest.mark.parametrize(
    "values",
    [
        {"a": "晴", "b": "雨"},
        pd.DataFrame({"a": ["晴", "雨"], "b": ["雨", "晴"]}),
        {"晴", "雨"},
        b"ab",
    ],
)
def test_what_would_be_read_as_its_keys_or_in_no_order_is_refused(values):
    with pytest.raises(NlpkitError, match="as a list, an array or one column"):
        score("accuracy", values, values)


@pytest.mark.parametrize(
    "predicted",
    [
        np.array([2, 3, 0.1, 7], np.float32),
        np.array([[2], [3], [0.1], [7]], np.float32),
        pd.Series([2, 3, 0.1, 7], [9, 8, 7, 6], "float32"),
        [np.float32(2), np.int64(3), np.str_("0.1"), "07"],
        iter(["2.0", "3.00", "0.1", "7.5"]),
    ],
)
def test_a_number_is_one_label_whatever_its_type(predicted):
    assert score("accuracy", predicted, ["2", 3, 0.1, "007"]) == {"accuracy": 0.75}


@pytest.mark.parametrize("gap", [float("nan"), np.float32("nan"), pd.NA, None, "nan", ""])
@pytest.mark.parametrize("metric", ["accuracy", "f1", "spearman"])
def test_a_missing_value_is_no_class(metric, gap):
    with pytest.raises(NlpkitError, match="reference 2, which is missing"):
        score(metric, [3, 4, 5], [3, gap, 5])
    with pytest.raises(NlpkitError, match="prediction 2, which is missing"):
        score(metric, [3, gap, 5], [3, 4, 5])


def test_the_code_of_a_language_is_not_a_missing_value():
    assert score("accuracy", ["nan", "yue"], ["nan", "cmn"]) == {"accuracy": 0.5}


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_sides_with_no_label_in_common_are_refused(metric):
    with pytest.raises(NlpkitError, match=r"'好评'.*'pos'.*no label in common"):
        score(metric, ["好评", "差评"], ["pos", "neg"])
    with pytest.raises(NlpkitError, match="no label in common"):
        score(metric, ["B-地名 O"], ["B-LOC O"])
    always_wrong = {"label": "差评", "probabilities": {"好评": 0.4, "差评": 0.6}}
    assert score(metric, [always_wrong], ["好评"]) == score(metric, [0], [1]) == {metric: 0}


@pytest.mark.parametrize("form", [str, str.split])
def test_rows_of_tags_give_entity_f1(form):
    predicted = ["B-ORG I-ORG O", "O B-LOC O B-PER", "O", "B-LOC"]
    wanted = ["B-ORG I-ORG I-ORG", "O B-LOC O B-PER", "O", "O"]
    sides = ([form(tags) for tags in side] for side in (predicted, wanted))
    assert score("f1", *sides) == {"f1": 2 * 2 / (4 + 3)}


def test_tags_that_do_not_line_up_are_refused_and_sizes_are_labels():
    with pytest.raises(NlpkitError, match="Row 2 has 2 predicted tags and 3"):
        score("f1", ["O O", "B-LOC O"], ["O O", "B-LOC O O"])
    with pytest.raises(NlpkitError, match="'LOC', not a tag"):
        score("f1", ["LOC O O"], ["LOC O O"])
    assert score("f1", ["S", "M", "L"], ["S", "M", "M"])["f1"] == pytest.approx((1 + 2 / 3) / 3)


def test_spearman_ranks_a_classifiers_labels_and_a_matchers_scores():
    def spearman(labels, classes=""):
        known = {"probabilities": dict.fromkeys(classes, 0.1)} if classes else {}
        scores = zip(labels, [0.9, 0.7, 0.5], strict=True)
        outputs = [{"label": label, "score": own} | known for label, own in scores]
        return score("spearman", outputs, [1, 2, 3])["spearman"]

    assert spearman("123", "123") == spearman("123") == pytest.approx(1)
    assert spearman(["similar"] * 3) == spearman("000", "0") == spearman("110") == pytest.approx(-1)
    with pytest.raises(NlpkitError, match="spearman needs numbers"):
        spearman("差中好", "差中好")


@pytest.mark.parametrize("metric", ["rouge", "rouge-sets", "bleu", "cer"])
def test_texts_beyond_the_limit_are_refused(metric):
    with pytest.raises(NlpkitError, match="up to 100,000 characters, and reference 2 has 100,001"):
        score(metric, ["好", "好"], ["好", "好" * 100_001])
