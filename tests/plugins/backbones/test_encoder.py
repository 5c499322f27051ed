"""The encoder and its checkpoints, against transformers."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import TINY, make_task, save_tiny_bert

from nlpkit import NlpkitError
from nlpkit.core.backbone import Changes
from nlpkit.core.tokens import Tokens
from nlpkit.engine.models.checkpoints import read_checkpoint
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.backbones.architectures.encoder import Encoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SEQUENCES = [[3, 9, 20, 31, 8, 40, 4], [3, 11, 4], [3, 50, 51, 52, 4]]
FAMILIES = {
    "bert": ("bert", {}),
    "bert-untied": ("bert", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    "ernie-1": ("ernie", {"hidden_act": "relu"}),
    "ernie-3": ("ernie", {"use_task_id": True, "type_vocab_size": 4}),
    "roberta": ("roberta", {"type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {}),
    "electra": ("electra", {"embedding_size": 16}),
}


def random_model(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **TINY, **changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def assert_matches(model, encoder, sequences, logit_tolerance=1e-4):
    with torch.no_grad():
        outputs = [model(torch.tensor([ids]), output_hidden_states=True) for ids in sequences]
    ops = encoder.backend
    with ops.inference():
        states = encoder.forward(Tokens.bidirectional(sequences))
        logits = encoder.logits(states)
    expected = np.vstack([output.hidden_states[-1][0] for output in outputs])
    np.testing.assert_allclose(ops.numpy(states), expected, atol=1e-4, rtol=0)
    expected = np.vstack([output.logits[0] for output in outputs])
    np.testing.assert_allclose(ops.numpy(logits), expected, atol=logit_tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_small_random_models(family, backend, tmp_path):
    model = random_model(FAMILIES[family][0], **FAMILIES[family][1])
    model.save_pretrained(tmp_path)
    encoder = Encoder(read_checkpoint(tmp_path), backend)
    assert_matches(model, encoder, SEQUENCES)
    assert_matches(model, Encoder(encoder.checkpoint(), backend), SEQUENCES)


@pytest.mark.weights
@pytest.mark.parametrize("name", ["bert-base-chinese", "roberta-base", "xlm-roberta-base"])
def test_published_weights(name, backend):
    folder = find_model(name)
    texts = ["公司于近日收到中标通知书。" * 12, "The board approved a buyback.", "好"]
    sequences = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    # Logits reach the tens, and sum over 768 states.
    assert_matches(model, Encoder(read_checkpoint(folder), backend), sequences, 2e-3)


def test_layers_keeps_the_first(backend, tmp_path):
    model = random_model("bert")
    model.save_pretrained(tmp_path)
    del model.bert.encoder.layer[1]
    assert_matches(model, Encoder(read_checkpoint(tmp_path), backend, Changes(layers=1)), SEQUENCES)
    with pytest.raises(NlpkitError, match="the backbone has 2"):
        Encoder(read_checkpoint(tmp_path), backend, Changes(layers=3))


def test_unilm_loss_and_gradients_match_a_masked_bert(backend, tiny_bert):
    task = make_task("unilm-sms", tiny_bert, backend, tokenizer="pretrained", copy=False)
    task.settings.label_smoothing = 0.1
    examples = task.encode([("加微信", "加信"), ("你好", "你好学习"), ("天", "")])
    with backend.training(0):
        loss = task.loss(examples)
        loss.backward()

    model = transformers.BertForMaskedLM.from_pretrained(tiny_bert).eval()
    expected = 0
    for source, target, *_ in (example.data for example in examples):
        ids = torch.tensor([3, *source, 4, *target, 4])
        segments = (torch.arange(len(ids)) >= len(source) + 2).long()
        order = segments.cumsum(0)
        mask = torch.where(order[None] <= order[:, None], 0.0, -1e9)[None, None]
        logits = model(ids[None], attention_mask=mask, token_type_ids=segments[None]).logits[0]
        losses = torch.nn.functional.cross_entropy(
            logits[:-1], ids[1:], reduction="none", label_smoothing=0.1
        )
        expected += (losses * segments[1:]).sum()
    expected.backward()

    assert backend.numpy(loss) == pytest.approx(expected.item(), rel=1e-5)
    layer = model.bert.encoder.layer[0]
    for ours, theirs in {
        "words.weight": model.bert.embeddings.word_embeddings.weight,
        "0.expand.weight": layer.intermediate.dense.weight,
        "0.expand.bias": layer.intermediate.dense.bias,
        "0.attention_norm.weight": layer.attention.output.LayerNorm.weight,
        "0.attention_norm.bias": layer.attention.output.LayerNorm.bias,
    }.items():
        gradient = backend.numpy(task.backbone.parameters[ours].grad)
        np.testing.assert_allclose(gradient, theirs.grad, atol=1e-5, err_msg=ours)


@pytest.mark.parametrize("form", ["zip", "legacy", "bf16", "bf16-safetensors", "sharded"])
def test_other_weight_files(form, backend, tmp_path):
    model = random_model("bert").to(torch.bfloat16 if "bf16" in form else torch.float32)
    if form in ("sharded", "bf16-safetensors"):
        model.save_pretrained(tmp_path, max_shard_size="20KB" if form == "sharded" else "1GB")
    else:
        model.config.save_pretrained(tmp_path)
        weights = {
            # Old names, and views that aren't contiguous, as converted checkpoints have.
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): (
                value.T.contiguous().T if value.ndim == 2 else value
            )
            for name, value in model.state_dict().items()
        }
        path = tmp_path / "pytorch_model.bin"
        torch.save(weights, path, _use_new_zipfile_serialization=form != "legacy")
    assert_matches(model.float(), Encoder(read_checkpoint(tmp_path), backend), SEQUENCES)


def test_a_pickle_that_asks_for_code_is_refused(tmp_path):
    class Asks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Asks()))
    with pytest.raises(NlpkitError, match="never runs a model's code"):
        read_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["encoder.layer.1.output.dense.weight", "cls.predictions.bias"])
def test_a_missing_weight_is_named(name, backend, tmp_path):
    path = save_tiny_bert(tmp_path) / "model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != name}, path)
    with pytest.raises(NlpkitError, match=f"{name} is missing"):
        Encoder(read_checkpoint(tmp_path), backend)


def test_truncated_weights_are_refused(tmp_path):
    path = save_tiny_bert(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(NlpkitError, match="Can't read the weights"):
        read_checkpoint(tmp_path)


def test_a_checkpoint_without_a_head_says_so(backend, tmp_path, caplog):
    random_model("electra").electra.save_pretrained(tmp_path)
    Encoder(read_checkpoint(tmp_path), backend)
    assert "no language-model head" in caplog.text


class WithDefaults(Encoder):
    def optional_weights(self, find, rng):
        return {"embedding_norm.bias": np.full(self.width, 7, np.float32)}


@pytest.mark.parametrize("is_stored", [True, False])
def test_an_optional_weight_never_replaces_a_stored_one(is_stored, backend, tiny_bert):
    checkpoint = read_checkpoint(tiny_bert)
    [name] = [name for name in checkpoint.weights if name.endswith("embeddings.LayerNorm.bias")]
    stored = checkpoint.weights[name] if is_stored else checkpoint.weights.pop(name) * 0 + 7
    loaded = WithDefaults(checkpoint, backend).weights["embedding_norm.bias"]
    np.testing.assert_array_equal(backend.numpy(loaded), stored)


def test_a_plugins_encoder_gets_a_new_head_too(backend, tmp_path):
    random_model("electra").electra.save_pretrained(tmp_path)
    assert "head.transform.weight" in WithDefaults(read_checkpoint(tmp_path), backend).parameters
