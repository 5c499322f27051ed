"""What a matcher's labels mean, and how rows with none are scored."""

import numpy as np
import pytest
from support import CHARACTERS, invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError

TASK = "sentence-transformer"
BRIEFLY = {"max_steps": 1, "lr": 1e-9, "precision": "fp32"}
TEXTS = [CHARACTERS[n : n + 6] for n in range(0, 28, 2)]
RANKING = ["ndcg@10", "mrr@10", "recall@1", "recall@10"]
POSITIVE = [(text, text[1:] + "好") for text in TEXTS]
LABELLED = [row for a in TEXTS for row in ((a, a, "1"), (a, "abc", "0"))]


@pytest.fixture(scope="module")
def lively_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("lively"), scale=0.3)


def graded(same, near, far):
    return [row for a in TEXTS for row in ((a, a, same), (a, a + "天", near), (a, "a b c", far))]


@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 2, 3), (0, -1, 2)])
def test_class_ids_are_not_read_as_scores(ids, lively_bert, tmp_path):
    rows, question = graded(*ids), "least to most similar: --set label_order="
    with pytest.raises(NlpkitError, match=question):
        nlpkit.run(TASK, rows, backbone=lively_bert, out=tmp_path, **BRIEFLY)
    with pytest.raises(NlpkitError, match=question):
        nlpkit.check(TASK, rows, backbone=lively_bert)
    with pytest.raises(NlpkitError, match=question):
        nlpkit.load(lively_bert).evaluate(rows)


@pytest.mark.parametrize("labels", [(0, 1, 2), ("同义", "相关", "无关")])
def test_label_order_says_which_label_is_which(labels, lively_bert, tmp_path):
    rows, data, out = graded(*labels), tmp_path / "pairs.tsv", tmp_path / "run"
    data.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")
    order = ",".join(map(str, labels[::-1]))
    flags = ["--train", data, "--backbone", lively_bert, "--set", f"label_order={order}"]
    assert invoke("check", TASK, *flags).exit_code == 0
    assert invoke("run", TASK, *flags, "--max-steps", 1, "--out", out).exit_code == 0
    model = nlpkit.load(out, precision="fp32")
    assert model.evaluate(rows).metrics["spearman"] > 0.8
    for others in (LABELLED, graded(5, 3, 0)):
        with pytest.raises(NlpkitError, match="these rows have the labels 0, "):
            model.evaluate(others)
    assert nlpkit.load(out, label_order="").evaluate(graded(5, 3, 0)).metrics["spearman"] > 0.8


@pytest.mark.parametrize(
    "grades", [(5, 3, 0), (2, 1.5, 0), ("entailment", "neutral", "contradiction")]
)
def test_grades_need_no_order(grades, lively_bert):
    assert nlpkit.load(lively_bert).evaluate(graded(*grades)).metrics["spearman"] > 0.8


def test_an_id_beside_questions_and_answers_is_no_label(lively_bert, tmp_path):
    lines = [f"{a},{b},{n % 5}\n" for n, (a, b) in enumerate(POSITIVE)]
    (data := tmp_path / "faq.csv").write_text(
        "question,answer,entry_id\n" + "".join(lines), "utf-8"
    )
    columns = nlpkit.check(TASK, data, backbone=lively_bert)["train"]["columns"]
    assert columns == {"text_a": "question", "text_b": "answer"}


def test_a_model_of_labelled_pairs_is_not_scored_without_labels(lively_bert, tmp_path):
    settings = {"backbone": lively_bert, "out": tmp_path, **BRIEFLY}
    with pytest.raises(NlpkitError, match="nlpkit predict"):
        nlpkit.run(TASK, LABELLED, test=POSITIVE, **settings)
    nlpkit.run(TASK, LABELLED, **settings)
    with pytest.raises(NlpkitError, match="nlpkit predict"):
        nlpkit.load(tmp_path).evaluate(POSITIVE)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_positive_pairs_get_the_recall_of_a_search(similarity, lively_bert):
    peer = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    rows = [*POSITIVE, (TEXTS[0], "电话"), ("红包", POSITIVE[3][1])]
    right = {a: {b for query, b in rows if query == a} for a, _ in rows}
    evaluator = InformationRetrievalEvaluator(
        {a: a for a in right}, {b: b for _, b in rows}, right, write_csv=False
    )
    theirs = peer.SentenceTransformer(str(lively_bert), device="cpu", similarity_fn_name=similarity)
    scores = evaluator(theirs)
    wanted = {name: scores[f"{similarity}_{name}"] for name in RANKING}
    ours = nlpkit.load(lively_bert, precision="fp32", similarity=similarity)
    evaluation = ours.evaluate(rows)
    assert evaluation.metrics == pytest.approx(wanted) and 0 < wanted["recall@1"] < 1
    assert evaluation.rows == len(right)


def test_the_default_metrics_follow_the_rows(lively_bert, tmp_path):
    train = [(text[::-1], text) for text in TEXTS]
    result = nlpkit.run(
        TASK, train, POSITIVE, LABELLED, backbone=lively_bert, out=tmp_path, **BRIEFLY
    )
    assert list(result.metrics) == RANKING
    assert list(result.test.metrics) == ["accuracy", "f1", "spearman"]
    model = nlpkit.load(tmp_path, precision="fp32")
    assert np.mean([output["label"] == "similar" for output in model.predict(POSITIVE)]) > 0.5
    with pytest.raises(NlpkitError, match="accuracy can't score positive pairs"):
        nlpkit.load(tmp_path, metric="accuracy").evaluate(POSITIVE)


def test_a_text_is_similar_to_itself_whatever_dev_held(tiny_bert, tmp_path):
    dev = [("天地人" * 9, "天地人" * 9 + "好", "0"), ("红包", "电话", "0")]
    nlpkit.run(TASK, LABELLED, dev, backbone=tiny_bert, out=tmp_path, **BRIEFLY)
    assert nlpkit.load(tmp_path).predict([("你好", "你好")])[0]["label"] == "similar"
