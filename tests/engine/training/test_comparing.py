import json

import numpy as np
import pytest
from support import invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.evaluation.intervals import bootstrap
from nlpkit.engine.settings import make_metrics


def test_each_combination_trains_once_and_a_stopped_comparison_resumes(
    tiny_bert, copy_rows, tmp_path
):
    steps = []

    def count(progress):
        steps.append(progress.step)
        if len(steps) == 6:
            raise KeyboardInterrupt

    def compare(**changes):
        options = {
            "tokenizer": ["lossless", "pretrained"],
            "seed": [0, 1],
            "decoder": "greedy,beam",
        }
        settings = {"backbone": tiny_bert, "max_steps": 4, "beams": 2, "max_length": 32} | changes
        return nlpkit.compare(
            "unilm-sms", copy_rows[:40], out=tmp_path, on_step=count, **options, **settings
        )

    with pytest.raises(KeyboardInterrupt):
        compare()
    results = compare().results
    assert steps == [1, 2, 3, 4] * 4
    assert len({(r["tokenizer"], r["seed"], r["decoder"]) for r in results}) == len(results) == 8
    for result in results:
        low, high = result["intervals"]["bleu"]
        assert low <= result["metrics"]["bleu"] <= high
        assert result["megabytes"] > 0 < result["inputs_per_second"]
    assert compare().results == results
    assert "<polyline" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(NlpkitError, match="other settings or data"):
        compare(max_steps=5)


def test_a_later_comparison_takes_no_decoding_from_an_earlier_one(tiny_bert, copy_rows, tmp_path):
    def score(out, **settings):
        settings |= {"backbone": tiny_bert, "max_steps": 1, "max_length": 32, "decoder": "greedy"}
        rows = iter(copy_rows[:40]), None, iter(copy_rows[40:48])
        [result] = nlpkit.compare("ernie-gen", *rows, out=tmp_path / out, **settings).results
        return result["metrics"]

    assert score("reused", no_repeat_ngram=1, repeat_source=False) != score("fresh")
    assert score("reused") == score("fresh")


def test_runs_are_not_reused_once_a_settings_file_has_changed(tiny_bert, tmp_path):
    def compare(tokens):
        (tmp_path / "tokens.txt").write_text(tokens, "utf-8")
        settings = {"backbone": tiny_bert, "max_steps": 1, "tokens": tmp_path / "tokens.txt"}
        return nlpkit.compare("classify", out=tmp_path / "out", **settings).results

    assert compare("公司\n") == compare("公司\n")
    with pytest.raises(NlpkitError, match="other settings or data"):
        compare("红包\n")


def test_runs_are_not_reused_once_the_backbone_has_changed(tmp_path):
    settings = {"backbone": save_tiny_bert(tmp_path / "bert"), "max_steps": 1}
    nlpkit.compare("classify", out=tmp_path / "out", **settings)
    save_tiny_bert(tmp_path / "bert", scale=0.1)
    with pytest.raises(NlpkitError, match=r"changed in model\.safetensors"):
        nlpkit.compare("classify", out=tmp_path / "out", **settings)


def test_standard_input_is_refused_before_any_work():
    done = invoke("compare", "classify", "--train", "-", stdin="你好,a\n")
    assert (done.exit_code, "read only once" in done.stderr) == (2, True)


def test_the_command_prints_one_table(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [
        "compare",
        "classify",
        "--backbone",
        tiny_bert,
        "--seed",
        1,
        "--seed",
        2,
        "--max-steps",
        2,
    ]
    assert "accuracy" in invoke(*command).stdout
    again = invoke(*command, "--json")
    assert [result["seed"] for result in json.loads(again.stdout)["results"]] == [1, 2]
    assert "Training" not in again.stderr


def test_intervals_match_the_binomial():
    examples = [{"output": "ab"[n < 80], "reference": "ab"[n < 400 and n % 2]} for n in range(400)]
    intervals = bootstrap(make_metrics({"metric": "accuracy,f1"}), examples)
    margin = 1.96 * np.sqrt(0.25 / 400)
    assert intervals["accuracy"] == pytest.approx((0.5 - margin, 0.5 + margin), abs=0.01)
    f1 = nlpkit.score("f1", *([e[side] for e in examples] for side in ("output", "reference")))[
        "f1"
    ]
    assert intervals["f1"][0] < f1 < intervals["f1"][1]
