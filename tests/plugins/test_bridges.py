"""The transformers bridge. PaddleNLP's models are tested with its oracle."""

import os
import subprocess

import numpy as np
import pytest
from support import TINY, VOCABULARY, invoke, make_backend, make_task, paddlenlp_python

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import Entry
from nlpkit.core.tokens import Tokens
from nlpkit.testing import TINY_CONFIGS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PAIRS = [("加微信领红包", "加微信"), ("你好", "你好学习"), ("公司中标", "中标金额"), ("天地", "人")]
MODELS = {
    "albert": ("AutoModelForMaskedLM", TINY | {"embedding_size": 16}),
    "roformer": ("AutoModelForMaskedLM", TINY | {"embedding_size": 32}),
    "mpnet": ("AutoModelForMaskedLM", TINY),
    "mamba": ("AutoModelForCausalLM", TINY | {"state_size": 4}),
    "mistral": ("AutoModelForCausalLM", TINY | {"num_key_value_heads": 2, "sliding_window": 3}),
    "gpt_neox": ("AutoModelForCausalLM", TINY),
    "mbart": ("AutoModelForSeq2SeqLM", TINY_CONFIGS["bart"] | {"vocab_size": len(VOCABULARY)}),
}


def saved(model_type, folder):
    auto, sizes = MODELS[model_type]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    getattr(transformers, auto).from_config(config).save_pretrained(folder)
    vocabulary = {token: n for n, token in enumerate(VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    tokenizer.save_pretrained(folder)
    return f"transformers:{folder}"


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        ("unilm-sms", "albert"),
        ("ernie-gen", "albert"),
        ("pegasus", "gpt_neox"),
        ("pegasus", "mbart"),
    ],
)
def test_generating_is_learned_and_saved(task, model_type, tmp_path):
    settings = {"max_steps": 80, "eval_steps": 80, "lr": 5e-3, "dropout": 0, "max_length": 32}
    backbone = saved(model_type, tmp_path / "backbone")
    result = nlpkit.run(
        task, PAIRS, [("上班", "在")], backbone=backbone, out=tmp_path / "run", **settings
    )
    for decoder in ("speculative", "beam"):
        model = nlpkit.load(result.path, decoder=decoder)
        assert model.predict([source for source, _ in PAIRS]) == [target for _, target in PAIRS]
    with pytest.raises(NlpkitError, match="needs --backend torch"):
        nlpkit.load(result.path, backend="paddle")


@pytest.mark.parametrize("model_type", ["albert", "roformer", "mpnet", "gpt_neox", "mbart"])
def test_classifying_with_another_tokenizer(model_type, tmp_path):
    rows = [(source, "ab"[n % 2]) for n, (source, _) in enumerate(PAIRS)]
    settings = {
        "max_steps": 40,
        "eval_steps": 40,
        "lr": 3e-3,
        "tokenizer": "characters",
        "layers": 1,
    }
    backbone = saved(model_type, tmp_path / "backbone")
    result = nlpkit.run(
        "classify", rows, [("上班", "a")], backbone=backbone, out=tmp_path / "run", **settings
    )
    assert nlpkit.load(result.path).evaluate(rows).metrics["accuracy"] == 1


def test_an_impossible_pairing_names_the_possible_ones(tmp_path):
    backbone = saved("roformer", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    done = invoke("run", "ernie-gen", "--backbone", backbone)
    assert done.exit_code == 2
    assert "can do infilling" in done.stderr and "classify, tag" in done.stderr


def test_what_a_bridge_cannot_do_is_said(tmp_path, caplog):
    backbone = saved("albert", tmp_path / "model")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "model"
    ).save_pretrained(tmp_path / "model")
    with pytest.raises(NlpkitError, match="not to PaddleNLP"):
        nlpkit.export(backbone, "paddlenlp", tmp_path / "out")
    assert "can't use the head of a AlbertForSequenceClassification" in caplog.text


def test_a_missing_layer_is_an_error(tmp_path):
    backbone, config = saved("mpnet", tmp_path), tmp_path / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    with pytest.raises(NlpkitError, match=r"layer\.2.* is missing"):
        nlpkit.load(backbone)


@pytest.mark.weights
def test_published_albert_with_its_own_tokenizer():
    name, texts = "albert/albert-base-v2", ["The board approved a buyback.", "Fine."]
    tokenizer, theirs = (
        getattr(transformers, auto).from_pretrained(name) for auto in ("AutoTokenizer", "AutoModel")
    )
    expected = [theirs(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).detach() for t in texts]
    model = nlpkit.load(f"transformers:{name}", precision="fp32")
    np.testing.assert_allclose(model.embed(texts), np.stack(expected), atol=1e-4)
    assert model.task.tokenizer.special["end"] not in model.task.tokenizer.encode(["a [SEP] b"])[0]


