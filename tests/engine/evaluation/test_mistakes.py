"""Which rows count as mistakes, and in what order."""

from nlpkit.engine.evaluation.mistakes import find_mistakes
from nlpkit.engine.settings import make_metrics


def mistakes(metric, pairs):
    examples = [{"input": str(n), "output": a, "reference": b} for n, (a, b) in enumerate(pairs)]
    found = find_mistakes(make_metrics({"metric": metric}), examples)
    assert found["count"] == len(found["worst"])
    return [int(example["input"]) for example in found["worst"]]


def test_a_row_with_no_entity_is_a_mistake_only_if_one_was_found():
    city = {"text": "苏州", "label": "LOC", "start": 0, "end": 2}
    lake = {"text": "太湖", "label": "LOC", "start": 3, "end": 5}
    pairs = [([], []), ([city], [city, lake]), ([city | {"score": 0.9}], [city]), ([city], [])]
    assert mistakes("f1", pairs) == [3, 1]


def test_right_answers_that_a_metric_scores_low_are_no_mistakes():
    assert mistakes("bleu", [("好", "好"), ("", ""), ("明天下雨", ["晴", "明天下雨"])]) == []
    assert mistakes("f1", [("0", "no"), ("1", "0"), ("1.0", "1")]) == [1]
    assert mistakes("cer", [("天气", "天汽"), ("天气", "天气"), ("大雨", "天气")]) == [2, 0]


def test_ranked_rows_are_mistakes_only_where_they_are_out_of_order():
    scores = [(0.1, 0), (0.2, 0), (0.9, 1), (0.5, 2), (0.7, 2)]
    assert mistakes("spearman", [({"score": a}, {"score": b}) for a, b in scores]) == [2, 3]
    stars = [("1", "1"), ("2", "3"), ("5", "1")]
    odds = {"score": 0.5, "probabilities": {"1": 0.5, "2": 0.5}}
    assert mistakes("spearman", [({"label": a} | odds, b) for a, b in stars]) == [2, 1]
