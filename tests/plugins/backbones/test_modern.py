"""Llama, Qwen, ERNIE 4.5, ModernBERT, DistilBERT and MPNet against transformers."""

import json

import numpy as np
import pytest
from simulated import simulated_gpu
from support import make_backend

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.backbone import Changes
from nlpkit.core.registry import registry
from nlpkit.core.tokens import Tokens
from nlpkit.engine.models.checkpoints import read_checkpoint
from nlpkit.plugins.tasks.generation.layouts import PrefixLayout
from nlpkit.testing import TINY_CONFIGS, check_backbone, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [np.random.default_rng(0).integers(5, 60, 150).tolist(), [7, 8, 9], list(range(10, 50))]
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
# Each is spelled as its published config.json is, which transformers would respell on saving.
VARIANTS = {
    "llama-2": ("llama", {"num_key_value_heads": 4, "head_dim": None, "rope_scaling": None}),
    "llama-3.2": (
        "llama",
        {"rope_scaling": LLAMA_3, "rope_theta": 500.0, "tie_word_embeddings": True},
    ),
    "linear": (
        "llama",
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "attention_bias": True},
    ),
    "qwen2.5": (
        "qwen2",
        {"rope_theta": 1e6, "head_dim": 8} | SLIDING | {"use_sliding_window": False},
    ),
    "qwen2-sliding": ("qwen2", SLIDING),
    "qwen3": ("qwen3", {"rope_theta": 1e6, "tie_word_embeddings": True, "sliding_window": None}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": YARN, "num_key_value_heads": 1}),
    "qwen3-new": (
        "qwen3",
        {"rope_parameters": YARN | {"rope_theta": 300.0, "attention_factor": 1.3}},
    ),
    "ernie-4.5": ("ernie4_5", {"use_bias": False, "rope_theta": 500000.0}),
    "ernie-4.5-biased": ("ernie4_5", {"use_bias": True}),
    "modernbert": ("modernbert", {"global_rope_theta": 900.0, "local_rope_theta": 50.0}),
    "modernbert-biased": (
        "modernbert",
        {"norm_bias": True, "mlp_bias": True, "decoder_bias": False},
    ),
    "distilbert": ("distilbert", {}),
    "mpnet": ("mpnet", {}),
}
NO_SPECIAL_IDS = dict.fromkeys(("pad", "bos", "eos", "cls", "sep"), 1)


def random_model(folder, variant, auto=None, dtype=torch.float32, **more):
    """A model that transformers made and saved, beside a tokenizer."""
    model_type, changes = VARIANTS[variant]
    tiny_model(folder, model_type)
    vocabulary = len((folder / "vocab.txt").read_text().split())
    config = TINY_CONFIGS[model_type] | changes | {"vocab_size": vocabulary} | more
    config |= {f"{role}_token_id": n for role, n in NO_SPECIAL_IDS.items()}
    is_decoder = registry().load("backbone", model_type).family == "decoder"
    auto = auto or ("AutoModelForCausalLM" if is_decoder else "AutoModelForMaskedLM")
    torch.manual_seed(0)
    theirs = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(config)))
    model = getattr(transformers, auto).from_config(theirs).eval()
    with torch.no_grad():
        for value in model.parameters():
            value.copy_((value + torch.randn_like(value) * 0.15).to(dtype))
    (folder / "model.safetensors").unlink()
    state = {name: value.to(dtype) for name, value in model.state_dict().items()}
    if theirs.tie_word_embeddings and dtype != torch.float32:
        del state["lm_head.weight"]
    model.save_pretrained(
        folder, **{"state_dict": state, "max_shard_size": "9KB"} if dtype != torch.float32 else {}
    )
    config |= {"model_type": model_type, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def their_logits(model):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in TEXTS])


