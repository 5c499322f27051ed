import json
import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from limiting import file_size_limit
from support import CHARACTERS, TESTS, in_new_process, save_tiny_bert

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
        monkeypatch.setattr("nlpkit.engine.inference.search.snapshot._MOST_FOR_EXACT_SEARCH", 0)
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
        patch.setattr("nlpkit.engine.inference.search.files.replacing", stop)
        index.add(["天地", "学习"])
    index.add(["红包"])
    assert {hit["text"] for hit in nlpkit.Index(tmp_path).search("天地")} == {"你好", "红包"}


def reverse_the_characters(vocabulary):
    tokens = vocabulary.read_text("utf-8").splitlines()
    tokens[6:36] = tokens[35:5:-1]
    vocabulary.write_text("\n".join(tokens) + "\n", "utf-8")


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("vocab.txt", reverse_the_characters),
        ("config.json", lambda path: edit_json(path, hidden_act="relu")),
        ("tokenizer_config.json", lambda path: edit_json(path, do_lower_case=False)),
    ],
)
def test_the_tokenizer_and_the_config_are_part_of_the_model(name, change, encoder, tmp_path):
    model = shutil.copytree(encoder, tmp_path / "model")
    nlpkit.Index(tmp_path / "index", model).add(["你好"])
    (model / "README.md").write_text("This changes nothing.")
    assert len(nlpkit.Index(tmp_path / "index")) == 1
    change(model / name)
    with pytest.raises(NlpkitError, match=f"differs in {name}"):
        nlpkit.Index(tmp_path / "index")


