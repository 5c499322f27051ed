"""A tokenizer of transformers or PaddleNLP, whose interfaces are alike."""

import copy
import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tokenizers.files import wordpiece
from nlpkit.plugins.tokenizers.pipeline import (
    PipelineTokenizer,
    without_unlikely_spaces,
    wordpiece_spelling,
)
from nlpkit.plugins.tokenizers.special import ROLE_KEYS, SpecialTokens

_ADDED = {"start": "cls", "end": "sep"}


class BridgedTokenizer(Tokenizer):
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        # WordPiece marks the inside of a word, where the others mark its start.
        self._is_wordpiece = not re.search("[▁Ġ]", "".join(theirs.tokenize("a a")))
        self._find_special_tokens()

    def _find_special_tokens(self) -> None:
        theirs = self._theirs
        self.special = {}
        for role, keys in ROLE_KEYS.items():
            ids = (getattr(theirs, f"{key}_id", None) for key in keys)
            if (found := next((i for i in ids if i is not None), None)) is not None:
                self.special[role] = found
        framed = list(theirs("a")["input_ids"])
        if self.special.get("start") != framed[0] and theirs.cls_token_id is None:
            self.special.pop("start", None)
        pair = list(theirs("a", "a")["input_ids"])
        self.doubles_separator = pair.count(self.special.get("end")) > 2
        self._special_ids = {i for i in theirs.all_special_ids if i is not None}
        spelled = sorted(map(str, theirs.all_special_tokens), key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, spelled)) or "(?!)", re.IGNORECASE)

    @property
    def special_ids(self) -> set[int]:
        return self._special_ids

    @property
    def as_pipeline(self) -> PipelineTokenizer | None:
        """The same vocabulary on `tokenizers`, which the `extended` tokenizer builds on."""
        theirs = self._theirs
        if hasattr(theirs, "backend_tokenizer"):
            pipeline = copy.deepcopy(theirs.backend_tokenizer)
        elif hasattr(theirs, "wordpiece_tokenizer"):
            tokens = theirs.convert_ids_to_tokens(list(range(len(self))))
            pipeline = wordpiece(
                {token: i for i, token in enumerate(tokens)}, str(theirs.unk_token)
            )
            pipeline.normalizer.lowercase = self.encode(["A"]) == self.encode(["a"])
        else:
            return None
        return PipelineTokenizer(pipeline, SpecialTokens(self.special, self.doubles_separator))

    def save(self, folder: Path) -> None:
        self._theirs.save_pretrained(str(folder))

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        if (pipeline := self.as_pipeline) is None:
            return super().export(folder, peer, closes)
        pipeline.export(folder, peer, closes)

    def add(self, tokens: Sequence[str], roles: Sequence[str]) -> None:
        self._theirs.add_tokens(list(tokens))
        names = {f"{_ADDED.get(role, role)}_token": f"[{role.upper()}]" for role in roles}
        self._theirs.add_special_tokens(names)
        self._find_special_tokens()

    def __len__(self) -> int:
        return len(self._theirs)

    def _parts(self, text: str) -> list[tuple[int, str]]:
        """Cut inside whatever spells a special token, so that it stays text."""
        cuts = [0, *(match.start() + 1 for match in self._spelled.finditer(text))]
        return [(a, text[a:b]) for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        parts = [[part for _, part in self._parts(text) if part] for text in texts]
        flat = [part for own in parts for part in own]
        ids = iter(self._theirs(flat, add_special_tokens=False)["input_ids"] if flat else [])
        return [[i for _ in own for i in next(ids)] for own in parts]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [
            (start + first, start + last)
            for start, part in self._parts(text)
            for first, last in (self._offsets(part) if part else ())
        ]

    @abstractmethod
    def _offsets(self, text: str) -> list[tuple[int, int]]: ...

    def decode(self, ids: Sequence[int]) -> str:
        kept = [i for i in ids if i < len(self) and i not in self._special_ids]
        text = str(self._theirs.decode(kept))
        return without_unlikely_spaces(text) if self._is_wordpiece else text

    @cached_property
    def _same_pipeline(self) -> PipelineTokenizer | None:
        """Their clean-up of spaces rewrites earlier text, which the pipeline knows nothing of."""
        cleans_up = getattr(self._theirs, "clean_up_tokenization_spaces", True)
        return None if cleans_up else self.as_pipeline

    def is_settled(self, ids: Sequence[int]) -> bool:
        return self._same_pipeline is not None and self._same_pipeline.is_settled(ids)

    def spellings(self) -> list[str]:
        tokens = self._theirs.convert_ids_to_tokens(list(range(len(self))))
        if self._is_wordpiece:
            texts = [wordpiece_spelling(token or "", has_words=True) for token in tokens]
        else:
            # Decoding after another token reveals a piece's leading space.
            [anchor] = self.encode(["a"])
            decode = partial(self._theirs.decode, clean_up_tokenization_spaces=False)
            skip = len(decode(anchor))
            texts = [decode([*anchor, i])[skip:] for i in range(len(self))]
        return [
            "" if "\ufffd" in text or i in self._special_ids else text
            for i, text in enumerate(texts)
        ]
