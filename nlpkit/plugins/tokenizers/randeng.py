"""Randeng-Pegasus's tokenizer: jieba's words where the vocabulary has them, else WordPiece."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import lowered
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


class RandengTokenizer(PipelineTokenizer):
    has_words = True

    @classmethod
    def fit(cls, base: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        if isinstance(base, cls):
            return base
        if not isinstance(base, PipelineTokenizer) or RENAMED.keys() - base.vocabulary().keys():
            raise NlpkitError(
                f"The randeng tokenizer needs a vocab.txt with {', '.join(RENAMED)}. "
                "For jieba's words on any backbone, use --tokenizer jieba."
            )
        return cls.renaming(base.vocabulary())

    @classmethod
    def renaming(cls, vocabulary: dict[str, int]) -> Self:
        renamed = {RENAMED.get(token, token): i for token, i in vocabulary.items()}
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
        """A user's own tokens stay whole, wherever jieba would cut."""
        added, text = self.pipeline.get_added_tokens_decoder(), lowered(text)
        if all(token.special for token in added.values()):
            return words(text)
        parts, start = [], 0
        for token_id, (first, last) in self._spell_out(text):
            if token_id in added and not added[token_id].special:
                parts += [*words(text[start:first]), text[first:last]]
                start = last
        return parts + words(text[start:])

    def _whole(self, word: str) -> int | None:
        token_id = self.pipeline.token_to_id(word)
        return None if token_id in self.special_ids else token_id

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        """Randeng's own vocab.txt, for PaddleNLP's PegasusChineseTokenizer or Fengshen's."""
        if self.pipeline.get_added_tokens_decoder():
            raise NlpkitError("Randeng's tokenizer can't be exported with added `tokens`.")
        if peer != "paddlenlp":
            logger.warning("%s has no class for this vocab.txt: tokenize with Fengshen's.", peer)
        self._write_vocabulary(folder, len(self), {new: old for old, new in RENAMED.items()})
        options = '{"tokenizer_class": "PegasusChineseTokenizer"}\n'
        (folder / "tokenizer_config.json").write_text(options)
