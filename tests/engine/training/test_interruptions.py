"""A stopped job loses nothing, and ends as an unbroken one does."""

import errno
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import TESTS, invoke

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.inference.model import Model
from nlpkit.engine.models.run_folder import RunFolder
from nlpkit.engine.training.workspace import Workspace
from nlpkit.plugins.tasks.generation.task import GeneratingTask


@pytest.fixture
def run(tiny_bert, copy_rows, tmp_path):
    def start(out="run", rows=copy_rows[:44], **changes):
        settings = {"backbone": tiny_bert, "epochs": 3, "precision": "fp32", "noise": 0.2}
        settings |= {"max_target_length": 24, "out": out and tmp_path / out}
        return nlpkit.run("ernie-gen", rows, **settings | changes)

    return start


def at_step(step, action):
    return lambda progress: progress.step == step and action()


def send(number):
    return lambda: os.kill(os.getpid(), number)


def stored(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "log.jsonl")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [7, 10])
def test_a_signal_in_the_second_epoch_saves_and_the_same_call_resumes(
    number, step, run, backend_name
):
    whole = run("whole", backend=backend_name)
    with pytest.raises(KeyboardInterrupt, match=f"Step {step} is saved"):
        run(backend=backend_name, on_step=at_step(step, send(number)))
    resumed = run(backend=backend_name)
    assert (resumed.resumed_from, resumed.metrics) == (step, whole.metrics)
    assert stored(resumed.path) == stored(whole.path)
    assert {p.name for p in resumed.path.iterdir()} == {p.name for p in whole.path.iterdir()}


