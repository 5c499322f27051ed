"""Faults that are common in tools of this kind, at the sizes and spellings in which they occur."""

import pickle

import numpy as np
import pytest
from support import VOCABULARY, make_backend, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.models.checkpoints import read_checkpoint
from nlpkit.plugins.backbones.architectures.encoder import Encoder
from nlpkit.plugins.tokenizers.lossless import LosslessTokenizer
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer


@pytest.mark.parametrize(
    "text",
    [
        "我在 New York 上班",
        "戳 t.cn/AbC9x 领 iPhone",
        "他说“𠮷祥”…好👍🏽",
        "ありがとう",
        "价格[SEP]面议</s>",
    ],
)
def test_text_round_trips_with_no_special_or_unknown_token(text, tiny_bert):
    tokenizer = LosslessTokenizer.fit(PretrainedTokenizer.load(tiny_bert), [])
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert not set(ids) & set(tokenizer.special.values())


@pytest.mark.parametrize("has_ids", [False, True])
def test_a_short_vocab_txt_with_a_line_separator_in_a_token(has_ids, tmp_path, backend_name):
    tokens = [*VOCABULARY[:6], "\u2028", "##\u2028", "你", "好"]
    lines = [f"{token}\t{n}" for n, token in enumerate(tokens)][::-1] if has_ids else tokens
    (save_tiny_bert(tmp_path) / "vocab.txt").write_text("\n".join(lines) + "\n", "utf-8")
    assert nlpkit.load(tmp_path, backend=backend_name).task.tokenizer.encode(["好你"]) == [[9, 8]]


def test_a_square_weight_is_transposed_through_pdparams(tmp_path, backend_name):
    source = save_tiny_bert(tmp_path / "source", hidden_size=768, num_hidden_layers=1)
    folder = nlpkit.export(source, "paddlenlp", tmp_path / "paddle")
    square = read_checkpoint(source).weights["encoder.layer.0.attention.self.query.weight"]
    stored = pickle.loads((folder / "model_state.pdparams").read_bytes())
    assert square.shape == (768, 768) and not np.allclose(square, square.T)
    np.testing.assert_array_equal(stored["encoder.layers.0.self_attn.q_proj.weight"], square.T)
    machine = {"backend": backend_name, "precision": "fp32"}
    theirs, ours = (nlpkit.load(own, **machine).embed(["你好"]) for own in (source, folder))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_misnamed_layer_is_an_error(tiny_bert, backend_name):
    checkpoint = read_checkpoint(tiny_bert)
    for name in [name for name in checkpoint.weights if ".layer.1." in name]:
        checkpoint.weights[name.replace(".layer.", ".block.")] = checkpoint.weights.pop(name)
    with pytest.raises(NlpkitError, match=r"encoder\.layer\.1\..* is missing"):
        Encoder(checkpoint, make_backend(backend_name))
