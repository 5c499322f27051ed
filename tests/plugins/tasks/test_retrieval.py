"""Scoring a search, prompts by role, Dense modules, and listed and mined negatives."""

import json
import math
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CHARACTERS, invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.evaluation import ranking
from nlpkit.plugins.tasks.sentences.folder import card_prompts
from nlpkit.plugins.tasks.sentences.negatives import Negatives
from nlpkit.plugins.tasks.sentences.task import SentenceTransformer

TASK, EXACT = "sentence-transformer", {"precision": "fp32"}
E5_CARD = '# Each input text should start with "query: " or "passage: ".'


def text(seed, length=6):
    return "".join(random.Random(seed).choices(CHARACTERS, k=length))


PAIRS = [(text(n), text(n, 4) + text(-n - 1, 3)) for n in range(24)]
TEXTS = [query for query, _ in PAIRS[:5]]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = save_tiny_bert(tmp_path_factory.mktemp("encoder"), scale=0.3)
    tokens = (folder / "vocab.txt").read_text("utf-8").splitlines()
    tokens[-2:] = "query", "passage"
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", "utf-8")
    return folder


names = st.sampled_from("abcdefghijklmnop")
queries = st.tuples(st.lists(names, min_size=1, unique=True), st.lists(names, min_size=1))


@settings(deadline=None)
@given(st.lists(queries, min_size=1, max_size=6), st.integers(1, 20))
def test_the_metrics_are_trec_evals(searches, k):
    trec = pytest.importorskip("pytrec_eval")
    right = {str(n): dict.fromkeys(own, 1) for n, (_, own) in enumerate(searches)}

    def theirs(measure, depth=None):
        hits = (enumerate(own[:depth]) for own, _ in searches)
        run = {str(n): {name: -float(rank) for rank, name in own} for n, own in enumerate(hits)}
        scores = trec.RelevanceEvaluator(right, {measure}).evaluate(run)
        return fmean(value for own in scores.values() for value in own.values())

    wanted = {
        f"recall@{k}": theirs(f"recall.{k}"),
        f"ndcg@{k}": theirs(f"ndcg_cut.{k}"),
        f"mrr@{k}": theirs("recip_rank", k),
    }
    assert nlpkit.score(list(wanted), *zip(*searches, strict=True)) == pytest.approx(wanted)


@pytest.mark.parametrize("name", ["recall@0", "recall@", "recall@x", "rouge@2"])
def test_a_metric_needs_a_real_k(name):
    with pytest.raises(NlpkitError, match="Unknown metric"):
        nlpkit.score(name, [["a"]], [["a"]])


def test_bm25_is_the_formula_over_characters_pairs_and_words():
    assert ranking.terms("用ＷｉＦｉ上网, 5G!") == ["用", "wifi", "上", "网", "上网", "5g"]
    documents = [*(text(n, 3 + n) for n in range(30)), "！"]
    bags = [Counter(ranking.terms(own)) for own in documents]
    mean = fmean(max(1, bag.total()) for bag in bags)

    def score(query, bag):
        total = 0
        for term in ranking.terms(query):
            holding = sum(term in own for own in bags)
            rarity = math.log(1 + (len(bags) - holding + 0.5) / (holding + 0.5))
            total += rarity * bag[term] / (bag[term] + 1.2 * (0.25 + 0.75 * bag.total() / mean))
        return total

    *found, none, empty = ranking.bm25([*TEXTS, "zebra", "？"], documents, 5)
    assert none == empty == []
    for query, hits in zip(TEXTS, found, strict=True):
        best = sorted((score(query, bag) for bag in bags), reverse=True)[:5]
        assert [score(query, bags[n]) for n in hits] == pytest.approx(best)


