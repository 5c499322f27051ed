"""Several labels a row, regression and class weights."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import simulated_gpu, watching
from support import CHARACTERS, make_backend, make_task

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer
from nlpkit.plugins.tasks.classify.objectives import best_threshold
from nlpkit.plugins.tasks.classify.problems import find_problem, several_labels

QUICK = {"max_steps": 250, "eval_steps": 250, "lr": 3e-3, "dropout": 0, "precision": "fp32"}
TOPICS = {"天": "外观##颜色", "地": "外观##大小", "人": "续航"}


def tickets(count=1000):
    rng, rows = random.Random(0), []
    for _ in range(count):
        keys = rng.sample(list(TOPICS), rng.randint(0, 2))
        text = "".join([*keys, *rng.choices(CHARACTERS[3:], k=3)])
        rows.append((text, [TOPICS[key] for key in keys]))
    return rows


@pytest.fixture(scope="module")
def topics(tiny_bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("topics")
    return nlpkit.run("classify", tickets(), backbone=tiny_bert, out=out, **QUICK)


@pytest.fixture(scope="module")
def prices(tiny_bert, tmp_path_factory):
    rows = [(text, 1000 + 200 * ("天" in text) + n / 500) for n, (text, _) in enumerate(tickets())]
    out = tmp_path_factory.mktemp("prices")
    return nlpkit.run("classify", rows, backbone=tiny_bert, out=out, **QUICK)


def test_several_labels_are_learned_with_their_parents(topics):
    assert topics.metrics["macro-f1"] == 1 > topics.dev.baseline["macro-f1"]
    model = nlpkit.load(topics.path)
    found = [sorted(own["label"]) for own in model.predict(["天人学习好", "学习好"])]
    assert found == [["外观", "外观##颜色", "续航"], []]
    assert set(model.task.facts["thresholds"].values()) != {0.5}
    assert len(nlpkit.load(topics.path, threshold=0).predict("学习好")["label"]) == 4


def test_numbers_are_learned_on_any_scale(prices):
    assert prices.metrics["mae"] < 10 < prices.dev.baseline["mae"]
    outputs = nlpkit.load(prices.path).predict(["天学习好", "学习好"])
    assert outputs == pytest.approx([1201, 1001], abs=15)
    with pytest.raises(NlpkitError, match=r"needs numbers.*'高'"):
        nlpkit.load(prices.path).evaluate([("你好", "高")])


def test_exports_give_the_same_outputs(topics, prices, tmp_path):
    transformers = pytest.importorskip("transformers")
    texts = ["天人学习好", "地学习"]
    for run in (topics, prices):
        nlpkit.export(run.path, to="transformers", out=(out := tmp_path / run.path.name))
        ours, again = (nlpkit.load(own, precision="fp32").predict(texts) for own in (run.path, out))
        theirs = transformers.pipeline("text-classification", str(out), device="cpu", top_k=None)
        for output, reloaded, items in zip(ours, again, theirs(texts), strict=True):
            scores = {item["label"]: item["score"] for item in items}
            if run is prices:
                assert [scores["score"], reloaded] == pytest.approx([output] * 2, rel=1e-5)
            else:
                assert output["probabilities"] == pytest.approx(scores, abs=1e-4)
                assert reloaded["label"] == output["label"]


def test_a_later_run_inherits_nothing_of_another_problem(topics, tmp_path):
    rows = [(text, "ab"[n % 2]) for n, (text, _) in enumerate(tickets(20))]
    nlpkit.run("classify", rows, backbone=topics.path, out=tmp_path, max_steps=1)
    assert nlpkit.load(tmp_path).predict("你好")["label"] in ("a", "b")


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["外观", "续航", "外观,续航"], "multi-label"),
        (["外观", "续航", "外观、续航"], "multi-label"),
        (["['外观', '续航']", "['外观']"], "multi-label"),
        ([("外观",), ()], "multi-label"),
        ([("外观",), ("续航",)], "single-label"),
        (["a##b", "a##c"], "single-label"),
        (["Food, drink", "Travel"], "single-label"),
        (["1", "2", "5"], "single-label"),
        ([str(n / 8) for n in range(40)], "regression"),
    ],
)
def test_the_problem_is_told_from_the_labels(cells, problem):
    assert find_problem(cells) == problem


def test_a_separator_of_ones_own_leaves_commas_alone():
    assert several_labels("a, b/c##d", "/") == ["a, b", "c", "c##d"]


def test_indicators_are_not_taken_for_labels():
    with pytest.raises(NlpkitError, match="0s and 1s"):
        nlpkit.check("classify", [{"text": "你好", "labels": [0, 1, 0]}])


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1))
def test_no_threshold_has_a_better_f1(pairs):
    scores, present = np.array([n / 10 for n, _ in pairs]), np.array([own for _, own in pairs])

    def f1(threshold):
        chosen = scores >= threshold
        return 2 * (chosen & present).sum() / max(1, chosen.sum() + present.sum())

    assert f1(best_threshold(scores, present)) == pytest.approx(max(map(f1, scores)))


CASES = {
    "weights": (["a", "a", "a", "b"], {"class_weights": "balanced"}),
    "labels": (["a", "a,b", "b", "c"], {"class_weights": "b:3"}),
    "number": (["1", "2", "4", "9"], {"problem": "regression"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_torchs(case, tiny_bert, backend_name):
    torch = pytest.importorskip("torch")
    functions, (cells, settings) = torch.nn.functional, CASES[case]
    rows = list(zip(["天地", "人", "你好", "学习"], cells, strict=True))
    task = make_task(
        "classify", tiny_bert, ops := make_backend(backend_name), rows=rows, **settings
    )
    with ops.inference():
        loss = float(ops.numpy(task.loss(task.encode(rows))).item())
        outputs = task.predict([row[:1] for row in rows], 4)
    if case == "number":
        expected = ((np.array(outputs) - [1, 2, 4, 9]) ** 2).sum() / np.var([1, 2, 4, 9])
    else:
        found = torch.tensor([list(own["probabilities"].values()) for own in outputs])
    if case == "weights":
        wanted, weights = torch.tensor([0, 0, 0, 1]), torch.tensor([4 / 6, 4 / 2])
        expected = functions.nll_loss(found.log(), wanted, weights, reduction="sum")
    elif case == "labels":
        wanted = torch.tensor([[1.0, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]])
        expected = functions.binary_cross_entropy_with_logits(
            found.logit(), wanted, pos_weight=torch.tensor([1, 3, 1]), reduction="sum"
        )
    assert loss == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_step_on_a_device_reads_nothing(case, tiny_bert, backend_name):
    (cells, settings), ops = CASES[case], simulated_gpu(backend_name, "fp32")
    rows = list(zip(["天地", "人", "你好", "学习"], cells, strict=True))
    task = make_task("classify", tiny_bert, ops, rows=rows, **settings)
    trainer = Trainer(task, task.encode(rows), TrainingSettings(max_steps=2))
    trainer.take_step(1)
    with watching(ops) as watch:
        trainer.start_step(2)
    assert (watch.reads, watch.late_reads) == (0, 0) and watch.uploads <= 3
