"""`nlpkit new-plugin`: a package with one working plugin and its tests."""

import re
from importlib import resources
from pathlib import Path
from string import Template

from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.registry import API_VERSION, registry
from nlpkit.engine.files import refuse_occupied, user_path, writing

_SUMMARIES = {
    "task": "Rate a text with a number",
    "backbone": "A Transformer whose layers share one set of weights",
    "tokenizer": "Words between spaces, and Chinese characters",
    "decoder": "Greedy decoding that favours the source's tokens",
    "metric": "The share of a reference's characters that the prediction has",
}


def write_plugin(name: str, kind: str, out: str | Path | None = None) -> Path:
    if kind not in _SUMMARIES:
        raise unknown_name("kind", kind, _SUMMARIES)
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise NlpkitError("A plugin's name is lower-case letters and digits, such as my-metric.")
    if registry().has(kind, name) or name in registry().data["backbones"]:
        raise NlpkitError(f"There is already a {kind} called {name}. Choose another name.")
    folder = user_path(out or name)
    refuse_occupied(folder)
    words = re.split("[-_]", name.removeprefix("nlpkit-").removeprefix("nlpkit_"))
    class_name = "".join(word.title() for word in words)
    values = {
        "name": name,
        "kind": kind,
        "distribution": "-".join(["nlpkit", *words]),
        "package": "_".join(["nlpkit", *words]),
        "class": class_name.lstrip("0123456789") + "Plugin",
        "summary": _SUMMARIES[kind],
        "api": API_VERSION,
    }
    templates = Path(str(resources.files(__name__) / "templates"))
    with writing(folder):
        for root in (templates / "common", templates / kind):
            for template in root.rglob("*.template"):
                relative = template.relative_to(root).with_suffix("").as_posix()
                path = folder / relative.replace("package", str(values["package"]), 1)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(Template(template.read_text("utf-8")).substitute(values), "utf-8")
    return folder