def test_a_corpus_is_searched_as_its_index_would_be(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "_DOCUMENTS_AT_ONCE", 7)
    monkeypatch.setattr(ranking, "_QUERIES_AT_ONCE", 5)
    corpus = [*(text(f"c{n}", 4 + n) for n in range(30)), *(answer for _, answer in PAIRS)]
    index = nlpkit.Index(tmp_path / "index", encoder, max_length=12, **EXACT)
    index.add(corpus)
    asked, answers = zip(*PAIRS, strict=True)
    wanted = nlpkit.score("mrr@20,recall@3", index.search(asked, 20), answers)
    lines = ["query,answer", *map(",".join, PAIRS)]
    (tmp_path / "pairs.csv").write_text("\n".join(lines), "utf-8")
    lines = ["id,a,b", *(f"{n},你好,{own}" for n, own in enumerate(corpus[:-1]))]
    (tmp_path / "corpus.csv").write_text("\n".join(lines), "gb18030")
    done = invoke(
        *("evaluate", encoder, "--data", tmp_path / "pairs.csv", "--precision", "fp32", "--json"),
        *("--corpus", tmp_path / "corpus.csv", "--corpus-column", "b", "--set", "max_length=12"),
        *("--metric", "mrr@20", "--metric", "recall@3", "--output", tmp_path / "out.jsonl"),
    )
    found = json.loads(done.stdout)
    written = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert [own["output"] for own in written] == [hit["text"] for [hit] in index.search(asked, 1)]
    assert found["metrics"] == pytest.approx(wanted) and "lacks 1 of the 24" in done.stderr
    assert found["baseline_name"] == "BM25" and found["baseline"]["recall@3"] > 0.9
    with pytest.raises(NlpkitError, match="Leave out --corpus"):
        index.model.evaluate([(*pair, n % 2) for n, pair in enumerate(PAIRS)], corpus=corpus)


def test_triplets_are_searched_unless_the_metric_is_for_pairs(encoder):
    rows = [(query, answer, query) for query, answer in PAIRS]
    assert nlpkit.load(encoder, **EXACT).evaluate(rows).metrics["recall@1"] == 0
    scored = nlpkit.load(encoder, metric="spearman", **EXACT).evaluate(rows)
    assert scored.rows == 48 and scored.metrics["spearman"] < -0.8


@pytest.fixture
def e5(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "any name")
    (folder / "README.md").write_text(E5_CARD)
    return folder


def test_a_cards_prompts_reach_training_the_index_and_an_export(e5, encoder, tmp_path):
    peer, plain = pytest.importorskip("sentence_transformers"), nlpkit.load(encoder, **EXACT)
    query, document = plain.embed(["query: 红包", "passage: 天地"])
    cosine = query @ document / np.linalg.norm(query) / np.linalg.norm(document)
    recipe = {"max_steps": 1, "lr": 1e-12, "tokenizer": "pretrained"}
    run = nlpkit.run(TASK, PAIRS, backbone=e5, out=tmp_path / "run", **recipe).path
    assert nlpkit.load(run, **EXACT).predict([("红包", "天地")])[0]["score"] == pytest.approx(
        cosine, abs=1e-5
    )
    nlpkit.Index(tmp_path / "index", e5, **EXACT).add(["天地"])
    (e5 / "README.md").unlink()
    [hit] = nlpkit.Index(tmp_path / "index", **EXACT).search("红包")
    assert hit["score"] == pytest.approx(cosine, abs=1e-5)
    folder = nlpkit.export(run, "sentence-transformers")
    theirs = peer.SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(theirs.encode_query("红包"), query, atol=1e-4)
    np.testing.assert_allclose(theirs.encode_document("天地"), document, atol=1e-4)


def test_an_index_made_without_prompts_stays_so(e5, encoder, tmp_path):
    nlpkit.Index(tmp_path / "index", encoder, **EXACT).add(TEXTS)
    with closing(sqlite3.connect(tmp_path / "index" / "rows.sqlite")) as database, database:
        as_format_2 = "json_set(json_remove(json, '$.prompts', '$.passages'), '$.format', 2)"
        database.execute(f"UPDATE about SET json = {as_format_2}")
    model = nlpkit.load(e5, **EXACT)
    nlpkit.Index(tmp_path / "index", model).add(["红包"])
    hits = nlpkit.Index(tmp_path / "index", model).search([TEXTS[0], "红包"], 1)
    assert [own[0]["score"] for own in hits] == pytest.approx([1, 1])
    assert not np.allclose(model.embed("红包", "query"), model.embed("红包"))


