"""Every Python call takes lists, dicts, arrays, DataFrames and datasets alike."""

import itertools

import numpy as np
import pytest

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.plugins.tasks.sentences.task import SentenceTransformer
from nlpkit.plugins.tasks.tag.task import Tag

TEXTS = [f"{word}{n}" for n, word in enumerate(["天地", "公司", "学习", "红包"] * 2)]
LABELS = [n % 2 for n in range(8)]
COLUMNS = {"label": LABELS, "text": TEXTS}


def frame(columns):
    return pytest.importorskip("pandas").DataFrame(columns)


def in_order(columns):
    """Rows without names have the text first."""
    return dict(reversed(columns.items()))


CONTAINERS = {
    "dicts": lambda c: [dict(zip(c, row, strict=True)) for row in zip(*c.values(), strict=True)],
    "NumPy scalars": lambda c: list(zip(*map(np.array, in_order(c).values()), strict=True)),
    "2-D array": lambda c: np.array(list(in_order(c).values())).T,
    "record array": lambda c: np.rec.fromarrays(list(c.values()), names=list(c)),
    "DataFrame": frame,
    "df.values": lambda c: frame(in_order(c)).to_numpy(),
    "unnamed DataFrame": lambda c: frame(dict(enumerate(in_order(c).values()))),
    "dataset": lambda c: pytest.importorskip("datasets").Dataset.from_dict(c),
    "Arrow": lambda c: pytest.importorskip("pyarrow").table(c),
}


@pytest.fixture(scope="module")
def model(tiny_bert, tmp_path_factory):
    rows, out = list(zip(TEXTS, LABELS, strict=True)), tmp_path_factory.mktemp("run")
    return nlpkit.load(nlpkit.run("classify", rows, backbone=tiny_bert, max_steps=1, out=out).path)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_call_takes_it(container, model, tiny_bert, tmp_path):
    labelled, inputs = CONTAINERS[container](COLUMNS), CONTAINERS[container]({"text": TEXTS})
    rows = list(zip(TEXTS, LABELS, strict=True))
    report = nlpkit.check("classify", labelled, backbone=tiny_bert)
    assert report["train"]["labels"] == {"0": 4, "1": 4}
    run = nlpkit.run("classify", labelled, backbone=tiny_bert, max_steps=1, out=tmp_path / "run")
    assert nlpkit.load(run.path).predict(TEXTS) == model.predict(TEXTS)
    assert model.evaluate(labelled).examples == model.evaluate(rows).examples
    assert model.predict(inputs) == model.predict(TEXTS)
    np.testing.assert_array_equal(model.embed(inputs), model.embed(TEXTS))
    index = nlpkit.Index(tmp_path / "index", model)
    assert index.add(inputs) == 8
    assert [hits[0]["text"] for hits in index.search(inputs, k=1)] == TEXTS


def test_a_frames_other_columns_are_passed_over(model):
    assert model.predict(frame(COLUMNS)) == model.predict(frame(COLUMNS)["text"])
    assert model.predict(frame({"text": ["天地", None]})) == model.predict(["天地", ""])
    with pytest.raises(NlpkitError, match="Input 2: the text is missing"):
        model.predict([{"text": "天地", "shop": "南"}, {"shop": "北"}])


def test_dict_rows_are_read_as_they_are_needed(model):
    endless = ({"text": "天"} for _ in itertools.count())
    assert next(model.stream(endless))["label"] == model.predict("天")["label"]


def test_numpy_scores_and_truths_are_labels():
    rows = [("天", "地", np.float32(0.25)), ("你", "我", np.float64(3))]
    assert [row[2] for row in labelled_rows(rows, SentenceTransformer)] == ["0.25", "3"]
    assert labelled_rows([("天", np.True_)], Classify) == [("天", "True")]


def test_a_datasets_tag_ids_are_read_by_their_names():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"tokens": [["去", "京"]], "ner_tags": [[1, 0]]})
    names = datasets.Sequence(datasets.ClassLabel(names=["B-LOC", "O"]))
    rows = labelled_rows(dataset.cast_column("ner_tags", names), Tag)
    assert rows == [(("去", "京"), ("O", "B-LOC"))]


def test_an_index_keeps_numpy_values(model, tmp_path):
    index = nlpkit.Index(tmp_path, model)
    day = np.datetime64("2024-03-01")
    index.add([{"text": "天地", "stock": np.int64(7), "sizes": np.arange(1500), "day": day}])
    wanted = {"text": "天地", "stock": 7, "sizes": list(range(1500)), "day": "2024-03-01"}
    assert index.search("天地")[0]["row"] == wanted


@pytest.mark.parametrize("call", ["predict", "embed", "evaluate"])
@pytest.mark.parametrize(("data", "message"), [(b"xyz", "not bytes"), (7, "list of rows")])
def test_what_is_not_rows_is_refused(call, data, message, model):
    with pytest.raises(NlpkitError, match=message):
        getattr(model, call)(data)
