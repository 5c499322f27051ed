"""Chinese words, as jieba finds them."""

import logging
import math
import warnings
from functools import cache
from typing import Any


@cache
def _jieba() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import jieba
    jieba.setLogLevel(logging.WARNING)
    # Our own instance: a program's additions to jieba's dictionary must not change a model's ids.
    segmenter = jieba.Tokenizer()
    # Built directly, as jieba's own cache is a file in the shared temporary folder.
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


def words(text: str) -> list[str]:
    """Split the text into dictionary words and single characters, dropping nothing."""
    return list(_jieba().cut(text, HMM=False))


def cohesion(text: str) -> float:
    """The log of how much likelier the text is as dictionary words than as single characters."""
    jieba, route = _jieba(), dict[int, tuple[float, int]]()
    jieba.calc(text, jieba.get_DAG(text), route)
    return route[0][0] - sum(math.log((jieba.FREQ.get(c) or 1) / jieba.total) for c in text)