def test_killed_at_twenty_random_moments(backend_name, tiny_bert, copy_rows, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(copy_rows[:60]))
    command = ["run", "ernie-gen", "--train", tmp_path / "rows.json", "--backbone", tiny_bert]
    command += ["--backend", backend_name, "--precision", "fp32", "--max-steps", 200, "--lr", 1e-3]
    for setting in ("save_steps=2", "eval_steps=9", "noise=0.2", "max_target_length=6"):
        command += ["--set", setting]

    def finished(out, *before):
        arguments = [sys.executable, *before, *command, "--out", tmp_path / out, "--json"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(list(map(str, arguments)), capture_output=True, env=environment)
        assert not done.returncode, done.stderr.decode()
        return json.loads(done.stdout)

    killed_at = finished("broken", TESTS / "killing.py", backend_name, 20)
    assert len(killed_at) == 20 and len(set(killed_at)) > 10
    resumed, whole = (finished(out, "-m", "nlpkit") for out in ("broken", "whole"))
    assert resumed["resumed_from"] > 20
    assert resumed["loss"] == whole["loss"]
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")
    assert not list((tmp_path / "broken").glob(".*"))


def test_with_no_out_the_unfinished_run_is_found(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(None, on_step=at_step(3, send(signal.SIGINT)))
    assert run(None, seed=1).resumed_from == 0
    assert run(None).resumed_from == 3
    assert run(None).resumed_from == 0
    assert len(list((tmp_path / "runs").iterdir())) == 3


def test_runs_that_begin_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({Workspace.new("tag").path for _ in range(5)}) == 5


def give_merits(monkeypatch, *merits):
    evaluate, left = Model.evaluate_rows, list(merits)
    monkeypatch.setattr(
        Model, "evaluate_rows", lambda *a, **k: replace(evaluate(*a, **k), merit=left.pop(0))
    )


class Killed(BaseException):
    """Nothing catches it, so nothing is saved on the way out."""


@pytest.mark.parametrize("written", [True, False])
def test_the_model_kept_is_the_one_reported_after_a_kill(written, run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        give_merits(patch, 1, 2, 0)
        whole = run("whole")
    save, saves = RunFolder.save, []

    def die_at_the_second(*arguments):
        saves.append(1)
        if written or len(saves) == 1:
            save(*arguments)
        if len(saves) == 2:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        give_merits(patch, 1, 2)
        patch.setattr(RunFolder, "save", die_at_the_second)
        run(save_steps=7)
    # On a GPU, or in another precision, a step that is taken again needn't score as it did.
    give_merits(monkeypatch, 0, 0)
    resumed = run()
    assert (resumed.best_step, whole.best_step) == (10, 10)
    assert stored(resumed.path) == stored(whole.path)


def test_a_first_score_that_is_not_a_number_is_not_the_best(run, monkeypatch):
    give_merits(monkeypatch, float("nan"), 1, float("nan"))
    assert run().best_step == 10


def test_a_signal_while_the_test_data_is_scored_loses_no_step(run, copy_rows, monkeypatch):
    evaluate, test = Model.evaluate_rows, copy_rows[50:54]

    def stopped_at_the_test(model, rows, **options):
        if rows == test:
            send(signal.SIGINT)()
        return evaluate(model, rows, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="Step 15 is saved"):
        patch.setattr(Model, "evaluate_rows", stopped_at_the_test)
        run(test=test)
    resumed = run(test=test)
    assert (resumed.resumed_from, resumed.test.rows) == (15, 4)


def test_half_written_files_are_cleared_on_resuming(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(on_step=at_step(3, send(signal.SIGINT)))
    for name in (".resume.safetensors.7.partial", ".tmpDg7gsg", ".notes"):
        (tmp_path / "run" / name).write_text("half")
    assert [path.name for path in run().path.glob(".*")] == [".notes"]


def test_a_log_that_a_power_cut_shortened_does_not_stop_the_run(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(on_step=at_step(3, send(signal.SIGINT)))
    log = tmp_path / "run" / "log.jsonl"
    log.write_bytes(log.read_bytes()[:-9])
    assert run().resumed_from == 3
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()][:3] == [1, 2, 4]


@pytest.mark.parametrize("role", ["backbone", "tokenizer"])
def test_a_run_does_not_overwrite_what_it_starts_from(role, run):
    first = run(epochs=1)
    before = stored(first.path)
    with pytest.raises(NlpkitError, match=f"the {role}'s own folder"):
        run(overwrite=True, **{role: first.path})
    assert stored(first.path) == before


def test_other_settings_or_data_are_refused(run, copy_rows):
    with pytest.raises(KeyboardInterrupt):
        run(on_step=at_step(3, send(signal.SIGINT)))
    with pytest.raises(NlpkitError, match=r"lr \(it was 0.0002\)"):
        run(lr=0.1)
    with pytest.raises(NlpkitError, match="train data"):
        run(rows=copy_rows[1:45])
    assert run(save_steps=4).resumed_from == 3


def test_a_finished_run_is_replaced_only_when_asked(run):
    first = run(tokenizer="pretrained")
    (first.path / "mine.txt").write_text("notes")
    with pytest.raises(NlpkitError, match="--overwrite"):
        run(tokenizer="pretrained")
    with pytest.raises(KeyboardInterrupt):
        run(epochs=1, overwrite=True, on_step=at_step(3, send(signal.SIGINT)))
    assert run(epochs=1, overwrite=True).resumed_from == 3
    assert (first.path / "mine.txt").exists() and not (first.path / "tokenizer.json").exists()


def test_two_runs_cannot_share_a_folder(run):
    def second():
        with pytest.raises(NlpkitError, match="Another run is using"):
            run()

    assert run(on_step=at_step(2, second)).steps == 15


def test_a_full_disk_leaves_the_last_checkpoint(run, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    whole = run("whole")
    with (
        monkeypatch.context() as patch,
        pytest.raises(NlpkitError, match=r"Free some space.*\n.*Step 6"),
    ):
        run(save_steps=2, on_step=at_step(7, lambda: patch.setattr(os, "fsync", full)))
    assert stored(run().path) == stored(whole.path)


def test_a_non_finite_loss_leaves_the_last_checkpoint(run, monkeypatch, tmp_path):
    loss = GeneratingTask.loss

    def spoil():
        monkeypatch.setattr(GeneratingTask, "loss", lambda *a: loss(*a) * float("nan"))

    with pytest.raises(NlpkitError, match=r"Lower --lr.*\n.*Step 6"):
        run(save_steps=2, on_step=at_step(7, spoil))
    assert np.isfinite(nlpkit.load(tmp_path / "run").embed("你好")).all()


def test_running_out_of_memory_splits_the_batch(run, monkeypatch):
    loss, most = GeneratingTask.loss, 2

    def limited(task, examples):
        if len(examples) > most:
            raise MemoryError
        return loss(task, examples)

    whole = run("whole", dropout=0)
    monkeypatch.setattr(GeneratingTask, "loss", limited)
    assert run(dropout=0).loss == pytest.approx(whole.loss, rel=1e-4)
    most = 0
    with pytest.raises(NlpkitError, match="recompute=true"):
        run("none")


@pytest.mark.parametrize(("command", "name"), [("predict", "o.csv"), ("embed", "o.npy")])
def test_a_bulk_job_resumes(command, name, copiers, copy_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("nlpkit.engine.inference.model._CHUNK_ROWS", 10)
    monkeypatch.setattr("nlpkit.engine.inference.model._GENERATED_CHUNK_ROWS", 10)
    (tmp_path / "in.txt").write_text("".join(f"{text}\n" for text, _ in copy_rows[:45]), "utf-8")
    shared, computed, most = Model._shared, [], 99

    def counting(model, rows, compute):
        if len(computed) >= most:
            raise KeyboardInterrupt
        computed.append(len(rows))
        return shared(model, rows, compute)

    def job(output, *more):
        computed.clear()
        files = ["--input", tmp_path / "in.txt", "--output", tmp_path / output]
        return invoke(command, copiers["unilm-sms"], *files, "--precision", "fp32", *more).exit_code

    monkeypatch.setattr(Model, "_shared", counting)
    assert job(f"whole-{name}") == 0
    for other_settings, expected in ([], [10, 10, 5]), (["--set", "max_length=99"], [10] * 4 + [5]):
        (tmp_path / name).unlink(missing_ok=True)
        most = 2
        assert job(name) == 130
        assert not (tmp_path / name).exists()
        with (tmp_path / f".{name}.resume").open("ab") as journal:
            journal.write(b"half of a chunk, cut short")
        most = 99
        assert job(name, *other_settings) == 0
        assert computed == expected
        assert (tmp_path / name).read_bytes() == (tmp_path / f"whole-{name}").read_bytes()
    assert sorted(p.name for p in tmp_path.iterdir()) == ["in.txt", name, f"whole-{name}"]
