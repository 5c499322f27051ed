"""A published model gives transformers' result, by its files alone, or is refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import Entry, registry
from nlpkit.core.task import TaskState
from nlpkit.engine.files import write_json
from nlpkit.plugins.backbones.architectures.encoder import Encoder
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.testing import tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["a b", "c d e f g h i", "j k l m", "n o"]
ROWS = [(text, "a") for text in TEXTS]
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "t5": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
}
T5_TASKS = {
    "summarization": {
        **{"prefix": "summarize: ", "num_beams": 2, "length_penalty": 2.0},
        **{"min_length": 6, "max_length": 9, "no_repeat_ngram_size": 1},
    },
    "translation_en_to_de": {
        **{"prefix": "translate English to German: ", "num_beams": 2, "max_length": 13}
    },
}


def generator(folder, model_type="gpt2", generation=None, **config):
    ids = {"eos_token_id": 3, "pad_token_id": 0, "bos_token_id": 2}
    tiny_model(folder, model_type, architectures=[CLASSES[model_type]], **ids | config)
    if generation is not None:
        start = {} if model_type == "gpt2" else {"decoder_start_token_id": 0}
        write_json(folder / "generation_config.json", ids | start | generation)
    return folder


def load(folder, **settings):
    """A model whose outputs are ids."""
    model = nlpkit.load(folder, precision="fp32", **settings)
    model.task.spell = lambda source, output: output
    return model


def their_outputs(folder, model, texts=TEXTS, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    peer = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    ends, outputs = np.ravel(peer.generation_config.eos_token_id).tolist(), []
    for ids in model.task.enclosed(model.task.tokenizer.encode(texts)):
        source = torch.tensor([ids])
        output = peer.generate(source, attention_mask=torch.ones_like(source), **options)[0]
        new = output[1 if config.is_encoder_decoder else len(ids) :].tolist()
        outputs.append([token for token in new if token not in ends])
    return outputs


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("case", ["end", "ends", "ends, later", "bad words", "start"])
def test_a_models_own_token_ids_are_applied(case, beams, model_type, tmp_path):
    usual = {"num_beams": beams, "max_new_tokens": 8, "no_repeat_ngram_size": 1}
    before = load(generator(tmp_path, model_type, usual)).predict(TEXTS)
    seen = [output[n] for n, output in enumerate(before)]
    own = {
        "end": {"eos_token_id": seen[2]},
        "ends": {"eos_token_id": [3, *seen[1:]]},
        "ends, later": {"eos_token_id": [3, *seen], "min_new_tokens": 3},
        "bad words": {"bad_words_ids": [[token] for token in seen]},
        "start": {"decoder_start_token_id": 9},
    }[case]
    model = load(generator(tmp_path, model_type, usual | own))
    expected = their_outputs(tmp_path, model)
    assert (expected == before) == ((case, model_type) == ("start", "gpt2"))
    assert model.predict(TEXTS) == expected
    for decoder in ("speculative",) if beams == 1 else ():
        assert model.varied(decoder=decoder).predict(TEXTS) == expected
    if beams == 1:
        assert model.varied(decoder="sampling", top_k=1).predict(TEXTS) == expected


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "off"),
    [
        ("encoder_repetition_penalty", 1.4, 1.0),
        ("num_beam_groups", 2, 1),
        ("stop_strings", ["."], []),
        ("bad_words_ids", [[7], [8, 9]], False),
        ("exponential_decay_length_penalty", [3, 1.5], 0),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_until_it_is_turned_off(
    key, value, off, in_config, tmp_path
):
    own = {key: value, "max_new_tokens": 4}
    folder = generator(tmp_path / "own", **own if in_config else {"generation": own})
    for given in ({}, {key: value}):
        with pytest.raises(NlpkitError, match=f"can't apply.*{key}.*--set {key}="):
            nlpkit.load(folder, **given)
    plain = generator(tmp_path / "plain", generation={"max_new_tokens": 4})
    assert load(folder, **{key: off}).predict(TEXTS) == load(plain).predict(TEXTS)
    flag = invoke("predict", folder, "a b").stderr.split()[-1]
    assert invoke("predict", folder, "a b", "--set", flag).exit_code == 0


def test_an_unheard_of_setting_is_refused_but_the_model_can_be_trained(tmp_path):
    folder = generator(tmp_path / "own", generation={"rhyme_bonus": 2, "eos_token_id": [9, 3]})
    with pytest.raises(NlpkitError, match="--set rhyme_bonus=0"):
        nlpkit.load(folder)
    run = nlpkit.run("pegasus", ROWS, backbone=folder, max_steps=1, out=tmp_path / "run")
    assert nlpkit.load(run.path).task.end_ids == [3]


def test_transformers_defaults_and_sampling_change_nothing(tmp_path):
    defaults = transformers.GenerationConfig()
    spelled = defaults.to_dict() | defaults._get_default_generation_params()
    spelled |= {"eos_token_id": 3, "do_sample": True, "temperature": 0.7, "max_new_tokens": 4}
    model = load(generator(tmp_path, generation=spelled))
    assert model.predict(TEXTS) == their_outputs(tmp_path, model, do_sample=False)


def test_a_generation_config_replaces_the_settings_in_the_config(tmp_path):
    generator(tmp_path, generation={"max_new_tokens": 6}, num_beams=3, no_repeat_ngram_size=1)
    model = load(tmp_path)
    assert model.predict(TEXTS) == their_outputs(tmp_path, model)


@pytest.mark.parametrize("name", ["flan-t5-small", "assistant"])
@pytest.mark.parametrize("layers", ["relu", "gated-gelu"])
def test_t5s_tasks_follow_its_files_and_not_its_name(name, layers, tmp_path):
    own = {"feed_forward_proj": layers, "task_specific_params": T5_TASKS}
    folder = generator(tmp_path / name, "t5", {"max_new_tokens": 5}, **own)
    if layers == "relu":
        generator(folder, "t5", {}, **own)
    model, options = load(folder), dict(T5_TASKS["summarization"]) if layers == "relu" else {}
    prefix = options.pop("prefix", "")
    texts = [prefix + text for text in TEXTS]
    assert model.predict(TEXTS) == their_outputs(folder, model, texts, **options)


def test_t5_translates_with_the_settings_for_translating(tmp_path):
    model = load(generator(tmp_path, "t5", {}, task_specific_params=T5_TASKS))
    options = dict(T5_TASKS["translation_en_to_de"])
    texts = [options.pop("prefix") + "a b"]
    assert model.predict([*texts, "a"])[:1] == their_outputs(tmp_path, model, texts, **options)
    assert len(model.varied(max_target_length=2).predict(texts[0])) == 2


def test_an_output_that_is_cut_off_is_reported(tmp_path, caplog):
    load(generator(tmp_path, "bart", {"max_new_tokens": 3, "min_new_tokens": 3})).predict("a")
    assert "raise max_target_length" in caplog.text
    load(generator(tmp_path, generation={}), max_target_length=200, min_length=200).predict(
        "a " * 120
    )
    assert "lower max_source_length" in caplog.text


def change_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


@pytest.mark.parametrize("sign", ["weights", "architectures"])
def test_bert_under_robertas_model_type_is_bert(sign, tmp_path):
    bert = save_tiny_bert(tmp_path / "bert")
    folder = shutil.copytree(bert, tmp_path / "other")
    change_config(folder, model_type="roberta", pad_token_id=1)
    if sign == "weights":
        weights = load_file(bert / "model.safetensors")
        save_file({f"bert.{k}": v for k, v in weights.items()}, folder / "model.safetensors")
    else:
        change_config(folder, architectures=["BertModel"])
    model = nlpkit.load(folder, precision="fp32")
    peer = transformers.BertModel.from_pretrained(bert)
    ids = transformers.BertTokenizer.from_pretrained(bert)("你好", return_tensors="pt")
    expected = peer(**ids).last_hidden_state[0].mean(0).detach().numpy()
    ours = model.embed("你好")
    np.testing.assert_allclose(
        ours / np.linalg.norm(ours), expected / np.linalg.norm(expected), atol=1e-5
    )


@pytest.mark.parametrize(
    ("model_type", "key", "value", "message"),
    [
        ("bert", "is_decoder", True, "is_decoder.*bridge"),
        ("ernie", "task_id", 1, "task_id.*bridge"),
        ("gpt2", "is_causal", False, "is_causal.*bridge"),
        ("bert", "quantization_config", {"load_in_8bit": True}, "quantized"),
    ],
)
def test_a_config_that_asks_for_another_computation_is_refused(
    model_type, key, value, message, tmp_path
):
    with pytest.raises(NlpkitError, match=message):
        nlpkit.load(tiny_model(tmp_path, model_type, **{key: value}))


def test_t5s_saved_activation_is_used(tmp_path):
    generator(tmp_path, "t5", {"max_new_tokens": 8, "no_repeat_ngram_size": 1})
    before = load(tmp_path).predict(TEXTS)
    change_config(tmp_path, dense_act_fn="silu")
    model = load(tmp_path)
    assert model.predict(TEXTS) == their_outputs(tmp_path, model) != before


def test_gpt2s_own_output_table_is_used(tmp_path):
    weights = load_file(generator(tmp_path, generation={"max_new_tokens": 4}) / "model.safetensors")
    weights = {f"transformer.{name}": value for name, value in weights.items()}
    weights["lm_head.weight"] = weights["transformer.wte.weight"][::-1].copy()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(tmp_path)
    assert model.predict(TEXTS) == their_outputs(tmp_path, model)


class Answering(Classify):
    @classmethod
    def adopt(cls, checkpoint, folder):
        if checkpoint.config.get("architectures") != ["BertForAnswering"]:
            return TaskState()
        raise NlpkitError("The plugin took it.")


@pytest.mark.parametrize("order", [1, -1])
def test_a_published_models_task_does_not_depend_on_the_order_of_plugins(
    order, tmp_path, monkeypatch
):
    entries = [*registry()._entries, Entry("task", "plugin", "answer", f"{__name__}:Answering")]
    monkeypatch.setattr(registry(), "_entries", entries[::order])
    assert nlpkit.load(generator(tmp_path / "a")).choices.task_name == "ernie-gen"
    assert nlpkit.load(save_tiny_bert(tmp_path / "b")).choices.task_name == "sentence-transformer"
    with pytest.raises(NlpkitError, match="The plugin took it"):
        nlpkit.load(save_tiny_bert(tmp_path / "c", architectures=["BertForAnswering"]))


def test_a_backbone_names_the_tokenizer_that_reads_its_folders(tiny_bert, monkeypatch):
    monkeypatch.setattr(Encoder, "tokenizer_name", "absent")
    with pytest.raises(NlpkitError, match="Unknown tokenizer 'absent'"):
        nlpkit.load(tiny_bert)
