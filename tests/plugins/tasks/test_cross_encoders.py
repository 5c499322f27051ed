"""Published cross-encoders, against sentence-transformers."""

import json

import numpy as np
import pytest
from support import TINY, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.models.hub import find_model

PAIRS = [("你好", "学习好"), ("你好", "公司合同"), ("天地" * 20, "人我" * 9)]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("sentence_transformers")


def save_classifier(folder, labels, **config):
    import torch
    import transformers

    transformers.AutoTokenizer.from_pretrained(save_tiny_bert(folder)).save_pretrained(folder)
    config = transformers.BertConfig(initializer_range=0.3, num_labels=labels, **TINY, **config)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def save_cross_encoder(peer, folder, labels, activation=None):
    import torch

    theirs = peer.CrossEncoder(
        str(save_classifier(folder / "base", labels)),
        activation_fn=activation and getattr(torch.nn, activation)(),
        max_length=24,
    )
    theirs.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def values(outputs, field="probabilities"):
    return np.squeeze([list(output[field].values()) for output in outputs])


def predictions(folder):
    return nlpkit.load(folder, precision="fp32").predict(PAIRS)


@pytest.mark.parametrize(
    ("labels", "activation"), [(1, None), (1, "Identity"), (1, "Tanh"), (3, "Sigmoid")]
)
def test_the_saved_activation_is_applied_and_exported(labels, activation, peer, tmp_path):
    folder = save_cross_encoder(peer, tmp_path, labels, activation)
    theirs = peer.CrossEncoder(str(folder), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(values(predictions(folder)), theirs, atol=1e-4)
    exported = peer.CrossEncoder(str(nlpkit.export(folder, "transformers")), device="cpu")
    np.testing.assert_allclose(exported.predict(PAIRS), theirs, atol=1e-4)


def test_three_labels_read_both_texts(peer, tmp_path):
    folder = save_cross_encoder(peer, tmp_path, 3)
    ours, theirs = predictions(folder), peer.CrossEncoder(str(folder), device="cpu")
    np.testing.assert_allclose(values(ours, "logits"), theirs.predict(PAIRS), atol=1e-4)
    np.testing.assert_allclose(values(ours), theirs.predict(PAIRS, apply_softmax=True), atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (1, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        (1, {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
        (3, {"id2label": {0: "contradiction", 1: "entailment", 2: "neutral"}}),
    ],
)
def test_older_folders(labels, config, peer, tmp_path):
    folder = save_classifier(tmp_path, labels, **config)
    theirs = peer.CrossEncoder(str(folder), device="cpu").predict(PAIRS, apply_softmax=True)
    np.testing.assert_allclose(values(predictions(folder)), theirs, atol=1e-4)


def test_an_activation_of_the_authors_own_is_refused_until_it_is_trained_away(peer, tmp_path):
    config = {"sentence_transformers": {"activation_fn": "their_package.Sigmoid"}}
    folder = save_classifier(tmp_path / "base", 1, **config)
    with pytest.raises(NlpkitError, match=r"activation is their_package\.Sigmoid"):
        nlpkit.load(folder)
    run = nlpkit.run("classify", backbone=folder, out=tmp_path / "run", max_steps=1).path
    assert values(nlpkit.load(run).predict(["你好"])).sum() == pytest.approx(1)
    exported = json.loads((nlpkit.export(run, "transformers") / "config.json").read_bytes())
    assert "sentence_transformers" not in exported


@pytest.mark.weights
def test_a_published_reranker(peer, backend_name):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("who wrote it", "It was written by a committee."), ("how tall", "Bread rises.")]
    theirs = peer.CrossEncoder(str(find_model(name)), device="cpu").predict(pairs)
    ours = nlpkit.load(name, backend=backend_name, precision="fp32").predict(pairs)
    assert [output["score"] for output in ours] == pytest.approx(theirs.tolist(), abs=1e-3)
