"""The hard negatives of each query: those that its rows list, and those that the model finds."""

from collections.abc import Sequence

import numpy as np

from nlpkit.core.task import Row
from nlpkit.core.tokens import Array
from nlpkit.helpers.similarity import all_scores
from nlpkit.plugins.tasks.sentences.rows import negatives_of, right_answers

_QUERIES_AT_ONCE = 256


class Negatives:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.answers = right_answers(rows)
        self.listed: dict[str, list[str]] = {query: [] for query in self.answers}
        for row in rows:
            if len(row) == 3 and isinstance(row[2], tuple):
                own = dict.fromkeys([*self.listed[row[0]], *row[2]])
                self.listed[row[0]] = [text for text in own if text not in self.answers[row[0]]]
        texts = (text for row in rows for text in (row[1], *negatives_of(row)))
        self.documents = list(dict.fromkeys(texts))
        self.places = {query: n for n, query in enumerate(self.answers)}

    def mine(
        self, similarity: str, queries: Array, documents: Array, count: int, margin: float
    ) -> list[list[int]]:
        """For each query, the numbers of the nearest documents that are safely not its answers.

        A document that scores almost as well as the right one is often right too, though the data
        doesn't say so. It must fall short by `margin` of that score (Moreira et al., 2024).
        """
        places, mined = {text: n for n, text in enumerate(self.documents)}, []
        blocks = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
        rows = (row for block in blocks for row in all_scores(similarity, block, documents))
        for (query, answers), scores in zip(self.answers.items(), rows, strict=True):
            least = scores[[places[text] for text in answers]].min()
            is_safe = scores < least - margin * abs(least)
            if query in places:
                is_safe[places[query]] = False
            safe = np.flatnonzero(is_safe)
            if len(safe) > count:
                safe = safe[np.argpartition(-scores[safe], count)[:count]]
            mined.append(sorted(safe.tolist()))
        return mined
