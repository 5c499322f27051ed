import json
import shutil
import subprocess
import sys

import pytest
from support import in_new_process
from support import invoke as nlpkit

from nlpkit.cli import terminal
from nlpkit.core.registry import registry
from nlpkit.testing import tiny_model


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["list"]])
def test_help_and_list_import_no_framework(arguments):
    loaded = "print({'torch', 'paddle', 'numpy', 'pydantic'} & set(sys.modules))"
    done = in_new_process(*arguments, after=loaded)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "set()")


def test_list():
    listing = json.loads(nlpkit("list", "--json").stdout)
    assert {"ernie-gen", "unilm-sms"} <= listing["tasks"].keys()
    assert listing["backbones"]["rbt3"] == "hfl/rbt3"
    assert "beam" in nlpkit("list", "decoders").stdout


@pytest.mark.parametrize("task", [entry.name for entry in registry().entries("task")])
def test_a_demo_says_what_it_is(task, tiny_bert, tmp_path, backend_name):
    flags = ["--backbone", tiny_bert, "--max-steps", 2, "--backend", backend_name]
    done = nlpkit("run", task, *flags, "--out", tmp_path)
    assert done.exit_code == 0
    shown = ["before training"] if task.endswith("pretrain") else ["output", "reference"]
    for expected in ("synthetic", "--train FILE", "metric", *shown):
        assert expected in done.stdout
    assert "tokens/s" in done.stderr


def test_run_predict_evaluate_and_score_agree(tiny_bert, copy_rows, tmp_path):
    train, dev, run, predictions = (tmp_path / n for n in ("t.json", "d.csv", "run", "p.jsonl"))
    train.write_text(json.dumps(copy_rows[20:]))
    dev.write_text("source,target\n" + "".join(f"{s},{t[1:]}\n" for s, t in copy_rows[:20]))
    common = ["--precision", "fp32", "--json"]
    flags = ["--train", train, "--dev", dev, "--backbone", tiny_bert, "--out", run, "--epochs", 1]
    trained = json.loads(nlpkit("run", "unilm-sms", *flags, "--metric", "bleu", *common).stdout)
    assert (trained["path"], trained["steps"], trained["devices"]) == (str(run), 28, 1)
    evaluated = json.loads(nlpkit("evaluate", run, "--data", dev, *common).stdout)
    nlpkit("predict", run, "--input", dev, "--output", predictions, *common)
    files = ["--predictions", predictions, "--references", dev]
    scored = json.loads(nlpkit("score", "--metric", "bleu", *files, "--json").stdout)
    assert trained["metrics"] == evaluated["metrics"] == scored["metrics"]
    assert 0 < scored["metrics"]["bleu"] < 1


def test_score_reads_predicts_spreadsheets_and_samples(copiers, tmp_path):
    (tmp_path / "in.txt").write_text("+86加微\n你好\n")
    sampling = ["--decoder", "beam", "--set", "n=2"]
    for name, flags in (("out.csv", []), ("out.jsonl", sampling)):
        files = ["--input", tmp_path / "in.txt", "--output", tmp_path / name]
        nlpkit("predict", copiers["unilm-sms"], *files, *flags)
        files = ["--predictions", tmp_path / name, "--references", tmp_path / "in.txt"]
        scored = nlpkit("score", "--metric", "exact-match", *files, "--json")
        assert json.loads(scored.stdout)["metrics"] == {"exact-match": 1}


