"""What is installed, for `nlpkit list` and `nlpkit doctor`."""

import platform
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.registry import KINDS, Entry, registry

_EXTRAS = {
    "serve": ("fastapi", "greenlet", "httptools", "uvicorn"),
    "transformers": ("transformers",),
    "paddlenlp": ("paddlenlp",),
}


def listing(wanted: str | None = None) -> dict[str, dict[str, str]]:
    """Names and summaries under each kind's plural, and any plugins that failed to import."""
    kinds = [kind for kind in KINDS if not wanted or wanted.removesuffix("s") == kind]
    if not kinds:
        raise unknown_name("kind", str(wanted), (f"{kind}s" for kind in KINDS))
    listed = {f"{kind}s": {e.name: _about(e) for e in registry().entries(kind)} for kind in kinds}
    if "backbones" in listed:
        families = {f"{name} (family)": about for name, about in listed["backbones"].items()}
        listed["backbones"] = registry().data["backbones"] | families
    return listed | ({"failed plugins": registry().failures} if registry().failures else {})


def _about(entry: Entry) -> str:
    return entry.summary + ("" if entry.installed else f" (not installed: {entry.install_command})")


def has_extra(name: str) -> bool:
    return all(map(find_spec, _EXTRAS[name]))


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
            if has_extra(name)
            else {"installed": False, "install": f'pip install ".[{name}]"'}
            for name in _EXTRAS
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
