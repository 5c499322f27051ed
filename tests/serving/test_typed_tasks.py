"""A plugin's task gets files, scores, a report and a page from the kinds that it declares."""

import json
import os
from pathlib import Path

import pytest
from scipy.stats import spearmanr
from servers import HTML, serving
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from support import invoke
from typed_tasks import themes_of

from nlpkit.core.registry import registry

TEXTS = ["天天好", "金额", "天地金额", "你好学习", "上班", "点击天"]
THEMES = ["天气", "财经", "财经、天气", "", "职场", "财经"]
PRICES = [3, 0, 9.5, 7, 1, 2]
FILES = {
    "themes": ["text,themes", *map(",".join, zip(TEXTS, THEMES, strict=True))],
    "price": ["text,count,price", *(f"{a},2,{b}" for a, b in zip(TEXTS, PRICES, strict=True))],
    "answer": ["text,answer", *(f"{text},{text[-2:]}" for text in TEXTS)],
    "sizes": ["text,answer", *(f"{text},天" for text in TEXTS)],
}


def expected(task):
    if task == "themes":
        binarizer = MultiLabelBinarizer(classes=["天气", "财经", "职场"])
        wanted = binarizer.fit_transform([filter(None, cell.split("、")) for cell in THEMES])
        found = binarizer.transform(map(themes_of, TEXTS))
        f1 = f1_score(wanted, found, average="micro")
        return {"f1": f1, "accuracy": accuracy_score(wanted, found)}
    if task == "price":
        return {"spearman": spearmanr(list(map(len, TEXTS)), PRICES).statistic}
    return {"first" if task == "sizes" else "exact-match": 2 / 6}


def succeed(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_bert):
    """The folder of the data files and the runs, while the plugin is installed."""
    root = tmp_path_factory.mktemp("typed")
    (about := root / "typed_tasks-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: typed-tasks\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[nlpkit]\ntyped = typed_tasks\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        patch.setenv("PYTHONPATH", f"{root}{os.pathsep}{Path(__file__).parent}", prepend=os.pathsep)
        registry.cache_clear()
        for task, lines in FILES.items():
            train, dev = root / f"train-{task}.csv", root / f"{task}.csv"
            train.write_text("\n我".join(lines), "utf-8")
            dev.write_text("\n".join(lines), "utf-8")
            data = ["--train", train, "--dev", dev, "--out", root / task]
            succeed("run", task, *data, "--backbone", tiny_bert, "--max-steps", 1)
        yield root
    registry.cache_clear()


@pytest.mark.parametrize("task", FILES)
def test_evaluate_scores_each_kind(task, runs):
    found = json.loads(succeed("evaluate", runs / task, "--data", runs / f"{task}.csv", "--json"))
    assert found["metrics"] == pytest.approx(expected(task))


@pytest.mark.parametrize("task", FILES)
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "xlsx", "txt", None])
def test_what_predict_writes_is_scored_as_evaluate_scores_it(task, suffix, runs, tmp_path):
    gold, path = runs / f"{task}.csv", tmp_path / f"out.{suffix or 'txt'}"
    printed = succeed("predict", runs / task, "--input", gold, *["--output", path] * bool(suffix))
    if not suffix:
        path.write_text(printed, "utf-8")
    files = ["--predictions", path, "--references", gold]
    found = json.loads(succeed("score", "--metric", ",".join(expected(task)), *files, "--json"))
    assert found["metrics"] == pytest.approx(expected(task))


def test_a_dict_gives_its_fields_to_the_record(runs):
    def record(task):
        return json.loads(succeed("predict", runs / task, "天地金", "--json"))["predictions"][0]

    assert record("answer") == {"input": "天地金", "output": "地金", "start": 1}
    assert record("sizes") == {"input": "天地金", "output": {"first": "天", "length": 3}}
    assert succeed("predict", runs / "sizes", "天地") == '{"first": "天", "length": 2}\n'


def test_the_report_marks_the_labels_and_numbers_that_are_wrong(runs):
    report = (runs / "themes" / "report.html").read_text("utf-8")
    assert "Mistakes: 2 of 6" in report and "<del>天气</del>" in report
    assert "<ins>职场</ins>" in report
    assert "Mistakes: 4 of 6" in (runs / "sizes" / "report.html").read_text("utf-8")
    assert "<del>0.125</del>" in (runs / "price" / "report.html").read_text("utf-8")


def test_the_server_and_the_page_show_each_kind(runs, tab):
    def shown(task, *texts):
        tab.select_option("#model", label=f"{task} ({task})")
        for box, text in zip(tab.locator("textarea").all(), texts, strict=True):
            box.fill(text)
        tab.click("#go")
        return tab.wait_for_selector("#result:has(*)").inner_text().split()

    with serving(*(runs / task for task in FILES)) as client:
        reply = client.post("/predict", json={"model": "price", "inputs": [["天地", 8]]})
        assert reply.json()["outputs"] == [0.25]
        reply = client.post("/predict", json={"model": "price", "inputs": [["天地", "八"]]})
        assert "Input 1: the count '八' is not a number." in reply.text
        tab.goto(str(client.base_url))
        assert shown("themes", "天金") == ["天气", "财经", "score", "0.750"]
        assert shown("themes", "你好")[:3] == ["No", "label", "applies."]
        assert shown("price", "天地", "8") == ["0.25"]
        assert shown("answer", "天地金") == ["地金", "start", "1"]
        assert shown("sizes", HTML) == ["first", "<", "length", str(len(HTML))]
