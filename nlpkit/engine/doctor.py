"""What this installation can do, and how to get what it lacks."""

import platform
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import KINDS, Entry, registry

_EXTRAS = {
    "serve": ("fastapi", "greenlet", "uvicorn"),
    "transformers": ("transformers",),
    "paddlenlp": ("paddlenlp",),
}


def diagnose() -> dict[str, Any]:
    entries = [entry for kind in KINDS for entry in registry().entries(kind)]
    plugins: dict[str, Any] = {
        entry.plugin: {"version": _version(entry.plugin)} for entry in entries
    }
    for entry in entries:
        try:
            if not entry.requires:
                registry().load(entry.kind, entry.name)
        except NlpkitError as error:
            plugins[entry.plugin]["error"] = str(error)
    return {
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}",
        "backends": {entry.name: _backend(entry) for entry in registry().entries("backend")},
        "extras": {
            name: {"installed": True}
            if all(map(find_spec, modules))
            else {"installed": False, "install": f'pip install ".[{name}]"'}
            for name, modules in _EXTRAS.items()
        },
        "plugins": plugins | {name: {"error": e} for name, e in registry().failures.items()},
    }


def _backend(entry: Entry) -> dict[str, Any]:
    if not entry.installed:
        return {"installed": False, "install": entry.install_command}
    try:
        return {"installed": True, **entry.load()().describe()}
    except NlpkitError as error:
        return {"installed": True, "error": str(error)}


def _version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
