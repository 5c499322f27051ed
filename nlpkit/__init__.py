"""Fine-tune and run NLP models on your own data, on torch or paddle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlpkit.core.errors import NlpkitError as NlpkitError
    from nlpkit.core.hooks import hookimpl as hookimpl
    from nlpkit.engine.checking import check as check
    from nlpkit.engine.comparing import compare as compare
    from nlpkit.engine.exporting import export as export
    from nlpkit.engine.index import Index as Index
    from nlpkit.engine.loading import load as load
    from nlpkit.engine.model import Model as Model
    from nlpkit.engine.runs import RunResult as RunResult
    from nlpkit.engine.runs import run as run
    from nlpkit.engine.scoring import score as score

_HOMES = {
    "Index": "engine.index",
    "Model": "engine.model",
    "NlpkitError": "core.errors",
    "RunResult": "engine.runs",
    "check": "engine.checking",
    "compare": "engine.comparing",
    "export": "engine.exporting",
    "hookimpl": "core.hooks",
    "load": "engine.loading",
    "run": "engine.runs",
    "score": "engine.scoring",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `nlpkit --help` starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'nlpkit' has no attribute {name!r}")
    return getattr(import_module(f"nlpkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
