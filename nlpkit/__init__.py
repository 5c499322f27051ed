"""Fine-tune and run NLP models on your own data, on torch or paddle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlpkit.core.errors import NlpkitError
    from nlpkit.core.hooks import hookimpl
    from nlpkit.engine.index import Index
    from nlpkit.engine.loading import load
    from nlpkit.engine.model import Model
    from nlpkit.engine.runs import RunResult, run
    from nlpkit.engine.scoring import score

__all__ = ["Index", "Model", "NlpkitError", "RunResult", "hookimpl", "load", "run", "score"]

_HOMES = {
    "Index": "engine.index",
    "Model": "engine.model",
    "NlpkitError": "core.errors",
    "RunResult": "engine.runs",
    "hookimpl": "core.hooks",
    "load": "engine.loading",
    "run": "engine.runs",
    "score": "engine.scoring",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `nlpkit --help` starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'nlpkit' has no attribute {name!r}")
    return getattr(import_module(f"nlpkit.{_HOMES[name]}"), name)
