"""Tiny offline models, and short ways to build things."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from nlpkit import NlpkitError
from nlpkit.cli import main
from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.registry import registry
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.plugins.backbones.architectures.encoder import Encoder
from nlpkit.testing import tiny_model

TESTS = Path(__file__).parent
CHARACTERS = "天地人你我他好学习公司合同中标金额万元加微信电话点击领红包送上班在说"
VOCABULARY = [
    *("[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *CHARACTERS,
    *"abcdefghijklmnopqrstuvwxyz0123456789,.，。[]",
    *("##好", "##s", "new", "york"),
]
TINY = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 160,
}


def save_tiny_bert(folder, scale=0.05, **changes):
    config = {"model_type": "bert", **TINY, **changes}
    backend = make_backend("torch" if find_spec("torch") else "paddle")
    random = Encoder(Checkpoint(config, {}), backend, Changes(random_seed=0))
    rng = np.random.default_rng(0)
    weights = {
        name: (rng.normal(0, scale, value.shape) + name.endswith("LayerNorm.weight")).astype("f4")
        for name, value in random.checkpoint().weights.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", "utf-8")
    return folder


def make_backend(name, device="cpu", precision="fp32", **settings):
    try:
        kind = registry().load("backend", name)
        return kind(device, precision, kind.Settings(**settings))
    except NlpkitError as error:
        if "No GPU" in str(error) or "not installed" in str(error):
            pytest.skip(str(error).partition(".")[0])
        raise


def make_task(name, backbone, backend, tokenizer="lossless", dropout=0.0, rows=None, **settings):
    """An untrained task. Its head is random too, so that every path affects the result."""
    recipe = TrainingSettings(backbone=backbone, tokenizer=tokenizer, dropout=dropout)
    task, _ = prepare_task(choose(name, settings), recipe, backend, rows or [("天" * 64, "地")])
    rng = np.random.default_rng(1)
    for value in task.parameters.values():
        noise = backend.tensor(rng.normal(0, 0.2, value.shape).astype("f4"))
        with backend.inference():
            value.add_(noise)
    return task


def real_data(name):
    if "NLPKIT_DATA" not in os.environ:
        pytest.skip("NLPKIT_DATA is not set")
    return Path(os.environ["NLPKIT_DATA"]) / name


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin)


def in_new_process(*arguments, before="", after="", **environment):
    code = f"import sys\n{before}\nfrom nlpkit.cli import main\ntry: main()\nfinally: {after or 0}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def paddlenlp_python():
    if "NLPKIT_PADDLENLP_PYTHON" not in os.environ:
        pytest.skip("NLPKIT_PADDLENLP_PYTHON is not set")
    return os.environ["NLPKIT_PADDLENLP_PYTHON"]


def demo_rows(task, count):
    return registry().load("task", task).demo()[:count]


def tiny_for(folder, model_type, rows, **config):
    return tiny_model(folder, model_type, (text for row in rows for text in row), **config)
