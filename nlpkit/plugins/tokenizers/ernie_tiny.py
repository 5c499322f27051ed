"""ernie-tiny's tokenizer: dictionary words, then SentencePiece, then a look-up in vocab.txt."""

import json
import pickle
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.model_files import DataUnpickler, read_json
from nlpkit.helpers.text import IDEOGRAPH, lowered
from nlpkit.plugins.tokenizers.files import ERNIE_TINY_PIECES, read_vocabulary

_SAVED = "ernie-tiny.json"
_SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "start": "[CLS]", "end": "[SEP]", "mask": "[MASK]"}
_LONGEST_WORD = 5


class ErnieTinyTokenizer(Tokenizer):
    def __init__(self, vocabulary: dict[str, int], words: Sequence[str], model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor  # seldom needed

        self._ids, self._words, self._model = vocabulary, set(words), model
        self._tokens = {i: token for token, i in vocabulary.items()}
        self._pieces: Any = SentencePieceProcessor(model_proto=model)
        self.special = {role: vocabulary[token] for role, token in _SPECIAL.items()}

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            if (folder / _SAVED).exists():
                saved = read_json(folder / _SAVED)
                vocabulary, words = saved["vocabulary"], saved["words"]
            else:
                vocabulary = read_vocabulary(folder / "vocab.txt")
                with (folder / "dict.wordseg.pickle").open("rb") as file:
                    words = list(DataUnpickler(file, folder / "dict.wordseg.pickle").load())
            return cls(vocabulary, words, (folder / ERNIE_TINY_PIECES).read_bytes())
        except (OSError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
            raise NlpkitError(f"Can't read ernie-tiny's tokenizer in {folder}: {error}") from error

    def save(self, folder: Path) -> None:
        saved = {"vocabulary": self._ids, "words": sorted(self._words)}
        (folder / _SAVED).write_text(json.dumps(saved))
        (folder / ERNIE_TINY_PIECES).write_bytes(self._model)

    def add(self, tokens: Sequence[str], roles: Sequence[str]) -> None:
        for token in map(lowered, tokens):
            self._words.add(token)
            self._ids[token + "\0"] = len(self)
            self._tokens[len(self)] = token + "\0"

    def __len__(self) -> int:
        return max(self._tokens) + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token_id for token_id, _ in self._scan(text)] for text in texts]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [span for _, span in self._scan(text)]

    def _scan(self, text: str) -> Iterator[tuple[int, tuple[int, int]]]:
        start, unknown, text = 0, self.special["unk"], lowered(text)
        longest = max([_LONGEST_WORD, *(len(t) - 1 for t in self._added())])
        while start < len(text):
            ends = range(min(start + longest, len(text)), start, -1)
            end = next((e for e in ends if self._is_word(text[start:e])), start + 1)
            word = text[start:end]
            whole = [word + "\0"] if word + "\0" in self._ids else []
            for piece in whole or self._pieces.encode(word, out_type=str):
                token_id = self._ids.get(piece, unknown)
                yield unknown if token_id in self.special.values() else token_id, (start, end)
            start = end

    def _added(self) -> Iterator[str]:
        """The user's tokens. They come last, and end in NUL so that no piece can equal one."""
        return takewhile(lambda token: token.endswith("\0"), reversed(self._ids))

    def _is_word(self, text: str) -> bool:
        return text in self._words and (len(text) <= _LONGEST_WORD or text + "\0" in self._ids)

    def is_settled(self, ids: Sequence[int]) -> bool:
        return True

    def decode(self, ids: Sequence[int]) -> str:
        """Encoding puts a space before every word and character, so decoding drops all spaces."""
        pieces = (self._tokens.get(i, "") for i in ids if i not in self.special.values())
        return "".join(pieces).replace("▁", "").replace("\0", "")

    def spellings(self) -> list[str]:
        texts = super().spellings()
        starts = (self._tokens.get(i, "").startswith("▁") for i in range(len(texts)))
        return [
            f" {text}" if start and text and not IDEOGRAPH.match(text) else text
            for text, start in zip(texts, starts, strict=True)
        ]
