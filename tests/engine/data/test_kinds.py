"""A column's kind gives a task the same values from every format."""

import hashlib
import json

import pytest

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.data import Column, TaskData
from nlpkit.core.registry import registry
from nlpkit.engine.data.outputs import write_records
from nlpkit.engine.data.readers import checked_rows, input_dataset, labelled_rows
from nlpkit.engine.data.splits import read_splits

CITY = {"text": "苏州", "label": "LOC", "start": 1, "end": 3}
TURNS = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "早"}]


def task_of(kind):
    return type("Typed", (TaskData,), {"columns": (Column("text"), Column("gold", kind=kind))})


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("label", " 体育 ", "体育"),
        ("label", 3.0, "3"),
        ("labels", ["a,b", 7, 7], ("a,b", "7")),
        ("labels", "体育， very good|财经", ("体育", "very good", "财经")),
        ("labels", [], ()),
        ("labels", "", ()),
        ("number", 0, 0.0),
        ("number", "1.5e2", 150.0),
        ("texts", ["甲,乙", "丙"], ("甲,乙", "丙")),
        ("texts", "[甲],乙", ("[甲],乙",)),
        ("spans", [{"start": 1, "end": 3, "label": "LOC"}], (CITY,)),
        ("spans", [[1, 3, "LOC"]], (CITY,)),
        ("messages", TURNS, tuple(TURNS)),
    ],
)
def test_every_format_gives_the_same_value(kind, cell, value, tmp_path):
    records, sources = [{"text": "去苏州", "gold": cell}], []
    for suffix in ("jsonl", "json", "csv", "tsv", "xlsx"):
        write_records(tmp_path / f"a.{suffix}", records)
        sources.append(tmp_path / f"a.{suffix}")
    for source in (*sources, records, [("去苏州", value)]):
        if cell != 3.0 or not str(source).endswith("sv"):  # there, 3.0 is a text
            assert set(map(json.dumps, labelled_rows(source, task_of(kind)))) == {
                json.dumps(("去苏州", value))
            }
    assert len(set(labelled_rows(records * 2, task_of(kind)))) == 1


@pytest.mark.parametrize(
    ("kind", "good", "bad", "problem"),
    [
        ("label", "a", " ", "the gold is empty"),
        ("labels", "a", None, "the gold is missing"),
        ("labels", "a", "['a', 'b']", ".* is not a JSON list"),
        ("labels", "a", [{"a": 1}], "the gold column takes text"),
        ("number", 1, "inf", "the gold 'inf' is not a number"),
        ("number", 1, True, "the gold 'True' is not a number"),
        ("texts", "a", [], "the gold is empty"),
        ("spans", [], [[1, 4, "LOC"]], "the span 1:4 is empty, or lies outside the text"),
        ("spans", [], "O B-LOC", "the gold column takes a JSON list of spans"),
        ("messages", TURNS, [{"role": "user"}], "the gold column takes a JSON list of messages"),
    ],
)
def test_a_bad_value_is_named_by_file_and_line(kind, good, bad, problem, tmp_path):
    write_records(tmp_path / "a.jsonl", [{"text": "去苏州", "gold": own} for own in (good, bad)])
    with pytest.raises(NlpkitError, match=f"a.jsonl, line 2: {problem}"):
        labelled_rows(tmp_path / "a.jsonl", task_of(kind))


def test_a_list_is_the_value_of_a_models_only_input():
    column = Column("messages", kind="messages")
    rows = list(checked_rows([TURNS, TURNS[:1], [TURNS], {"messages": TURNS}], [column]))
    assert [list(value) for (value,) in rows] == [TURNS, TURNS[:1], TURNS, TURNS]


def test_an_unknown_kind_is_refused():
    with pytest.raises(NlpkitError, match="labels"):
        Column("topics", kind="lables")


def test_trimming_a_label_leaves_an_unfinished_runs_digest_as_it_was():
    splits = read_splits(task_of("label"), [("甲", "a ")], [("乙", "a")], None, None)
    assert splits.digests()["train data"] == hashlib.sha256("('甲', 'a ')".encode()).hexdigest()


def test_score_reads_separated_labels_by_their_kind():
    sides = ["S,M", "L"], ["M, S", "L|S"]
    assert nlpkit.score(["f1", "accuracy"], *sides, kind="labels") == {"f1": 6 / 7, "accuracy": 0.5}


@pytest.mark.parametrize(
    ("task", "header"),
    [
        ("classify", "text,cat_id"),
        ("classify", "q1,q2,label"),
        ("ernie-gen", "question,answer"),
        ("sentence-transformer", "query,pos,neg"),
    ],
)
def test_ordinary_headers_are_read_in_order(task, header, tmp_path):
    rows = [tuple(f"{word}{n}" for word in "甲乙丙"[: header.count(",") + 1]) for n in range(9)]
    (tmp_path / "a.csv").write_text("\n".join([header, *map(",".join, rows)]), "utf-8")
    assert labelled_rows(tmp_path / "a.csv", registry().load("task", task)) == rows


@pytest.mark.parametrize("name", ["备注", "title"])
def test_the_only_column_of_texts_is_the_input_whatever_its_name(name):
    columns = registry().load("task", "pegasus").columns
    records = [{"id": n, name: f"第{n}条"} for n in range(9)]
    assert next(input_dataset(records, columns[:1], columns[1:], None).rows()) == ("第0条",)


def test_an_alpaca_prompt_that_holds_the_answer_is_not_the_source():
    record = {"instruction": "译", "input": "天", "output": "sky", "text": "译 天 sky"}
    assert labelled_rows([record], registry().load("task", "pegasus")) == [("译\n天", "sky")]


def test_answers_may_be_numbers(tmp_path):
    rows = [(f"{n}加一", str(n + 1)) for n in range(9)]
    (tmp_path / "a.tsv").write_text("\n".join(map("\t".join, rows)), "utf-8")
    assert labelled_rows(tmp_path / "a.tsv", registry().load("task", "pegasus")) == rows


def test_a_whole_float_is_the_same_class_as_its_integer():
    task = registry().load("task", "classify")
    train = [("甲", "0"), ("乙", "1"), ("丙", "1.0")]
    assert read_splits(task, train[:2], [("丁", "0.0")], [("戊", "1.0")], None).test
    assert task.study(train, None, task.Settings())["labels"] == ["0", "1"]


@pytest.mark.parametrize("task", ["classify", "sentence-transformer"])
def test_held_out_labels_of_minus_one_are_refused(task, tiny_bert):
    train = [(f"天{n}", f"地{n}", n % 2) for n in range(8)]
    with pytest.raises(NlpkitError, match="nlpkit predict"):
        nlpkit.check(task, train, [("你", "好", -1), ("他", "好", -1)], backbone=tiny_bert)
