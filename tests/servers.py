"""A real server over loopback, and a model of each kind for it to serve."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import demo_rows, tiny_for

import nlpkit

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")

HTML = "<img src=x onerror=\"document.title='ran'\"><b>你好</b>"
ANSWERS = {"你好": "你好👋！\n有事请说。", "count": "one, two, three; four.", "html": HTML}
_NAMES = ("writer", "restorer", "embedder", "tagger", "labeller", "matcher", "titler", "index")
_UNFINISHED = Path(__file__).parent / "stored" / "0.1.0" / "unfinished-tag"


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "nlpkit", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        [*command, "--precision", "fp32", "--json"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.server = server
                yield client
        finally:
            server.kill()


def chat_model(tmp_path_factory):
    """A run that has learned `ANSWERS` by heart. It is made once for a process."""
    folder = tmp_path_factory.getbasetemp() / "chatter"
    if not folder.exists():
        rows = list(ANSWERS.items())
        base = tiny_for(tmp_path_factory.mktemp("base"), "gpt2", rows, n_positions=2048)
        settings = {"max_steps": 150, "eval_steps": 150, "lr": 1e-2, "batch_size": 3, "dropout": 0}
        settings |= {"tokenizer": "characters", "precision": "fp32"}
        nlpkit.run("chat", rows, dev=[("a", "b")], backbone=base, out=folder, **settings)
    return folder


def models_to_serve(tmp_path_factory, copiers, tiny_bert):
    """Each model's folder, by name. They are made once for a process."""
    root = tmp_path_factory.getbasetemp() / "served"
    if not root.exists():
        rows, settings = demo_rows("tag", 60), {"max_steps": 60, "eval_steps": 60, "lr": 3e-3}
        base = tiny_for(tmp_path_factory.mktemp("base"), "bert", rows)
        nlpkit.run("tag", rows, backbone=base, out=root / "tagger", **settings)
        brief = {"classify": "labeller", "sentence-transformer": "matcher", "pegasus": "titler"}
        for task, name in brief.items():
            rows = demo_rows(task, 200 if name == "matcher" else 20)  # A threshold needs more.
            nlpkit.run(task, rows, backbone=tiny_bert, max_steps=1, out=root / name)
        entries = [
            {"text": "公司中标", "来源": "公告", "页": 3},
            {"text": HTML, "来源": f"{HTML}!", "页": 4},
            {"text": "加微信", "来源": "短信", "页": 5},
        ]
        nlpkit.Index(root / "index", tiny_bert).add(entries)
        shutil.copytree(copiers["ernie-gen"], root / "writer")
        shutil.copytree(copiers["unilm-sms"], root / "restorer")
        shutil.copytree(tiny_bert, root / "embedder")
        shutil.copytree(_UNFINISHED, root / "trainee")
    return {name: root / name for name in (*_NAMES, "trainee")}
