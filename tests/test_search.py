import json
import random
import shutil
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from support import CHARACTERS, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.cli import main


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("encoder"), scale=0.3)


@pytest.fixture(scope="module")
def titles():
    rng = random.Random(0)
    return list({"".join(rng.choices(CHARACTERS, k=6)): None for _ in range(500)})


def command(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--precision", "fp32", "--debug"])
    assert done.exit_code == 0, done.exception
    return done.stdout


@pytest.mark.parametrize("exact", [True, False])
def test_search_finds_the_highest_cosines(
    exact, encoder, titles, tmp_path, monkeypatch, backend_name
):
    if not exact:
        monkeypatch.setattr("nlpkit.engine.index._MOST_FOR_EXACT_SEARCH", 0)
    model = nlpkit.load(encoder, precision="fp32", backend=backend_name)
    index = nlpkit.Index(tmp_path, model)
    assert (index.add(titles[:300]), len(index), index.add(titles[300:])) == (300, 300, 200)
    queries = ["你好", titles[400], "公司中标"]
    vectors = model.embed(queries + titles)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    reopened = nlpkit.Index(tmp_path, precision="fp32")
    for hits, cosines in zip(reopened.search(queries, 5), vectors[:3] @ vectors[3:].T, strict=True):
        best = np.argsort(-cosines)[:5]
        assert [hit["text"] for hit in hits] == [titles[n] for n in best]
        assert [hit["score"] for hit in hits] == pytest.approx(cosines[best], abs=1e-4)
    assert len(index.search("你好", 9999)) == 500


def test_the_commands_keep_original_rows(encoder, tmp_path):
    (tmp_path / "a.csv").write_text("id,title,url\n007,公司中标,a\n008,加微信,b\n009,,c\n")
    command("index", encoder, "--input", tmp_path / "a.csv", "--out", tmp_path / "index")
    found = json.loads(command("search", tmp_path / "index", "加微信", "-k", 2, "--json"))
    first, second = found["results"][0]["output"]
    assert first["row"] == {"id": "008", "title": "加微信", "url": "b"}
    assert first["score"] == pytest.approx(1) and second["score"] < first["score"]
    assert "007" in command("search", tmp_path / "index", "公司中标", "-k", 1)
    command("embed", encoder, "--input", tmp_path / "a.csv", "--output", tmp_path / "a.npy")
    expected = nlpkit.load(encoder, precision="fp32").embed(["公司中标", "加微信", ""])
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), expected)


def test_texts_stay_with_their_vectors_if_the_file_changes(encoder, tmp_path):
    (path := tmp_path / "a.txt").write_text("你好\n公司中标\n", "utf-8")

    def change_the_file(chunks, count):
        path.write_text("红包\n", "utf-8")
        return chunks

    index = nlpkit.Index(tmp_path / "index", encoder)
    assert index.add(path, track=change_the_file) == 2
    assert index.search("公司中标", 1)[0]["row"] == {"input": "公司中标"}


def test_an_index_knows_its_model_wherever_it_moves(encoder, tiny_bert, tmp_path):
    first = shutil.copytree(encoder, tmp_path / "first")
    nlpkit.Index(tmp_path / "index", first, pooling="cls").add(["你好"])
    moved = shutil.move(first, tmp_path / "moved")
    assert nlpkit.Index(tmp_path / "index", moved).search("你好")[0]["score"] > 0.999
    for model, settings in ((tiny_bert, {}), (moved, {"pooling": "max"})):
        with pytest.raises(NlpkitError, match="was made with"):
            nlpkit.Index(tmp_path / "index", model, **settings)


def test_an_addition_that_is_stopped_adds_nothing(encoder, tmp_path, monkeypatch):
    index = nlpkit.Index(tmp_path, encoder)
    index.add(["你好"])

    def stop(path):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nlpkit.engine.index.replacing", stop)
        index.add(["天地", "学习"])
    index.add(["红包"])
    assert {hit["text"] for hit in nlpkit.Index(tmp_path).search("天地")} == {"你好", "红包"}


@pytest.mark.parametrize("name", ["embed", "predict"])
def test_memory_does_not_grow_with_the_input(name, encoder, copiers, tmp_path, monkeypatch):
    monkeypatch.setattr("nlpkit.engine.model._CHUNK_ROWS", 500)
    model, output = (encoder, "a.npy") if name == "embed" else (copiers["unilm-sms"], "a.jsonl")
    peaks = []
    for count in (1, 1000, 10_000):
        (tmp_path / "a.txt").write_text("天地\n" * count)
        tracemalloc.start()
        command(name, model, "--input", tmp_path / "a.txt", "--output", tmp_path / output)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 300_000
