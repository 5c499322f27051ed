"""Convert text to and from the `tokenizers` library's ByteLevel form: one character per byte."""

from typing import Any

import tokenizers

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [value for value in range(256) if value not in _PRINTABLE]
_CHARACTERS = {value: value for value in _PRINTABLE} | {v: n for n, v in enumerate(_OTHERS, 256)}
_BYTES = {character: value for value, character in _CHARACTERS.items()}


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(_CHARACTERS)


def as_text(token: str) -> str | None:
    """The token's text, or None if it is only part of a character."""
    try:
        return token.translate(_BYTES).encode("latin-1").decode()
    except UnicodeError:
        return None


def byte_steps(pipeline: Any) -> list[Any]:
    first = pipeline.pre_tokenizer
    steps = list(first) if isinstance(first, tokenizers.pre_tokenizers.Sequence) else [first]
    return [step for step in steps if isinstance(step, tokenizers.pre_tokenizers.ByteLevel)]
