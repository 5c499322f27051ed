"""Replacing, deleting, filtering, passages, reranking and duplicates."""

import json
import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from support import CHARACTERS, TESTS, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.cli import main
from nlpkit.engine.inference.search import files
from nlpkit.engine.inference.search.duplicates import repeats

SEARCH = "nlpkit.engine.inference.search"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("encoder"), scale=0.3)


@pytest.fixture(scope="module")
def model(encoder):
    return nlpkit.load(encoder, precision="fp32", max_length=12)


def text(seed, length=6):
    return "".join(random.Random(seed).choices(CHARACTERS, k=length))


def rows(numbers, version=0):
    return [{"id": n, "text": text(f"{n}/{version}"), "shop": n % 7} for n in numbers]


def held(index):
    """Everything that a search can find."""
    return sorted((hit["row"].get("id", -1), hit["text"]) for hit in index.search("你好", 9999))


def pairs(some):
    return sorted((row["id"], row["text"]) for row in some)


def command(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments), "--precision", "fp32", "--json"])
    return json.loads(done.stdout) if done.exit_code == 0 else done.stderr


def cosines(model, query, texts):
    vectors = model.embed([query, *texts])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors[1:] @ vectors[0]


@pytest.mark.parametrize("exact", [True, False])
def test_after_any_changes_a_search_is_that_of_the_rows_left(exact, model, tmp_path, monkeypatch):
    if not exact:
        monkeypatch.setattr(f"{SEARCH}.snapshot._MOST_FOR_EXACT_SEARCH", 0)
    index, kept, rng = nlpkit.Index(tmp_path, model), {}, random.Random(0)
    for version in range(5):
        new = rows(rng.sample(range(400), 150), version)
        assert index.add(new, id=None if version else "id") == 150
        kept |= {row["id"]: row for row in new}
        gone = rng.sample(range(400), 40)
        assert index.delete(map(str, gone)) == sum(bool(kept.pop(n, None)) for n in gone)
        assert len(index) == len(kept) and held(index) == pairs(kept.values())
        for shops in (range(7), [3], [1, 2]):
            among = [row["text"] for row in kept.values() if row["shop"] in shops]
            best = np.sort(cosines(model, "公司中标", among))[::-1][:4]
            hits = index.search(["公司中标", "你好"], 4, where={"shop": shops})[0]
            assert [hit["score"] for hit in hits] == pytest.approx(best, abs=1e-4)
            assert all(hit["row"]["shop"] in shops for hit in hits)
    assert index.delete(list(kept)) == len(kept) and held(index) == [] and len(index) == 0
    index.add(rows([1]))
    assert held(index) == pairs(rows([1]))


def test_only_changed_rows_are_embedded_and_old_ones_are_erased(model, tmp_path):
    index, counts = nlpkit.Index(tmp_path, model), []
    index.add([*rows(range(50)), {"id": "x", "text": "secret"}], id="id")
    changed = [*rows(range(49)), *rows([49], 1), {"id": "x", "text": "红包"}]
    index.add(changed, track=lambda chunks, count: counts.append(count) or chunks)
    assert counts == [2] and b"secret" not in (tmp_path / "rows.sqlite").read_bytes()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"text": "天", "key": 1}], "id column 'id'"),
        ([{"text": "天", "id": 1}, {"text": "地", "id": None}], "Row 2 needs one id"),
        ([{"text": "天", "id": 1}, {"text": "地", "id": "1"}], "Rows 1 and 2 have the same id"),
    ],
)
def test_rows_need_distinct_ids(given, message, model, tmp_path):
    index = nlpkit.Index(tmp_path, model)
    index.add(rows([1]), id="id")
    with pytest.raises(NlpkitError, match=message):
        index.add(given)
    assert held(index) == pairs(rows([1]))


def test_a_condition_is_only_ever_text(model, tmp_path):
    odd = ["' OR 1=1 --", '"; DROP TABLE rows; --', "%", "a=b", "$.x", "", "007", "7"]
    index, column = nlpkit.Index(tmp_path, model), "类'别\"$."
    index.add([{"text": "你好", column: value, "tags": [n, "all"]} for n, value in enumerate(odd)])
    for value in odd:
        [found] = command("search", tmp_path, "你好", "--where", f"{column}={value}")["results"]
        assert [hit["row"][column] for hit in found["output"]] == [value]
    assert len(index.search("你好", where={"tags": "all"})) == len(odd)
    assert len(index.search("你好", where={"tags": [0, 1.0], column: odd[1:]})) == 1
    assert index.search("你好", where={"tags": "none"}) == []
    assert "Did you mean" in command("search", tmp_path, "你好", "--where", "tag=all")
    assert "COLUMN=VALUE" in command("search", tmp_path, "你好", "--where", "tags")


