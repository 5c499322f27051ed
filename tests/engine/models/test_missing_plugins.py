"""A run that is loaded without one of its plugins says what to install."""

import json
import shutil
from dataclasses import replace

import pytest
from support import CHARACTERS, in_new_process, invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import Entry, registry
from nlpkit.plugins.backbones.architectures.encoder import Encoder

ROWS = [(character * 3, character) for character in CHARACTERS[:8]]
BUILT_IN = {"task": "ernie-gen", "tokenizer": "lossless", "decoder": "greedy", "metric": "bleu"}
KINDS = [*BUILT_IN, "backbone"]


class OwnEncoder(Encoder):
    def __init__(self, checkpoint, backend, changes):
        super().__init__(typed(checkpoint, "bert"), backend, changes)

    def checkpoint(self):
        return typed(super().checkpoint(), "own")


def typed(checkpoint, model_type):
    return replace(checkpoint, config=checkpoint.config | {"model_type": model_type})


def install(monkeypatch, kinds):
    """For each kind, the package nlpkit-KIND offers a built-in class under the name "own"."""
    targets = {e.kind: e.target for e in registry()._entries if BUILT_IN.get(e.kind) == e.name}
    targets["backbone"] = f"{__name__}:OwnEncoder"
    entries = [Entry(kind, f"nlpkit-{kind}", "own", targets[kind]) for kind in kinds]
    monkeypatch.setattr(registry(), "_entries", registry()._entries + entries)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    backbone = save_tiny_bert(folder / "bert")
    config = backbone / "config.json"
    config.write_text(config.read_text().replace('"bert"', '"own"'))
    with pytest.MonkeyPatch.context() as monkeypatch:
        install(monkeypatch, KINDS)
        own = dict.fromkeys(("tokenizer", "decoder", "metric"), "own")
        return nlpkit.run("own", ROWS, backbone=backbone, max_steps=1, out=folder / "a", **own).path


@pytest.mark.parametrize("missing", KINDS)
def test_the_error_names_the_package(missing, run, monkeypatch):
    install(monkeypatch, set(KINDS) - {missing})
    with pytest.raises(NlpkitError, match=f"the {missing} 'own'.* package 'nlpkit-{missing}'"):
        nlpkit.load(run)


def test_a_process_that_never_had_the_plugin_names_it(run):
    done = in_new_process("predict", run, "你好")
    assert done.returncode == 2 and "'nlpkit-task'" in done.stderr


def test_a_run_that_recorded_no_package_says_that_a_plugin_is_missing(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "old") / "run.json"
    described = json.loads(path.read_bytes())
    assert described.pop("plugins") and described["format"] == 1
    path.write_text(json.dumps(described))
    with pytest.raises(NlpkitError, match=r"'own', whose plugin is missing\. Install the"):
        nlpkit.load(path.parent)


def test_a_missing_decoder_and_metric_can_be_replaced(run, monkeypatch):
    install(monkeypatch, ["task", "backbone", "tokenizer"])
    assert "--set metric=NAME" in invoke("predict", run, "你", "--decoder", "beam").stderr
    done = invoke("predict", run, "你", "--decoder", "greedy", "--set", "metric=rouge")
    assert done.exit_code == 0, done.stderr
    assert "bleu" in nlpkit.load(run, decoder="greedy", metric="bleu").evaluate(ROWS).metrics
