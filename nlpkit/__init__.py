"""Fine-tune and run NLP models on your own data, on torch or paddle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlpkit.core.errors import NlpkitError as NlpkitError
    from nlpkit.core.hooks import hookimpl as hookimpl
    from nlpkit.engine.evaluation.scoring import score as score
    from nlpkit.engine.inference.model import Model as Model
    from nlpkit.engine.inference.model import load as load
    from nlpkit.engine.inference.search.duplicates import duplicates as duplicates
    from nlpkit.engine.inference.search.index import Index as Index
    from nlpkit.engine.models.exporting import export as export
    from nlpkit.engine.training.checking import check as check
    from nlpkit.engine.training.comparing import compare as compare
    from nlpkit.engine.training.runs import RunResult as RunResult
    from nlpkit.engine.training.runs import run as run

_HOMES = {
    "Index": "engine.inference.search.index",
    "Model": "engine.inference.model",
    "NlpkitError": "core.errors",
    "RunResult": "engine.training.runs",
    "check": "engine.training.checking",
    "compare": "engine.training.comparing",
    "duplicates": "engine.inference.search.duplicates",
    "export": "engine.models.exporting",
    "hookimpl": "core.hooks",
    "load": "engine.inference.model",
    "run": "engine.training.runs",
    "score": "engine.evaluation.scoring",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `nlpkit --help` starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'nlpkit' has no attribute {name!r}")
    return getattr(import_module(f"nlpkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
