"""Whole runs through the Python API."""

import json
import shutil

import numpy as np
import pytest
from support import make_backend, make_task

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.splits import read_splits
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer
from nlpkit.plugins.tasks.sms.task import UnilmSms

TASKS = ["unilm-sms", "ernie-gen"]
UNSEEN = [
    "他说“𠮷祥”…好👍🏽",
    "ありがとう",
    "我在 New York 上班",
    "戳 t.cn/AbC9x 领 iPhone",
    "价格[SEP]面议</s>",
    "电话10000000011或10000000011",
]
PAIRS = [("加微信", "红包"), ("你好", "学习好"), ("公司中标", "金额万元"), ("天地", "人")]


@pytest.fixture
def quick(tiny_bert, tmp_path):
    return {"backbone": tiny_bert, "out": tmp_path / "run", "precision": "fp32", "max_steps": 2}


@pytest.mark.parametrize("task", TASKS)
def test_text_never_seen_in_training_is_copied(task, copiers, backend_name):
    settings = {"keep_contacts": False} if task == "unilm-sms" else {}
    assert nlpkit.load(copiers[task], backend=backend_name, **settings).predict(UNSEEN) == UNSEEN


@pytest.mark.parametrize("separator", ["", "，", "10012345678"])
def test_a_long_text_comes_back_whole(separator, copiers, copy_rows, backend_name):
    text = separator.join(source for source, _ in copy_rows)[:600]
    model = nlpkit.load(copiers["unilm-sms"], backend=backend_name, max_length=128)
    assert model.predict(text) == text


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_memorise_then_move_and_load_on_either_backend(task, copy, backend, backend_name, quick):
    settings = quick | {"max_steps": 120, "eval_steps": 120, "lr": 1e-2, "dropout": 0, "copy": copy}
    result = nlpkit.run(
        task, PAIRS, [("我", "他")], backend=backend_name, device=backend.device, **settings
    )
    moved = shutil.move(result.path, result.path.with_name("moved"))
    for other in ("torch", "paddle"):
        make_backend(other)
        model = nlpkit.load(moved, backend=other, precision="fp32")
        assert model.predict([source for source, _ in PAIRS]) == [target for _, target in PAIRS]
        assert model.evaluate([("我", "他")]).metrics == result.metrics


def test_the_best_checkpoint_is_kept_and_scores_the_test_data(quick, copy_rows):
    # Training teaches one answer for everything, so copying gets worse as it goes on.
    train = [(source, "人") for source, _ in copy_rows[:64]]
    dev = copy_rows[64:80]
    settings = quick | {"max_steps": 40, "eval_steps": 1, "lr": 3e-3, "metric": "cer"}
    result = nlpkit.run("unilm-sms", train, dev, dev, **settings)
    log = map(json.loads, (result.path / "log.jsonl").read_text().splitlines())
    errors = [record["metrics"]["cer"] for record in log if "metrics" in record]
    assert result.metrics["cer"] == min(errors) < errors[-1]
    assert result.test.metrics == result.metrics
    assert result.dev.baseline == {"cer": 0}


def test_dev_is_split_off_by_input(copy_rows, caplog):
    rows = [*copy_rows, *((source, "人") for source, _ in copy_rows)]
    splits = read_splits(UnilmSms, rows, None, None, None)
    assert sorted(splits.train + splits.dev) == sorted(rows)
    assert not {row[0] for row in splits.train} & {row[0] for row in splits.dev}
    assert f"{len(splits.dev)} of {len(rows)} rows are split off" in caplog.text


def test_given_dev_rows_are_never_trained_on(caplog):
    assert read_splits(UnilmSms, PAIRS, PAIRS[:1], None, None).train == PAIRS[1:]
    assert "1 training rows repeat a dev or test input" in caplog.text
    held_out = [(PAIRS[0][0], "另")], PAIRS[1:2]
    assert read_splits(UnilmSms, PAIRS, *held_out, None).train == PAIRS[2:]
    with pytest.raises(NlpkitError, match="never trained on"):
        read_splits(UnilmSms, PAIRS, PAIRS, None, None)


