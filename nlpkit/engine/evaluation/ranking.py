"""Search documents for queries, with a model's vectors and with BM25, and score both."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nlpkit.core.metric import Metric
from nlpkit.core.task import Retrieval
from nlpkit.core.tokens import Array
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.evaluation.scoring import apply_metrics
from nlpkit.helpers.similarity import all_scores

logger = logging.getLogger(__name__)

EmbedPassages = Callable[[Sequence[str]], tuple[Sequence[Sequence[Any]], Array]]

_QUERIES_AT_ONCE, _DOCUMENTS_AT_ONCE = 256, 4096
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_RUNS = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")


def documents_of(retrieval: Retrieval, corpus: Iterable[str] | None) -> list[str]:
    """The distinct texts to search: the rows' own, or a corpus and any right text that it lacks."""
    right = dict.fromkeys(text for own in retrieval.answers.values() for text in own)
    if corpus is None:
        return list(right | dict.fromkeys(retrieval.others))
    texts = dict.fromkeys(filter(None, corpus))
    if missing := len(right.keys() - texts.keys()):
        logger.warning(
            "The corpus lacks %d of the %d right texts, so they are searched along with it.",
            *(missing, len(right)),
        )
    return list(texts | right)


def evaluate_search(
    retrieval: Retrieval,
    documents: Sequence[str],
    metrics: Mapping[str, Metric],
    search: Callable[[int], Iterable[Sequence[int]]],
    cut: int,
) -> Evaluation:
    """`search` gives the numbers of each query's best k documents."""

    def outputs(rankings: Iterable[Sequence[int]]) -> list[dict[str, Any]]:
        texts = ([documents[n] for n in ranking] for ranking in rankings)
        return [{"label": own[0] if own else "", "ranking": own} for own in texts]

    queries, references = list(retrieval.answers), list(retrieval.answers.values())
    depth = max(getattr(metric, "k", 1) for metric in metrics.values())
    found = outputs(search(depth))
    scores, merit = apply_metrics(metrics, found, references)
    baseline = apply_metrics(metrics, outputs(bm25(queries, documents, depth)), references)[0]
    examples = [
        {"input": query, "output": output, "reference": right}
        for query, output, right in zip(queries, found, references, strict=True)
    ]
    return Evaluation(len(queries), scores, baseline, "BM25", merit, examples, cut)


def nearest(
    similarity: str, queries: Array, documents: Sequence[str], embed: EmbedPassages, k: int
) -> list[list[int]]:
    """Exactly, and a part of the documents at a time. One scores as its best passage does."""
    best, numbers = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), int)
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        spans, vectors = embed(documents[first : first + _DOCUMENTS_AT_ONCE])
        starts, kept = np.cumsum([0, *map(len, spans[:-1])]), []
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            new = np.maximum.reduceat(all_scores(similarity, queries[part], vectors), starts, 1)
            scores = np.hstack([best[part], new])
            which = np.hstack([numbers[part], first + np.indices(new.shape)[1]])
            order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
            kept.append([np.take_along_axis(own, order, 1) for own in (scores, which)])
        best, numbers = map(np.vstack, zip(*kept, strict=True))
    return list(numbers.tolist())


def bm25(queries: Sequence[str], documents: Sequence[str], k: int) -> Iterator[list[int]]:
    """Lucene's BM25. A document that has none of a query's terms is no hit."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    numbers = {"": 0}
    # Every document needs a term, and no query has the empty one.
    ids = [[numbers.setdefault(t, len(numbers)) for t in terms(own)] or [0] for own in documents]
    index = bm25s.BM25(method="lucene", k1=1.2, b=0.75)
    index.index(bm25s.tokenization.Tokenized(ids, numbers), show_progress=False)
    for query in queries:
        known = [term for term in terms(query) if term in numbers]
        scores = index.get_scores(known) if known else np.zeros(1)
        last = np.partition(scores, -min(k, len(scores)))[-min(k, len(scores))]
        hits = np.flatnonzero((scores >= last) & (scores > 0))
        yield hits[np.argsort(-scores[hits], kind="stable")[:k]].tolist()


def terms(text: str) -> list[str]:
    """Words, and for Chinese each character and each two in a row, which needs no dictionary."""
    found = []
    for run, word in _RUNS.findall(unicodedata.normalize("NFKC", text).lower()):
        found += [word] if word else [*run, *(run[n : n + 2] for n in range(len(run) - 1))]
    return found
