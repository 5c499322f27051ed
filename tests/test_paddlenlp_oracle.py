import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import TINY, VOCABULARY, make_task, save_tiny_bert

START, END, MASK = (VOCABULARY.index(token) for token in ("[CLS]", "[SEP]", "[MASK]"))
SOURCE, TARGET = [10, 11, 30, 12, 44], [20, 7, 21, 50]
CONFIG = TINY | {"hidden_act": "relu", "type_vocab_size": 4, "layer_norm_eps": 1e-5}
RENAMES = {
    "^word_emb": "embeddings.word_embeddings",
    "^pos_emb": "embeddings.position_embeddings",
    "^sent_emb": "embeddings.token_type_embeddings",
    r"^ln\.": "embeddings.LayerNorm.",
    "encoder_stack.block": "encoder.layer",
    "attn.q": "attention.self.query",
    "attn.k": "attention.self.key",
    "attn.v": "attention.self.value",
    "attn.o": "attention.output.dense",
    "ln1": "attention.output.LayerNorm",
    "ln2": "output.LayerNorm",
    "ffn.i": "intermediate.dense",
    "ffn.o": "output.dense",
    r"^mlm\.": "cls.predictions.transform.dense.",
    "^mlm_ln": "cls.predictions.transform.LayerNorm",
    "^mlm_bias": "cls.predictions.bias",
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    if "NLPKIT_PADDLENLP_PYTHON" not in os.environ:
        pytest.skip("NLPKIT_PADDLENLP_PYTHON is not set")
    folder = save_tiny_bert(tmp_path_factory.mktemp("ernie"), model_type="ernie", **CONFIG)
    unused = {
        "initializer_range": 0.02,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
    }
    case = {
        "config": CONFIG | unused,
        "source": [START, *SOURCE, END],
        "target": [START, *TARGET, END],
        "query": MASK,
    }
    (folder / "case.json").write_text(json.dumps(case))
    script = Path(__file__).parent / "oracles" / "ernie_for_generation.py"
    python = os.environ["NLPKIT_PADDLENLP_PYTHON"]
    subprocess.run([python, script, folder / "case.json", folder / "out.npz"], check=True)
    saved = dict(np.load(folder / "out.npz"))
    logits, weights = saved.pop("logits"), {}
    for name, value in saved.items():
        value = value if "_emb" in name else np.ascontiguousarray(value.T)
        for theirs, ours in RENAMES.items():
            name = re.sub(theirs, ours, name)
        weights[name] = value
    save_file(weights, folder / "model.safetensors")
    # Their first query predicts the constant [CLS], and we don't compute it.
    return folder, logits[1:]


def test_infilling_logits_match_in_one_pass_and_cached(reference, backend):
    folder, expected = reference
    task = make_task("ernie-gen", folder, backend, tokenizer="pretrained", copy=False)
    with backend.inference():
        tokens, predicting = task.layout.whole([[START, *SOURCE, END]], [TARGET])
        whole = task.backbone.logits(backend.take(task.backbone.forward(tokens), predicting))
        step = task.step([SOURCE], [9])
        cached = [step.start(), *(step.advance(np.array([[token]])) for token in TARGET)]
    np.testing.assert_allclose(backend.numpy(whole), expected, atol=1e-4)
    np.testing.assert_allclose(np.vstack(list(map(backend.numpy, cached))), expected, atol=1e-4)
