"""The likeliest sequence of tags in which every entity is well formed."""

from functools import cache

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.labels import tag_parts


def best_path(probabilities: Array, tags: tuple[str, ...]) -> Array:
    """Viterbi's algorithm over [words, tags], with transitions that are allowed or not."""
    allowed, edge = _transitions(tags), len(tags)
    path: Array = probabilities.argmax(axis=1)
    if allowed[[edge, *path], [*path, edge]].all():
        return path
    costs = np.where(allowed, 0, -np.inf)
    scores, sources = costs[edge, :edge], []
    for n, own in enumerate(np.log(probabilities.astype(np.float64) + 1e-300)):
        if n:
            options = scores[:, None] + costs[:edge, :edge]
            sources.append(options.argmax(axis=0))
            scores = options.max(axis=0)
        scores = scores + own
    path[-1] = (scores + costs[:edge, edge]).argmax()
    for n in reversed(range(len(sources))):
        path[n] = sources[n][path[n + 1]]
    return path


@cache
def _transitions(tags: tuple[str, ...]) -> Array:
    """Whether the column's tag may follow the row's. The last of each is the text's edge."""
    parts = [*map(tag_parts, tags), ("O", "")]
    # A scheme may lack tags that begin an entity, as IO does, or that end one, as BIO does.
    begun, ended = ({label for part, label in parts if part in own} for own in ("B", "EL"))

    def may_follow(before: tuple[str, str], after: tuple[str, str]) -> bool:
        if after[0] in "IMEL" and after[1] in begun:
            return before[0] in "BIM" and before[1] == after[1]
        return not (before[0] in "BIM" and before[1] in ended and before[1] in begun)

    return np.array([[may_follow(before, after) for after in parts] for before in parts])
