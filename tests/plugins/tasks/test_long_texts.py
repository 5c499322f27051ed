"""Classifiers and embedders read a long text in windows, or say how much of it they read."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, make_task, save_tiny_bert

import nlpkit
from nlpkit.core.task import Column

BRIEFLY = {"max_steps": 1, "lr": 1e-9, "precision": "fp32"}
LABELLED = [(CHARACTERS[n : n + 3], "甲乙"[n % 2]) for n in range(20)]
PAIRS = [(CHARACTERS[n : n + 3], CHARACTERS[n + 2 : n + 6], str(n % 2)) for n in range(20)]


@pytest.fixture(scope="module")
def lively_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("lively"), scale=0.3)


def trained(task, rows, backbone, out, **settings):
    nlpkit.run(task, rows, backbone=backbone, out=out, **BRIEFLY | settings)
    return nlpkit.load(out, precision="fp32")


def centred_logits(output):
    logs = np.log(list(output["probabilities"].values()))
    return logs - logs.mean()


@pytest.mark.parametrize("pairs", [False, True])
def test_a_classifier_learns_from_the_end_of_a_text(pairs, tiny_bert, backend_name, tmp_path):
    rng = random.Random(0)

    def row(key):
        return *["你好"] * pairs, "".join(rng.choices("公司合同", k=20)) + key * 8, key

    rows = [row(key) for key in "天地" * 60]
    settings = {"max_steps": 80, "eval_steps": 80, "lr": 5e-3, "dropout": 0, "batch_size": 8}
    model = trained(
        "classify", rows, tiny_bert, tmp_path, max_length=16, backend=backend_name, **settings
    )
    inputs = [row(key)[:-1] for key in "天地" * 10]
    assert [output["label"] for output in model.predict(inputs)] == [*"天地" * 10]
    assert model.characters_read(inputs) == [None] * 20


def test_a_long_text_gets_the_mean_of_its_windows_logits(lively_bert, tmp_path):
    model = trained("classify", LABELLED, lively_bert, tmp_path, max_length=12)
    text = CHARACTERS[:27]
    whole, *parts = map(centred_logits, model.predict([text, text[:9], text[9:18], text[18:]]))
    np.testing.assert_allclose(whole, np.mean(parts, axis=0), atol=1e-5)
    cutting = nlpkit.load(tmp_path, long_texts="cut", precision="fp32")
    assert cutting.predict(text)["score"] == pytest.approx(model.predict(text[:10])["score"])
    assert cutting.characters_read([text, text[:10]]) == [10, None]


def test_a_matcher_tells_texts_with_one_beginning_apart(lively_bert, tmp_path):
    model = trained(
        "sentence-transformer", PAIRS, lively_bert, tmp_path, max_length=12, prompt="他"
    )
    a, b = CHARACTERS[:9] * 2 + "天" * 9, CHARACTERS[:9] * 2 + "电话" * 4 + "人"
    assert model.predict([(a, b)])[0]["score"] < 0.999
    whole, *parts = model.embed([a, a[:9], a[9:18], a[18:]])
    np.testing.assert_allclose(whole, np.mean(parts, axis=0), atol=1e-5)
    assert model.characters_read([(a, b)]) == model.characters_embedded([a]) == [None]


def test_a_run_of_another_task_embeds_the_whole_text(copiers):
    model = nlpkit.load(copiers["ernie-gen"], precision="fp32")
    a, b = model.embed(["天地" * 100 + "你好" * 20, "天地" * 100 + "电话" * 20])
    assert np.abs(a - b).max() > 1e-3
    assert model.characters_embedded(["天地" * 200]) == [None]


def test_a_published_model_says_how_much_it_read(lively_bert):
    model = nlpkit.load(lively_bert, max_length=10, prompt="他说")
    texts = ["天地人你我他", "天地人你我他好", "new york " * 9, " " * 50 + "天", ""]
    assert model.characters_embedded(texts) == [None, 6, 27, None, None]
    np.testing.assert_allclose(*model.embed([texts[2], texts[2][:27]]))
    assert model.characters_read([(texts[1], "你好"), ("天", "地")]) == [8, None]


def test_a_cut_pair_says_how_much_of_both_was_read(lively_bert, tmp_path):
    model = trained("classify", PAIRS, lively_bert, tmp_path, max_length=13, long_texts="cut")
    pairs = [("天" * 3, "地" * 30), ("天" * 20, "地" * 30), ("天" * 3, "地" * 7)]
    assert model.characters_read(pairs) == [10, 10, None]


@given(st.integers(0, 90), st.integers(0, 90), st.integers(4, 30))
def test_a_pairs_windows_fit_and_hold_every_token(first, second, room):
    from nlpkit.plugins.tasks.windows import pair_windows

    texts = list(range(first)), list(range(second))
    windows = pair_windows(*texts, room)
    assert all(len(a) + len(b) <= room for a, b in windows)
    assert len(windows) <= 1 + max(first, second) // (room // 2)
    for text, parts in zip(texts, zip(*windows, strict=True), strict=True):
        assert list(dict.fromkeys(token for part in parts for token in part)) == text


@pytest.mark.parametrize(
    ("name", "rows"), [("classify", LABELLED), ("sentence-transformer", PAIRS)]
)
def test_training_holds_no_more_windows_than_texts(name, rows, lively_bert, backend, monkeypatch):
    rows = [(CHARACTERS * 5, *rows[0][1:]), *rows[1:4]]
    task = make_task(name, lively_bert, backend, rows=rows, max_length=12)
    forward, batches = task.backbone.forward, []

    def counted(tokens, **options):
        batches.append(tokens.lengths)
        return forward(tokens, **options)

    monkeypatch.setattr(task.backbone, "forward", counted)
    with backend.training(0):
        task.loss(task.encode(rows))
    assert max(map(len, batches)) == len(rows) * (len(rows[0]) - 1)
    assert sum((lengths - 2).sum() for lengths in batches) == sum(
        len(text) for row in rows for text in row[:-1]
    )


def test_a_task_that_only_frames_its_texts_reports_the_cut(lively_bert, backend):
    from nlpkit.plugins.tasks.encoding import EncodingTask

    class Plugin(EncodingTask):
        columns = (Column("text"), Column("label"))
        encode = loss = predict = None

    base = make_task("classify", lively_bert, backend, rows=LABELLED)
    task = Plugin(Plugin.Settings(max_length=10), base.backbone, base.tokenizer, None, base.state())
    # The last character is four byte tokens, of which only two fit.
    assert task.characters_read([("天" * 8,), ("天" * 9,), ("天" * 6 + "𠮷",)]) == [None, 8, 6]