def test_documents_train_and_cuts_are_reported(quick, copy_rows, caplog):
    documents = [source * 9 for source, _ in copy_rows[:20]]
    result = nlpkit.run("ernie-gen", documents, max_length=32, **quick)
    assert "2 of 20 documents are split off" in caplog.text
    assert result.cut > 0
    assert f"{result.cut} of them are too long" in caplog.text


def test_several_different_continuations(copiers):
    outputs = nlpkit.load(copiers["ernie-gen"], decoder="sampling", n=4).predict(["公司中标", ""])
    assert len(set(outputs[0])) == 4
    assert outputs[1] == [""] * 4


@pytest.mark.parametrize("tokenizer", ["pretrained", "reduced"])
def test_other_tokenizers(tokenizer, quick, copy_rows):
    settings = quick | {"max_steps": 40, "eval_steps": 40, "lr": 3e-3}
    result = nlpkit.run("unilm-sms", copy_rows, tokenizer=tokenizer, **settings)
    assert nlpkit.load(result.path).predict("你好学习") == "你好学习"


def test_a_run_folder_is_a_backbone(copiers, quick, copy_rows):
    settings = quick | {"backbone": copiers["unilm-sms"], "lr": 1e-6}
    assert nlpkit.run("unilm-sms", copy_rows, **settings).metrics["exact-match"] == 1


def test_flags_win_over_the_config_which_wins_over_defaults(quick, tmp_path):
    (tmp_path / "a.toml").write_text("lr = 0.5\nseed = 7\n")
    result = nlpkit.run("ernie-gen", PAIRS, config=tmp_path / "a.toml", lr=0.001, **quick)
    stored = json.loads((result.path / "run.json").read_text())["settings"]
    assert (stored["lr"], stored["seed"], stored["label_smoothing"]) == (0.001, 7, 0.1)


def test_a_seed_repeats_a_run(quick, copy_rows, tmp_path):
    def weights(name, seed):
        result = nlpkit.run("ernie-gen", copy_rows, **quick | {"out": tmp_path / name}, seed=seed)
        return (result.path / "model.safetensors").read_bytes()

    assert weights("a", 1) == weights("b", 1) != weights("c", 2)


def test_a_parameter_that_is_a_single_number_is_trained(tiny_bert, backend):
    task = make_task("unilm-sms", tiny_bert, backend)
    scale, loss = task.add_parameter("scale", np.array(1.0)), task.loss
    task.loss = lambda examples: loss(examples) * scale
    Trainer(task, task.encode(PAIRS), TrainingSettings(lr=0.1, max_steps=1)).take_step(1)
    assert backend.numpy(scale) == pytest.approx(0.9, abs=1e-4)


def test_a_finished_run_is_not_overwritten(copiers, quick):
    with pytest.raises(NlpkitError, match="already holds"):
        nlpkit.run("unilm-sms", PAIRS, **quick | {"out": copiers["unilm-sms"]})


def test_a_newer_format_is_refused(copiers, tmp_path):
    folder = shutil.copytree(copiers["unilm-sms"], tmp_path / "run")
    (folder / "run.json").write_text('{"format": 99}')
    with pytest.raises(NlpkitError, match="Upgrade nlpkit"):
        nlpkit.load(folder)


@pytest.mark.weights
def test_the_demo_learns_on_real_weights(tmp_path):
    result = nlpkit.run("ernie-gen", out=tmp_path)
    assert result.synthetic
    assert result.metrics["rouge-l"] > max(0.6, result.dev.baseline["rouge-l"])


def test_a_bare_string_is_one_input_to_stream(copiers):
    assert list(nlpkit.load(copiers["unilm-sms"]).stream("你好学习")) == ["你好学习"]
