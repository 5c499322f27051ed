import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, TINY, make_backend, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.engine.models.hub import find_model
from nlpkit.helpers.labels import groups
from nlpkit.plugins.tasks.tag.spans import tagged_text
from nlpkit.plugins.tasks.tag.task import Tag
from nlpkit.plugins.tasks.tag.words import Words, learn_cuts
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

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
        "Trains from Ystradgynlais to Kyzylorda are run by Brzeszcze-Tsingtao Railways.",
        "nothing here",
    ]
    pipeline = transformers.pipeline(
        "ner", str(find_model(name)), aggregation_strategy="first", device="cpu"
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
    "suffixes.txt": "去 O\n北 LOC-B\n京 LOC-I\n\n沪 LOC-B\n",
    "positions.conll": "去0\tO\n北0\tB-LOC\n京1\tI-LOC\n\n沪0\tB-LOC\n",
    "scored.conll": "去 O 0.9\n北 B-LOC 0.8\n京 I-LOC 0.8\n\n沪 B-LOC 1\n",
    "ids.csv": "sentence_id,words,labels\n7,去,O\n7,北,B-LOC\n7,京,I-LOC\n8,沪,B-LOC\n",
    "ids.tsv": "7\t去\tO\n7\t北\tB-LOC\n7\t京\tI-LOC\n8\t沪\tB-LOC\n",
    "ids_once.csv": "Sentence,Word,POS,Tag\ns1,去,v,O\n,北,n,B-LOC\n,京,n,I-LOC\ns2,沪,n,B-LOC\n",
    "named.txt": "word ner seg\n去 O S\n北 B-LOC B\n京 I-LOC E\n\n沪 B-LOC S\n",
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
        ("京 LOC\n去 O\n\n北 O\n好 O\n", "line 1: 'LOC' is not a tag"),
        ("去 v O\n好 a O\n\n在 p O\n京 B-LOC\n", "line 4"),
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


NESTED = (
    "# I am a comment\n1\tin\tO\tO\n2\tUlm\tB-ORG\tB-LOC\n3\tZoo\tI-ORG\tO\n\n"
    "1\t#\tO\tO\n2\tok\tO\tO\n"
)


@pytest.mark.parametrize(("columns", "entity"), [("2,3", "Ulm Zoo"), ("2,4", "Ulm")])
def test_columns_choose_among_several_kinds_of_tag(columns, entity, tmp_path):
    (tmp_path / "a.tsv").write_text(NESTED, "utf-8")
    (text, [found]), second = map(tagged_text, labelled_rows(tmp_path / "a.tsv", Tag, columns))
    assert (text, found["text"], second) == ("in Ulm Zoo", entity, ("# ok", []))


@pytest.mark.parametrize(
    ("columns", "message"), [(None, "--columns 2,3 or --columns 2,4"), ("1,2", "column 3 and 4")]
)
def test_the_tag_column_is_not_guessed(columns, message, tmp_path):
    (tmp_path / "a.tsv").write_text(NESTED, "utf-8")
    with pytest.raises(NlpkitError, match=message):
        labelled_rows(tmp_path / "a.tsv", Tag, columns)


@pytest.mark.parametrize(
    ("content", "columns", "text"),
    [
        ("到 O v\n苏 B-LOC n\n州 I-LOC n\n\n好 O a\n", "1,2", "到苏州"),
        ("form,lemma,bio\nwent,go,O\nNew York,New York,B-LOC\n", "lemma,bio", "go New York"),
        ("1\t到 苏 州\tO B-LOC I-LOC\n2\t在 扬 州\tO B-LOC I-LOC\n", "2,3", "到苏州"),
    ],
)
def test_columns_are_honoured(content, columns, text, tmp_path):
    (tmp_path / "a.txt").write_text(content, "utf-8")
    assert tagged_text(labelled_rows(tmp_path / "a.txt", Tag, columns)[0])[0] == text


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a.jsonl", '{"text": "到苏州", "spans": [{"start": 1, "end": 3}]}', "and a label"),
        ("a.txt", "下午/t  到/v  [苏州/ns  车站/n]ns", "People's Daily"),
        ("a.jsonl", '{"tokens": ["到", "苏州"], "ner_tags": [0, 5]}', "tags are numbers"),
        ("a.conll", "到 0\n苏 5\n州 6\n", "tags are numbers"),
    ],
)
def test_other_formats_are_named(name, line, message, tiny_bert, tmp_path):
    (tmp_path / name).write_text(f"{line}\n" * 6, "utf-8")
    with pytest.raises(NlpkitError, match=message) as refusal:
        nlpkit.check("tag", tmp_path / name, backbone=tiny_bert)
    assert "skip" not in str(refusal.value)