def test_settings_come_before_a_card(e5, encoder, tmp_path):
    plain, source, output = nlpkit.load(encoder, **EXACT), tmp_path / "a.txt", tmp_path / "a.npy"
    source.write_text("红包", "utf-8")
    for setting, role, prompt in [
        ("query_prompt=你好", "query", "你好"),
        ("query_prompt=你好", "document", "passage: "),
        ("document_prompt=", "document", ""),
        ("prompt=天", "query", "天"),
    ]:
        options = ["--output", output, "--role", role, "--set", setting, "--precision", "fp32"]
        assert invoke("embed", e5, "--input", source, *options).exit_code == 0
        np.testing.assert_allclose(np.load(output)[0], plain.embed(f"{prompt}红包"), atol=1e-5)


def test_bges_instruction_is_in_the_models_language(tmp_path):
    chinese = "为这个句子生成表示以用于检索相关文章："
    english = "Represent this sentence for searching relevant passages: "
    assert card_prompts(tmp_path, 21128) == {}
    (tmp_path / "README.md").write_text(f"| `{english}` |\n| `{chinese}` |", "utf-8")
    found = [card_prompts(tmp_path, size) for size in (21128, 30522, 250002)]
    assert found == [{"query_prompt": chinese}, {"query_prompt": english}, {}]


@pytest.mark.parametrize("safe", [True, False])
def test_dense_modules_are_read_trained_and_exported(safe, encoder, tmp_path, backend_name):
    peer, torch = pytest.importorskip("sentence_transformers"), pytest.importorskip("torch")
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    theirs, machine = (
        peer.SentenceTransformer(str(encoder), device="cpu"),
        {"backend": backend_name},
    )
    theirs.append(Dense(theirs.encode("天").size, 12))
    theirs.append(Dense(12, 6, bias=False, activation_function=torch.nn.Identity()))
    theirs.append(Normalize())
    theirs.save(str(folder := tmp_path / "dense"), create_model_card=False, safe_serialization=safe)
    model = nlpkit.load(folder, **machine, **EXACT)
    np.testing.assert_allclose(model.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)
    nlpkit.Index(tmp_path / "index", model).add(TEXTS)
    nlpkit.run(TASK, PAIRS, backbone=folder, max_steps=2, lr=0.01, out=tmp_path / "run", **machine)
    exported = nlpkit.export(tmp_path / "run", "sentence-transformers")
    trained = peer.SentenceTransformer(str(exported), device="cpu")
    ours = nlpkit.load(tmp_path / "run", **machine, **EXACT).embed(TEXTS)
    np.testing.assert_allclose(ours, trained.encode(TEXTS), atol=1e-4)
    assert 1e-3 < (trained[2].linear.weight - theirs[2].linear.weight).abs().max() < 0.05
    shutil.copy(exported / "2_Dense" / "model.safetensors", folder / "2_Dense")
    with pytest.raises(NlpkitError, match="differs in 2_Dense"):
        nlpkit.Index(tmp_path / "index")


@pytest.fixture
def batches(monkeypatch):
    """The rows of each batch that is trained on, and its loss."""
    seen, loss = [], SentenceTransformer.loss

    def recorded(task, examples):
        value = loss(task, examples)
        seen.append(([own.data[1] for own in examples], float(task.backend.numpy(value))))
        return value

    monkeypatch.setattr(SentenceTransformer, "loss", recorded)
    return seen