def test_the_paddlenlp_bridge_leaves_the_threads_and_the_root_logger_alone():
    code = (
        "import logging, os, nlpkit.plugins.bridges.paddlenlp_bridge\n"
        "print(os.environ['OMP_NUM_THREADS'], logging.getLogger().handlers)"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    output = subprocess.check_output([paddlenlp_python(), "-c", code], env=environment, text=True)
    assert output == "2 []\n"


def test_a_published_tagger_predicts_as_it_is(tmp_path):
    backbone = saved("mpnet", tmp_path)
    theirs = transformers.AutoModelForTokenClassification.from_pretrained(
        tmp_path, id2label={0: "B-A", 1: "B-B"}
    )
    theirs.save_pretrained(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("公司中标")["input_ids"]
    expected = theirs(torch.tensor([ids])).logits[0, 1:-1].softmax(-1).max(-1)
    spans = nlpkit.load(backbone, precision="fp32").predict("公司中标")
    assert [span["label"] for span in spans] == ["AB"[n] for n in expected.indices]
    np.testing.assert_allclose([s["score"] for s in spans], expected.values.detach(), atol=1e-5)


def test_another_model_type_finds_the_bridge_by_itself(tmp_path, monkeypatch):
    named = saved("roformer", tmp_path)
    vectors = [nlpkit.load(name, precision="fp32").embed("公司中标") for name in (named, tmp_path)]
    np.testing.assert_array_equal(*vectors)
    monkeypatch.setattr(Entry, "installed", property(lambda entry: entry.name != "transformers"))
    with pytest.raises(NlpkitError, match=r"doesn't carry .*'roformer'.*transformers"):
        nlpkit.load(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt_neox", "mistral", "mbart", "mamba"])
def test_the_cache_changes_no_token_and_feeds_few(model_type, tmp_path):
    saved(model_type, tmp_path)
    rules = {"copy": model_type == "mbart", "min_length": 12, "no_repeat_ngram": 2}
    for decoder in ("speculative", "beam"):
        task = make_task("pegasus", tmp_path, make_backend("torch"), decoder=decoder, **rules)
        sources, widths = task.tokenizer.encode([source * 3 for source, _ in PAIRS]), []
        with task.backend.inference():
            assert task.backbone._caches_alike == (model_type != "mamba")
            task.backbone._head.register_forward_pre_hook(
                lambda _, x, w=widths: w.append(x[0].shape)
            )
            cached = task.generate(sources, [14] * 4, 4)
            fed = [shape[1] for shape in widths if len(shape) == 3]
            task.backbone._caches_alike = False
            assert cached == task.generate(sources, [14] * 4, 4)
        assert decoder != "beam" or (set(fed[1:]) == {1}) == (model_type != "mamba")


@pytest.mark.parametrize(
    ("task", "model_type", "auto"),
    [
        ("pegasus", "gpt_neox", "CausalLM"),
        ("classify", "albert", "SequenceClassification"),
        ("tag", "roformer", "TokenClassification"),
    ],
)
def test_an_export_gives_the_same_outputs(task, model_type, auto, tmp_path):
    saved(model_type, tmp_path / "base")
    labels = {"pegasus": lambda t: t[:2], "classify": lambda t: str(len(t) > 2)}
    label = labels.get(task, lambda text: " ".join(["B-A", *"O" * (len(text) - 1)]))
    rows = [(source + "鑫", label(source + "鑫")) for source, _ in PAIRS] + [("上", label("上"))]
    settings = {"backbone": tmp_path / "base", "max_steps": 3, "lr": 0.01}
    run = nlpkit.run(task, rows, [("你班", label("你班"))], out=tmp_path / "run", **settings).path
    folder, ours = nlpkit.export(run, "transformers"), nlpkit.load(run, precision="fp32").task
    theirs = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)("公司鑫")["input_ids"]
    assert ids[1:-1] == ours.tokenizer.encode(["公司鑫"])[0]
    expected = theirs(torch.tensor([ids])).logits[0].softmax(-1).detach()
    with ours.backend.inference():
        if task == "pegasus":
            found = ours.backbone.logits(
                ours.backbone.forward(Tokens.bidirectional([ids]))
            ).softmax(-1)
        elif task == "tag":
            found, expected = ours._probabilities([ours.frame(ids[1:-1])])()[0], expected[1:-1]
        else:
            found = list(ours.predict([("公司鑫",)], 1)[0]["probabilities"].values())
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_head_that_transformers_computes_otherwise_is_not_exported(tmp_path):
    rows = [(source, "ab"[n % 2]) for n, (source, _) in enumerate(PAIRS)]
    settings = {"backbone": saved("roformer", tmp_path / "base"), "max_steps": 3, "lr": 0.05}
    run = nlpkit.run("classify", rows, [("上班", "a")], out=tmp_path / "run", **settings).path
    with pytest.raises(NlpkitError, match="head for roformer differs"):
        nlpkit.export(run, "transformers")