def test_a_long_row_is_found_once_by_any_passage(model, tmp_path):
    long, index = text("long", 73), nlpkit.Index(tmp_path, model)
    index.add([{"id": 99, "text": long}, *rows(range(30))], id="id")
    [spans] = model.embedder.passages([long])
    assert {n for a, b in spans for n in range(a, b)} == set(range(73))
    for start, end in spans:
        first, *others = index.search(long[start:end], 5)
        assert (first["text"], first["passage"]) == (long, long[start:end])
        assert first["score"] == pytest.approx(1) and "characters_read" not in first
        assert len({hit["index"] for hit in [first, *others]}) == 5
    assert (len(index), index.delete(99), held(index)) == (31, 1, pairs(rows(range(30))))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Version 0.1.0's index, whose first row is given a long text and whose rows are given ids."""
    for name in ("index", "sentence-transformer"):
        shutil.copytree(TESTS / "stored" / "0.1.0" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("index/rows.sqlite")) as database, database:
        database.execute("UPDATE rows SET json = json_object('id', id, 'shop', id % 2)")
        database.execute("UPDATE rows SET text = ? WHERE id = 0", [text("long", 600)])
    return nlpkit.Index("index", precision="fp32")


def test_format_1_is_searched_as_it_is_and_migrated_by_its_first_change(released):
    stored, before = (released.path / "rows.sqlite").read_bytes(), dict(held(released))
    hits = released.search("公司", 99, where={"shop": 0})
    assert {hit["index"] for hit in hits} == set(range(0, len(before), 2))
    assert [hit["index"] for hit in hits if "characters_read" in hit] == [0]
    assert (released.path / "rows.sqlite").read_bytes() == stored
    with pytest.raises(NlpkitError, match="--id"):
        released.delete([1])
    assert released.delete([1], id="id") == 1
    released.add([{"id": 2, "text": "红包"}])
    del before[1]
    reopened = nlpkit.Index("index", precision="fp32")
    assert dict(held(reopened)) == before | {2: "红包"}
    start, end = reopened.model.embedder.passages([before[0]])[0][-1]
    [hit] = reopened.search(before[0][start:end], 1)
    assert (hit["index"], hit["passage"], end) == (0, before[0][start:], 600)


def test_at_every_moment_of_a_change_the_files_are_the_old_or_the_new_index(
    released, tmp_path, monkeypatch
):
    """A copy of the folder is what a kill would leave, as nothing gets the chance to tidy it."""
    new, copies = [*rows([1, 2, 500]), {"id": 3, "text": text(3, 600)}], []
    old, connect, save = held(released), sqlite3.connect, files.save_vectors

    def copy(*_):
        copies.append(shutil.copytree("index", tmp_path / f"copy{len(copies)}"))

    def watched(path):
        database = connect(path)
        database.execute("PRAGMA cache_size = 0")  # so that half a transaction reaches the file
        database.set_trace_callback(
            lambda own: own.startswith(("BEGIN", "COMMIT", "CREATE")) and copy()
        )
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", watched)
        patch.setattr(files, "save_vectors", lambda *given: (copy(), save(*given), copy()))
        released.add(new, id="id")
    wanted, seen = sorted((dict(old) | dict(pairs(new))).items()), []
    for folder in copies:
        index = nlpkit.Index(folder, released.model)
        seen.append([old, wanted].index(held(index)))
        index.add(new, id="id")
        assert held(index) == wanted
        assert sum("passage" in hit for hit in index.search("你好", 999)) == 2
    assert seen == sorted(seen) and seen.count(0) > 5 and seen.count(1) > 2


