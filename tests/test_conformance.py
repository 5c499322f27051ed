"""Our plugins pass the kit's checks, and each check catches a plugin that is broken in its way."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import demo_rows

import nlpkit
from nlpkit import testing
from nlpkit.core.registry import registry
from nlpkit.plugins.backbones.architectures.encoder import Encoder, EncoderConfig
from nlpkit.plugins.decoders.greedy import Greedy
from nlpkit.plugins.metrics.edits import ExactMatch
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.plugins.tokenizers.lossless import LosslessTokenizer


def names(kind):
    return [
        entry.name
        for entry in registry().entries(kind)
        if entry.plugin == "nlpkit" and not entry.requires
    ]


@pytest.mark.parametrize("name", names("backbone"))
def test_backbones(name, device, backend):
    testing.check_backbone(name, device=device)


def test_backends(backend_name, device, backend):
    testing.check_backend(backend_name, device)


@pytest.mark.parametrize("name", names("decoder"))
def test_decoders(name):
    testing.check_decoder(name)


@pytest.mark.parametrize("name", names("metric"))
def test_metrics(name):
    takes_numbers = name in ("spearman", "pearson", "mae")
    testing.check_metric(name, *([[1, 2, 3], [3, 1, 2]] if takes_numbers else []))


@pytest.mark.parametrize("name", names("tokenizer"))
def test_tokenizers(name, tmp_path):
    folder = testing.tiny_model(tmp_path, texts=["今天天气很好，我们去公园散步。"])
    with (folder / "vocab.txt").open("a", encoding="utf-8") as file:
        file.write("[unused1]\n[unused2]\n[unused3]\n天气\n")
    lossless = name in ("lossless", "characters", "jieba")
    testing.check_tokenizer(name, backbone=folder, lossless=lossless)


class IdleHead(Classify):
    def build(self):
        super().build()
        self.add_linear("idle", 2, 2)


class MeanLoss(Classify):
    def loss(self, examples):
        return super().loss(examples) / len(examples)


class Sorted(Classify):
    def predict(self, inputs, batch_size):
        return super().predict(sorted(inputs, reverse=True), batch_size)


class Forgetful(Classify):
    def state(self):
        state = super().state()
        return replace(state, weights={name: 0 * value for name, value in state.weights.items()})


class Biased(Classify):
    def loss(self, examples):
        return super().loss(examples) * (1 + ("Paddle" in type(self.backend).__name__))


class Peeking(Encoder):
    def forward(self, tokens, cache=None, wanted=None):
        return super().forward(replace(tokens, reaches=tokens.reaches + 9), cache, wanted)


class Uncached(Encoder):
    def forward(self, tokens, cache=None, wanted=None):
        return super().forward(tokens, None, wanted)


class Leaking(Encoder):
    def forward(self, tokens, cache=None, wanted=None):
        return super().forward(
            replace(tokens, lengths=tokens.lengths.sum(keepdims=True)), cache, wanted
        )


class Unmoved(Encoder):
    def _move_vocabulary(self, *_):
        pass


class Unbounded(Greedy):
    def decode(self, step):
        step.limits = step.limits + 5
        return super().decode(step)


class Unbanned(Greedy):
    def decode(self, step):
        step.banned_ids = []
        return super().decode(step)


class Backwards(ExactMatch):
    higher_is_better = False


class Percent(ExactMatch):
    def compute(self, predictions, references):
        return {"percent": 100 * super().compute(predictions, references)["exact-match"]}


class Parsing(LosslessTokenizer):
    def encode(self, texts):
        end = [self.special["end"]]
        return [
            ids + end * ("[SEP]" in t) for ids, t in zip(super().encode(texts), texts, strict=True)
        ]


class Reordered(LosslessTokenizer):
    def save(self, folder):
        self._stored["pieces"].reverse()
        super().save(folder)


BROKEN = [
    ("task", IdleHead, "gradients reach every parameter, but not task.idle"),
    ("task", MeanLoss, "sum of its examples"),
    ("task", Sorted, "same output in a batch as alone"),
    ("task", Forgetful, "saved and loaded"),
    ("task", Biased, "backends give the same loss"),
    ("backbone", Peeking, "what its reach allows"),
    ("backbone", Uncached, "cached steps"),
    ("backbone", Leaking, "in a batch as alone"),
    ("backbone", Unmoved, "follow their tokens"),
    ("decoder", Unbounded, "limit"),
    ("decoder", Unbanned, "banned"),
    ("metric", Backwards, "higher_is_better"),
    ("metric", Percent, "within 0 and 1"),
    ("tokenizer", Parsing, "stays text"),
    ("tokenizer", Reordered, "same ids"),
]


@pytest.fixture
def offer(monkeypatch):
    """Registers a class for one test."""
    monkeypatch.setattr(registry(), "_entries", list(registry()._entries))

    def add(kind, name, plugin):
        monkeypatch.setitem(sys.modules, "offered", SimpleNamespace(plugin=plugin))
        hook = nlpkit.hookimpl(lambda register: register(name, "offered:plugin"))
        registry().add_plugin(type("Plugin", (), {f"register_{kind}s": staticmethod(hook)})(), name)

    return add


@pytest.mark.parametrize(("kind", "plugin", "promise"), BROKEN, ids=[b[1].__name__ for b in BROKEN])
def test_a_broken_plugin_is_caught(kind, plugin, promise, offer, monkeypatch):
    if plugin is Biased:
        pytest.importorskip("paddle"), pytest.importorskip("torch")
    monkeypatch.setattr(EncoderConfig, "family", "bert")
    offer(kind, "broken", plugin)
    arguments = {
        "task": {"rows": demo_rows("classify", 8), "model_types": ["bert"]},
        "backbone": testing.TINY_CONFIGS["bert"],
    }
    with pytest.raises(AssertionError, match=promise):
        getattr(testing, f"check_{kind}")("broken", **arguments.get(kind, {}))


@pytest.mark.parametrize("model_types", [["gpt2", "t5"], []])
def test_a_task_that_no_model_type_suits_does_not_pass(model_types):
    with pytest.raises(AssertionError, match="can do masking"):
        testing.check_task("ernie-pretrain", model_types=model_types)


def test_a_broken_backend_is_caught(backend_name, offer):
    class Uncentred(registry().load("backend", backend_name)):
        def layer_norm(self, x, weight, bias, eps):
            return super().layer_norm(x, weight, None, eps)

    offer("backend", "broken", Uncentred)
    with pytest.raises(AssertionError, match="layer_norm equals NumPy's"):
        testing.check_backend("broken")


def test_a_misspelt_setting_is_not_passed_over():
    with pytest.raises(nlpkit.NlpkitError, match="Did you mean 'max_length'"):
        testing.check_task("classify", model_types=["bert"], max_lenght=32)


def test_numpy_numbers_in_an_output_may_differ_by_rounding(offer):
    class Rounding(Classify):
        def predict(self, inputs, batch_size):
            outputs = super().predict(inputs, batch_size)
            return [o | {"score": np.float32(o["score"] + 1e-6 * len(inputs))} for o in outputs]

    offer("task", "rounding", Rounding)
    assert testing.check_task("rounding", demo_rows("classify", 8), model_types=["bert"])