def backbone_in(folder, backend):
    checkpoint = read_checkpoint(folder)
    kind = registry().load("backbone", checkpoint.config["model_type"])
    return kind(checkpoint, backend, Changes(dropout=0.0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_on_small_random_models(variant, backend, tmp_path):
    model = random_model(tmp_path, variant)
    expected, labels = their_logits(model), np.arange(sum(map(len, TEXTS))) % 50
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels), reduction="sum").backward()
    backbone, tokens = backbone_in(tmp_path, backend), Tokens.bidirectional(TEXTS)
    with backend.inference():
        predicted = backbone.logits(backbone.forward(tokens))
    with backend.training(0):
        logits = backbone.logits(backbone.forward(tokens))
        backend.backward(backend.sum(backend.cross_entropy(logits, labels)))
    for found in (predicted, logits):
        np.testing.assert_allclose(backend.numpy(found), expected.detach(), atol=1e-4)
    gradient = backend.numpy(backbone.parameters["words.weight"].grad)
    theirs = model.get_input_embeddings().weight.grad
    np.testing.assert_allclose(gradient[2:], theirs[2:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "variant", ["qwen2-sliding", "qwen3-yarn", "ernie-4.5", "modernbert", "mpnet"]
)
def test_every_way_of_attending_agrees(variant, backend_name, tmp_path):
    """With a cache and without, on the kernels, on the framework and on a GPU's paths."""
    random_model(tmp_path, variant)
    layout, sources, targets = (
        PrefixLayout(0),
        [TEXTS[2][:11], TEXTS[1]],
        np.array(TEXTS[0][:18]).reshape(2, 9),
    )
    tokens, predicting = layout.whole(sources, targets.tolist())
    results = []
    for ops in (
        make_backend(backend_name),
        make_backend(backend_name, kernels=False),
        simulated_gpu(backend_name),
    ):
        backbone = backbone_in(tmp_path, ops)
        with ops.inference():
            results.append(ops.numpy(backbone.forward(tokens, wanted=predicting)))
            cache, (first, last) = backbone.cache(2), layout.whole(sources, [[], []])
            steps = [ops.numpy(backbone.forward(first, cache, last)).reshape(2, 1, -1)]
            cache.lengths = first.lengths
            for fed in np.split(targets, [1, 5], axis=1):
                flow = layout.target_flow(fed.tolist(), cache.lengths)
                steps.append(ops.numpy(backbone.extend(flow, cache)).reshape(*fed.shape, -1))
                cache.lengths = cache.lengths + fed.shape[1]
        results.append(np.hstack(steps).reshape(len(predicting), -1))
    np.testing.assert_allclose(results[1:], results[:-1], atol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3", "modernbert", "distilbert", "mpnet"])
def test_conformance(model_type):
    check_backbone(model_type)


def test_a_sharded_bf16_checkpoint(backend_name, tmp_path):
    model = random_model(tmp_path, "qwen3", dtype=torch.bfloat16)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    backbone = nlpkit.load(tmp_path, backend=backend_name, precision="fp32").task.backbone
    with backbone.backend.inference():
        found = backbone.backend.numpy(
            backbone.logits(backbone.forward(Tokens.bidirectional(TEXTS)))
        )
    np.testing.assert_allclose(found, their_logits(model).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' scaling"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, "'longrope' scaling"),
        ({"partial_rotary_factor": 0.5}, "on part of a head"),
        ({"num_key_value_heads": 3}, "3 key heads for 4"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_what_is_not_run_is_refused(changes, message, tmp_path):
    with pytest.raises(NlpkitError, match=message):
        nlpkit.load(tiny_model(tmp_path, "llama", **changes)).embed("a")


@pytest.mark.parametrize(
    "variant", ["llama-3.2", "qwen2-sliding", "qwen3-yarn", "ernie-4.5-biased"]
)
def test_an_exported_generator_gives_the_same_tokens(variant, tmp_path):
    random_model(tmp_path / "base", variant)
    rows = [(f"a {n} b", f"c {n}") for n in range(12)]
    settings = {"max_steps": 3, "lr": 1e-2, "max_target_length": 9, "min_length": 4}
    run = nlpkit.run("pegasus", rows, backbone=tmp_path / "base", out=tmp_path / "run", **settings)
    folder = nlpkit.export(run.path, "transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    task = nlpkit.load(run.path, precision="fp32").task
    [source] = task.tokenizer.encode(["a 3 b"])
    [prompt] = task.enclosed([source])
    expected = theirs.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
    with task.backend.inference():
        [[found]] = task.decoder.decode(task.step([source], [9]))
    assert found == [token for token in expected if token not in task.end_ids] != []


@pytest.mark.parametrize("variant", ["modernbert", "modernbert-biased", "distilbert", "mpnet"])
@pytest.mark.parametrize("task", ["classify", "tag"])
def test_a_published_head_is_read_and_a_trained_one_exported(task, variant, tmp_path):
    auto = f"AutoModelFor{'Sequence' if task == 'classify' else 'Token'}Classification"
    labels = {"id2label": {0: "B-X", 1: "B-Y", 2: "B-Z"}, "classifier_pooling": "mean"}
    random_model(tmp_path / "base", variant, auto, **labels)
    rows = [(f"a {n}", "pq"[n % 2] if task == "classify" else "B-P O B-Q") for n in range(9)]
    rows = [(f"{text} c", label) for text, label in rows]
    settings = {
        "backbone": tmp_path / "base",
        "tokenizer": "pretrained",
        "max_steps": 2,
        "lr": 0.01,
    }
    run = nlpkit.run(task, rows, out=tmp_path / "run", **settings).path
    for ours, folder in ((tmp_path / "base",) * 2, (run, nlpkit.export(run, "transformers"))):
        model = nlpkit.load(ours, precision="fp32").task
        framed = model.frame(model.tokenizer.encode(["d e f g h i j k"])[0])
        theirs, report = getattr(transformers, auto).from_pretrained(
            folder, output_loading_info=True
        )
        expected = theirs(torch.tensor([framed.ids])).logits[0].softmax(-1).detach()
        assert not report["missing_keys"]
        with model.backend.inference():
            if task == "tag":
                found, expected = model._probabilities([framed])()[0], expected[1:-1]
            else:
                found = list(model.predict([("d e f g h i j k",)], 1)[0]["probabilities"].values())
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_last_token_embedder_loads_as_it_is(backend_name, tmp_path):
    """Qwen3-Embedding's shape: a generator's config, and a last token other than `eos_token`."""
    tokenizers = pytest.importorskip("tokenizers")
    sentence_transformers = pytest.importorskip("sentence_transformers")
    random_model(tmp_path, "qwen3", "AutoModel", vocab_size=260)
    (tmp_path / "vocab.txt").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    pipeline.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    closing = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", None, [("<|endoftext|>", 256)]
    )
    pipeline.post_processor = tokenizers.processors.Sequence(
        [tokenizers.processors.ByteLevel(), closing]
    )
    pipeline.save(str(tmp_path / "tokenizer.json"))
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "config.json": config | {"architectures": ["Qwen3ForCausalLM"]},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "bos_token": None,
            "unk_token": None,
            "chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
        },
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_mean_tokens": False,
            "pooling_mode_lasttoken": True,
        },
        "config_sentence_transformers.json": {
            "prompts": {"query": "Find it\nQuery:", "document": ""}
        },
    }
    (tmp_path / "1_Pooling").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    texts = ["怎么退货", "A longer text, in English."]
    theirs = sentence_transformers.SentenceTransformer(str(tmp_path))
    ours = nlpkit.load(tmp_path, backend=backend_name, precision="fp32")
    np.testing.assert_allclose(ours.embed(texts), theirs.encode(texts), atol=1e-4)
    np.testing.assert_allclose(ours.embed(texts, "query"), theirs.encode_query(texts), atol=1e-4)


REVIEWS = [
    "A quiet, lovely film that earns its ending.",
    "The first half hour promises a story about two sisters who inherit a failing orchard, and for "
    "a while the film seems to know what it has: long mornings, bad coffee, and arguments that "
    "begin with money and end with their mother. Then a stranger arrives with a map, and nothing "
    "that follows makes any sense. There is a chase through a cider factory, a confession in a "
    "rowing boat, and a trial in which the judge turns out to be somebody's uncle. The music tells "
    "us how to feel about all of it, usually a few seconds too early. By the time the harvest was "
    "saved, in a thunderstorm, the couple beside me had gone home, and I was counting the lamps in "
    "the ceiling. There are forty-two. It is a pity, because the younger sister is very good.",
]


@pytest.mark.weights
def test_published_modernbert_past_its_local_window(backend_name):
    name = "answerdotai/ModernBERT-base"
    ids = transformers.AutoTokenizer.from_pretrained(name)(REVIEWS)["input_ids"]
    theirs = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    task = nlpkit.load(name, backend=backend_name, precision="fp32").task
    assert [list(task.frame(own).ids) for own in task.tokenizer.encode(REVIEWS)] == ids
    assert len(ids[1]) > theirs.config.local_attention
    with task.backend.inference():
        states = task.backend.numpy(task.backbone.forward(Tokens.bidirectional(ids)))
    expected = torch.cat([theirs(torch.tensor([own]))[0][0] for own in ids])
    np.testing.assert_allclose(
        states[len(ids[0]) :].mean(0), expected[len(ids[0]) :].mean(0), atol=1e-4
    )
    # A few states magnify float32's rounding: transformers' own two attentions differ by as much.
    errors = np.linalg.norm(states - expected.numpy(), axis=1) / expected.norm(dim=1).numpy()
    assert errors.max() < 1e-4


@pytest.mark.weights
def test_published_distilbert_classifier(backend_name):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name)(REVIEWS)
    found = nlpkit.load(name, backend=backend_name, precision="fp32").predict(REVIEWS)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["label"], ours["score"]) == (
            theirs["label"],
            pytest.approx(theirs["score"], abs=1e-5),
        )


@pytest.mark.weights
def test_published_mpnet_embedder(backend_name):
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*REVIEWS, REVIEWS[1] * 3]
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(texts)
    found = nlpkit.load(name, backend=backend_name, precision="fp32").embed(texts)
    np.testing.assert_allclose(found, expected, atol=1e-5)
