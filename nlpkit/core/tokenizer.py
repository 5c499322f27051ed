"""The Tokenizer interface: text ↔ ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nlpkit.core.backbone import Backbone
from nlpkit.core.errors import NlpkitError


@dataclass(frozen=True)
class ChatTemplate:
    """How a model was taught to read a conversation."""

    source: str
    """The template, in Jinja."""
    variables: dict[str, str]
    """The tokens that it may name, such as bos_token."""
    markers: dict[str, int]
    """The tokens that only the template may write, with their ids."""
    end_ids: list[int]


class Tokenizer(ABC):
    """Turns text into ids and back. Text that spells a special token is ordinary text."""

    special: dict[str, int]
    """The special tokens' ids, by role: any of pad, unk, start, end, mask, gap, query and noise."""

    doubles_separator: bool = False
    """Whether a pair of texts is one segment with two end tokens between them, as in RoBERTa."""

    origins: Sequence[Sequence[int]] | None = None
    """For each id, the backbone's ids whose embeddings it starts from. None uses `spellings`."""

    chat_template: ChatTemplate | None = None
    """A tokenizer that has one also implements `encode_marked`."""

    @property
    def special_ids(self) -> set[int]:
        """Every id that stands for no text."""
        return set(self.special.values())

    @property
    def opening(self) -> list[int]:
        """The ids that come before a text."""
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

    def encode_marked(self, parts: Sequence[str]) -> list[int]:
        """The ids of texts and markers by turns, read as one text. The marker "" only separates."""
        [text] = parts
        return self.encode([text])[0]

    def is_settled(self, ids: Sequence[int]) -> bool:
        """Whether the text of these last ids of an output will stay as it is, whatever follows."""
        return False

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        """Write the files that the library `peer` loads. `closes` ends texts with an end token."""
        raise NlpkitError(
            "This model's tokenizer exists only in nlpkit. "
            f"Train it with --tokenizer {Backbone.tokenizer_name}."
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
        """The ids of each text, with no special tokens added."""

    @abstractmethod
    def offsets(self, text: str) -> list[tuple[int, int]]:
        """For each of the text's ids, the span of characters that it came from."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without the special tokens."""
