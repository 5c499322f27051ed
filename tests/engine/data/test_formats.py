"""Workbooks, Parquet, gzip, folders and standard input; limits; and `nlpkit check`."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import demo_rows, invoke, real_data

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Column
from nlpkit.engine.data.formats import limits
from nlpkit.engine.data.outputs import write_records
from nlpkit.engine.data.readers import input_dataset, labelled_rows
from nlpkit.engine.inference.model import TEXT
from nlpkit.plugins.tasks.sms.task import UnilmSms

ROWS = [("007", "NA"), ("null", "1e5"), ("=1+1", '他说"好", 行'), ("第一行\n第二行", " 空格 ")]


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in (cell for row in book.active for cell in row if isinstance(cell.value, str)):
        cell.data_type = "s"
    book.save(path)
    return book


def saved(path, header, rows, encoding="utf-8", separator=",", title=False):
    kind, records = (
        path.name.removesuffix(".gz").rpartition(".")[2],
        [dict(zip(header, r, strict=True)) for r in rows],
    )
    table = [["导出结果"], []] * title + [header, *rows[:1], [], *rows[1:]]
    if kind == "xlsx":
        workbook(path, table)
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        text = io.StringIO()
        if kind == "jsonl":
            text.writelines(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records)
        elif kind == "json":
            json.dump(records, text, ensure_ascii=False, indent=1)
        else:
            csv.writer(text, delimiter=separator).writerows(table)
        path.write_bytes(text.getvalue().encode(encoding))
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


NAMES = [
    f"a.{kind}{gz}" for kind in ("csv", "json", "jsonl", "xlsx", "parquet") for gz in ("", ".gz")
]
cells = st.text("好学习a1 ,;\"'=-\n", min_size=1, max_size=8).filter(str.strip)


@given(
    rows=st.lists(st.tuples(cells, cells), max_size=4),
    name=st.sampled_from(NAMES),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "gb18030", "utf-16"]),
    separator=st.sampled_from(",;\t"),
    title=st.booleans(),
)
def test_every_format_gives_the_same_rows(tmp_path_factory, rows, name, encoding, separator, title):
    path, header = tmp_path_factory.mktemp("rows") / name, ["Extra", " Restored", "DISGUISED"]
    table = [("x", target, source) for source, target in ROWS + rows]
    assert (
        labelled_rows(saved(path, header, table, encoding, separator, title), UnilmSms)
        == ROWS + rows
    )


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("sms/dev.csv", "unilm-sms"),
        ("lcsts/dev.json", "pegasus"),
        ("lcqmc/dev.txt", "sentence-transformer"),
        ("csl/category_dev.tsv", "classify"),
    ],
)
def test_real_data_saved_another_way(name, task, tmp_path):
    kind = registry().load("task", task)
    rows = labelled_rows(real_data(name), kind)[:200]
    header = [column.name for column in kind.columns if len(rows[0]) == 3 or not column.optional]
    for other in NAMES[::2]:
        assert (
            labelled_rows(saved(tmp_path / other, header, rows, "gb18030", ";", True), kind) == rows
        )


def test_a_workbooks_numbers_are_read_as_they_show(tmp_path):
    book = workbook(tmp_path / "a.xlsx", [["source", "target"], [7, 2.0], [1.5, True]])
    book.active["A2"].number_format = "000"
    book.create_sheet("空白", 0)
    book.save(tmp_path / "a.xlsx")
    assert labelled_rows(tmp_path / "a.xlsx", UnilmSms) == [("007", "2"), ("1.5", "TRUE")]


def with_formula(path, result, computed=True):
    """A workbook whose B3 is a formula, with `result` as the XML of its type and saved value."""
    book = workbook(path, [["text", "note"], ["甲", "乙"], ["丙"], ["丁", "戊"]])
    book.active["B3"], book.calculation.fullCalcOnLoad = "=A3", not computed
    book.save(packed := io.BytesIO())
    with zipfile.ZipFile(packed) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            cell = f'<c r="B3" t="{result[0]}"><f>A3</f><v>{result[1]}</v></c>'
            new.writestr(name, re.sub('<c r="B3".*?</c>', cell, old.read(name).decode()))
    return path


@pytest.mark.parametrize("result", [("str", "丙"), ("str", ""), ("n", "0")])
def test_a_formula_is_read_as_its_saved_result(result, tmp_path):
    dataset = input_dataset(with_formula(tmp_path / "a.xlsx", result), [TEXT], [], "note")
    assert list(dataset.rows()) == [("乙",), (result[1],), ("戊",)]


@pytest.mark.parametrize("placeholder", ["", "0"])
def test_a_formula_that_was_never_computed_is_named(placeholder, tmp_path):
    with pytest.raises(NlpkitError, match="cell B3 is a formula with no saved result"):
        inputs(with_formula(tmp_path / "a.xlsx", ("n", placeholder), computed=False))


def test_a_workbooks_escaped_halves_of_characters(tmp_path):
    workbook(tmp_path / "a.xlsx", [["text"], ["好_xD83D__xDC4D_"]])
    assert inputs(tmp_path / "a.xlsx") == ["好👍"]
    workbook(tmp_path / "a.xlsx", [["text"], ["好_xD83D_"]])
    with pytest.raises(NlpkitError, match="row 2: the text holds half of a character"):
        inputs(tmp_path / "a.xlsx")


def test_a_space_after_every_separator_is_not_text(tmp_path):
    (tmp_path / "a.csv").write_text('source, target\n甲, "乙,丙"\n丁, 戊\n', "utf-8")
    assert labelled_rows(tmp_path / "a.csv", UnilmSms) == [("甲", "乙,丙"), ("丁", "戊")]


def test_a_folder_is_its_files_in_order(tmp_path, caplog):
    saved(tmp_path / "b.xlsx", ["target", "source"], [row[::-1] for row in ROWS[2:]])
    saved(tmp_path / "a.csv.gz", ["source", "target"], ROWS[:2])
    for name in ("logo.png", ".hidden.csv", "~$b.xlsx"):
        (tmp_path / name).write_bytes(b"\x89")
    assert labelled_rows(tmp_path, UnilmSms) == ROWS
    assert "logo.png" in caplog.text


def test_bad_rows_are_dropped_only_when_asked_and_then_counted(tmp_path, tiny_bert):
    lines = ['["甲", "乙"]', '["丙", ', '["丁"]', '["戊", ""]', '["己", "庚"]', '["辛", "壬"]']
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines), "utf-8")
    with pytest.raises(NlpkitError, match=r"a.jsonl, line 2"):
        labelled_rows(path, UnilmSms)
    settings = {"backbone": tiny_bert, "max_steps": 1, "out": tmp_path / "run"}
    assert nlpkit.run("unilm-sms", path, skip_bad_rows=True, **settings).skipped == 3


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx", "a.parquet"])
def test_predict_keeps_empty_rows_and_other_columns(name, copiers, tmp_path):
    rows = [("007", "你好", "=A1"), ("8", None, "b"), ("9", "学习", "c")]
    path = saved(tmp_path / name, ["id", "text", "note"], rows)
    invoke("predict", copiers["unilm-sms"], "--input", path, "--output", tmp_path / "o.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "o.xlsx").active
    expected = [("id", "text", "note", "output"), *((*row, row[1]) for row in rows)]
    assert [tuple(value or None for value in row) for row in sheet.values] == expected
    assert sheet["C2"].data_type == "s"


def test_a_workbook_keeps_control_characters(tmp_path):
    rows = [("a\x02b\rc", "_x0041_")]
    write_records(tmp_path / "a.xlsx", [dict(zip(("source", "target"), rows[0], strict=True))])
    assert labelled_rows(tmp_path / "a.xlsx", UnilmSms) == rows


def test_gzipped_standard_input(tiny_bert):
    command = [sys.executable, "-m", "nlpkit", "check", "unilm-sms", "--train", "-", "--json"]
    data = gzip.compress("source,target\n甲,乙\n丙,丁\n".encode("gb18030"))
    done = subprocess.run([*command, "--backbone", tiny_bert], input=data, capture_output=True)
    train = json.loads(done.stdout)["train"]
    assert (train["rows"], train["encoding"]) == (2, "gb18030")


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(
    ("name", "start", "filler", "megabytes", "message"),
    [
        (
            "a.csv",
            "source,target\n甲,",
            "a",
            2,
            "line 2: the restored has over 1,000,000 characters",
        ),
        ("a.csv.gz", "source,target\n甲,", "a", 2000, "line 2 has over 16,000,000 characters"),
        ("a.jsonl.gz", '{"source": "', "a", 2000, "line 1 has over"),
        ("a.json.gz", "[", " ", 2000, "Save it as JSON Lines"),
        ("a.json", "", "[", 5, "more than 100 deep"),
        (
            "a.jsonl",
            '{"source": "a", "x": ' + "[" * 101 + "]" * 101 + "}",
            "",
            0,
            "more than 100 deep",
        ),
    ],
)
def test_past_a_limit_refusal_needs_little_memory(
    name, start, filler, megabytes, message, tmp_path
):
    pack = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(pack(start.encode()) + pack(filler.encode() * 10**6) * megabytes)
    code = (
        "import resource, nlpkit.engine.training.checking, nlpkit.cli;"
        "import nlpkit.plugins.tasks.sms.task;"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize();"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 800_000_000,) * 2); nlpkit.cli.main()"
    )
    command = [sys.executable, "-c", code, "check", "unilm-sms", "--train", tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_json_array_may_be_longer_than_a_line_may(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 50)
    (tmp_path / "a.json").write_text(json.dumps(ROWS * 5))
    assert labelled_rows(tmp_path / "a.json", UnilmSms) == ROWS * 5


def test_check_reports_without_weights(tiny_bert, tmp_path):
    backbone = tmp_path / "bare"
    backbone.mkdir()
    for name in ("config.json", "vocab.txt"):
        (backbone / name).write_bytes((tiny_bert / name).read_bytes())
    rows = [(f"你好{n}", "甲") for n in range(60)] + [
        ("天" * 300, "乙"),
        ("你好1", "甲"),
        ("鑫你", "甲"),
    ]
    train = saved(tmp_path / "t.csv", ["Text", "Label"], rows, "gb18030", ";")
    dev = saved(tmp_path / "d.xlsx", ["text", "label"], [("你好2", "甲"), ("人", "丙")])
    command = ["check", "classify", "--train", train, "--dev", dev, "--backbone", backbone]
    report = json.loads(invoke(*command, "--json").stdout)
    found = report["train"]
    assert (found["rows"], found["duplicates"], found["cut"], report["overlap"]) == (63, 1, 0, 1)
    assert (found["encoding"], found["columns"]) == ("gb18030", {"text": "Text", "label": "Label"})
    assert found["labels"] == {"甲": 62, "乙": 1}
    assert found["characters"]["text"]["most"] == 300
    assert "鑫" in found["unknown_to_backbone"]["commonest"]
    assert found["unknown_characters"]["distinct"] == 0
    for expected in ("98% of the labels", "train lacks: 丙"):
        assert expected in invoke(*command).stdout
    summaries = nlpkit.check("pegasus", rows, backbone=backbone)
    assert summaries["train"]["cut"] == 1
    assert any("will be cut" in finding for finding in summaries["findings"])


@pytest.mark.parametrize("task", ["unilm-sms", "pegasus", "ernie-gen", "classify"])
def test_swapped_columns_are_noticed(task):
    files = {"unilm-sms": "sms/dev.csv", "ernie-gen": "announcements/dev.json"}
    kind = registry().load("task", task)
    rows = labelled_rows(real_data(files[task]), kind) if task in files else demo_rows(task, 300)
    assert not kind.looks_swapped(rows)
    assert kind.looks_swapped([row[::-1] for row in rows])


def test_run_prints_the_findings(tiny_bert, tmp_path, caplog):
    rows = [row[::-1] for row in demo_rows("pegasus", 20)]
    nlpkit.run("pegasus", rows, backbone=tiny_bert, max_steps=1, max_length=32, out=tmp_path)
    assert "look swapped" in caplog.text


def inputs(path):
    return [text for (text,) in input_dataset(path, [TEXT], [Column("label")], None).rows()]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "新闻标题汇总\n标题\n股价上涨\n\n球队夺冠\n\n", ["股价上涨", "", "球队夺冠"]),
        ("a.csv", "数据导出,2024-01-01\ntext,id\n甲,1\ntext,id\n乙,2\n", ["甲", "乙"]),
        ("a.csv", "Thank you\nWhere is my order?\n", ["Thank you", "Where is my order?"]),
        ("a.tsv", 'text\n"he said ""hi"""\n"two\nlines"\n', ['he said "hi"', "two\nlines"]),
        ("a.tsv", "id\ttext\n" + "1\ta\n" * 600 + '2\t"a ""b"""\n', ["a"] * 600 + ['a "b"']),
        ("a.json", '[["text", "title"], ["甲", "乙"]]', ["甲"]),
    ],
    ids=range(6),
)
def test_inputs_as_people_save_them(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    assert inputs(tmp_path / name) == expected


def test_a_blank_cell_in_a_workbooks_only_column_is_an_input(tmp_path):
    workbook(tmp_path / "a.xlsx", [["text"], ["甲"], [], ["乙"]])
    assert inputs(tmp_path / "a.xlsx") == ["甲", "", "乙"]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("text\nI don’t like cafés\n", "cp1252", "Save it as UTF-8"),
        ("text\n今天天氣很好，我們一起去公園散步。\n", "big5", "Save it as UTF-8"),
        ("text\nhello\n", "utf-16-le", "Save it as UTF-8"),
        (
            "Hello, how are you?\nFine, thanks.\nWell, ok then.\n",
            "utf-8",
            "isn't clear which columns",
        ),
    ],
)
def test_what_would_be_misread_is_refused(content, encoding, message, tmp_path):
    (tmp_path / "a.csv").write_text(content, encoding)
    with pytest.raises(NlpkitError, match=message):
        inputs(tmp_path / "a.csv")


def test_a_gap_in_a_column_of_numbers_is_no_label():
    classify = registry().load("task", "classify")
    assert labelled_rows([("甲", 1.0), ("乙", 1)], classify) == [("甲", "1"), ("乙", "1")]
    with pytest.raises(NlpkitError, match="row 2: the label is missing"):
        labelled_rows([("甲", 1.0), ("乙", float("nan"))], classify)


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("classify", [("你好人", "鑫鑫"), ("天地人", "淼淼")] * 5),
        (
            "tag",
            [(list("你好人"), ["O", "O", "B-鑫鑫"]), (list("天地人"), ["O", "O", "B-淼淼"])] * 5,
        ),
    ],
)
def test_labels_and_tags_are_not_counted_as_text(task, rows, tiny_bert):
    report = nlpkit.check(task, rows, backbone=tiny_bert, tokenizer="pretrained")
    assert report["train"]["characters"] == {"text": {"least": 3, "median": 3, "95%": 3, "most": 3}}
    assert report["train"]["unknown_characters"]["distinct"] == 0
    assert not any("tokenizer lacks" in finding for finding in report["findings"])