@pytest.mark.parametrize("suffix", [".jsonl", ".tsv"])
def test_rows_list_their_positives_and_negatives(suffix, encoder, batches, tmp_path):
    rows = [
        {"query": a, "pos": [b, b[::-1]], "neg": [text(f"{a}{m}") for m in range(1 + n % 4)]}
        for n, (a, b) in enumerate(PAIRS[:6])
    ]
    lines = list(map(json.dumps, rows))
    if suffix == ".tsv":
        cells = ([row["query"], json.dumps(row["pos"]), json.dumps(row["neg"])] for row in rows)
        lines = ["query\tpos\tneg", *map("\t".join, cells)]
    (path := tmp_path / f"rows{suffix}").write_text("\n".join(lines), "utf-8")
    assert nlpkit.check(TASK, path, backbone=encoder)["train"]["examples"] > 0
    recipe = {"negatives": 2, "batch_size": 8, "epochs": 4, "dropout": 0, "lr": 1e-12}
    dev = [
        {"query": "你好", "pos": ["天", "地"], "neg": []},
        {"query": "红", "pos": "包", "neg": "人"},
    ]
    result = nlpkit.run(TASK, path, dev, backbone=encoder, out=tmp_path / "run", **recipe, **EXACT)
    assert [own["reference"] for own in result.dev.examples] == [["天", "地"], ["包"]]
    assert set(result.dev.examples[0]["output"]["ranking"]) == set("天地包人")
    seen = [own for batch, _ in batches for own in batch]
    for row in rows:
        own = [texts for texts in seen if texts[0] == row["query"]]
        assert Counter(texts[1] for texts in own) == dict.fromkeys(row["pos"], 4)
        assert {len(texts) - 2 for texts in own} == {min(2, len(row["neg"]))}
        assert {text for texts in own for text in texts[2:]} == set(row["neg"])
    model, (batch, loss) = nlpkit.load(encoder, normalize=True, **EXACT), batches[0]
    wanted, right = 0, {row["query"]: row["pos"] for row in rows}
    for query, answer, *_ in batch:
        wrong = [own for texts in batch for own in texts[1:] if own not in right[query]]
        logits = 20 * model.embed([answer, *wrong]) @ model.embed(query)
        wanted += np.logaddexp.reduce(logits) - logits[0]
    assert loss == pytest.approx(wanted, rel=1e-3)


def test_a_list_of_objects_is_refused(encoder):
    rows = [{"query": a, "pos": [{"text": b}]} for a, b in PAIRS]
    with pytest.raises(NlpkitError, match="must hold texts"):
        nlpkit.load(encoder).evaluate(rows)


def test_mining_takes_the_nearest_texts_that_are_safely_wrong():
    scores = {"right": 0.8, "also right": 0.9, "above": 0.95, "close": 0.77, "q": 0.75}
    scores |= {"hard": 0.74, "next": 0.6, "easy": 0.1}
    negatives = Negatives([("q" if "right" in own else "other", own) for own in scores])
    documents = np.array([[scores[own]] for own in negatives.documents])
    mined, none = negatives.mine("dot", np.ones((2, 1)), documents, 2, 0.05)
    assert ([negatives.documents[n] for n in mined], none) == (["hard", "next"], [])


def test_a_run_that_mines_resumes_exactly(encoder, batches, tmp_path, backend_name):
    def run(name, stop=None):
        def on_step(progress):
            if progress.step == stop:
                raise KeyboardInterrupt

        recipe = {"mine_negatives": True, "max_steps": 9, "batch_size": 4, "lr": 0.01, **EXACT}
        recipe |= {"backbone": encoder, "backend": backend_name, "out": tmp_path / name}
        recipe["mining_margin"] = 0  # A random model scores every text almost alike.
        return nlpkit.run(TASK, PAIRS[4:], PAIRS[:4], on_step=on_step, **recipe)

    run("whole")
    whole = [batches.pop(0) for _ in range(9)]
    assert sum(len(row) == 3 for batch, _ in whole for row in batch) > 18
    for stop in (2, 3, 7):
        with pytest.raises(KeyboardInterrupt):
            run("parts", stop)
    assert run("parts").resumed_from == 7 and batches == whole
    assert "mined" not in nlpkit.load(tmp_path / "parts").task.facts
