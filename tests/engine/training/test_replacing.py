"""Nothing finished is destroyed before its replacement is whole."""

import json
import os
import shutil
import sys

import pytest
from limiting import file_size_limit

import nlpkit
from nlpkit import NlpkitError

FRUIT = [("苹果很甜", "fruit"), ("白菜便宜", "green"), ("香蕉熟了", "fruit"), ("菠菜新鲜", "green")]
WEATHER = [("今天下雨", "wet"), ("阳光很好", "dry"), ("有雾", "dim"), ("暴雨来了", "wet")]


@pytest.fixture
def run(tiny_bert, tmp_path):
    def start(rows, out=tmp_path / "run", **changes):
        dev = [(text + "吗", label) for text, label in rows]
        settings = {"backbone": tiny_bert, "precision": "fp32", "max_steps": 4, "eval_steps": 4}
        return nlpkit.run("classify", rows, dev, out=out, **settings | changes)

    return start


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def names(folder):
    return {path.name for path in folder.iterdir()}


def stop_at(step):
    def on_step(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    return on_step


@pytest.fixture
def moments(tmp_path, monkeypatch):
    """Copies of the run's folder as a kill would leave it, before each name comes or goes."""
    copies = []

    def watched(function):
        def call(*arguments, **options):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / f"moment{len(copies)}"))
            return function(*arguments, **options)

        return call

    def during(work):
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, watched(getattr(os, name)))
            work()
        return copies

    return during


def test_the_old_run_stays_when_the_new_one_diverges(run):
    old = run(FRUIT).path
    before = files(old)
    with pytest.raises(NlpkitError, match="Lower --lr"):
        run(WEATHER, overwrite=True, lr=1e30, clip=0, max_steps=30, eval_steps=30)
    assert files(old) == before
    assert nlpkit.load(old).predict("苹果")["label"] in ("fruit", "green")


def test_the_same_call_resumes_the_new_run_and_other_settings_begin_again(run, tmp_path):
    whole = run(WEATHER, tmp_path / "whole")
    before = files(run(FRUIT).path)
    for seed in (5, 0):
        with pytest.raises(KeyboardInterrupt, match="Step 2 is saved"):
            run(WEATHER, overwrite=True, seed=seed, on_step=stop_at(2))
        assert files(tmp_path / "run") == before
    with pytest.raises(NlpkitError, match="already holds a finished run"):
        run(WEATHER)
    new = run(WEATHER, overwrite=True)
    assert (new.resumed_from, new.path) == (2, tmp_path / "run")
    assert names(new.path) == names(whole.path)
    for name in ("model.safetensors", "log.jsonl", "run.json"):
        assert files(new.path)[name] == files(whole.path)[name]


def test_an_unfinished_run_stays_until_its_replacement_has_finished(run):
    for rows in (FRUIT, WEATHER):
        with pytest.raises(KeyboardInterrupt):
            run(rows, overwrite=True, on_step=stop_at(3))
    assert run(FRUIT).resumed_from == 3


def test_a_kill_at_any_moment_of_overwriting_leaves_the_old_run_or_the_new(run, moments):
    folder = run(FRUIT, tokenizer="pretrained").path
    (folder / "notes.txt").write_text("mine")
    old = files(folder)
    copies = moments(lambda: run(WEATHER, overwrite=True, tokenizer="lossless"))
    new, seen = files(folder), []
    assert new["notes.txt"] == b"mine" and "tokenizer.json" in old.keys() - new.keys()
    for copy in copies:
        nlpkit.load(copy)
        found = files(copy)
        found.pop("unfinished.json", None)
        seen.append([old, new].index(found))
    assert seen == sorted(seen) and seen.count(0) > 5 < seen.count(1)
    for copy in copies[seen.count(0) - 3 : seen.count(0) + 2]:
        run(WEATHER, copy, overwrite=True, tokenizer="lossless")
        assert names(copy) == new.keys()


def test_a_kill_leaves_a_checkpoints_weights_with_its_own_facts(tiny_bert, tmp_path, moments):
    pairs = [("天地", "天", "1"), ("你好", "金额", "0"), ("学习", "学", "1"), ("公司", "人", "0")]
    dev = [(b, a, label) for a, b, label in pairs]
    (folder := tmp_path / "run").mkdir()
    settings = {"backbone": tiny_bert, "max_steps": 3, "eval_steps": 1, "lr": 1e-3, "out": folder}
    thresholds = {}
    for copy in moments(lambda: nlpkit.run("sentence-transformer", pairs, dev, **settings)):
        if (copy / "run.json").exists():
            threshold = nlpkit.load(copy).task.facts["threshold"]
            thresholds.setdefault(files(copy)["model.safetensors"], set()).add(threshold)
    assert [len(own) for own in thresholds.values()] == [1, 1, 1]


def test_another_programs_run_is_not_overwritten(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text('{"pipeline": "nightly"}')
    with pytest.raises(NlpkitError, match="doesn't describe an nlpkit run"):
        run(FRUIT, overwrite=True)


def test_a_run_json_cannot_have_a_file_outside_its_folder_deleted(run, tmp_path):
    path = run(FRUIT).path / "run.json"
    (outside := tmp_path / "outside.txt").write_text("kept")
    listed = {"files": ["../outside.txt", str(outside)]}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | listed))
    run(WEATHER, overwrite=True)
    assert outside.read_text() == "kept"


@pytest.mark.parametrize("limit", [100, 1500, 20_000])
def test_a_limit_on_file_size_is_a_message_and_loses_nothing(limit, run):
    old = run(FRUIT).path
    before = files(old)
    with file_size_limit(limit), pytest.raises(NlpkitError, match="Can't write"):
        run(WEATHER, overwrite=True, tokenizer="pretrained")
    assert files(old) == before
    assert run(WEATHER, overwrite=True, tokenizer="pretrained").steps == 4


def test_an_export_that_does_not_fit_is_a_message_and_leaves_nothing(run, tmp_path):
    folder = run(FRUIT).path
    with file_size_limit(500), pytest.raises(NlpkitError, match="Can't write"):
        nlpkit.export(folder, "transformers")
    assert names(tmp_path) == {"run"}


def test_several_devices_on_windows_are_refused_before_anything_is_written(
    run, tmp_path, monkeypatch
):
    run(FRUIT, tmp_path / "first")
    with monkeypatch.context() as patch, pytest.raises(NlpkitError, match="Leave out --devices"):
        patch.setattr(sys, "platform", "win32")
        run(FRUIT, devices=2)
    assert not (tmp_path / "run").exists()
