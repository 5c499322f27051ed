import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, make_backend

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data import labelled_rows
from nlpkit.engine.hub import find_model
from nlpkit.helpers.tags import groups
from nlpkit.plugins.tasks.tag import Tag
from nlpkit.plugins.tasks.tag_formats import tagged_text

QUICK = {"max_steps": 100, "eval_steps": 100, "lr": 3e-3, "dropout": 0, "precision": "fp32"}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def machine(backend_name, device):
    make_backend(backend_name, device)
    return {"backend": backend_name, "device": device, "precision": "fp32"}


def texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(CHARACTERS[3:], k=rng.randint(2, 9))) for _ in range(count)]


@pytest.mark.weights
def test_a_published_tagger(transformers, machine):
    name = "dslim/bert-base-NER"
    inputs = [
        "The United Nations met in  New York City, then in Ouagadougou and São Paulo.",
        "Siemens AG and Volkswagen are German. Ada Lovelace was English.",
        "nothing here",
    ]
    pipeline = transformers.pipeline(
        "ner", str(find_model(name)), aggregation_strategy="simple", device="cpu"
    )
    model = nlpkit.load(name, **machine)
    for text, ours, theirs in zip(inputs, model.predict(inputs), pipeline(inputs), strict=True):
        assert [(s["start"], s["end"], s["label"]) for s in ours] == [
            (s["start"], s["end"], s["entity_group"]) for s in theirs
        ]
        assert [s["score"] for s in ours] == pytest.approx([s["score"] for s in theirs], abs=1e-4)
        assert all(text[s["start"] : s["end"]] == s["text"] for s in ours)
    found = model.predict("They flew from New York City to Berlin. " * 200)
    assert [s["text"] for s in found] == ["New York City", "Berlin"] * 200


def test_tag_learns_and_finds_spans_across_windows(tiny_bert, machine, tmp_path):
    fillers = [(text * 9)[:16] for text in texts(200)]
    rows = [
        (f"{a}天地人{b}", " ".join(["O"] * len(a) + ["B-X", "M-X", "E-X"] + ["O"] * len(b)))
        for a, b in [(text[: n % 14], text[14:]) for n, text in enumerate(fillers)]
    ]
    result = nlpkit.run("tag", rows, backbone=tiny_bert, out=tmp_path, **QUICK | machine)
    assert result.metrics["f1"] == 1
    text = "".join(f"{filler} 天地人" for filler in texts(60, 2))
    found, none = nlpkit.load(tmp_path, max_length=16).predict([text, ""])
    starts = [n for n in range(len(text)) if text.startswith("天地人", n)]
    assert [(s["start"], s["end"], s["label"]) for s in found] == [(n, n + 3, "X") for n in starts]
    assert none == []


TAGGED = {
    "joined.tsv": "0\t去\x02北\x02京\tO\x02B-LOC\x02I-LOC\n1\t沪\tB-LOC\n",
    "spaced.tsv": "text\tlabels\n去 北 京\tO B-LOC I-LOC\n沪\tB-LOC\n",
    "unspaced.csv": "去北京,O B-LOC E-LOC\n沪,S-LOC\n",
    "lines.bmes": "去 O\n北 B-LOC\n京 E-LOC\n\n\n沪 S-LOC",
    "lines.txt": "-DOCSTART- O\n\n去\tv\tO\r\n北\tn\tB-LOC\r\n京\tn\tI-LOC\r\n\r\n沪\tn\tB-LOC\r\n",
    "lines.csv": "word,tag\n去,O\n北,B-LOC\n京,I-LOC\n,\n沪,B-LOC\n",
    "numbered.conll": "# first\n1 去 O\n2 北 B-LOC\n3 京 I-LOC\n\n1 沪 B-LOC\n",
    "chunks.conll": "去 B-VP O\n北 B-NP B-LOC\n京 I-NP I-LOC\n\n沪 B-NP B-LOC\n",
    "lists.jsonl": json.dumps({"tokens": ["去", "北京"], "tags": ["O", "B-LOC"]})
    + "\n"
    + json.dumps({"tokens": ["沪"], "tags": ["I-LOC"]}),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_files(name, tmp_path):
    (tmp_path / name).write_text(TAGGED[name], "utf-8")
    assert list(map(tagged_text, labelled_rows(tmp_path / name, Tag))) == [
        ("去北京", [{"text": "北京", "label": "LOC", "start": 1, "end": 3}]),
        ("沪", [{"text": "沪", "label": "LOC", "start": 0, "end": 1}]),
    ]


@pytest.mark.parametrize(
    ("content", "text", "entity"),
    [
        ("in\tO\nNew York\tB-LOC\nnow\tO\n\nhere\tO\n", "in New York now", "New York"),
        ("去,O\n,,O\n京,B-LOC\n\n好,O\n", "去,京", "京"),
        ("1 去 O\n2 \u3000 O\n3 京 B-LOC\n\n1 好 O\n", "去 京", "京"),
    ],
)
def test_tokens_with_spaces_and_commas_are_kept(content, text, entity, tmp_path):
    (tmp_path / "a.txt").write_text(content, "utf-8")
    found, [span] = tagged_text(labelled_rows(tmp_path / "a.txt", Tag)[0])
    assert (found, span["text"]) == (text, entity)


def test_words_are_joined_by_spaces():
    text, [found] = tagged_text(("in\x02New\x02York", "O\x02B-LOC\x02I-LOC"))
    assert (text, found["text"]) == ("in New York", "New York")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("去北京\tO O O\n去北京\tO O\n", "line 2: there are 1 tokens and 2"),
        ("去 O\n北 O\n\n京 LOC\n", "line 4"),
    ],
)
def test_bad_tags_are_named(content, message, tmp_path):
    (tmp_path / "a.txt").write_text(content, "utf-8")
    with pytest.raises(NlpkitError, match=message):
        labelled_rows(tmp_path / "a.txt", Tag)


@given(st.lists(st.tuples(st.sampled_from(["A", "B", None]), st.integers(1, 3))))
def test_bio_and_bmes_mark_the_same_spans(parts):
    bio, bmes, expected = [], [], []
    for label, size in parts:
        if label:
            expected.append((len(bio), len(bio) + size, label))
        letters = "S" if size == 1 else "B" + "M" * (size - 2) + "E"
        bmes += [f"{letter}-{label}" if label else "O" for letter in letters]
        bio += [f"{letter}-{label}" if label else "O" for letter in "B" + "I" * (size - 1)]
    assert groups(bio) == groups(bmes) == expected


def test_sentences_of_one_length_are_not_taken_for_tokens(tmp_path):
    (tmp_path / "a.csv").write_text("我去北京,O O B-LOC I-LOC\n他在上海,O O B-LOC I-LOC\n", "utf-8")
    assert [text for text, _ in labelled_rows(tmp_path / "a.csv", Tag)] == ["我去北京", "他在上海"]


def test_tags_do_not_choose_the_tokenizer(tiny_bert):
    rows = [("你好人", "O O B-鑫鑫"), ("天地人", "O O B-淼淼")]
    assert nlpkit.check("tag", rows, backbone=tiny_bert)["tokenizer"] == "pretrained"
