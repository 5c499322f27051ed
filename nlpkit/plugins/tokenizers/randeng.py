"""Randeng-Pegasus's tokenizer: jieba's words where the vocabulary has them, else WordPiece."""

import logging
from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH, lowered
from nlpkit.plugins.tokenizers.files import wordpiece
from nlpkit.plugins.tokenizers.pipeline import PipelineTokenizer
from nlpkit.plugins.tokenizers.segmenter import words

logger = logging.getLogger(__name__)

MARKER = "jieba.json"
RENAMED = {
    "[PAD]": "<pad>",
    "[unused1]": "</s>",
    "[unused2]": "<mask_1>",
    "[unused3]": "<mask_2>",
    "[UNK]": "<unk>",
}


def suits(vocabulary: Container[str]) -> bool:
    """Whether it has Randeng's special tokens. Fengshen's library saves them already renamed."""
    return all(old in vocabulary or new in vocabulary for old, new in RENAMED.items())


class RandengTokenizer(PipelineTokenizer):
    has_words = True

    @classmethod
    def fit(cls, base: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        if isinstance(base, cls):
            return base
        if not isinstance(base, PipelineTokenizer) or not suits(base.vocabulary):
            raise NlpkitError(
                f"The randeng tokenizer needs a vocab.txt with {', '.join(RENAMED)}. "
                "For jieba's words on any backbone, use --tokenizer jieba."
            )
        return cls.renaming(base.vocabulary)

    @classmethod
    def renaming(cls, vocabulary: dict[str, int]) -> Self:
        renames = {old: new for old, new in RENAMED.items() if new not in vocabulary}
        renamed = {renames.get(token, token): i for token, i in vocabulary.items()}
        return cls(wordpiece(renamed, unknown="<unk>"))

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / MARKER).write_text('{"hmm": false}\n')

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        segmented = [self._words(text) for text in texts]
        distinct = list({word for parts in segmented for word in parts})
        ids = {
            word: [whole] if (whole := self._whole(word)) is not None else pieces
            for word, pieces in zip(distinct, super().encode(distinct), strict=True)
        }
        return [[i for word in parts for i in ids[word]] for parts in segmented]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        offsets, start = [], 0
        for word in self._words(text):
            spans = super().offsets(word) if self._whole(word) is None else [(0, len(word))]
            offsets += [(start + first, start + last) for first, last in spans]
            start += len(word)
        return offsets

    def _words(self, text: str) -> list[str]:
        if not self.is_extended:
            return self._segmented(lowered(text))
        # The pipeline must see what lies between Chinese words whole, to keep its spaces.
        runs = groupby(self._segmented(text), lambda word: all(map(IDEOGRAPH.match, word)))
        return [
            part for is_chinese, run in runs for part in (run if is_chinese else ["".join(run)])
        ]

    def _segmented(self, text: str) -> list[str]:
        """Split the text into jieba's words, but keep the user's own tokens whole."""
        added = self.pipeline.get_added_tokens_decoder()
        if all(token.special for token in added.values()):
            return words(text)
        parts, start = [], 0
        for token_id, (first, last) in self._spell_out(text):
            if token_id in added and not added[token_id].special:
                parts += [*words(text[start:first]), text[first:last]]
                start = last
        return parts + words(text[start:])

    def _whole(self, word: str) -> int | None:
        token_id = self.token_id(word)
        is_text = not self.is_extended or IDEOGRAPH.match(word)
        return token_id if is_text and token_id not in self.special_ids else None

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        """Write Randeng's vocab.txt, for PaddleNLP's PegasusChineseTokenizer or Fengshen's."""
        if self.pipeline.get_added_tokens_decoder():
            raise NlpkitError("Randeng's tokenizer can't be exported with added `tokens`.")
        if peer != "paddlenlp":
            logger.warning("%s has no class for this vocab.txt: tokenize with Fengshen's.", peer)
        self._write_vocabulary(folder, len(self), {new: old for old, new in RENAMED.items()})
        options = '{"tokenizer_class": "PegasusChineseTokenizer"}\n'
        (folder / "tokenizer_config.json").write_text(options)