def test_a_search_under_way_survives_a_change(model, tmp_path):
    index = nlpkit.Index(tmp_path, model)
    index.add(rows(range(5)), id="id")
    found = index.stream(["你好"] * 3, 9)
    assert len(next(found)) == 5
    nlpkit.Index(tmp_path, model).add(rows(range(6), 1))
    wanted = {row["text"] for row in rows(range(6), 1)}
    assert [{hit["text"] for hit in hits} for hits in found] == [wanted, wanted]


def test_the_commands_replace_and_delete(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"a": "1,你好\r\n2,红包\r\n3,天地", "b": "3,学习\r\n4,公司"}.items():
        (tmp_path / f"{name}.csv").write_bytes(f"编号,标题\r\n{lines}\r\n".encode("gb18030"))
    command("index", encoder, "--input", "a.csv", "--out", "faq", "--id", "编号")
    done = command("index", encoder, "--input", "b.csv", "--out", "faq")
    assert done == {"path": "faq", "added": 1, "replaced": 1, "rows": 4}
    assert command("unindex", "faq", 1, 9)["deleted"] == 1
    assert command("unindex", "faq", "--input", "b.csv")["deleted"] == 2
    assert [own for _, own in held(nlpkit.Index("faq"))] == ["红包"]


@pytest.mark.parametrize("labels", [1, 2])
def test_reranking_follows_sentence_transformers(labels, encoder, model, tmp_path):
    library, torch = pytest.importorskip("sentence_transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    oracle = library.CrossEncoder(str(encoder), num_labels=labels, device="cpu")
    oracle.save(str(tmp_path / "cross"), create_model_card=False)
    (index := nlpkit.Index(tmp_path / "index", model)).add(rows(range(40)))
    first = index.search("公司中标", 12)
    scores = oracle.predict([("公司中标", hit["text"]) for hit in first], apply_softmax=labels > 1)
    scores = scores.reshape(12, -1)[:, -1]
    best = np.argsort(-scores)[:3]
    options = ["--rerank", tmp_path / "cross", "--candidates", 12, "-k", 3]
    hits = command("search", index.path, "公司中标", *options)["results"][0]["output"]
    assert [hit["text"] for hit in hits] == [first[n]["text"] for n in best]
    assert [hit["score"] for hit in hits] == pytest.approx(scores[best], abs=1e-4)
    assert [hit["similarity"] for hit in hits] == pytest.approx([first[n]["score"] for n in best])


def test_a_model_of_single_texts_does_not_rerank(model, copiers, tmp_path):
    (index := nlpkit.Index(tmp_path, model)).add(["你好"])
    with pytest.raises(NlpkitError, match="can't rerank"):
        index.search("你好", rerank=copiers["unilm-sms"])


def test_duplicates_are_those_of_comparing_every_pair(model, monkeypatch):
    monkeypatch.setattr(f"{SEARCH}.duplicates._ROWS_AT_ONCE", 16)
    texts = [text(n % 40) + text(n, n % 2) for n in range(100)]
    vectors = model.embed(texts)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    groups, table = {}, vectors @ vectors.T
    for n in range(100):
        near = [first for first in groups if table[n, first] >= 0.97]
        groups.setdefault(max(near, key=table[n].__getitem__, default=n), []).append(n)
    found = nlpkit.duplicates(model, texts, threshold=0.97)
    wanted = [group for group in groups.values() if len(group) > 1]
    assert [[own["index"] for own in group] for group in found] == wanted and len(wanted) > 9


def test_the_duplicates_command_reads_long_rows_to_their_end(encoder, tmp_path):
    start = text(0, 10)
    lines = ["id,text", f"a,{start}{'天' * 40}", "b,红包", f"c,{start}{'你好' * 20}", "d,红包"]
    (tmp_path / "a.csv").write_text("\n".join(lines), "utf-8-sig")
    files = ["--input", tmp_path / "a.csv", "--output", tmp_path / "b.jsonl"]
    assert command("duplicates", encoder, *files, "--threshold", 1, "--set", "max_length=12")
    written = map(json.loads, (tmp_path / "b.jsonl").read_text("utf-8").splitlines())
    assert [(own["id"], own["group"]) for own in written] == [("b", 1), ("d", 1)]


def test_duplicates_never_hold_every_pair():
    vectors = np.random.default_rng(0).normal(size=(6000, 32)).astype(np.float32) / 20
    tracemalloc.start()
    assert not list(repeats(np.split(vectors, 12), 0.95))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 6000 // 4
