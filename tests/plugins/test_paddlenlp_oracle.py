"""Checkpoints, tokenizers, exports and the bridge, against PaddleNLP."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    CHARACTERS,
    TESTS,
    TINY,
    VOCABULARY,
    make_backend,
    make_task,
    paddlenlp_python,
    tiny_for,
)

import nlpkit
from nlpkit.core.backbone import Changes
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.plugins.tasks.generation.layouts import PrefixLayout
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer
from nlpkit.testing import TINY_CONFIGS

START, END, MASK = (VOCABULARY.index(token) for token in ("[CLS]", "[SEP]", "[MASK]"))
SOURCE, TARGET = [10, 11, 30, 12, 44], [20, 7, 21, 50]
TEXTS = ["公司中标金额5万元，加微信领红包", "我在 New York 上班。Naïve 𠮷 news", "你好好学习 3.5%"]
ROWS = [("加微信领红包", "加微信"), ("你好", "学习"), ("公司中标", "加微信"), ("天地", "学习")]
ROWS += [(text * times, "学习") for text in TEXTS for times in (2, 3)]


def export_models(root):
    for task, names in (("classify", ("bert", "ernie")), ("pegasus", ("pegasus", "bart"))):
        for name in names:
            backbone = tiny_for(root / f"base-{name}", name, [*ROWS, TEXTS])
            settings = {"max_steps": 3, "lr": 1e-2, "tokens": "中标"}
            run = nlpkit.run(task, ROWS, backbone=backbone, out=root / f"run-{name}", **settings)
            nlpkit.export(run.path, "paddlenlp", root / f"exported-{name}")


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    python, root = paddlenlp_python(), tmp_path_factory.mktemp("paddlenlp")
    case = {
        "sizes": TINY,
        "vocabulary": VOCABULARY,
        "texts": TEXTS,
        "source": [START, *SOURCE, END],
        "target": [START, *TARGET, END],
        "query": MASK,
        **{name: TINY_CONFIGS[name] for name in ("bart", "t5")},
    }
    (root / "case.json").write_text(json.dumps(case), "utf-8")
    (root / "randeng").mkdir()
    made_up = [
        "[PAD]",
        *(f"[unused{n}]" for n in range(1, 100)),
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
    ]
    made_up += [
        *CHARACTERS,
        "公司",
        "金额",
        "万元",
        "好好学习",
        "New",
        "new",
        "york",
        "##s",
        "naive",
        *"35.，。",
    ]
    (root / "randeng" / "vocab.txt").write_text("\n".join(made_up) + "\n", "utf-8")
    export_models(root)
    script = TESTS / "oracles" / "paddlenlp_side.py"
    done = subprocess.run([python, script, root], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return SimpleNamespace(root=root, results=json.loads((root / "results.json").read_text()))


def test_infilling_logits_match_in_one_pass_and_cached(oracle, backend):
    # Their first query predicts the constant [CLS], and we don't compute it.
    folder, expected = oracle.root / "ernie-gen", oracle.results["ernie-gen"][1:]
    task = make_task("ernie-gen", folder, backend, tokenizer="pretrained", copy=False)
    with backend.inference():
        tokens, predicting = task.layout.whole([[START, *SOURCE, END]], [TARGET])
        whole = task.backbone.logits(task.backbone.forward(tokens, wanted=predicting))
        step = task.step([SOURCE], [9])
        cached = [step.start(), *(step.advance(np.array([[token]])) for token in TARGET)]
    np.testing.assert_allclose(backend.numpy(whole), expected, atol=1e-4)
    np.testing.assert_allclose(np.vstack(list(map(backend.numpy, cached))), expected, atol=1e-4)


def logits(folder, backend):
    source = StoredModel(folder)
    checkpoint = source.read(None)[0] if source.run else source.published
    backbone = source.backbone_class(checkpoint, backend, Changes())
    tokens, predicting = PrefixLayout(0, START).whole([[START, *SOURCE, END]], [[*TARGET, END]])
    with backend.inference():
        return backend.numpy(backbone.logits(backbone.forward(tokens, wanted=predicting)))


@pytest.mark.parametrize("name", ["pegasus", "bart", "t5"])
def test_encoder_decoders_that_paddlenlp_saved(name, oracle, backend):
    np.testing.assert_allclose(logits(oracle.root / name, backend), oracle.results[name], atol=1e-4)


def probabilities(folder, backend_name):
    output = nlpkit.load(folder, backend=backend_name, precision="fp32").predict(TEXTS[0])
    return list(output["probabilities"].values())


@pytest.mark.parametrize("name", ["bert", "ernie", "roberta"])
def test_classifiers_that_paddlenlp_saved(name, oracle, backend_name):
    found = probabilities(oracle.root / name, backend_name)
    assert found == pytest.approx(oracle.results[name], abs=1e-5)


def test_paddlenlp_runs_what_is_exported(oracle, backend_name):
    for name in ("bert", "ernie"):
        found = probabilities(oracle.root / f"run-{name}", backend_name)
        assert found == pytest.approx(oracle.results[f"exported-{name}"], abs=1e-5)
        tokenizer = PretrainedTokenizer.load(oracle.root / f"run-{name}")
        assert tokenizer.encode(TEXTS) == oracle.results[f"exported-{name}-ids"]
    for name in ("pegasus", "bart"):
        found = logits(oracle.root / f"run-{name}", make_backend(backend_name))
        np.testing.assert_allclose(found, oracle.results[f"exported-{name}"], atol=1e-4)


@pytest.mark.parametrize("name", ["randeng", "ernie-tiny"])
def test_tokenizers_give_the_same_ids(name, oracle, tmp_path):
    tokenizer = PretrainedTokenizer.load(oracle.root / name)
    tokenizer.save(tmp_path)
    closing = [tokenizer.special["end"]] * (name == "randeng")
    for own in (tokenizer, PretrainedTokenizer.load(tmp_path)):
        assert [ids + closing for ids in own.encode(TEXTS)] == oracle.results[name]
        assert [len(own.offsets(text)) for text in TEXTS] == list(map(len, own.encode(TEXTS)))
    if name == "randeng":
        assert tokenizer.special == {"pad": 0, "end": 1, "gap": 2, "mask": 3, "unk": 100}


@pytest.mark.parametrize("name", ["RoFormer", "Albert"])
def test_the_bridge_embeds_trains_and_refuses(name, oracle):
    difference, accuracy, refusal = oracle.results[name]
    assert difference < 1e-4
    assert accuracy == 1
    assert "It pairs with: classify, tag, sentence-transformer" in refusal


def test_paddlenlps_own_names_are_fetched_and_run_natively(oracle):
    tiny = ["Encoder", "ErnieTinyTokenizer", 1024, "ernie_tiny.pdparams"]
    assert oracle.results["name ernie-tiny"] == tiny
    generator = ["Encoder", "PretrainedTokenizer", 768, "ernie_gen_base.pdparams"]
    assert oracle.results["name ernie-gen-base-en"] == generator