def test_a_cache_may_gain_a_file_that_tokenizer_json_supersedes(encoder, tmp_path):
    model = shutil.copytree(encoder, tmp_path / "model")
    nlpkit.load(encoder).task.tokenizer.save(model)
    (model / "vocab.txt").unlink()
    nlpkit.Index(tmp_path / "index", model).add(["你好"])
    shutil.copy(encoder / "vocab.txt", model)
    assert nlpkit.Index(tmp_path / "index").search("你好")[0]["score"] > 0.999


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The index that version 0.1.0 stored, beside its model."""
    for name in ("index", "sentence-transformer"):
        shutil.copytree(TESTS / "stored" / "0.1.0" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_index_of_format_1_notices_another_vocabulary(released):
    path = released / "sentence-transformer" / "tokenizer.json"
    stored = json.loads(path.read_bytes())
    vocabulary = stored["model"]["vocab"]
    characters = [token for token in vocabulary if not token.isascii()]
    vocabulary.update(zip(characters, [vocabulary[c] for c in characters[::-1]], strict=True))
    path.write_text(json.dumps(stored))
    with pytest.raises(NlpkitError, match="this model differs"):
        nlpkit.Index("index")


def test_a_surrogate_that_format_1_let_in_does_not_spoil_a_hit(released):
    with closing(sqlite3.connect("index/rows.sqlite")) as database, database:
        database.execute("UPDATE rows SET json = ?", [json.dumps({"note": "a\udc00😀"})])
    assert nlpkit.Index("index").search("公司", 1)[0]["row"] == {"note": "a?😀"}


def test_rows_added_by_another_are_seen(encoder, tiny_bert, tmp_path):
    nlpkit.Index(tmp_path / "index", encoder).add(["你好"])
    searching = nlpkit.Index(tmp_path / "index")
    assert len(searching.search("红包")) == 1
    nlpkit.Index(tmp_path / "index").add(["红包"])
    assert (len(searching), searching.search("红包")[0]["text"]) == (2, "红包")
    shutil.rmtree(tmp_path / "index")
    nlpkit.Index(tmp_path / "index", tiny_bert).add(["天地"])
    with pytest.raises(NlpkitError, match="was made with"):
        searching.search("红包")


def test_numpy_values_stay_numbers_and_lists(encoder, tmp_path):
    row = {"text": "合同", "stock": np.int32(7), "price": np.float32(2.5), "sold": np.bool_(True)}
    row |= {"sizes": np.arange(1500), "box": {"sides": np.eye(2)}, "day": np.datetime64("2024-05")}
    index = nlpkit.Index(tmp_path, encoder)
    index.add([row])
    assert index.search("合同")[0]["row"] == {
        **{"text": "合同", "stock": 7, "price": 2.5, "sold": True, "sizes": list(range(1500))},
        **{"box": {"sides": [[1, 0], [0, 1]]}, "day": "2024-05"},
    }


@pytest.mark.parametrize(
    "extra", [{"tags": [{"a": "\udfff"}]}, {"\udc80": 1}, {"from": Path("\udcb9")}]
)
def test_a_surrogate_never_gets_in(extra, encoder, tmp_path):
    index = nlpkit.Index(tmp_path, encoder)
    with pytest.raises(NlpkitError, match="half of a character"):
        index.add([{"text": "你好"}, {"text": "红包", **extra}])
    assert len(index) == 0


def sentence_model(encoder, folder, similarity):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(str(encoder), similarity_fn_name=similarity, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("similarity", ["dot", "euclidean"])
def test_hits_are_ranked_by_the_models_similarity(similarity, encoder, titles, tmp_path):
    oracle, texts = sentence_model(encoder, tmp_path / "model", similarity), titles[:60]
    nlpkit.Index(tmp_path / "index", tmp_path / "model", precision="fp32").add(texts[:30])
    nlpkit.Index(tmp_path / "index", precision="fp32").add(texts[30:])
    hits = nlpkit.Index(tmp_path / "index", precision="fp32").search("点击红包", 8)
    best = oracle.similarity(oracle.encode(["点击红包"]), oracle.encode(texts))[0].topk(8)
    assert [hit["index"] for hit in hits] == best.indices.tolist()
    assert [hit["score"] for hit in hits] == pytest.approx(best.values.tolist(), rel=1e-3)


def test_a_similarity_that_an_index_lacks_is_refused(encoder, tmp_path):
    sentence_model(encoder, tmp_path / "model", "manhattan")
    with pytest.raises(NlpkitError, match="--set similarity=euclidean"):
        nlpkit.Index(tmp_path / "index", tmp_path / "model")
    assert nlpkit.Index(tmp_path / "index", tmp_path / "model", similarity="euclidean").add(["人"])


def test_a_limit_on_file_size_is_a_message_and_leaves_the_index(encoder, titles, tmp_path):
    model = nlpkit.load(encoder)
    nlpkit.Index(tmp_path / "whole", model).add(titles)
    size = (tmp_path / "whole" / "vectors.usearch").stat().st_size
    index = nlpkit.Index(tmp_path / "index", model)
    index.add(titles[:5])
    # These stop the vectors' last bytes, their middle, the database and the copy of the rows.
    for limit in (size - 5, size // 2, 30_000, 20_000, 1000):
        with file_size_limit(limit), pytest.raises(NlpkitError, match="Can't"):
            index.add(titles[5:])
        assert len(nlpkit.Index(index.path, model).search("你好")) == 5
    assert index.add(titles[5:]) == 495
    assert index.search(titles[-1])[0]["text"] == titles[-1]


def test_a_first_addition_that_is_killed_can_be_repeated(encoder, tmp_path):
    (tmp_path / "a.txt").write_text("你好\n", "utf-8")
    arguments = ["index", encoder, "--input", tmp_path / "a.txt", "--out", tmp_path / "index"]
    die_within_a_transaction = """import os, sqlite3
def connect(path, connect=sqlite3.connect):
    database = connect(path)
    database.set_trace_callback(lambda statement: statement == "COMMIT" and os._exit(9))
    return database
sqlite3.connect = connect"""
    assert in_new_process(*arguments, before=die_within_a_transaction).returncode == 9
    command(*arguments)
    assert len(nlpkit.Index(tmp_path / "index")) == 1


@pytest.mark.parametrize("name", ["embed", "predict"])
def test_memory_does_not_grow_with_the_input(name, encoder, copiers, tmp_path, monkeypatch):
    monkeypatch.setattr("nlpkit.engine.inference.model._CHUNK_ROWS", 500)
    model, output = (encoder, "a.npy") if name == "embed" else (copiers["unilm-sms"], "a.jsonl")
    peaks = []
    for count in (1, 1000, 10_000):
        (tmp_path / "a.txt").write_text("天地\n" * count)
        tracemalloc.start()
        command(name, model, "--input", tmp_path / "a.txt", "--output", tmp_path / output)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 300_000
