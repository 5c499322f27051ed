"""Generated plugins and the examples, as installed packages."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import in_new_process, invoke

KINDS = ("task", "backbone", "tokenizer", "decoder", "metric")
ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(ROOT.glob("examples/nlpkit-*"))


def install(folder):
    """What pip would write, in the package's own folder. `.ci/run` uses pip itself."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    (info := folder / f"{project['name'].replace('-', '_')}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    points = "".join(f"{k} = {v}\n" for k, v in project["entry-points"]["nlpkit"].items())
    (info / "entry_points.txt").write_text(f"[nlpkit]\n{points}")
    return str(folder)


def generated(tmp_path, name, kind):
    assert invoke("new-plugin", name, "--kind", kind, "--out", tmp_path / name).exit_code == 0
    return install(tmp_path / name)


def test_every_kind_and_the_examples_pass_their_own_tests(tmp_path):
    folders = [generated(tmp_path, f"my-{kind}", kind) for kind in KINDS]
    folders += [install(shutil.copytree(path, tmp_path / path.name)) for path in EXAMPLES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-m", "pytest", "-q", *folders]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode and "15 passed" in done.stdout, done.stdout


def test_a_metric_and_a_task_are_short_and_import_no_framework():
    for name, most in (("metric", 20), ("task", 80)):
        source = (ROOT / "examples/nlpkit-topics/nlpkit_topics" / f"{name}.py").read_text("utf-8")
        assert source.count("\n") < most
        assert "torch" not in source and "paddle" not in source


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_uses_only_public_and_documented_names(example):
    pages = [ROOT / "docs/plugins.md", *ROOT.glob("docs/plugins/*.md")]
    prose = re.sub("```.*?```", "", "".join(p.read_text("utf-8") for p in pages), flags=re.DOTALL)
    documented = set(re.findall(r"[\w.]+\w", " ".join(re.findall("`(.*?)`", prose))))
    for path in example.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        # Topics has private methods of its own. In the others, one could override the base's.
        private = used - own if example.name == "nlpkit-topics" else used | own
        assert not [name for name in private if re.match("_[a-z]", name)], path
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nlpkit."):
                assert {node.module, *(alias.name for alias in node.names)} <= documented, path


def test_a_plugins_recipes_and_settings_are_treated_as_ours(tmp_path):
    path = generated(tmp_path, "rate", "task")
    assert "decimals=3" in in_new_process("run", "rate", "--help", PYTHONPATH=path).stdout
    done = in_new_process("run", "rate", "--set", "decimals=-1", PYTHONPATH=path)
    assert done.returncode == 2 and "decimals = '-1'" in done.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "error"),
    [
        ("__init__.py", "NLPKIT_API = 1", "NLPKIT_API = 2", "written for plugin API 2"),
        ("registry.toml", "tasks.rate", "tasks.tag", "nlpkit-rate and nlpkit both have 'tag'"),
        ("registry.toml", "[tasks.rate]", "[tasks.rate", "TOMLDecodeError"),
    ],
)
def test_an_unfit_plugin_is_listed_with_its_error(file, old, new, error, tmp_path):
    path = generated(tmp_path, "rate", "task")
    changed = Path(path) / "nlpkit_rate" / file
    changed.write_text(changed.read_text().replace(old, new))
    listing = json.loads(in_new_process("list", "--json", PYTHONPATH=path).stdout)
    assert error in listing["failed plugins"]["nlpkit-rate"]
    assert "rate" not in listing["tasks"] and "tag" in listing["tasks"]
