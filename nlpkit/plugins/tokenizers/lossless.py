"""A tokenizer under which any string round-trips, built from a backbone's vocabulary.

Every piece stands for exact text, so decoding is concatenation. Encoding takes the longest piece
that matches, and spells a character that has none as its UTF-8 bytes.
"""

import json
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.json_files import read_json
from nlpkit.core.text import IDEOGRAPH
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer
from nlpkit.plugins.tokenizers.reduced import stands_alone

_FILE = "lossless.json"
_ALWAYS_WHOLE = string.ascii_letters + string.digits + string.punctuation + " "
# Characters seen once stay bytes, which teaches the model what to do with unseen ones.
_LEAST_COUNT = 2


class LosslessTokenizer(Tokenizer):
    """Ids run: the special tokens, the pieces, the 256 bytes."""

    def __init__(self, roles: Sequence[str], pieces: Sequence[str]) -> None:
        self.special = {role: n for n, role in enumerate(roles)}
        self._ids = {piece: n for n, piece in enumerate(pieces, len(roles))}
        self._first_byte = len(roles) + len(pieces)
        self._bytes = [b""] * len(roles) + [_utf8(piece) for piece in pieces]
        self._bytes += [bytes([value]) for value in range(256)]
        self._longest_from = {piece[0]: len(piece) for piece in sorted(pieces, key=len)}

    @classmethod
    def fit(cls, folder: Path, texts: Iterable[str]) -> Self:
        if (folder / _FILE).exists():
            return cls.load(folder)
        base = PretrainedTokenizer.load(folder)
        known = _exact_pieces(base)
        counts = Counter(character for text in texts for character in text)
        frequent = [character for character, count in counts.items() if count >= _LEAST_COUNT]
        added = sorted({*_ALWAYS_WHOLE, *frequent} - known.keys())
        unknown = [base.special["unk"]]
        look_alikes = base.encode([_fold(character) for character in added])
        sound_alikes = _homophones(added, [c for c, _ in counts.most_common() if c in known])

        tokenizer = cls(list(base.special), [*known, *added])
        tokenizer.origins = (
            [[old] for old in (*base.special.values(), *known.values())]
            + [
                [*(old or unknown), *map(known.__getitem__, others)]
                for old, others in zip(look_alikes, sound_alikes, strict=True)
            ]
            + [unknown] * 256
        )
        return tokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        stored = read_json(folder / _FILE)
        try:
            return cls(stored["special"], stored["pieces"])
        except KeyError as error:
            raise NlpkitError(f"Can't read the tokenizer {folder / _FILE}: {error}") from error

    def save(self, folder: Path) -> None:
        stored = {"special": list(self.special), "pieces": list(self._ids)}
        (folder / _FILE).write_text(json.dumps(stored))

    def __len__(self) -> int:
        return len(self._bytes)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[token_id for token_id, _, _ in self._scan(text)] for text in texts]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [(start, end) for _, start, end in self._scan(text)]

    def decode(self, ids: Sequence[int]) -> str:
        # A model can stop in the middle of a character's bytes.
        return b"".join(self._bytes[i] for i in ids).decode(errors="ignore")

    def _scan(self, text: str) -> Iterator[tuple[int, int, int]]:
        start = 0
        while start < len(text):
            end = min(start + self._longest_from.get(text[start], 1), len(text))
            while end > start + 1 and text[start:end] not in self._ids:
                end -= 1
            piece = text[start:end]
            if piece in self._ids:
                yield self._ids[piece], start, end
            else:
                yield from ((self._first_byte + value, start, end) for value in _utf8(piece))
            start = end


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise NlpkitError(
            f"A text holds {text!a}, which is half of a character. Remove it, or mend the export."
        ) from error


def _fold(character: str) -> str:
    return unicodedata.normalize("NFKC", _utf8(character).decode()).lower()


def _homophones(characters: list[str], commonest_first: list[str]) -> list[list[str]]:
    """A rare ideograph is usually a variant or a disguise of a common one that sounds the same."""
    from pypinyin import lazy_pinyin  # slow to import, and only training needs it

    by_sound = defaultdict(list)
    for character in filter(IDEOGRAPH.match, commonest_first):
        by_sound[lazy_pinyin(character)[0]].append(character)
    return [by_sound[lazy_pinyin(c)[0]][:2] if IDEOGRAPH.match(c) else [] for c in characters]


def _exact_pieces(base: PretrainedTokenizer) -> dict[str, int]:
    """The exact text that each usable entry stands for, with the entry's id."""
    special_ids = set(base.special.values())
    entries = {token: i for token, i in base.vocabulary().items() if i not in special_ids}
    if not base.is_wordpiece:
        # Decoding after another token reveals a piece's leading space.
        anchor = base.pipeline.token_to_id("a")
        texts = base.pipeline.decode_batch([[anchor, i] for i in entries.values()])
        spelled = zip((text[1:] for text in texts), entries.values(), strict=True)
        return {text: i for text, i in spelled if text and "\ufffd" not in text}

    characters = {token: i for token, i in entries.items() if len(token) == 1}
    if sum(bool(IDEOGRAPH.search(token)) for token in entries) > len(entries) / 4:
        # Links and numbers then split the same way in a source and its target.
        return characters
    return characters | {
        token[2:] if token.startswith("##") else f" {token}": i
        for token, i in entries.items()
        if token and not any(map(stands_alone, token.removeprefix("##")))
    }
