"""A model's chat template, and its markers: the tokens that only the template may write."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import ChatTemplate
from nlpkit.helpers.model_files import optional_json, read_json
from nlpkit.plugins.tokenizers.special import end_ids, read_options

FILE, JINJA_FILE = "chat.json", "chat_template.jinja"
# Some models don't flag their markers as special, such as Qwen3's <think>. Others add ordinary
# text, such as digits or runs of spaces.
_BRACKETED = re.compile(r"<\S+>|\[\S+\]")


def has_chat_template(folder: Path) -> bool:
    return (folder / FILE).exists() or bool(_source(folder, read_options(folder)))


def read_chat_template(folder: Path, pipeline: Any) -> ChatTemplate | None:
    if (folder / FILE).exists():
        return ChatTemplate(**read_json(folder / FILE))
    options = read_options(folder)
    if not (source := _source(folder, options)):
        return None
    variables = {k: v for k, v in options.items() if k.endswith("_token") and isinstance(v, str)}
    markers = {
        token.content: token_id
        for token_id, token in sorted(pipeline.get_added_tokens_decoder().items())
        if token.special or _BRACKETED.fullmatch(token.content)
    }
    named = {text: pipeline.token_to_id(text) for text in variables.values()}
    markers |= {text: token_id for text, token_id in named.items() if token_id is not None}
    return ChatTemplate(source, variables, markers, end_ids(folder, pipeline))


def _source(folder: Path, options: dict[str, Any]) -> str | None:
    """As in transformers, the template's own file wins, and of several the default is used."""
    if (folder / "run.json").exists():  # A run that used a template has saved its own file.
        return None
    if (path := folder / JINJA_FILE).exists():
        try:
            return path.read_text("utf-8")
        except (OSError, UnicodeError) as error:
            raise NlpkitError(f"Can't read {path}: {error}") from error
    given = options.get("chat_template")
    given = given or optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {own.get("name"): own.get("template") for own in given if isinstance(own, dict)}
    if isinstance(given, dict):
        given = next(iter(given.values())) if len(given) == 1 else given.get("default")
    return given if isinstance(given, str) else None


def save_chat_template(template: ChatTemplate, folder: Path) -> None:
    (folder / FILE).write_text(json.dumps(asdict(template), indent=2) + "\n")


class MarkerReader:
    """A pipeline in which each marker has a secret spelling, so that no text can spell one.

    A whole prompt can then be encoded at once, and white space and prefixes beside a marker are
    treated just as the model's own pipeline treats them.
    """

    def __init__(self, pipeline: Any, markers: dict[str, int]) -> None:
        self.pipeline = own = tokenizers.Tokenizer(pipeline.model)
        own.normalizer, own.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
        secret, added = secrets.token_hex(8), pipeline.get_added_tokens_decoder()
        self._aliases = {text: f"\ufdd0{secret}{i}\ufdd1" for text, i in markers.items()}
        self._aliases[""] = f"\ufdd0{secret}\ufdd1"
        ids = {alias: markers.get(text, -1) for text, alias in self._aliases.items()}
        ids |= {t.content: i for i, t in added.items() if not (t.special or t.content in markers)}
        plain = tokenizers.AddedToken("", normalized=False)
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        own.add_tokens(
            [
                tokenizers.AddedToken(text, **{f: getattr(added.get(i, plain), f) for f in flags})
                for text, i in ids.items()
            ]
        )
        self._real_ids = {own.token_to_id(text): i for text, i in ids.items()}

    def text(self, parts: Sequence[str]) -> str:
        return "".join(self._aliases[part] if n % 2 else part for n, part in enumerate(parts))

    def real_ids(self, ids: Sequence[int]) -> list[int]:
        """The model's own ids. The empty marker has none."""
        return [real for i in ids if (real := self._real_ids.get(i, i)) >= 0]
