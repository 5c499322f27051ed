"""Files as fastText, annotation tools and published corpora lay them out."""

import json

import pytest

from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.readers import input_dataset, labelled_rows
from nlpkit.plugins.tasks.classify.task import Classify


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
