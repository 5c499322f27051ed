import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, TINY, make_backend, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data import labelled_rows
from nlpkit.engine.hub import find_model
from nlpkit.plugins.tasks.tag import Tag
from nlpkit.plugins.tasks.tag_formats import groups, tagged_text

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


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {"num_labels": 3}),
        ("ernie", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("electra", {"num_labels": 2, "embedding_size": 16}),
        ("roberta", {"num_labels": 2}),
    ],
    ids=str,
)
def test_small_published_classifiers(model_type, options, transformers, machine, tmp_path):
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_bert(tmp_path))
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.3, **TINY, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    pipeline = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device="cpu"
    )
    pairs = [
        ("你好", "学习好"),
        ("天地" * 20, "人"),
        ("天" * 20, "地人" * 10),
        ("天地" * 8, "人我" * 20),
    ]
    ours = nlpkit.load(tmp_path, pairs=True, max_length=24, **machine).predict(pairs)
    ours += nlpkit.load(tmp_path, **machine).predict(["你好"])
    inputs = [*({"text": a, "text_pair": b} for a, b in pairs), {"text": "你好"}]
    theirs = pipeline(inputs, top_k=None, truncation=True, max_length=24)
    for output, expected in zip(ours, theirs, strict=True):
        assert output["label"] == expected[0]["label"]
        wanted = {item["label"]: item["score"] for item in expected}
        assert output["probabilities"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.weights
def test_a_published_cross_encoder(transformers, machine):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("who wrote it", "It was written by a committee."), ("how tall", "Bread rises.")]
    pipeline = transformers.pipeline("text-classification", str(find_model(name)), device="cpu")
    theirs = pipeline([{"text": a, "text_pair": b} for a, b in pairs])
    ours = nlpkit.load(name, **machine).predict(pairs)
    assert [o["score"] for o in ours] == pytest.approx([t["score"] for t in theirs], rel=1e-3)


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


@pytest.mark.parametrize("pairs", [False, True])
def test_classify_learns_string_labels(pairs, tiny_bert, machine, tmp_path):
    labels = {"天": "007", "地": "NA", "人": "体育"}
    rows = [
        (*["你好"] * pairs, text + key, label)
        for text in texts(60)
        for key, label in labels.items()
    ]
    result = nlpkit.run("classify", rows, backbone=tiny_bert, out=tmp_path, **QUICK | machine)
    assert result.metrics["accuracy"] == 1 > result.dev.baseline["accuracy"]
    outputs = nlpkit.load(tmp_path).predict([(*["你好"] * pairs, "学习" + key) for key in labels])
    assert [output["label"] for output in outputs] == list(labels.values())
    assert sum(outputs[0]["probabilities"].values()) == pytest.approx(1)


def test_a_column_of_texts_is_not_taken_for_labels(tiny_bert, tmp_path):
    rows = [(str(n % 2), text) for n, text in enumerate(texts(50))]
    with pytest.raises(NlpkitError, match="--columns TEXT,LABEL"):
        nlpkit.run("classify", rows, backbone=tiny_bert, out=tmp_path)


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


@pytest.mark.parametrize("task", ["classify", "tag", "sentence-transformer"])
def test_the_backends_train_alike(task, tiny_bert, tmp_path):
    for name in ("torch", "paddle"):
        make_backend(name)
    on_torch, on_paddle = (
        nlpkit.run(
            task,
            backbone=tiny_bert,
            out=tmp_path / name,
            backend=name,
            max_steps=5,
            precision="fp32",
            device="cpu",
        ).loss
        for name in ("torch", "paddle")
    )
    assert np.isclose(on_torch, on_paddle, rtol=1e-4)


def test_sentences_of_one_length_are_not_taken_for_tokens(tmp_path):
    (tmp_path / "a.csv").write_text("我去北京,O O B-LOC I-LOC\n他在上海,O O B-LOC I-LOC\n", "utf-8")
    assert [text for text, _ in labelled_rows(tmp_path / "a.csv", Tag)] == ["我去北京", "他在上海"]


def test_fine_tuning_a_published_classifier_keeps_its_labels(transformers, tmp_path):
    published = save_tiny_bert(tmp_path / "published")
    config = transformers.BertConfig(**TINY, id2label={0: "pos", 1: "neg"})
    model = transformers.BertForSequenceClassification(config)
    model.classifier.bias.data[0] = 6
    model.save_pretrained(published)
    rows = [(text, ("pos", "neg")[n % 2]) for n, text in enumerate(texts(20))]
    result = nlpkit.run("classify", rows, backbone=published, out=tmp_path / "run", max_steps=1)
    assert nlpkit.load(result.path).predict("你好")["probabilities"]["pos"] > 0.99


def test_tags_do_not_choose_the_tokenizer(tiny_bert):
    rows = [("你好人", "O O B-鑫鑫"), ("天地人", "O O B-淼淼")]
    assert nlpkit.check("tag", rows, backbone=tiny_bert)["tokenizer"] == "pretrained"


def test_a_published_distilbert_classifies_through_the_bridge(transformers, tiny_bert, tmp_path):
    import torch

    sizes = {"dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(vocab_size=TINY["vocab_size"], **sizes)
    theirs = transformers.DistilBertForSequenceClassification(config).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    for part in (theirs, tokenizer):
        part.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = theirs(torch.tensor([tokenizer("你好学习")["input_ids"]])).logits.softmax(-1)[0]
    found = nlpkit.load(f"transformers:{tmp_path}", precision="fp32").predict("你好学习")
    assert list(found["probabilities"].values()) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_metric_that_doesnt_suit_the_labels_is_refused_before_training(tiny_bert, tmp_path):
    rows, steps = [(text, ("pos", "neg")[n % 2]) for n, text in enumerate(texts(20))], []
    with pytest.raises(NlpkitError, match="spearman needs numbers"):
        nlpkit.run(
            "classify",
            rows,
            backbone=tiny_bert,
            out=tmp_path,
            metric="spearman",
            on_step=steps.append,
        )
    assert not steps
