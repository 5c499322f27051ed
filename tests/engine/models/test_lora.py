"""LoRA trains, saves and loads as peft's does. peft is the oracle."""

import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from simulated import simulated_gpu, watching
from support import TESTS, demo_rows, make_backend, tiny_for

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.engine.models.checkpoints import read_weights
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training.step import Trainer
from nlpkit.plugins.tasks.generation import copying
from nlpkit.testing.tiny import TINY_CONFIGS

ROWS = [
    ("加微信领红包", "加微信"),
    ("你好", "你好学习"),
    ("公司中标", "中标金额万元"),
    ("天地", "人"),
]
IDS = [2, 9, 17, 30, 11, 3]
EXACT = {"precision": "fp32", "dropout": 0, "lr": 5e-3, "max_steps": 4, "batch_size": 4, "lora": 3}


def states(task, ids=IDS):
    """The logits, if it has any. An encoder-decoder's target is its source again."""
    ops, backbone, tokens = task.backend, task.backbone, Tokens.bidirectional([ids])
    if backbone.family == "encoder-decoder" and task.predicts_tokens():
        tokens = Tokens.join(tokens, task.layout.target_flow([ids], np.zeros(1, int)))
    with ops.inference():
        found = backbone.forward(tokens, wanted=np.arange(len(tokens.ids))[-len(ids) :])
        return ops.numpy(backbone.logits(found) if task.predicts_tokens() else found)


def prepared(name, base, ops, rows=ROWS, **settings):
    recipe = TrainingSettings(
        backbone=base, **{k: v for k, v in EXACT.items() if k != "precision"} | settings
    )
    task, _ = prepare_task(choose(name, {}), recipe, ops, rows)
    return Trainer(task, task.encode(rows), recipe)


def in_bf16(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in weights.items()}, folder / "bf16")
    (folder / "bf16").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("model_type", TINY_CONFIGS)
def test_a_run_holds_only_its_adapter_and_loads_as_it_trained(
    model_type, backend_name, tmp_path, monkeypatch
):
    """The lossless tokenizer replaces the vocabulary, so new rows train too."""
    base, trained = tiny_for(tmp_path / "base", model_type, ROWS), []
    monkeypatch.setattr(
        Trainer, "__init__", lambda *a, init=Trainer.__init__: trained.append(a[1]) or init(*a)
    )
    settings = EXACT | {"backend": backend_name, "tokenizer": "lossless", "max_target_length": 8}
    settings["eval_steps"] = 4
    run = nlpkit.run("pegasus", ROWS, ROWS[:1], backbone=base, out=tmp_path / "run", **settings)
    [task], saved = trained, read_weights(run.path / "model.safetensors")
    adapters = [value for name, value in saved.items() if "lora_B" in name]
    assert len(adapters) >= 8 and all(value.any() and value.shape[1] == 3 for value in adapters)
    frozen = [name for name in read_weights(base / "model.safetensors") if name in saved]
    assert not [name for name in frozen if "layer" in name.lower() and ".0." in name]
    loaded = nlpkit.load(run.path, backend=backend_name, precision="fp32").task
    on_kernels, task.backend._kernels = states(task), None
    for own in (on_kernels, states(task)):
        np.testing.assert_allclose(states(loaded), own, atol=2e-4)


@pytest.mark.parametrize(
    "name", ["classify", "tag", "sentence-transformer", "ernie-gen", "ernie-pretrain"]
)
def test_other_tasks_train_and_keep_their_best_checkpoint(name, tmp_path):
    rows = demo_rows(name, 24)
    base = tiny_for(tmp_path / "base", "bert", [(str(row),) for row in rows])
    settings = EXACT | {"backbone": base, "out": tmp_path / "run", "eval_steps": 1, "lr": 0.05}
    run = nlpkit.run(name, rows[:16], rows[16:], rows[16:], **settings)
    again = nlpkit.load(run.path, precision="fp32").evaluate(rows[16:]).metrics
    assert again == pytest.approx(run.metrics, abs=1e-3)
    assert run.test.metrics == pytest.approx(run.metrics, abs=1e-3)


def test_an_adapter_starts_as_its_base_and_only_new_rows_move(backend, tmp_path):
    base, settings = (
        tiny_for(tmp_path, "qwen3", ROWS),
        {"tokenizer": "pretrained", "tokens": ["微信", "红包"]},
    )
    whole, trainer = (
        prepared("pegasus", base, backend, **settings, lora=rank) for rank in (None, 3)
    )
    backbone, size = trainer.task.backbone, whole.task.backbone.vocabulary_size
    np.testing.assert_allclose(
        states(trainer.task, [size - 1, *IDS]), states(whole.task, [size - 1, *IDS]), atol=1e-4
    )
    before = backend.numpy(backbone.lookup("words", np.arange(size)))
    losses = [progress.loss for progress in trainer]
    moved = (backend.numpy(backbone.lookup("words", np.arange(size))) != before).any(axis=1)
    assert np.flatnonzero(moved).tolist() == [size - 2, size - 1] and losses[-1] < losses[0]