def test_half_a_character_is_named_by_file_and_line(tmp_path):
    content = "到 O\n苏 B-LOC\n\n\ud83d O\n".encode("utf-8", "surrogatepass")
    (tmp_path / "a.conll").write_bytes(content)
    with pytest.raises(NlpkitError, match=r"a\.conll, line 4"):
        labelled_rows(tmp_path / "a.conll", Tag)


def test_a_whole_word_among_characters_doesnt_space_out_a_number():
    tokens = ("买", "iPad", "共", "2", "0", "台")
    assert tagged_text((tokens, ("O",) * 6))[0] == "买iPad共20台"


def marked(outputs):
    return [[(span["text"], span["label"]) for span in spans] for spans in outputs]


def test_a_published_tagger_gives_whole_words(transformers, tmp_path):
    """Its tags are random, so the pieces of a word disagree."""
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_bert(tmp_path))
    labels = dict(enumerate(["O", "B-X", "I-X", "B-Y", "I-Y"]))
    config = transformers.BertConfig(**TINY, id2label=labels, initializer_range=0.5)
    torch.manual_seed(0)
    model = transformers.BertForTokenClassification(config).eval()
    model.save_pretrained(tmp_path)
    inputs = ["news yorks, as 天地人 newss 你我 bs.", "他说 yorkss cs 学习，news ds es"]
    pipeline = transformers.pipeline(
        "ner", model, tokenizer=tokenizer, aggregation_strategy="first", device="cpu"
    )
    outputs = nlpkit.load(tmp_path, precision="fp32").predict(inputs)
    for ours, theirs in zip(outputs, pipeline(inputs), strict=True):
        assert [(s["start"], s["end"], s["label"]) for s in ours] == [
            (s["start"], s["end"], s["entity_group"]) for s in theirs
        ]
        assert [s["score"] for s in ours] == pytest.approx([s["score"] for s in theirs], abs=1e-4)


@pytest.mark.parametrize("tokenizer", [None, "pretrained", "lossless"])
def test_an_entity_may_begin_inside_a_word_piece(tokenizer, tiny_bert, tmp_path):
    """The vocabulary has `new` as one piece, and none for the second digit of a number."""
    rows = [
        (
            f"{text}new在{n % 5}{5 + n // 5 % 4}",
            " ".join([*"O" * len(text), "O B-X I-X O B-ROW B-SEAT"]),
        )
        for n, text in enumerate(texts(90))
    ]
    settings = QUICK | {"backbone": tiny_bert, "tokenizer": tokenizer, "out": tmp_path / "run"}
    result = nlpkit.run("tag", rows, **settings)
    assert result.metrics["f1"] == 1
    expected = [[("ew", "X"), ("4", "ROW"), ("8", "SEAT")]]
    assert marked(nlpkit.load(result.path).predict(["你好new在48"])) == expected
    if tokenizer != "lossless":
        exported = nlpkit.export(result.path, "transformers")
        assert marked(nlpkit.load(exported).predict(["你好new在48"])) == expected


def test_a_rare_edge_inside_a_word_cuts_only_such_words(tiny_bert):
    tokenizer = PretrainedTokenizer.load(tiny_bert)
    spans = [[{"start": 3, "end": 7}], *[[]] * 99]
    words = Words(tokenizer, learn_cuts(["newyork", *["york news"] * 99], spans, tokenizer))
    text = "news newyork"
    assert [text[word.start : word.end] for word in words.words(text)] == ["news", "new", "york"]


@pytest.mark.parametrize("tokenizer", [None, "lossless"])
def test_the_bytes_of_a_character_share_one_entity(tokenizer, tiny_bert, tmp_path):
    """The model learns that every token begins an entity."""
    rows = [(text[:2], "B-X B-X") for text in texts(8)]
    settings = QUICK | {"max_steps": 20, "backbone": tiny_bert, "tokenizer": tokenizer}
    nlpkit.run("tag", rows, out=tmp_path, **settings)
    model, text = nlpkit.load(tmp_path), "𠮷𩸽🐟龘𠀀"
    assert len(model.task.tokenizer.encode([text])[0]) > len(text)
    assert [span["text"] for span in model.predict(text)] == list(text)
