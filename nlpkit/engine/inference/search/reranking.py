"""Order a search's hits again with a cross-encoder, which reads the query and a hit together."""

from collections.abc import Sequence
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.inference.model import Model
from nlpkit.helpers.text import truth

CANDIDATES = 50
"""How many hits are reranked by default."""
_RELEVANT = ("label_1", "similar", "relevant", "相似", "相关")


def require_reranker(model: Model) -> None:
    """Refuse a model that can't rerank, before any search."""
    if len(model.task.input_columns) != 2 or model.task.decoder:
        raise NlpkitError(
            f"{model.name} doesn't score pairs of texts, so it can't rerank. Give a cross-encoder, "
            "or train one: nlpkit run classify --train PAIRS"
        )
    model.task.require_predictions()


def reranked(model: Model, query: str, hits: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each hit's `score` becomes the model's, and the search's own is kept as `similarity`."""
    outputs = model.predict([(query, hit.get("passage", hit["text"])) for hit in hits])
    scored = [
        hit | {"score": _relevance(model, output), "similarity": hit["score"]}
        for hit, output in zip(hits, outputs, strict=True)
    ]
    return sorted(scored, key=lambda hit: -hit["score"])


def _relevance(model: Model, output: Any) -> float:
    if not isinstance(output, dict):
        output = {"label": output}
    if len(chances := output.get("probabilities", {})) > 1:
        relevant = [label for label in chances if truth(label) or label.lower() in _RELEVANT]
        if len(chances) == 2 and len(relevant) == 1:
            return float(chances[relevant[0]])
    elif isinstance(score := output.get("score", output.get("label")), float):
        return score
    raise NlpkitError(
        f"{model.name} gives {list(chances) or output!s:.80}, which doesn't say how relevant a hit "
        "is. A reranker gives one number, or has the two labels 0 and 1."
    )
