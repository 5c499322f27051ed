"""The manual's examples run, on tiny models, and its generated pages are current."""

import csv
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
from chat_models import tiny_chat_model
from support import demo_rows, invoke, tiny_for

from nlpkit.core.registry import registry

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- (\S+) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)


def table(name, header, rows, separator=","):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([header, *rows])


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the examples name, and a tiny model behind each model's name."""
    monkeypatch.chdir(tmp_path)
    Path("documents.txt").write_text(
        "".join(f"{t}\n" for (t,) in demo_rows("ernie-pretrain", 12)), "utf-8"
    )
    Path("messages.txt").write_text("伽薇芯领紅苞\n污水处理\n", "utf-8")
    news = ({"content": a, "title": b} for a, b in demo_rows("pegasus", 20))
    Path("news.jsonl").write_text("".join(json.dumps(row) + "\n" for row in news))
    chats = ([*a, {"role": "assistant", "content": b}] for a, b in demo_rows("chat", 20))
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in chats))
    Path("names.txt").write_text(
        "".join(f"{c} O\n北 B-LOC\n京 E-LOC\n\n" for c in "去在到从离"), "utf-8"
    )
    table("sms.csv", ["disguised", "restored"], demo_rows("unilm-sms", 20))
    table("pairs.csv", ["text_a", "text_b", "label"], demo_rows("sentence-transformer", 40))
    table("labelled.tsv", ["text", "label"], demo_rows("classify", 40), "\t")
    faq = [(1, "怎么办理信用卡", "到网点办理", "信用卡"), (2, "宽带怎么续费", "网上续费", "宽带")]
    table("faq.csv", ["id", "question", "answer", "topic"], faq)
    table("titles.csv", ["title", "year"], [("污水处理项目中标", 2020), ("股东减持", 2021)])

    texts = [[path.read_text("utf-8")] for path in tmp_path.iterdir()]
    names = dict.fromkeys(
        ("bert-base-chinese", "multilingual-MiniLM"), tiny_for(tmp_path / "b", "bert", texts)
    )
    names["distilgpt2"] = tiny_for(tmp_path / "g", "gpt2", texts, architectures=["GPT2LMHeadModel"])
    names["google-t5/t5-small"] = tiny_for(
        tmp_path / "t", "t5", texts, architectures=["T5ForConditionalGeneration"]
    )
    names["smollm2-135m"] = names["qwen3-0.6b"] = tiny_chat_model(tmp_path / "q", max_new_tokens=9)
    names["dslim/bert-base-NER"] = tmp_path / "runs" / "names"
    recipes = {
        name: recipe
        | {"max_steps": 2}
        | (
            {"max_length": 128 if name == "chat" else 48}
            if registry().load("task", name).predicts_tokens()
            else {}
        )
        for name, recipe in registry().data["tasks"].items()
    }
    monkeypatch.setattr(
        registry(), "data", registry().data | {"backbones": names, "tasks": recipes}
    )
    monkeypatch.setattr("nlpkit.engine.models.hub._download", None)
    # The server loads its models and starts, then finds that its work is done.
    monkeypatch.setattr(
        "nlpkit.serving.server.uvicorn.Server.run", lambda _, sockets: sockets[0].close()
    )
    monkeypatch.setattr("nlpkit.serving.server.signal.signal", lambda *_: None)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_examples_run(page, users_folder):
    names = {}
    for source, language, code in BLOCK.findall(page.read_text("utf-8")):
        if source:
            assert code == (ROOT / source).read_text("utf-8")
        elif language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                if line.startswith("nlpkit "):
                    done = invoke(*shlex.split(line)[1:], *["--port", 0] * (" serve " in line))
                    assert done.exit_code == 0, (line, done.stderr)


def test_the_generated_pages_are_current():
    pytest.importorskip("torch")
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], anchor


@pytest.mark.parametrize("readme", ["README.md", "README.zh.md"])
def test_the_readmes_list_every_page_and_picture(readme):
    named = set(re.findall(r'[("](docs/[^)#"]+)', (ROOT / readme).read_text("utf-8")))
    files = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/images/*")]
    assert named == {path.relative_to(ROOT).as_posix() for path in files}
