"""PEGASUS, BART, T5 and GPT-2 against transformers."""

import json
from functools import cache

import numpy as np
import pytest
from support import invoke

import nlpkit
from nlpkit.core.backbone import Changes
from nlpkit.core.registry import registry
from nlpkit.engine.models.checkpoints import read_checkpoint
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.tasks.generation.layouts import PrefixLayout
from nlpkit.testing import TINY_CONFIGS, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SOURCES = [[*np.random.default_rng(0).integers(5, 60, 150), 1], [7, 8, 1]]
TARGETS = [[9, 10, 11], list(range(10, 50))]
VARIANTS = {
    "pegasus": ("pegasus", {}),
    "randeng": ("pegasus", {"scale_embedding": True, "activation_function": "relu"}),
    "pegasus-untied": ("pegasus", {"tie_word_embeddings": False}),
    "bart": ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}),
    "t5": ("t5", {"d_kv": 6}),
    "t5-1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {}),
    "gpt2": ("gpt2", {}),
}
ARTICLES = [
    "The city council voted on Tuesday to turn the old rail yard into a public park, ending a "
    "dispute that had run for nine years. Work starts in May and will cost 14 million dollars. "
    "The plan keeps two brick sheds, which will hold a market and a library. Opponents, who wanted "
    "housing on the site, said that rents had risen by a third since 2019 and that they may sue.",
    "A storm closed the harbour on Friday, and ferries will not sail until Monday.",
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_on_small_random_models(variant, backend, tmp_path):
    model_type, changes = VARIANTS[variant]
    sizes = TINY_CONFIGS[model_type] | changes | {"decoder_start_token_id": 0, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config).eval()
    with torch.no_grad():
        for name, value in model.state_dict().items():
            value.add_(torch.randn_like(value) * 0.1 * ("embed_positions" not in name))
    model.save_pretrained(tmp_path)
    expected = torch.cat(
        [
            model(torch.tensor([s]), decoder_input_ids=torch.tensor([[0, *t]])).logits[0]
            if config.is_encoder_decoder
            else model(torch.tensor([s + t])).logits[0, len(s) - 1 :]
            for s, t in zip(SOURCES, TARGETS, strict=True)
        ]
    )
    labels = np.arange(len(expected))
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels), reduction="sum").backward()

    kind = registry().load("backbone", model_type)
    saved = kind(read_checkpoint(tmp_path), backend, Changes()).checkpoint()
    backbone = kind(saved, backend, Changes(dropout=0.0))
    tokens, predicting = PrefixLayout(0, backbone.decoder_start).whole(SOURCES, TARGETS)
    with backend.training(0):
        logits = backbone.logits(backbone.forward(tokens, wanted=predicting))
        backend.sum(backend.cross_entropy(logits, labels)).backward()
    np.testing.assert_allclose(backend.numpy(logits), expected.detach(), atol=1e-4, rtol=1e-4)
    gradient = backend.numpy(backbone.parameters["words.weight"].grad)
    embeddings = (
        model.get_encoder() if config.is_encoder_decoder else model
    ).get_input_embeddings()
    # transformers keeps the padding token's row, 0 or 1, from learning.
    np.testing.assert_allclose(gradient[2:], embeddings.weight.grad[2:], atol=1e-3, rtol=1e-3)


PROMPTS = ["a b", "c d e f g h i", "j k l m", "n o", "p q r s t u v w x y z"]


def published_decoder(folder, ends_early, **lengths):
    """A random GPT-2 that would end at once, or else hardly ever."""
    tiny_model(folder, "gpt2")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    model.config.eos_token_id = model.config.bos_token_id = 3
    with torch.no_grad():
        direction = torch.full((model.config.n_embd,), 0.5)
        model.transformer.ln_f.bias.copy_(direction / 2)
        model.transformer.wte.weight[3] = direction * (1 if ends_early else -1)
    model.generation_config = transformers.GenerationConfig(eos_token_id=3, **lengths)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("task", ["ernie-gen", "pegasus"])
@pytest.mark.parametrize(
    ("ends_early", "ours", "theirs", "counts"),
    [
        (False, {}, {}, [11, 6, 9, 11, 2]),
        (True, {}, {}, [6, 1, 4, 6, 0]),
        (False, {"max_target_length": 12}, {"max_new_tokens": 12}, [12] * 5),
        (True, {"min_length": 1}, {"min_new_tokens": 1}, [1] * 5),
    ],
)
def test_a_decoders_own_lengths_count_its_prompt(
    ends_early, ours, theirs, counts, task, beams, backend_name, tmp_path
):
    peer = published_decoder(tmp_path, ends_early, max_length=14, min_length=9, num_beams=beams)
    model = nlpkit.load(tmp_path, task=task, backend=backend_name, precision="fp32", **ours)
    model.task.spell = lambda source, output: output
    expected = []
    for ids in model.task.enclosed(model.task.tokenizer.encode(PROMPTS)):
        output = peer.generate(torch.tensor([ids]), **theirs)[0, len(ids) :].tolist()
        expected.append([token for token in output if token != 3])
    assert model.predict(PROMPTS) == expected
    assert list(map(len, expected)) == counts