def test_the_default_rate_suits_an_adapter(tmp_path):
    base = tiny_for(tmp_path / "base", "bert", ROWS)
    for n, (given, wanted) in enumerate([({}, 5e-4), ({"lr": 1e-5}, 1e-5)]):
        run = nlpkit.run(
            "sentence-transformer",
            ROWS,
            ROWS[:1],
            backbone=base,
            out=tmp_path / str(n),
            lora=2,
            max_steps=1,
            **given,
        )
        assert json.loads((run.path / "run.json").read_text())["settings"]["lr"] == wanted
    with pytest.raises(NlpkitError, match="from_scratch"):
        nlpkit.run("sentence-transformer", ROWS, ROWS[:1], backbone=base, lora=2, from_scratch=True)


def test_a_run_refuses_another_base_and_finds_one_that_moved(tmp_path):
    base = tiny_for(tmp_path / "base", "llama", ROWS)
    run = nlpkit.run(
        "sentence-transformer", ROWS, ROWS[:1], backbone=base, out=tmp_path / "run", **EXACT
    )
    described = json.loads((run.path / "run.json").read_text())
    assert described["format"] == 2 and described["base"]["name"] == str(base)
    wanted = nlpkit.load(run.path).embed("你好")
    moved = shutil.move(base, tmp_path / "moved")
    with pytest.raises(NlpkitError, match=r"(?s)is an adapter of .*--set base="):
        nlpkit.load(run.path)
    np.testing.assert_array_equal(nlpkit.load(run.path, base=moved).embed("你好"), wanted)
    in_bf16(shutil.copytree(moved, base))
    with pytest.raises(NlpkitError, match=r"has other weights: model\.safetensors"):
        nlpkit.load(run.path)
    with pytest.raises(NlpkitError, match="only an adapter takes a base"):
        nlpkit.load(moved, base=base)


@pytest.mark.parametrize("lora", [None, 2])
def test_an_adapters_run_is_a_backbone(lora, tmp_path):
    base = tiny_for(tmp_path / "base", "qwen2", ROWS)
    first = nlpkit.run(
        "sentence-transformer", ROWS, ROWS[:1], backbone=base, out=tmp_path / "1", **EXACT
    )
    settings = EXACT | {"lora": lora, "lr": 1e-9, "max_steps": 1}
    second = nlpkit.run(
        "sentence-transformer", ROWS, ROWS[:1], backbone=first.path, out=tmp_path / "2", **settings
    )
    vectors = [
        nlpkit.load(own, precision="fp32").embed("你好") for own in (base, first.path, second.path)
    ]
    np.testing.assert_allclose(vectors[2], vectors[1], atol=1e-4)
    assert abs(vectors[1] - vectors[0]).max() > 0.05


@pytest.mark.parametrize("recompute", [False, True])
def test_frozen_weights_stay_in_bf16(recompute, backend_name, tmp_path):
    base = in_bf16(tiny_for(tmp_path / "narrow", "qwen2", ROWS))
    wide = shutil.copytree(base, tmp_path / "wide")
    weights = {k: v.astype("f4") for k, v in read_weights(base / "model.safetensors").items()}
    save_file(weights, wide / "model.safetensors")
    trainers = [
        prepared("pegasus", own, make_backend(backend_name, recompute=recompute))
        for own in (base, wide)
    ]
    narrow_losses, wide_losses = ([progress.loss for progress in own] for own in trainers)
    assert (
        narrow_losses == pytest.approx(wide_losses, rel=1e-5) and wide_losses[-1] < wide_losses[0]
    )
    held = trainers[0].task.backbone.weights._frozen.values()
    assert len(held) == 11 and all("bfloat16" in str(tensor.dtype) for tensor in held)


def test_an_adapters_gradients_in_bf16_follow_those_in_fp32(tmp_path):
    def gradients(precision):
        ops, rng = make_backend("torch", precision=precision), np.random.default_rng(0)
        task = prepared("pegasus", tiny_for(tmp_path, "qwen2", ROWS), ops, tokens=["微信"]).task
        for name, value in task.backbone.parameters.items():
            if "lora_B" in name:
                ops.assign(value, rng.normal(0, 0.02, value.shape).astype("f4"))
        with ops.training(0):
            ops.backward(task.loss(task.encode(ROWS)))
        return map(ops.numpy, ops.mixed.gradients([*task.backbone.parameters.values()]).values())

    for found, wanted in zip(gradients("bf16"), gradients("fp32"), strict=True):
        assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize("replay", [False, True])
