"""The Tokenizer interface: text ↔ ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from nlpkit.core.errors import NlpkitError


class Tokenizer(ABC):
    """Text that spells a special token is encoded as ordinary text."""

    special: dict[str, int]
    """Ids by role, for the roles it has: pad, unk, start, end, mask, query, noise."""

    doubles_separator: bool = False
    """Whether two end tokens stand between a pair's texts, in one segment, as RoBERTa's do."""

    origins: Sequence[Sequence[int]] | None = None
    """Set by `fit` if the vocabulary is new: for each id, the backbone's ids it starts from."""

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
    def fit(cls, folder: Path, texts: Iterable[str]) -> Self:
        """Make a tokenizer for the backbone in `folder` and these training texts."""
        return cls.load(folder)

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
