"""The Tokenizer interface: text ↔ ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError


class Tokenizer(ABC):
    """Text that spells a special token is encoded as ordinary text."""

    special: dict[str, int]
    """Ids by role, for the roles it has: pad, unk, start, end, mask, gap, query, noise."""

    doubles_separator: bool = False
    """Whether two end tokens stand between a pair's texts, in one segment, as RoBERTa's do."""

    origins: Sequence[Sequence[int]] | None = None
    """For each id, the backbone's ids that it starts from. By default, found by `spellings`."""

    @property
    def special_ids(self) -> set[int]:
        """Every id that stands for no text."""
        return set(self.special.values())

    @property
    def opening(self) -> list[int]:
        """What comes before a text."""
        return [self.special["start"]] if "start" in self.special else []

    def special_id(self, *roles: str) -> int:
        """The id of the first of these roles that the tokenizer has."""
        for role in roles:
            if role in self.special:
                return self.special[role]
        raise NlpkitError(
            f"This task needs a {roles[-1]} token, and the tokenizer has none. "
            "Choose another --tokenizer."
        )

    @classmethod
    def fit(cls, base: "Tokenizer", texts: Iterable[str]) -> "Tokenizer":
        """Make a tokenizer from the backbone's own, `base`, and the training texts."""
        return base

    def add(self, tokens: Sequence[str], roles: Sequence[str]) -> None:
        """Give each of these texts, then each of these roles, the next id."""
        raise NlpkitError(f"This tokenizer can't add {[*tokens, *roles]}. Choose another.")

    def spellings(self) -> list[str]:
        """Each id's exact text, with a space before it if it begins a word, or "" for none."""
        return [self.decode([token]) for token in range(len(self))]

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        """Write the peer's files, with tokenizer_config.json. `closes` ends each text's ids."""
        raise NlpkitError(
            "This model's tokenizer exists only in nlpkit. Train it with --tokenizer pretrained."
        )

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids, with no special tokens added."""

    @abstractmethod
    def offsets(self, text: str) -> list[tuple[int, int]]:
        """For each of the text's ids, the span of characters that it came from."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Text, leaving special tokens out."""