def test_a_decoders_own_lengths_are_enforced_exported_and_left_behind_by_training(tmp_path):
    folder = tmp_path / "published"
    published_decoder(folder, False, max_length=12, min_length=9)
    with pytest.raises(nlpkit.NlpkitError, match=r"max_length is 12 .* has 12.*max_target_length"):
        nlpkit.load(folder).predict(PROMPTS)
    exported = nlpkit.export(folder, "transformers") / "generation_config.json"
    lengths = {k: v for k, v in json.loads(exported.read_text()).items() if k[:3] in ("max", "min")}
    assert lengths == {"max_length": 12, "min_length": 9}
    rows = [(prompt, "a") for prompt in PROMPTS]
    run = nlpkit.run("pegasus", rows, backbone=folder, max_steps=1, out=tmp_path / "run")
    assert nlpkit.load(run.path).task.total_lengths == {}


def test_a_continuation_says_whether_it_begins_a_word(tmp_path):
    published_decoder(tmp_path, False)
    task = nlpkit.load(tmp_path).task
    [source, [word, ending], [comma]] = task.tokenizer.encode(["a b", "cs", ","])
    spelled = [task.spell(source, [token, word]) for token in (word, ending, comma)]
    assert spelled == [" c c", "s c", ", c"]


@cache
def their_outputs(name):
    """transformers' greedy and beam outputs, with the model's own settings for summaries."""
    folder = find_model(name)
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(folder)
    own = dict((getattr(config, "task_specific_params", None) or {}).get("summarization", {}))
    own = {} if name.startswith("flan") else own
    prefix = own.pop("prefix", "")
    own = {k: v for k, v in own.items() if k != "max_length"} or {"no_repeat_ngram_size": 3}
    expected = {}
    for beams in (1, 4):
        for article in ARTICLES:
            ids = tokenizer(prefix + article, return_tensors="pt").input_ids
            options = own | {"num_beams": beams, "max_new_tokens": 64, "do_sample": False}
            output = model.generate(ids, **options)[
                0, 1 if config.is_encoder_decoder else ids.shape[1] :
            ]
            output = output.tolist()
            ends = output[-1] == config.eos_token_id
            expected.setdefault(beams, []).append(output[: len(output) - ends])
    return expected


@pytest.mark.weights
@pytest.mark.parametrize("name", ["t5-small", "flan-t5-small", "bart-large-cnn", "distilgpt2"])
def test_published_models_generate_token_for_token(name, backend_name, device, backend):
    expected = their_outputs(name)
    given = {"no_repeat_ngram": 3} if name in ("distilgpt2", "flan-t5-small") else {}
    machine = {"backend": backend_name, "device": device, "precision": "fp32"}
    model = nlpkit.load(name, task="pegasus", max_target_length=64, **machine, **given)
    model.task.tokenizer.decode = list
    for decoder, beams in (("greedy", 1), ("speculative", 1), ("beam", 4)):
        assert model.varied(decoder=decoder).predict(ARTICLES) == expected[beams], decoder


@pytest.mark.weights
def test_a_published_summariser_needs_no_training(tmp_path):
    (tmp_path / "a.txt").write_text(f"{ARTICLES[0]}\n\n")
    done = invoke(
        "predict", "google-t5/t5-small", "--task", "pegasus", "--input", tmp_path / "a.txt"
    )
    summary, empty = done.stdout.splitlines()
    assert "park" in summary and 20 < len(summary.split()) < len(ARTICLES[0].split())
    assert empty == ""
    assert nlpkit.load("distilgpt2", max_target_length=4).predict("One, two, three,").strip()


def test_check_does_not_call_an_unread_head_missing(tiny_bert, caplog):
    with caplog.at_level("INFO", "nlpkit"):
        nlpkit.check("unilm-sms", [("你好", "天地")], backbone=tiny_bert)
    assert "Vocabulary" in caplog.text
    assert "language-model head" not in caplog.text


@pytest.mark.weights
def test_t5_follows_an_instruction_that_a_text_brings(caplog):
    model = nlpkit.load("t5-small", precision="fp32")
    texts = ["translate English to German: The house is wonderful.", f"summarize: {ARTICLES[0]}"]
    translation, summary = model.predict(texts)
    assert (translation, caplog.text.count("is put before")) == ("Das Haus ist wunderbar.", 0)
    assert (model.predict(ARTICLES[0]), caplog.text.count("is put before")) == (summary, 1)
    other = nlpkit.load("t5-small", precision="fp32", prefix="")
    assert other.predict("cola sentence: The book is good.") == "acceptable"
    flan = nlpkit.load("flan-t5-small", precision="fp32")
    assert flan.predict("Is this review positive or negative? I loved it.") == "positive"
