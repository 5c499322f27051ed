"""What `nlpkit list` shows. No plugin's class is imported for it."""

from nlpkit.core.errors import unknown_name
from nlpkit.core.registry import KINDS, Entry, registry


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
