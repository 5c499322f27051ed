"""bert4keras's simplified vocabulary: 21,128 entries become 13,584 for bert-base-chinese."""

import string
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.text import IDEOGRAPH
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer, wordpiece


def stands_alone(character: str) -> bool:
    """Whether BERT splits this character from its neighbours before WordPiece."""
    return bool(
        IDEOGRAPH.match(character)
        or character in string.punctuation
        or unicodedata.category(character).startswith("P")
    )


class ReducedTokenizer(PretrainedTokenizer):
    @classmethod
    def fit(cls, folder: Path, texts: Iterable[str]) -> Self:
        full = PretrainedTokenizer.load(folder)
        if not full.is_wordpiece:
            raise NlpkitError(
                "The reduced tokenizer needs a WordPiece vocabulary, as BERT and ERNIE have. "
                "Use --tokenizer lossless or pretrained."
            )
        old_ids = full.vocabulary()
        kept = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"] + [
            token
            for token in old_ids
            if len(token) == 1 or not any(map(stands_alone, token.removeprefix("##")))
        ]
        pipeline = wordpiece({token: n for n, token in enumerate(kept)})
        pipeline.normalizer = full.pipeline.normalizer
        reduced = cls(pipeline)
        reduced.origins = [[old_ids[token]] for token in kept]
        return reduced