def test_predict_prints_a_line_per_input(copiers):
    run = copiers["unilm-sms"]
    assert nlpkit("predict", run, "[b]你好", "", "学习").stdout == "[b]你好\n\n学习\n"
    assert nlpkit("predict", run, "--input", "-", stdin="你,好\n\n天\n").stdout == "你,好\n\n天\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run erniegen", "Did you mean 'ernie-gen'"),
        ("run ernie-gen --backend jax", "Choose from: paddle, torch"),
        ("run ernie-gen --set lable_smoothing=0.1", "Did you mean 'label_smoothing'"),
        ("run ernie-gen --set top_p=0.9", "needs --decoder sampling"),
        ("run ernie-gen --set noise=2", "noise = '2'"),
        ("run ernie-gen --set noise", "KEY=VALUE"),
        ("run ernie-gen --set task=x", "Unknown setting 'task'"),
        ("run ernie-gen --lr nan", "lr = nan"),
        ("run ernie-gen --train absent.csv", "Can't read absent.csv"),
        ("run ernie-gen --dev a.csv", "need --train"),
        ("run ernie-gen --backbone ./absent", "not a folder"),
        ("run ernie-gen --backbone ernie-tiny", 'pip install ".[paddlenlp]"'),
        ("run ernie-gen --backbone {bert} --tokenizer ./absent", "not a folder"),
        ("run classify --decoder beam", "takes no --decoder"),
        ("run ernie-pretrain --set stages=masking,ordering", "Did you mean 'reordering'"),
        ("run classify --backbone {bert} --precision int8", "int8 is for predicting"),
        ("export {run} --to onnx", "Unknown library"),
        ("export {run} --to transformers", "--set copy=false"),
        ("serve {run} --host 0.0.0.0", "needs a key"),
        ("new-plugin rouge --kind metric", "already a metric"),
        ("predict {bert} 你好 学习", "nlpkit run sentence-transformer"),
        ("predict {bert} 你好 --task classify", "nlpkit run classify --backbone"),
        ("predict {bert} 你好 --task ernie-gen", "nlpkit run ernie-gen --backbone"),
        ("predict {run}/absent 你好", "not a folder"),
        ("run ernie-gen --set decoder=", "decoder = ''"),
        ("search {run} 你好", "not an index"),
        ("index {bert} --input {bert}/vocab.txt --out {run}", "already holds"),
        ("embed {bert} --input {bert}/vocab.txt --output a.csv", "use .npy"),
        ("predict {run}", "either texts or --input"),
        ("predict {run} 你好 --set copy=false", "chosen in training"),
        ("predict {run} 你好 --set n=3", "--decoder beam or --decoder sampling"),
        ("predict {run} 你好 --task ernie-gen", "trained for unilm-sms"),
        ("predict {run} 你好 --output a.docx", "use .jsonl"),
        ("predict {run} --input {run}/log.jsonl --output {run}/log.jsonl", "would overwrite"),
        ("list things", "Unknown kind"),
        ("run classify --train a.csv --train b.csv", "--train is given twice"),
        ("predict {run} --input a.txt --input b.txt", "put them in a folder"),
        ("run classify --config a.toml --config b.toml", "It takes one file"),
        ("compare classify --lr 1e-4 --lr 1e-3", "--lr is given twice. Only --backbone"),
        ("compare pegasus --set beams=2 --set beams=8", "given twice to --set"),
        ("serve {run} {bert} --decoder beam", "Can't serve {bert}: sentence-transformer doesn't"),
    ],
)
def test_mistakes_exit_2_with_the_mend(command, message, tiny_bert, copiers):
    done = nlpkit(*(w.format(bert=tiny_bert, run=copiers["unilm-sms"]) for w in command.split()))
    assert (done.exit_code, done.stdout) == (2, "")
    assert message.format(bert=tiny_bert) in done.stderr


