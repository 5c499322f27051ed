"""transformers and sentence-transformers load what is exported, and give the same outputs."""

import numpy as np
import pytest
from support import demo_rows, tiny_for

import nlpkit
from nlpkit import NlpkitError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def trained(tmp_path):
    def train(task, model_type, rows=None, **settings):
        rows = rows or demo_rows(task, 40)
        backbone = tiny_for(tmp_path / "backbone", model_type, rows)
        settings = {"max_steps": 25, "eval_steps": 25, "lr": 3e-3, "precision": "fp32"} | settings
        result = nlpkit.run(task, rows, backbone=backbone, out=tmp_path / "run", **settings)
        return nlpkit.load(result.path, precision="fp32"), rows

    return train


@pytest.mark.parametrize("model_type", ["bert", "ernie", "roberta", "xlm-roberta", "electra"])
def test_a_pair_classifier(model_type, trained):
    model, rows = trained(
        "classify", model_type, demo_rows("sentence-transformer", 40), tokens="怎么"
    )
    folder = nlpkit.export(model.folder, "transformers")
    assert folder.name == "run-transformers"
    theirs = transformers.pipeline("text-classification", str(folder), top_k=None)
    for first, second, _ in rows[:4]:
        scores = {
            own["label"]: own["score"] for own in theirs({"text": first, "text_pair": second})
        }
        [ours] = model.predict([(first, second)])
        assert scores == pytest.approx(ours["probabilities"], abs=1e-5)


def test_a_tagger(trained):
    model, rows = trained("tag", "bert", max_steps=60)
    folder = nlpkit.export(model.folder, "transformers")
    theirs = transformers.pipeline("ner", str(folder), aggregation_strategy="simple")
    text = rows[0][0]
    spans = [(own["start"], own["end"], own["entity_group"]) for own in theirs(text)]
    # transformers takes each word's likeliest tag.
    model = nlpkit.load(model.folder, precision="fp32", tag_decoding="greedy")
    assert spans == [(own["start"], own["end"], own["label"]) for own in model.predict(text)] != []


@pytest.mark.parametrize("decoder", ["greedy", "beam"])
@pytest.mark.parametrize("model_type", ["pegasus", "bart", "t5", "mt5", "gpt2"])
def test_a_summariser(model_type, decoder, trained):
    model, rows = trained("pegasus", model_type, decoder=decoder, min_length=6)
    folder = nlpkit.export(model.folder, "transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    auto = "AutoModelForCausalLM" if model_type == "gpt2" else "AutoModelForSeq2SeqLM"
    theirs = getattr(transformers, auto).from_pretrained(folder)
    for text, _ in rows[:3]:
        inputs = tokenizer(text, return_tensors="pt")
        ids = theirs.generate(**inputs)[0, inputs.input_ids.shape[1] * (model_type == "gpt2") :]
        assert model.task.tokenizer.decode(ids.tolist()) == model.predict(text) != ""


@pytest.mark.parametrize("model_type", ["bert", "roberta", "t5", "gpt2"])
def test_an_embedder(model_type, trained):
    library = pytest.importorskip("sentence_transformers")
    model, rows = trained(
        "sentence-transformer",
        model_type,
        normalize=True,
        prompt="问",
        max_length=12,
        long_texts="cut",
    )
    folder, texts = nlpkit.export(model.folder, "sentence-transformers"), [r[0] for r in rows[:5]]
    theirs = library.SentenceTransformer(str(folder)).encode(texts)
    np.testing.assert_allclose(theirs, model.embed(texts), atol=1e-5)


def test_a_pretrained_backbone(trained):
    model, _ = trained("ernie-pretrain", "bert", max_steps=2)
    theirs, report = transformers.AutoModelForMaskedLM.from_pretrained(
        folder := nlpkit.export(model.folder, "transformers"), output_loading_info=True
    )
    assert not report["missing_keys"]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("公司公告", return_tensors="pt")
    states = theirs(**inputs, output_hidden_states=True).hidden_states[-1][0].mean(0).detach()
    np.testing.assert_allclose(states, model.embed("公司公告"), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "model_type", "settings", "advice"),
    [
        ("pegasus", "t5", {"copy": True}, "--set copy=false"),
        ("pegasus", "bert", {"copy": False}, "--backbone that generates"),
        ("ernie-gen", "t5", {}, "by infilling"),
        ("classify", "bert", {"tokenizer": "lossless"}, "--tokenizer pretrained"),
    ],
)
def test_what_a_peer_cannot_express_is_refused(
    task, model_type, settings, advice, trained, tmp_path
):
    model, _ = trained(task, model_type, max_steps=1, max_length=32, **settings)
    with pytest.raises(NlpkitError, match=advice):
        nlpkit.export(model.folder, "transformers")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backbone", "run"]


def test_a_published_language_model_stays_one(tmp_path):
    source = tiny_for(tmp_path / "gpt2", "gpt2", [], architectures=["GPT2LMHeadModel"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(nlpkit.export(source, "transformers"))
    task, text = nlpkit.load(source).task, "a [SEP] b"
    assert [tokenizer(text).input_ids] == task.enclosed(task.tokenizer.encode([text]))
    assert tokenizer.model_max_length == task.max_length == 128


def test_an_export_takes_nothing_from_a_stopped_one(tiny_bert, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    (tmp_path / ".out.partial" / "model.safetensors").write_text("another model")
    folder = nlpkit.export(tiny_bert, "paddlenlp", tmp_path / "out")
    assert not (folder / "model.safetensors").exists()
    assert nlpkit.load(folder).dimension == 32
