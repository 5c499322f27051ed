"""What predict, embed and search write, and what they leave alone."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import CHARACTERS, TINY, invoke, save_tiny_bert

import nlpkit
from nlpkit.engine.inference.model import Model

LONG = "天地人" * 100
posix = pytest.mark.skipif(os.name != "posix", reason="uses modes, links or a shell")


@pytest.fixture
def run(copiers, tmp_path):
    return shutil.copytree(copiers["unilm-sms"], tmp_path / "run")


@pytest.fixture
def computed(monkeypatch):
    """The chunks of rows that a model is given."""
    chunks, shared = [], Model._shared

    def recording(model, rows, compute):
        chunks.append(rows)
        return shared(model, rows, compute)

    monkeypatch.setattr(Model, "_shared", recording)
    return chunks


def classifier(folder, classes):
    """A published classifier, which reads a fixed length."""
    from safetensors.numpy import load_file, save_file

    labels = {n: f"类{n}" for n in range(classes)}
    save_tiny_bert(folder, architectures=["BertForSequenceClassification"], id2label=labels)
    weights, rng, width = load_file(folder / "model.safetensors"), np.random.default_rng(0), 32
    for name, size in (("pooler.dense", width), ("classifier", classes)):
        weights[f"{name}.weight"] = rng.normal(size=(size, width)).astype("f4")
        weights[f"{name}.bias"] = np.zeros(size, "f4")
    save_file(weights, folder / "model.safetensors")
    return folder


def lines(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8")
    return path


def records(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def program(*arguments, **options):
    command = [sys.executable, "-Pm", "nlpkit", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


def test_a_record_says_how_much_of_a_cut_input_was_read(tmp_path):
    model, read = classifier(tmp_path / "model", 2), TINY["max_position_embeddings"] - 2
    command = ["predict", model, "--input", lines(tmp_path / "in.txt", ["你好", LONG])]
    for name in ("o.jsonl", "o.csv", "o.txt"):
        done = invoke(*command, "--output", tmp_path / name, "--json")
        assert json.loads(done.stdout)["cut"] == [{"row": 2, "characters_read": read}]
    printed = json.loads(invoke(*command, "--json").stdout)["predictions"]
    for own in (records(tmp_path / "o.jsonl"), printed, nlpkit.load(model).predict(["你好", LONG])):
        assert ("characters_read" in own[0], own[1]["characters_read"]) == (False, read)
    with (tmp_path / "o.csv").open(encoding="utf-8-sig") as sheet:
        assert [row["characters_read"] for row in csv.DictReader(sheet)] == ["", str(read)]
    assert f"1 of 2 inputs were read only in part: row 2 ({read} " in invoke(*command).stderr
    labelled = lines(tmp_path / "in.csv", ["text,label", "你好,类0", f"{LONG},类1"])
    assert "1 of them read only in part" in invoke("evaluate", model, "--data", labelled).stdout
    assert nlpkit.load(model).evaluate(labelled).summary()["rows_cut"] == 1


def test_embed_and_search_say_which_texts_were_cut(tiny_bert, tmp_path):
    source, read = lines(tmp_path / "in.txt", [LONG, "你好"]), TINY["max_position_embeddings"] - 2
    done = invoke("embed", tiny_bert, "--input", source, "--output", tmp_path / "o.npy", "--json")
    assert json.loads(done.stdout)["cut"] == [{"row": 1, "characters_read": read}]
    assert "1 of 2 inputs" in done.stderr
    nlpkit.Index(tmp_path / "index", tiny_bert).add(["学习"])
    found = json.loads(invoke("search", tmp_path / "index", "--input", source, "--json").stdout)
    assert [own.get("characters_read") for own in found["results"]] == [read, None]
    nlpkit.Index(tmp_path / "index").add([LONG])
    assert "characters_read" not in invoke("search", tmp_path / "index", "你好").stdout


@pytest.mark.parametrize("command", ["predict", "embed", "search"])
def test_an_input_that_is_saved_again_changes_nothing(command, run, tmp_path, monkeypatch):
    texts, target = [f"{a}{b}," + "x" * 900 for a in CHARACTERS[:8] for b in "天地人你我"], run
    if command == "search":
        nlpkit.Index(target := tmp_path / "index", run).add(CHARACTERS.split("公"))
    source, shared = lines(tmp_path / "in.csv", ["text,note", *texts]), Model._shared
    monkeypatch.setattr("nlpkit.engine.inference.model._CHUNK_ROWS", 4)
    monkeypatch.setattr("nlpkit.engine.inference.model._GENERATED_CHUNK_ROWS", 4)

    def written():
        output = tmp_path / ("o.npy" if command == "embed" else "o.jsonl")
        assert invoke(command, target, "--input", source, "--output", output).exit_code == 0
        return output.read_bytes()

    def saving_again(model, rows, compute):
        lines(source, ["text,note", *texts[:9:-1]])
        return shared(model, rows, compute)

    expected = written()
    monkeypatch.setattr(Model, "_shared", saving_again)
    assert written() == expected


@posix
@pytest.mark.parametrize("name", ["run.json", "log.jsonl", "config.json", "tokenizer.json", "link"])
def test_a_runs_own_file_is_not_an_output(name, run, copiers, tmp_path):
    (tmp_path / "link.json").symlink_to(run / "metrics.json")
    before = {path: path.read_bytes() for path in run.iterdir()}
    output = tmp_path / "link.json" if name == "link" else run / name
    done = invoke("predict", copiers["ernie-gen"], "你好", "--output", output)
    assert (done.exit_code, "belongs to the model" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_models_vocabulary_is_not_an_output_but_its_folder_may_hold_one(tmp_path):
    model = classifier(tmp_path / "model", 2)
    for name, code in (("vocab.txt", 2), ("labels.txt", 0), ("labels.txt", 0)):
        assert invoke("predict", model, "你好", "--output", model / name).exit_code == code


@pytest.mark.parametrize("flags", [[], ["--devices", 2]])
def test_the_file_on_standard_input_is_not_an_output(flags, run, tmp_path):
    with lines(tmp_path / "in.txt", ["你好", "", "学习"]).open() as source:
        done = program(
            "predict", run, "--input", "-", "--output", source.name, *flags, stdin=source
        )
    assert (done.returncode, "would overwrite --input" in done.stderr) == (2, True)


@posix
def test_an_output_keeps_its_mode_and_its_link(run, tmp_path, monkeypatch):
    private, link = lines(tmp_path / "private.txt", ["旧"]), tmp_path / "link.txt"
    private.chmod(0o600)
    link.symlink_to(private)
    shared, modes = Model._shared, set()

    def looking(model, rows, compute):
        scratch = [*tmp_path.glob(".*.partial"), *tmp_path.glob(".*.resume")]
        modes.update(path.stat().st_mode & 0o777 for path in scratch)
        return shared(model, rows, compute)

    monkeypatch.setattr(Model, "_shared", looking)
    invoke("predict", run, "你好", "--output", link)
    assert (link.is_symlink(), private.read_text("utf-8")) == (True, "你好\n")
    assert modes == {private.stat().st_mode & 0o777} == {0o600}


@posix
def test_a_link_to_a_pipe_is_not_replaced(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "o.txt").symlink_to(tmp_path / "pipe")
    done = invoke("predict", run, "你好", "--output", tmp_path / "o.txt")
    assert (done.exit_code, (tmp_path / "o.txt").is_fifo()) == (2, True)


def test_a_workbooks_numbers_stay_numbers(run, tmp_path):
    book, row = openpyxl.Workbook(), ["你好", 12, 2.5, True, "007"]
    book.active.append(["text", "id", "price", "paid", "code"])
    book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    done = invoke("predict", run, "--input", tmp_path / "in.xlsx", "--output", tmp_path / "o.xlsx")
    assert done.exit_code == 0, done.stderr
    _, written = openpyxl.load_workbook(tmp_path / "o.xlsx").active.values
    assert list(map(repr, written[:-1])) == list(map(repr, row))


def test_rows_with_differing_keys_keep_them_all_in_a_sheet(run, tmp_path):
    rows = [{"text": "你好"}] * 1001 + [{"text": "学习", "note": "迟"}]
    source = lines(tmp_path / "in.jsonl", map(json.dumps, rows))
    assert invoke("predict", run, "--input", source, "--output", tmp_path / "o.csv").exit_code == 0
    assert list(pd.read_csv(tmp_path / "o.csv")["note"].dropna().items()) == [(1001, "迟")]


@pytest.mark.parametrize(
    ("note", "flags", "message"),
    [
        ("x" * 32_768, "o.xlsx", "Row 2's note is too long"),
        ("x\n天,x", "o.xlsx", "too many rows"),
        ("x", "o.txt --decoder beam --set n=2", "one result per input"),
        ("x", "o.docx", "use .jsonl"),
    ],
    ids=["cell", "rows", "several", "suffix"],
)
def test_what_cannot_be_written_is_refused_before_the_work(
    note, flags, message, run, tmp_path, monkeypatch, computed
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nlpkit.engine.data.formats.sheets._MOST_ROWS", 2)
    source = lines(tmp_path / "in.csv", ["text,note", "你好,x", f"学习,{note}"])
    done = invoke("predict", run, "--input", source, "--output", *flags.split())
    assert (done.exit_code, message in done.stderr, computed) == (2, True, [])


def test_work_that_did_not_fit_a_workbook_serves_another_output(tmp_path, computed):
    command = ["predict", classifier(tmp_path / "model", 2000), "你好", "学习", "--output"]
    done = invoke(*command, tmp_path / "o.xlsx")
    assert (done.exit_code, "too long for an Excel cell" in done.stderr) == (2, True)
    assert invoke(*command, tmp_path / "o.jsonl").exit_code == 0
    assert (len(computed), len(records(tmp_path / "o.jsonl"))) == (1, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "o.jsonl"]


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_memory_does_not_grow_with_rows_times_classes(command, tmp_path):
    model, rows = classifier(tmp_path / "model", 5000), [f"天{n},类{n}" for n in range(300)]
    source = lines(tmp_path / "in.csv", ["text,label", *rows])
    files = {"predict": ["--input", source, "--output", tmp_path / "o.txt"]}
    nlpkit.load(model).predict("你好")  # so that imports aren't counted
    tracemalloc.start()
    try:
        assert invoke(command, model, *files.get(command, ["--data", source])).exit_code == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300 * 5000 * 24  # the size of every probability as a Python float


@pytest.mark.parametrize(
    ("output", "line"),
    [
        ({"start": 1, "end": 2}, '{"start": 1, "end": 2}'),
        (["体育", "财经"], "体育\t财经"),
        ([3], "3"),
    ],
)
def test_any_output_of_a_plugins_task_is_written(output, line, run, tmp_path, monkeypatch):
    monkeypatch.setattr(type(nlpkit.load(run).task), "predict", lambda *_: [output])
    for name in ("o.jsonl", "o.csv", "o.xlsx", "o.txt"):
        assert invoke("predict", run, "你好", "--output", tmp_path / name).exit_code == 0
    assert records(tmp_path / "o.jsonl")[0]["output"] == output
    assert json.loads(pd.read_csv(tmp_path / "o.csv")["output"][0]) == output
    printed = invoke("predict", run, "你好").stdout
    assert printed == (tmp_path / "o.txt").read_text("utf-8") == line + "\n"


@posix
@pytest.mark.parametrize("state", ["closed", "unread"])
@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["--help"]])
def test_a_standard_output_that_takes_nothing_gives_no_traceback(arguments, state):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stdout": writer} if state == "unread" else {"preexec_fn": lambda: os.close(1)}
    done = program(*arguments, **options)
    os.close(writer)
    assert done.stderr in ("", "Error: Standard output is closed. To discard it, add >/dev/null.\n")


def test_a_model_takes_tables_arrays_and_dict_rows_but_not_bytes(run):
    model, texts = nlpkit.load(run), ["你好", "学习"]
    frame = pd.DataFrame({"id": [1, 2], "text": texts})
    for inputs in (frame, frame.to_dict("records"), frame["text"], frame[["text"]].values):
        assert model.predict(inputs) == texts
        np.testing.assert_array_equal(model.embed(inputs), model.embed(texts))
    with pytest.raises(nlpkit.NlpkitError, match="not bytes"):
        model.predict(b"abc")
