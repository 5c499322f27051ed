"""Which commands resume an unfinished run, and with what."""

import json
import shutil

import pytest
from support import save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.plugins.tasks.classify.task import Classify

ROWS = [("公司中标", "work"), ("你好", "chat"), ("合同金额", "work"), ("他在说", "chat")]
FOREIGN = [("ありがとう", "ja"), ("спасибо", "ru"), ("さようなら", "ja"), ("привет", "ru")]


@pytest.fixture
def run(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bert", "tokenizer-model"):
        shutil.copytree(tiny_bert, name)

    def stop(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    def start(rows=ROWS, stopped=False, **changes):
        dev = [(text * 2, label) for text, label in rows]
        settings = {"backbone": "bert", "precision": "fp32", "max_steps": 5, "out": "run"} | changes
        if not stopped:
            return nlpkit.run("classify", rows, dev, **settings)
        with pytest.raises(KeyboardInterrupt):
            nlpkit.run("classify", rows, dev, on_step=stop, **settings)

    return start


def weights(result):
    return (result.path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("out", ["run", None])
def test_a_run_resumes_after_its_models_have_moved(out, run):
    whole = run(out="whole", tokenizer="tokenizer-model")
    run(stopped=True, out=out, tokenizer="tokenizer-model")
    moved = {"backbone": shutil.move("bert", "a"), "tokenizer": shutil.move("tokenizer-model", "b")}
    resumed = run(out=out, **moved)
    assert (resumed.resumed_from, weights(resumed)) == (3, weights(whole))


@pytest.mark.parametrize(
    ("role", "folder"), [("backbone", "bert"), ("tokenizer", "tokenizer-model")]
)
def test_a_changed_vocabulary_is_refused(role, folder, run, tmp_path):
    run(stopped=True, tokenizer="tokenizer-model")
    path = tmp_path / folder / "vocab.txt"
    path.write_text(path.read_text("utf-8").replace("你\n我\n", "我\n你\n"), "utf-8")
    with pytest.raises(NlpkitError, match=rf"{role} \(.*differ: vocab.txt\)"):
        run(tokenizer="tokenizer-model")


def test_changed_weights_are_refused(run, tmp_path):
    run(stopped=True)
    save_tiny_bert(tmp_path / "bert", scale=0.1)
    with pytest.raises(NlpkitError, match=r"differ: model.safetensors"):
        run()


def test_a_run_keeps_the_defaults_and_the_facts_that_it_began_with(run, monkeypatch):
    whole = run(out="whole")
    run(stopped=True)
    defaults, study = registry().task_defaults, Classify.study
    monkeypatch.setattr(registry(), "task_defaults", lambda *a: defaults(*a) | {"lr": 0.3})
    monkeypatch.setattr(Classify, "default_tokenizer", lambda _: "characters")
    monkeypatch.setattr(Classify, "study", lambda *a: study(*a) | {"max_length": 4, "new": 1})
    run(out="other")
    resumed = run()
    assert (resumed.resumed_from, weights(resumed)) == (3, weights(whole))
    assert nlpkit.load("run").task.facts == nlpkit.load("whole").task.facts
    assert nlpkit.load("other").task.facts["new"] == 1


def test_a_setting_that_was_given_must_be_given_again(run):
    run(stopped=True, lr=0.02)
    with pytest.raises(NlpkitError, match=r"lr \(it was 0.02\)"):
        run()


def edit_record(path, without, **changes):
    record = json.loads((path / "run" / "unfinished.json").read_bytes()) | changes
    kept = {key: value for key, value in record.items() if key not in without}
    (path / "run" / "unfinished.json").write_text(json.dumps(kept))


def test_a_setting_that_is_newer_than_the_run_matters_only_if_it_is_given(run, tmp_path):
    run(stopped=True)
    edit_record(tmp_path, ["clip"])
    with pytest.raises(NlpkitError, match="clip"):
        run(clip=0.5)
    assert run().resumed_from == 3


@pytest.mark.parametrize("eval_steps", [2, 5])
@pytest.mark.parametrize(("rows", "tokenizer"), [(ROWS, "pretrained"), (FOREIGN, "lossless")])
def test_a_run_of_0_1_resumes_with_the_tokenizer_that_was_then_the_default(
    rows, tokenizer, eval_steps, run, tmp_path
):
    whole = run(rows, out="whole", tokenizer=tokenizer, eval_steps=eval_steps)
    run(rows, stopped=True, tokenizer=tokenizer, eval_steps=eval_steps)
    edit_record(tmp_path, ["defaults", "fingerprints"], tokenizer=None)
    resumed = run(rows, eval_steps=eval_steps)
    assert (resumed.resumed_from, weights(resumed)) == (3, weights(whole))


@pytest.mark.parametrize(
    ("task", "labels", "then", "now"),
    [
        ("classify", ["3.5", "4.5", "3.5", "1.5"], {"problem": "single-label"}, {}),
        ("sentence-transformer", "0122", {"label_order": "0,1,2"}, {"label_order": "0,1,2"}),
    ],
)
def test_a_run_of_0_1_resumes_on_labels_that_are_now_a_question(
    task, labels, then, now, tiny_bert, tmp_path
):
    def stop(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    width = 1 if task == "classify" else 2
    rows = [(*[text] * width, label) for (text, _), label in zip(ROWS, labels, strict=True)]
    dev = [(f"{row[0]}好", *row[1:]) for row in rows]
    settings = {"backbone": tiny_bert, "max_steps": 3, "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        nlpkit.run(task, rows, dev, on_step=stop, tokenizer="pretrained", **then, **settings)
    edit_record(tmp_path, ["defaults", "fingerprints", *then], tokenizer=None)
    assert nlpkit.run(task, rows, dev, **now, **settings).resumed_from == 2


def test_a_run_with_the_lookahead_decoder_resumes_with_greedy(tiny_bert, copy_rows, tmp_path):
    def stop(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    settings = {"backbone": tiny_bert, "max_steps": 3, "out": tmp_path / "run", "decoder": "greedy"}
    with pytest.raises(KeyboardInterrupt):
        nlpkit.run("pegasus", copy_rows[:40], on_step=stop, tokenizer="lossless", **settings)
    edit_record(tmp_path, ["defaults", "fingerprints"], decoder="lookahead", lookahead=7)
    assert nlpkit.run("pegasus", copy_rows[:40], tokenizer="lossless", **settings).resumed_from == 2
