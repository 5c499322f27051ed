"""Every way of saving a conversation gives the same row."""

import json

import pandas as pd
import pytest

from nlpkit import NlpkitError
from nlpkit.engine.data.outputs import write_records
from nlpkit.engine.data.readers import checked_rows, input_dataset, labelled_rows
from nlpkit.plugins.tasks.chat.task import Chat

ROLES = ("system", "user", "assistant", "user", "assistant")
TEXTS = ("简短回答", "你好", "早", "翻译\ncat", "猫")
TURNS = [{"role": role, "content": text} for role, text in zip(ROLES, TEXTS, strict=True)]
SHAREGPT = [{"from": a, "value": b} for a, b in zip(["human", "gpt"] * 2, TEXTS[1:], strict=True)]
PARTS = [
    {**turn, "content": [{"type": "text", "text": c} for c in turn["content"]]} for turn in TURNS
]
ASIDE = {"system": "简短回答", "history": [["你好", "早"]]}
ROW = (tuple(TURNS[:-1]), "猫")


def asked(text):
    return ({"role": "user", "content": text},)


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"prompt": "你好", "messages": PARTS, "answer": "the label of a data set", "id": 7},
        {"id": "a1", "conversations": SHAREGPT, "system": "简短回答", "tools": ""},
        {"instruction": "翻译", "input": "cat", "output": "猫", **ASIDE},
        {"query": "翻译\ncat", "response": "猫", **ASIDE},
        {"问题": "翻译\ncat", "答案": "猫", **ASIDE},
        {"prompt": TURNS[:-1], "completion": TURNS[-1:]},
        {"messages": TURNS[:-1], "answer": "猫"},
        {"anything": TURNS, "source": "web"},
    ],
)
def test_every_layout_in_every_format(record, tmp_path):
    sources = [[record], pd.DataFrame([record])]
    for suffix in ("jsonl", "json", "csv", "xlsx"):
        write_records(tmp_path / f"a.{suffix}", [record])
        sources.append(tmp_path / f"a.{suffix}")
    pd.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
    for source in (*sources, tmp_path / "a.parquet"):
        assert labelled_rows(source, Chat, header=True) == [ROW], source
        inputs = input_dataset(source, Chat.columns[:1], Chat.columns[1:], None, header=True)
        [(messages,)] = inputs.rows()
        assert messages[:4] == ROW[0]


def test_bare_lists_of_messages(tmp_path):
    rows = [TURNS, TURNS[1:3]]
    for source in (saved(tmp_path / "a.jsonl", rows), rows, rows[::-1]):
        assert set(labelled_rows(source, Chat)) == set(labelled_rows([ROW, ("你好", "早")], Chat))
    assert labelled_rows(saved(tmp_path / "a.json", [TURNS]), Chat) == [ROW]
    with pytest.raises(NlpkitError, match="one message a line"):
        labelled_rows(saved(tmp_path / "b.jsonl", TURNS), Chat)


@pytest.mark.parametrize("header", ["", "问题,答案\n", "question,answer\n"])
def test_two_plain_columns(header, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{header}[1] 几点开门,九点\n{{a}}是什么,[]\n", "utf-8")
    rows = [(asked("[1] 几点开门"), "九点"), (asked("{a}是什么"), "[]")]
    assert labelled_rows(path, Chat) == rows


def test_columns_can_be_chosen():
    record = {"chosen": TURNS, "rejected": TURNS[:3], "q": "甲", "a": "乙"}
    assert labelled_rows([record], Chat, "chosen") == [ROW]
    assert labelled_rows([record], Chat, "a,q") == [(asked("乙"), "甲")]


def test_keys_that_first_appear_late_are_read(tmp_path):
    late = {"instruction": "翻译", "input": "cat", "output": "猫", **ASIDE}
    rows = [{"instruction": "问", "output": "答"}] * 1001 + [late]
    assert labelled_rows(saved(tmp_path / "a.jsonl", rows), Chat)[-1] == ROW


def test_reasoning_opens_its_answer():
    turns = [*asked("1+1"), {"role": "assistant", "content": "2", "reasoning_content": "easy"}]
    assert labelled_rows([{"messages": turns}], Chat)[0][1] == "<think>\neasy\n</think>\n\n2"


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"messages": TURNS[:-1]}, "doesn't end with an answer"),
        ({"messages": [TURNS[0], TURNS[2]]}, "no message from the user"),
        ({"messages": [{"role": "tool", "content": "7"}, *TURNS]}, "message 1 has the role 'tool'"),
        ({"messages": [*TURNS, {"role": "assistant", "tool_calls": [1]}]}, "calls a tool"),
        ({"messages": TURNS, "tools": [{"name": "f"}]}, "has tools"),
        ({"messages": [{"role": "user", "content": [{"image": "a"}]}]}, "only text can be read"),
        ({"messages": [TURNS[1], {**TURNS[2], "content": " "}, *TURNS[3:]]}, "turns is empty"),
        ({"messages": [TURNS[1], {"role": "assistant"}]}, "each with a role and a content"),
        ({"messages": str(TURNS)}, "not valid JSON"),
        ({"messages": TURNS, "history": ["你好"]}, "pairs"),
    ],
)
def test_what_cannot_be_used_is_named_by_its_line(bad, problem, tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"messages": TURNS}, bad, {"messages": TURNS}])
    with pytest.raises(NlpkitError, match=f"a.jsonl, line 2: .*{problem}"):
        labelled_rows(path, Chat)


def test_an_input_is_a_text_or_a_list_of_messages():
    def read(inputs):
        return [row[0] for row in checked_rows(inputs, Chat.columns[:1], Chat.columns[1:])]

    assert read(TURNS[:-1]) == [ROW[0]]
    assert read(["你好", TURNS[:-1], TURNS[1:2], ""]) == [asked("你好"), ROW[0], asked("你好"), ()]
    assert read([{"instruction": "翻译", "input": "cat", **ASIDE}]) == [ROW[0]]