def test_an_adapter_trains_on_a_gpu_as_on_a_cpu(replay, backend_name, tmp_path):
    base, ops = (
        in_bf16(tiny_for(tmp_path, "qwen3", ROWS)),
        simulated_gpu(backend_name, replay=replay),
    )
    on_gpu, on_cpu = (
        prepared("pegasus", base, own, tokens=["微信"]) for own in (ops, make_backend(backend_name))
    )
    losses = [on_gpu.take_step(1).loss]
    with watching(ops) as watch:
        started = [on_gpu.start_step(step) for step in (2, 3, 4)]
    losses += [own.finish()[0].loss for own in started]
    assert losses == pytest.approx([progress.loss for progress in on_cpu], rel=1e-3)
    assert (watch.reads, watch.uploads, ops.replays) == (0, 6, [3, 3] * replay)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("lora", [None, 3])
def test_a_loss_in_pieces_is_the_whole_loss(lora, smoothing, backend, tmp_path, monkeypatch):
    def trained():
        trainer, sizes = (
            prepared("pegasus", tiny_for(tmp_path, "bert", ROWS), backend, lora=lora),
            [],
        )
        task, logits = trainer.task, trainer.task.backbone.logits
        task.settings = task.settings.model_copy(update={"label_smoothing": smoothing})
        task.backbone.logits = lambda x: sizes.append(x.shape[0]) or logits(x)
        return [progress.loss for progress in trainer], max(sizes), task.backbone.vocabulary_size

    whole, most, vocabulary = trained()
    monkeypatch.setitem(copying._MOST_LOGITS, backend.device, 5 * vocabulary)
    assert trained()[:2] == (pytest.approx(whole, rel=1e-4), 5) and most == 18


