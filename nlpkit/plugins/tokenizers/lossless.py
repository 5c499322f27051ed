"""A tokenizer under which any string round-trips, built from a backbone's vocabulary.

Every piece stands for exact text, so decoding is concatenation. Encoding takes the longest piece
that matches, and spells a character that has none as its UTF-8 bytes.
"""

import json
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.model_files import read_json
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tokenizers import segmenter

FILE = "lossless.json"
_ALWAYS_WHOLE = string.ascii_letters + string.digits + string.punctuation + " "
# Characters seen once stay bytes, which teaches the model what to do with unseen ones.
_LEAST_COUNT = 2
_LEAST_WORD_COUNT, _MOST_WORDS = 5, 30_000


class LosslessTokenizer(Tokenizer):
    """The ids are in this order: special tokens, pieces, the 256 bytes, and later additions."""

    def __init__(self, roles: Sequence[str], pieces: Sequence[str], by_word: bool = False) -> None:
        self._stored: dict[str, Any] = {"special": list(roles), "pieces": list(pieces)}
        self._stored |= {"by_word": by_word, "added": []}
        self.special = {role: n for n, role in enumerate(roles)}
        self._ids = {piece: n for n, piece in enumerate(pieces, len(roles))}
        self._first_byte = len(roles) + len(pieces)
        self._bytes = [b""] * len(roles) + [_utf8(piece) for piece in pieces]
        self._bytes += [bytes([value]) for value in range(256)]
        self._longest_from = {piece[0]: len(piece) for piece in sorted(pieces, key=len)}

    @classmethod
    def fit(cls, base: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        counts = Counter[str]()
        for text in texts:
            counts.update(text)
            counts.update(cls._longer_pieces(text))
        frequent = [c for c, count in counts.items() if count >= _LEAST_COUNT and len(c) == 1]
        if cls is LosslessTokenizer and isinstance(base, LosslessTokenizer):
            base.add(sorted(set(frequent) - base._ids.keys()), [])
            return base
        spellings = base.spellings()
        known = cls._kept_pieces(spellings)
        words = [w for w, n in counts.most_common() if len(w) > 1 and n >= _LEAST_WORD_COUNT]
        words = words[:_MOST_WORDS]
        whole = {spelling: i for i, spelling in enumerate(spellings)}
        known |= {word: whole[word] for word in words if word in whole}
        added = sorted({*_ALWAYS_WHOLE, *frequent, *words} - known.keys())
        unknown = [base.special_id("unk", "end")]
        look_alikes = (
            [i for i in ids if spellings[i] != " "]
            for ids in base.encode([_fold(piece) for piece in added])
        )
        commonest = [c for c, _ in counts.most_common() if len(c) == 1 and c in known]

        tokenizer = cls(list(base.special), [*known, *added], by_word=bool(words))
        tokenizer.origins = (
            [[old] for old in (*base.special.values(), *known.values())]
            + [
                [*(old or unknown), *map(known.__getitem__, others)]
                for old, others in zip(look_alikes, _homophones(added, commonest), strict=True)
            ]
            + [unknown] * 256
        )
        return tokenizer

    @classmethod
    def _kept_pieces(cls, spellings: list[str]) -> dict[str, int]:
        if sum(bool(IDEOGRAPH.search(text)) for text in spellings) > len(spellings) / 4:
            # Keep only characters, so that links and numbers split alike in source and target.
            return _characters(spellings)
        return {text: i for i, text in reversed(list(enumerate(spellings))) if text}

    @classmethod
    def _longer_pieces(cls, text: str) -> Iterable[str]:
        return ()

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_json(folder / FILE)
        try:
            tokenizer = cls(stored["special"], stored["pieces"], stored.get("by_word", False))
        except KeyError as error:
            raise NlpkitError(f"Can't read the tokenizer {folder / FILE}: {error}") from error
        for tokens, roles in stored.get("added", []):
            tokenizer.add(tokens, roles)
        return tokenizer

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(self._stored))

    def add(self, tokens: Sequence[str], roles: Sequence[str]) -> None:
        self._stored["added"].append([list(tokens), list(roles)])
        for token in tokens:
            self._ids[token] = len(self)
            self._bytes.append(_utf8(token))
            self._longest_from[token[0]] = max(len(token), self._longest_from.get(token[0], 1))
        for role in roles:
            self.special[role] = len(self)
            self._bytes.append(b"")

    def __len__(self) -> int:
        return len(self._bytes)

    def spellings(self) -> list[str]:
        spellings = [""] * len(self)
        for piece, token_id in self._ids.items():
            spellings[token_id] = piece
        return spellings

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token_id for token_id, _, _ in self._scan(text)] for text in texts]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [(start, end) for _, start, end in self._scan(text)]

    def is_settled(self, ids: Sequence[int]) -> bool:
        return True

    def decode(self, ids: Sequence[int]) -> str:
        # A model can stop in the middle of a character's bytes.
        return b"".join(self._bytes[i] for i in ids).decode(errors="ignore")

    def _scan(self, text: str) -> Iterator[tuple[int, int, int]]:
        start = 0
        word_ends = accumulate(map(len, segmenter.words(text))) if self._stored["by_word"] else ()
        edges = {0, *word_ends}
        while start < len(text):
            end = min(start + self._longest_from.get(text[start], 1), len(text))
            while end > start + 1 and not self._is_piece(text, start, end, edges):
                end -= 1
            piece = text[start:end]
            if piece in self._ids:
                yield self._ids[piece], start, end
            else:
                yield from ((self._first_byte + value, start, end) for value in _utf8(piece))
            start = end

    def _is_piece(self, text: str, start: int, end: int, word_edges: set[int]) -> bool:
        token_id = self._ids.get(text[start:end])
        if token_id is None or not self._stored["by_word"] or token_id > self._first_byte:
            return token_id is not None
        return start in word_edges and end in word_edges


class CharactersTokenizer(LosslessTokenizer):
    @classmethod
    def _kept_pieces(cls, spellings: list[str]) -> dict[str, int]:
        return _characters(spellings)


class JiebaTokenizer(CharactersTokenizer):
    """The training texts' frequent words, and characters for the rest."""

    @classmethod
    def _longer_pieces(cls, text: str) -> Iterable[str]:
        return (word for word in segmenter.words(text) if len(word) > 1 and word.isalpha())


def _characters(spellings: list[str]) -> dict[str, int]:
    """Map each single character in the vocabulary to its first id."""
    found: dict[str, int] = {}
    for token_id, text in enumerate(spellings):
        if len(character := text.removeprefix(" ") or text) == 1:
            found.setdefault(character, token_id)
    return found


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise NlpkitError(
            f"A text holds {text!a}, which is half of a character. Remove it, or fix the export."
        ) from error


def _fold(character: str) -> str:
    return unicodedata.normalize("NFKC", _utf8(character).decode()).lower()


def _homophones(characters: list[str], commonest_first: list[str]) -> list[list[str]]:
    """A rare ideograph is usually a variant or a disguise of a common one that sounds the same."""
    from pypinyin import lazy_pinyin  # slow to import, and only training needs it

    by_sound = defaultdict(list)
    for character in filter(IDEOGRAPH.match, commonest_first):
        by_sound[lazy_pinyin(character)[0]].append(character)
    return [by_sound[lazy_pinyin(c)[0]][:2] if IDEOGRAPH.fullmatch(c) else [] for c in characters]