@pytest.mark.parametrize(
    ("name", "mend"),
    [
        ("runs/label", "Did you mean runs/labels?"),
        ("run/labels", "Did you mean runs/labels?"),
        ("labels", "Did you mean runs/labels?"),
        ("multilingual-minilm", "Did you mean multilingual-MiniLM?"),
        ("runs", "Give a model's own folder: runs/labels\n"),
        ("rbt3", "\nCheck the name"),
    ],
)
def test_a_name_that_is_nearly_a_models(name, mend, tiny_bert, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    shutil.copytree(tiny_bert, tmp_path / "runs" / "labels")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    done = nlpkit("predict", name, "你好")
    assert (done.exit_code, mend in done.stderr) == (2, True)


def test_an_unfinished_run_says_so(copiers, tmp_path):
    run = shutil.copytree(copiers["unilm-sms"], tmp_path / "run")
    (run / "metrics.json").rename(run / "unfinished.json")
    done = nlpkit("predict", run, "你好")
    assert (done.stdout, "best checkpoint so far" in done.stderr) == ("你好\n", True)
    (run / "run.json").unlink()
    done = nlpkit("predict", run, "你好")
    assert (done.exit_code, "no model until its first evaluation" in done.stderr) == (2, True)


def test_a_run_copied_in_part_is_not_taken_for_a_bare_backbone(copiers, tiny_bert, tmp_path):
    run = shutil.copytree(copiers["unilm-sms"], tmp_path / "run")
    (run / "run.json").unlink()
    done = nlpkit("embed", run, "--input", tiny_bert / "vocab.txt", "--output", tmp_path / "a.npy")
    assert (done.exit_code, "lacks run.json" in done.stderr) == (2, True)


def test_settings_as_people_type_them(tiny_bert, tmp_path):
    config, run = tmp_path / "a.toml", tmp_path / "run"
    config.write_text("[train]\nmax-steps = 1\n")
    flags = ["--backbone", tiny_bert, "--config", config, "--out", run]
    assert "Take [train] out" in nlpkit("run", "classify", *flags).stderr
    config.write_text("max-steps = 1\n")
    nlpkit("run", "classify", *flags, "--set", "tokens=碳中和，专精特新,，")
    settings = json.loads((run / "run.json").read_text("utf-8"))["settings"]
    assert (settings["max_steps"], settings["tokens"]) == (1, ["碳中和", "专精特新", "，"])


def test_workers_import_nothing_from_the_working_directory(copiers, tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    arguments = ["predict", copiers["unilm-sms"], "你好", "学习", "--devices", 2]
    command = [sys.executable, "-Pm", "nlpkit", *map(str, arguments)]  # as the script starts
    assert subprocess.check_output(command, text=True) == "你好\n学习\n"


def test_no_summary_or_title_is_cut():
    assert "...\n" not in nlpkit("--help").stdout.partition("Commands:")[2]
    title = "A title that is wider than its table"
    with terminal.out.capture() as shown:
        terminal.show_table(title, ["a"], [["b"]])
    assert shown.get().splitlines()[0] == title


def test_asking_for_an_absent_gpu(backend_name):
    arguments = ["run", "ernie-gen", "--backend", backend_name, "--device", "gpu"]
    done = in_new_process(*arguments, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "No GPU was found" in done.stderr


def test_a_model_that_cannot_be_fetched(tmp_path):
    arguments = ["run", "ernie-gen", "--backbone", "rbt3"]
    done = in_new_process(*arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 2
    assert "hfl/rbt3 is not a folder here, and can't be fetched" in done.stderr


def test_either_backend_works_alone(backend_name, copiers):
    [other] = {"torch", "paddle"} - {backend_name}
    hide = f"import nlpkit.core.registry as r; r.find_spec = lambda m: m != '{other}' or None"
    arguments = ["predict", copiers["ernie-gen"], "你好学习"]
    done = in_new_process(*arguments, before=hide, after=f"print('{other}' in sys.modules)")
    assert done.stdout == "你好学习\nFalse\n"
    done = in_new_process(*arguments, "--backend", other, before=hide)
    assert done.returncode == 2
    assert f'pip install ".[{other}]"' in done.stderr


def test_a_strangers_plugin_works_beside_a_broken_one(tmp_path):
    info = tmp_path / "extras-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extras\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[nlpkit]\nlength = length\nbroken = broken\n")
    (tmp_path / "broken.py").write_text("raise RuntimeError('no luck')")
    (tmp_path / "length.py").write_text(
        "import nlpkit\n"
        "from nlpkit.core.metric import Metric\n"
        "class Length(Metric):\n"
        "    def compute(self, predictions, references):\n"
        "        return {'length': len(predictions[0]) / 10}\n"
        "@nlpkit.hookimpl\n"
        "def register_metrics(register):\n"
        "    register('length', 'length:Length')\n"
        "    register('cer', 'length:Length')\n"
    )
    (tmp_path / "a.txt").write_text("abc\n")
    files = ["--predictions", tmp_path / "a.txt", "--references", tmp_path / "a.txt", "--json"]

    def with_plugins(*arguments):
        return in_new_process(*arguments, PYTHONPATH=str(tmp_path))

    scored = with_plugins("score", "--metric", "length", *files)
    assert json.loads(scored.stdout)["metrics"] == {"length": 0.3}
    assert "no luck" in with_plugins("list").stdout
    assert "extras and nlpkit both" in with_plugins("score", "--metric", "cer", *files).stderr


def test_every_built_in_plugin_imports():
    assert not registry().failures
    for kind in ("task", "backbone", "tokenizer", "decoder", "metric"):
        installed = (entry for entry in registry().entries(kind) if entry.installed)
        assert all(isinstance(entry.load(), type) for entry in installed)


def test_help_shows_the_settings_of_the_task_and_its_decoder():
    shown = nlpkit("run", "ernie-gen", "--decoder", "beam", "--help").stdout
    for expected in ("pair_length=62", "no_repeat_ngram=5", "beams=4", "save_steps"):
        assert expected in shown


def test_doctor(backend_name):
    report = json.loads(nlpkit("doctor", "--json").stdout)
    assert report["backends"][backend_name]["precision"] in ("fp32", "bf16", "fp16")
    assert report["extras"]["paddlenlp"]["install"] == 'pip install ".[paddlenlp]"'
    assert "error" not in report["plugins"]["nlpkit"]
    assert "fast paths" in nlpkit("doctor").stdout


@pytest.mark.parametrize("name", ["config.json", ".gitignore", "notes.partial"])
@pytest.mark.parametrize(
    "command",
    [
        "run classify --backbone {bert} --overwrite",
        "compare classify --backbone {bert}",
        "export {bert} --to paddlenlp",
        "new-plugin my-metric --kind metric",
    ],
)
def test_a_folder_of_the_users_is_left_alone(command, name, tiny_bert, tmp_path):
    (tmp_path / name).write_text("mine")
    done = nlpkit(*(word.format(bert=tiny_bert) for word in command.split()), "--out", tmp_path)
    assert (done.exit_code, "already holds something" in done.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_tilde_that_names_no_user_is_a_folder_that_is_missing():
    done = nlpkit("predict", "~nouser/a/run", "你好")
    assert (done.exit_code, "~nouser/a/run is not a folder" in done.stderr) == (2, True)


def test_check_refuses_a_backbone_that_cant_do_the_task(tmp_path):
    (tmp_path / "a.txt").write_text("今天天气很好。明天也不错。\n", "utf-8")
    backbone = tiny_model(tmp_path / "t5", "t5")
    done = nlpkit("check", "ernie-pretrain", "--train", tmp_path / "a.txt", "--backbone", backbone)
    assert (done.exit_code, "encoder" in done.stderr) == (2, True)