def test_killed_at_random_moments(backend_name, copy_rows, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(copy_rows[:30]))
    base = in_bf16(tiny_for(tmp_path / "base", "qwen3", copy_rows, attention_dropout=0.1))
    command = ["run", "pegasus", "--train", tmp_path / "rows.json", "--backbone", base]
    command += ["--backend", backend_name, "--precision", "fp32", "--max-steps", 60]
    for setting in ("lora=4", "tokens=微信", "save_steps=2", "eval_steps=9", "max_target_length=6"):
        command += ["--set", setting]

    def launched(out, *before):
        arguments = [sys.executable, *before, *command, "--out", tmp_path / out, "--json"]
        done = subprocess.run(
            list(map(str, arguments)),
            capture_output=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        assert not done.returncode, done.stderr.decode()
        return json.loads(done.stdout)

    launched("broken", TESTS / "killing.py", backend_name, 5)
    resumed, _ = (launched(out, "-m", "nlpkit") for out in ("broken", "whole"))
    assert resumed["resumed_from"] > 2
    for name in ("model.safetensors", "log.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def their_model(auto, folder, **options):
    import transformers

    return getattr(transformers, f"AutoModel{auto}").from_pretrained(folder, **options).eval()


def their_outputs(model, ids=IDS):
    import torch

    inputs = {"input_ids": torch.tensor([ids])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**inputs)[0][0].numpy()


def their_config(folder):
    import transformers

    return transformers.AutoConfig.from_pretrained(folder)


def published(folder, model_type, auto, rows=ROWS):
    """A tiny model, as transformers saves it."""
    tiny_for(folder, model_type, rows, pad_token_id=0)
    their_model(auto, folder, ignore_mismatched_sizes=True).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("task", "model_type", "auto", "settings"),
    [
        ("pegasus", "qwen3", "ForCausalLM", {}),
        ("pegasus", "llama", "ForCausalLM", {"tokens": "微信,红包", "layers": 1}),
        ("pegasus", "ernie4_5", "ForCausalLM", {"tokens": "微信", "lora_alpha": 5}),
        ("pegasus", "gpt2", "ForCausalLM", {}),
        ("pegasus", "t5", "ForSeq2SeqLM", {}),
        ("pegasus", "bart", "ForSeq2SeqLM", {"tokens": "微信"}),
        ("sentence-transformer", "modernbert", "", {}),
    ],
)
def test_peft_gives_an_exported_adapters_outputs(task, model_type, auto, settings, peft, tmp_path):
    base = published(tmp_path / "base", model_type, auto)
    settings = EXACT | settings | {"tokenizer": "pretrained", "max_length": 32}
    run = nlpkit.run(task, ROWS, ROWS[:2], backbone=base, out=tmp_path / "run", **settings)
    ours, folder = nlpkit.load(run.path, precision="fp32").task, nlpkit.export(run.path, "peft")
    ids, size = [ours.backbone.vocabulary_size - 1, *IDS], ours.backbone.vocabulary_size
    theirs = their_model(auto, base, config=their_config(folder / "base"))
    theirs.resize_token_embeddings(size, mean_resizing=False)
    untrained, wanted = their_outputs(theirs, ids), states(ours, ids)
    adapted = peft.PeftModel.from_pretrained(theirs, folder)
    for own in (adapted, their_model(auto, nlpkit.export(run.path, "transformers"))):
        np.testing.assert_allclose(their_outputs(own, ids), wanted, atol=2e-4)
    assert abs(untrained - wanted).max() > 0.05
    np.testing.assert_allclose(
        states(nlpkit.load(folder, precision="fp32").task, ids), wanted, atol=2e-4
    )


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_peft_gives_an_exported_classifiers_probabilities(model_type, peft, tmp_path):
    rows = demo_rows("classify", 24)
    base = published(tmp_path / "base", model_type, "ForMaskedLM", rows)
    run = nlpkit.run(
        "classify", rows, backbone=base, out=tmp_path / "run", tokenizer="pretrained", **EXACT
    )
    ours, folder = nlpkit.load(run.path, precision="fp32"), nlpkit.export(run.path, "peft")
    theirs = their_model("ForSequenceClassification", base, config=their_config(folder / "base"))
    ids = ours.task.frame(ours.task.tokenizer.encode([rows[0][0]])[0]).ids
    odds = np.exp(their_outputs(peft.PeftModel.from_pretrained(theirs, folder), ids))
    wanted = ours.predict(rows[0][0])["probabilities"]
    assert list(wanted.values()) == pytest.approx(odds / odds.sum(), abs=1e-5)
    assert nlpkit.load(folder, precision="fp32").predict(rows[0][0])[
        "probabilities"
    ] == pytest.approx(wanted)
    with pytest.raises(NlpkitError, match="lora=16"):
        nlpkit.export(base, "peft")


def saved_by_peft(peft, base, auto, folder, **settings):
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(
        their_model(auto, base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)
    )
    for value in model.parameters():
        if value.requires_grad:
            value.data += torch.randn_like(value) * 0.1
    model.eval().save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "auto", "settings"),
    [
        ("llama", "ForCausalLM", {"target_modules": ["q_proj", "v_proj"]}),
        ("llama", "ForCausalLM", {"target_modules": ["lm_head", "k_proj"]}),
        ("qwen3", "ForCausalLM", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen2",
            "ForCausalLM",
            {
                "target_modules": "all-linear",
                "bias": "lora_only",
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {r"1\.mlp\..*": 20},
            },
        ),
        ("llama", "ForCausalLM", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (
            "ernie4_5",
            "ForCausalLM",
            {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
        ),
        ("gpt2", "ForCausalLM", {"target_modules": "all-linear"}),
        ("t5", "ForSeq2SeqLM", {"task_type": "SEQ_2_SEQ_LM"}),
    ],
)
def test_a_published_adapter_gives_pefts_outputs(
    model_type, auto, settings, peft, backend_name, tmp_path
):
    base = published(tmp_path / "base", model_type, auto)
    wanted = their_outputs(saved_by_peft(peft, base, auto, tmp_path / "adapter", **settings))
    ours = nlpkit.load(tmp_path / "adapter", backend=backend_name, precision="fp32")
    np.testing.assert_allclose(states(ours.task), wanted, atol=2e-4)
    assert abs(their_outputs(their_model(auto, base)) - wanted).max() > 0.02


def test_a_published_classifiers_adapter(peft, tmp_path):
    base = published(tmp_path / "base", "bert", "ForPreTraining")
    settings = {"task_type": "SEQ_CLS", "target_modules": ["query", "dense"]}
    theirs = saved_by_peft(
        peft, base, "ForSequenceClassification", tmp_path / "adapter", **settings
    )
    ours = nlpkit.load(tmp_path / "adapter", precision="fp32")
    odds = np.exp(
        their_outputs(theirs, ours.task.frame(ours.task.tokenizer.encode(["你好"])[0]).ids)
    )
    assert list(ours.predict("你好")["probabilities"].values()) == pytest.approx(
        odds / odds.sum(), abs=1e-5
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_what_isnt_run_is_refused(settings, said, peft, tmp_path):
    base = published(tmp_path / "base", "llama", "ForCausalLM")
    saved_by_peft(peft, base, "ForCausalLM", tmp_path / "adapter", **settings)
    with pytest.raises(NlpkitError, match=f"{said}.*merge_and_unload"):
        nlpkit.load(tmp_path / "adapter")
