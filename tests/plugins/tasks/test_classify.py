import random

import numpy as np
import pytest
from support import CHARACTERS, TINY, make_backend, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError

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


def test_fine_tuning_a_published_classifier_keeps_its_labels(transformers, tmp_path):
    published = save_tiny_bert(tmp_path / "published")
    config = transformers.BertConfig(**TINY, id2label={0: "pos", 1: "neg"})
    model = transformers.BertForSequenceClassification(config)
    model.classifier.bias.data[0] = 6
    model.save_pretrained(published)
    rows = [(text, ("pos", "neg")[n % 2]) for n, text in enumerate(texts(20))]
    result = nlpkit.run("classify", rows, backbone=published, out=tmp_path / "run", max_steps=1)
    assert nlpkit.load(result.path).predict("你好")["probabilities"]["pos"] > 0.99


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


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["red|round", "red|flat", "blue|round", "blue|flat"], "multi-label"),
        (["外观", "续航", "续航 外观"], "label_separator=' '"),
        (["4", "4.5", "2.25"], "regression"),
        (["1", "5", "1,5"], "multi-label.*regression"),
    ],
    ids=["bars", "spaces", "few ratings", "decimal comma"],
)
def test_labels_that_could_be_read_in_two_ways_are_asked_about(labels, kind, tiny_bert, tmp_path):
    rows = [(text, labels[n % len(labels)]) for n, text in enumerate(texts(80))]
    message = f"{kind}.*--set problem=single-label"
    with pytest.raises(NlpkitError, match=message):
        nlpkit.check("classify", rows, backbone=tiny_bert)
    settings = {"backbone": tiny_bert, "out": tmp_path, "max_steps": 1}
    with pytest.raises(NlpkitError, match=message):
        nlpkit.run("classify", rows, **settings)
    nlpkit.run("classify", rows, problem="single-label", **settings)
    assert nlpkit.load(tmp_path).predict("你好")["label"] in labels


@pytest.mark.parametrize(
    "labels",
    [
        ["very good", "good", "bad", "very bad"],
        ["手机/好评", "手机/差评", "电脑/好评", "电脑/差评"],
        ["体育/足球", "体育/篮球", "科技/手机", "N/A"],
        ["1.0", "2.0", "-1"],
        ["1.1", "1.2", "other"],
    ],
)
def test_classes_may_share_words_or_be_numbered(labels, tiny_bert):
    rows = [(text, labels[n % len(labels)]) for n, text in enumerate(texts(40))]
    assert set(nlpkit.check("classify", rows, backbone=tiny_bert)["train"]["labels"]) == set(labels)


def test_spearman_ranks_the_stars_not_the_confidence(tiny_bert, tmp_path):
    rows = [(key * 3 + text, n) for text in texts(30) for n, key in enumerate("天地人ab", 1)]
    metrics = {"metric": "spearman,accuracy"}
    result = nlpkit.run("classify", rows, backbone=tiny_bert, out=tmp_path, **QUICK | metrics)
    assert result.metrics == pytest.approx({"spearman": 1, "accuracy": 1})
