"""Files as fastText, annotation tools and published corpora lay them out."""

import csv
import json

import pytest

from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.readers import input_dataset, labelled_rows
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.plugins.tasks.tag.spans import tagged_text
from nlpkit.plugins.tasks.tag.task import Tag, TagSettings


def save(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content)
    path.write_bytes(text.encode(encoding))
    return path


def task_of(data, *results, **annotation):
    done = [{"result": [{"value": value} for value in results], **annotation}]
    return {"id": 1, "data": data, "annotations": done, "predictions": []}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gb18030"])
def test_fasttext(encoding, tmp_path):
    lines = "__label__晴 今天, 出太阳\r\n\r\n__label__a __label__b 下雨\r\n多云 __label__阴\r\n"
    path = save(tmp_path / "a.txt", lines, encoding)
    rows = [("今天, 出太阳", "晴"), ("下雨", ("a", "b")), ("多云", "阴")]
    assert labelled_rows(path, Classify) == rows
    inputs = input_dataset(path, Classify.columns[:1], Classify.columns[-1:], None)
    assert list(inputs.rows()) == [row[:1] for row in rows]
    with pytest.raises(NlpkitError, match="fastText's format"):
        labelled_rows(path, registry().load("task", "pegasus"))


def test_a_folder_a_class(tmp_path):
    texts = {"体育/1.txt": "女排\n晋级", "体育/2.txt": "客队险胜", "科技/手机/1.txt": "新款, 发布"}
    for name, text in (texts | {"README.md": "about", "体育/.DS_Store": "x"}).items():
        save(tmp_path / "all" / "train" / name, text + "\n")
    rows = labelled_rows(tmp_path / "all" / "train", Classify)
    assert rows == list(zip(texts.values(), ["体育", "体育", "科技##手机"], strict=True))
    with pytest.raises(NlpkitError, match="several splits"):
        labelled_rows(tmp_path / "all", Classify)


@pytest.mark.parametrize(
    ("content", "labels"),
    [("好\n很好\n", "aabb"), ("好\tx\n很好\ty\n", "xyxy"), ("好,x\n很好,x\n", "xxxx")],
)
def test_one_file_a_folder_is_a_text_a_line_or_a_table(content, labels, tmp_path):
    for name in "ab":
        save(tmp_path / name / "all.txt", content)
    assert labelled_rows(tmp_path, Classify) == list(zip(["好", "很好"] * 2, labels, strict=True))


def test_label_studios_choices(tmp_path):
    tasks = [
        task_of({"review": "好看耐用"}, {"choices": ["外观", "续航"]}),
        task_of({"review": "跳过"}, was_cancelled=True),
        task_of({"review": "红色"}, {"taxonomy": [["外观", "颜色"]]}),
    ]
    rows = labelled_rows(save(tmp_path / "a.json", tasks), Classify)
    assert rows == [("好看耐用", ("外观", "续航")), ("红色", ("外观##颜色",))]


TEXT, PLAIN = "😀 I O 到苏州了", "没有"
REGION = {"start": 7, "end": 9, "text": "苏州", "labels": ["城 市"]}
LABEL = REGION["labels"][0]


def entities_of(data, **settings):
    rows = map(tagged_text, Tag.expand(labelled_rows(data, Tag), TagSettings(**settings)))
    return [(text, [(own["text"], own["label"]) for own in spans]) for text, spans in rows]


@pytest.mark.parametrize(
    ("text", "key", "some", "none"),
    [
        ("text", "label", [[7, 9, LABEL]], []),
        ("data", "label", [[7, 9, LABEL]], []),
        ("text", "entities", [{"id": 3, "label": LABEL, "start_offset": 7, "end_offset": 9}], []),
        ("text", "label", {LABEL: {"苏州": [[7, 8]]}}, {}),
        ("text", "entities", [{"start_idx": 7, "end_idx": 8, "type": LABEL, "entity": "苏州"}], []),
        ("text", "spans", [REGION | {"start": 8, "end": 10}], []),
    ],
    ids=["doccano", "doccano 1.4", "doccano with relations", "CLUENER", "CMeEE", "UTF-16"],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_entities_by_offsets(text, key, some, none, suffix, tmp_path):
    rows = [{"id": 1, text: TEXT, key: some}, {"id": 2, text: PLAIN, key: none}]
    path = save(tmp_path / f"a{suffix}", "\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    if suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            cells = ([row["id"], row[text], json.dumps(row[key])] for row in rows)
            csv.writer(file).writerows([list(rows[0]), *cells])
    assert entities_of(path) == entities_of(rows) == [(TEXT, [("苏州", LABEL)]), (PLAIN, [])]


def test_label_studios_entities(tmp_path):
    unseen = {"id": 9, "data": {"text": "未标注"}, "annotations": []}
    whole = [task_of({"text": TEXT}, REGION, {"choices": ["好"]}), unseen, task_of({"text": PLAIN})]
    least = [
        {"text": TEXT, "id": 1, "ner": [REGION], "annotator": 1, "annotation_id": 1},
        {"text": PLAIN, "id": 2, "annotator": 1, "annotation_id": 2},
    ]
    for tasks in (whole, least):
        found = entities_of(save(tmp_path / "a.json", tasks))
        assert found == [(TEXT, [("苏州", LABEL)]), (PLAIN, [])]


def test_offsets_are_checked_against_the_text(tmp_path):
    rows = [{"text": TEXT, "label": [REGION | {"start": start}]} for start in (7, 7, 5)]
    with pytest.raises(NlpkitError, match=r"line 3: the entity '苏州' is said to be at 5:9"):
        entities_of(save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"tokens": ["到", "苏", "州"], "ner_tags": [0, 1, 2]}\n' * 2),
        ("a.txt", "到 0\n苏 1\n州 2\n\n" * 2),
        ("a.txt", "到 O\n苏 LOC-B\n州 LOC-I\n\n" * 2),
        (
            "a.csv",
            "sentence,word,tag\n1,到,O\n1,苏,B-LOC\n1,州,I-LOC\n2,到,O\n2,苏,B-LOC\n2,州,I-LOC",
        ),
    ],
    ids=["numbers in lists", "a number a line", "suffixes", "sentence numbers"],
)
def test_other_spellings_of_tags(name, content, tmp_path):
    found = entities_of(save(tmp_path / name, content), tag_names=["O", "B-LOC", "I-LOC"])
    assert found == [("到苏州", [("苏州", "LOC")])] * 2
