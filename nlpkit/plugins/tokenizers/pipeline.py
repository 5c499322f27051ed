"""A tokenizer that a `tokenizers` pipeline runs: WordPiece, SentencePiece or BPE."""

import json
import logging
import re
import string
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import tokenizers

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import ChatTemplate, Tokenizer
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tokenizers.byte_level import as_bytes, as_text, byte_steps
from nlpkit.plugins.tokenizers.files import read_pipeline
from nlpkit.plugins.tokenizers.markers import (
    JINJA_FILE,
    MarkerReader,
    read_chat_template,
    save_chat_template,
)
from nlpkit.plugins.tokenizers.special import (
    USUAL_SPELLINGS,
    SpecialTokens,
    marked_ids,
    read_special_tokens,
    usual_special_tokens,
)

logger = logging.getLogger(__name__)

# A log-probability above that of any two pieces together.
_ADDED_PIECE_SCORE = -4.0
_PEER_ROLES = {"pad": "pad", "unk": "unk", "cls": "start", "sep": "end", "mask": "mask"}
_CONTRACTION = r"(?:[stdm]|re|ve|ll)\b"
_CHINESE = f"{IDEOGRAPH.pattern}|[\u3001-\u303f\uff01-\uff5e]"
# WordPiece forgets where spaces were, and decodes with one around every mark.
_UNLIKELY_SPACE = re.compile(
    rf"""(?<={_CHINESE}|[(\[“‘$])[ ] | [ ](?={_CHINESE}|[)\]”’%:;])
    | (?<=\w)[ ](?=[-/~_@][ ]\w) | (?<=\w[ ][-/~_@])[ ](?=\w)
    | (?:(?<=\d\.)|(?<=\d[ ]:))[ ](?=\d) | (?<=\d,)[ ](?=\d{{3}}(?!\d))
    | [ ](?='[ ]{_CONTRACTION}) | (?<=\w[ ]['’])[ ](?={_CONTRACTION})""",
    re.VERBOSE,
)
# `_UNLIKELY_SPACE` looks ahead from the space before each of these.
_OPEN_ENDING = re.compile(r"(?:[-/~_@]|['’] ?\w{0,2}|, ?\d{1,3})\s*\Z")
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def _is_latin(token: str) -> bool:
    return token.isascii() and token[0].isalnum() and token[-1].isalnum()


def stands_alone(character: str) -> bool:
    """Whether BERT splits this character from its neighbours before WordPiece."""
    return bool(
        IDEOGRAPH.match(character)
        or character in string.punctuation
        or unicodedata.category(character).startswith("P")
    )


def wordpiece_spelling(token: str, has_words: bool) -> str:
    """The entry's text. It is empty for one that is never produced, such as ##中 or [unused1]."""
    if any(map(stands_alone, token.removeprefix("##"))):
        is_word = has_words and IDEOGRAPH.search(token) and not token.startswith("##")
        return token if len(token) == 1 or is_word else ""
    return token[2:] if token.startswith("##") else f" {token}" if token.strip() else token


def without_unlikely_spaces(text: str) -> str:
    return _UNLIKELY_SPACE.sub("", text)


class PipelineTokenizer(Tokenizer):
    has_words = False
    """Whether a WordPiece entry may be a whole Chinese word."""

    def __init__(
        self,
        pipeline: Any,
        special: SpecialTokens | None = None,
        chat_template: ChatTemplate | None = None,
    ) -> None:
        self.chat_template = chat_template
        special = special or usual_special_tokens(pipeline)
        self.special, self.doubles_separator = dict(special.ids), special.doubles_separator
        self._use(pipeline)

    def _use(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.__dict__.pop("vocabulary", None)
        pipeline.no_padding()
        pipeline.no_truncation()
        pipeline.encode_special_tokens = True
        self._special_ids = marked_ids(pipeline) | set(self.special.values())
        # A Unigram model holds special tokens as pieces too, and would match them in text.
        self._spelled_out = self._special_ids - {self.special.get("unk")}
        self._reader = None
        if self.chat_template:
            self._reader = MarkerReader(pipeline, self.chat_template.markers)
            # The reader numbers the tokens that its model lacks in its own way.
            spelled = (
                self._spelled_out | set(self.chat_template.markers.values()) - self._special_ids
            )
            self._spelled_out = {i for i in spelled if pipeline.model.id_to_token(i) is not None}
        self._size = max(pipeline.get_vocab().values()) + 1
        self.is_extended = self.is_wordpiece and bool(byte_steps(pipeline))
        """Whether it is a WordPiece over bytes, as the `extended` tokenizer makes."""
        added = pipeline.get_added_tokens_decoder()
        self._added = {i: as_bytes(token.content) for i, token in added.items()}

    @property
    def special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self.special, self.doubles_separator)

    @property
    def special_ids(self) -> set[int]:
        return self._special_ids

    @classmethod
    def load(cls, folder: Path) -> Self:
        pipeline = read_pipeline(folder)
        return cls(
            pipeline, read_special_tokens(folder, pipeline), read_chat_template(folder, pipeline)
        )

    def save(self, folder: Path) -> None:
        self.pipeline.save(str(folder / "tokenizer.json"))
        self.special_tokens.save(folder)
        if self.chat_template:
            save_chat_template(self.chat_template, folder)

    def add(self, tokens: Sequence[str], roles: Sequence[str]) -> None:
        if self._takes_pieces:
            self._add_pieces([token for token in tokens if " " not in token])
            tokens = [token for token in tokens if " " in token]
        # A Latin word mustn't match inside another.
        self.pipeline.add_tokens(
            [tokenizers.AddedToken(t, single_word=_is_latin(t)) for t in tokens]
        )
        names = {role: USUAL_SPELLINGS[role][0] for role in roles}
        self.pipeline.add_special_tokens(list(names.values()))
        self.special |= {role: self.pipeline.token_to_id(name) for role, name in names.items()}
        self._use(self.pipeline)

    @property
    def _takes_pieces(self) -> bool:
        """SentencePiece loses the spaces around an added token, but not around its own pieces."""
        is_unigram = isinstance(self.pipeline.model, tokenizers.models.Unigram)
        return is_unigram and self.pipeline.get_vocab_size(False) == self.pipeline.get_vocab_size()

    def _add_pieces(self, tokens: list[str]) -> None:
        described = json.loads(self.pipeline.to_str())
        normalise = self.pipeline.normalizer.normalize_str if self.pipeline.normalizer else str
        described["model"]["vocab"] += [
            ["▁" * _is_latin(token) + normalise(token).strip("▁ "), _ADDED_PIECE_SCORE]
            for token in tokens
        ]
        self._use(tokenizers.Tokenizer.from_str(json.dumps(described)))

    def __len__(self) -> int:
        return int(self._size)

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self.pipeline.model, tokenizers.models.WordPiece)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The tokens in the order of their ids. Part of a character gets a name in brackets."""
        tokens = sorted(self.pipeline.get_vocab().items(), key=itemgetter(1))
        if not self.is_extended:
            return dict(tokens)
        return {
            token if i in self._added else as_text(token) or f"[byte{i}]": i for token, i in tokens
        }

    def token_id(self, token: str) -> int | None:
        found: int | None = self.pipeline.token_to_id(
            as_bytes(token) if self.is_extended else token
        )
        return found

    def spellings(self) -> list[str]:
        spellings = [""] * len(self)
        entries = {i: token for token, i in self.vocabulary.items() if i not in self._special_ids}
        if self.is_wordpiece:
            texts = [wordpiece_spelling(token, self.has_words) for token in entries.values()]
        else:
            # Decoding after another token reveals a piece's leading space.
            anchor = next(i for i, token in entries.items() if re.fullmatch("[0-9A-Za-z]", token))
            decoded = self.pipeline.decode_batch([[anchor, i] for i in entries])
            texts = ["" if "\ufffd" in text else text[1:] for text in decoded]
        for token_id, text in zip(entries, texts, strict=True):
            spellings[token_id] = text
        for token_id, token in self.pipeline.get_added_tokens_decoder().items():
            spellings[token_id] = "" if token.special else token.content
        return spellings

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        reader = self._reader or self
        encodings = reader.pipeline.encode_batch_fast(list(texts), add_special_tokens=False)
        return [
            self._real_ids(ids)
            if self._spelled_out.isdisjoint(ids := encoding.ids)
            else [token_id for token_id, _ in self._spell_out(text)]
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode_marked(self, parts: Sequence[str]) -> list[int]:
        if not self._reader:
            return super().encode_marked(parts)
        return self.encode([self._reader.text(parts)])[0]

    def _real_ids(self, ids: list[int]) -> list[int]:
        return self._reader.real_ids(ids) if self._reader else ids

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [span for _, span in self._spell_out(text)]

    def _spell_out(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        encoding = (self._reader or self).pipeline.encode(text, add_special_tokens=False)
        pieces = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._spelled_out:
                letters = map(self.pipeline.token_to_id, self.pipeline.id_to_token(token_id))
                pieces += [(letter or self.special["unk"], (start, end)) for letter in letters]
            else:
                pieces += [(real, (start, end)) for real in self._real_ids([token_id])]
        return pieces

    def is_settled(self, ids: Sequence[int]) -> bool:
        last = next((i for i in reversed(ids) if i not in self._special_ids), None)
        # SentencePiece's bytes are decoded in runs, and one bad byte spoils its whole run.
        if last is not None and _BYTE_TOKEN.fullmatch(self.pipeline.id_to_token(last) or ""):
            return False
        text = self.decode(ids)
        return not (text.endswith("\ufffd") or (self.is_wordpiece and _OPEN_ENDING.search(text)))

    def decode(self, ids: Sequence[int]) -> str:
        kept = [i for i in ids if i not in self._special_ids]
        if self.is_extended:  # an added token is stored as text, which the decoder takes for bytes
            tokens = (self._added.get(i) or self.pipeline.id_to_token(i) for i in kept)
            text = str(self.pipeline.decoder.decode(list(filter(None, tokens))))
        else:
            text = str(self.pipeline.decode(kept))
        keeps_spaces = self.is_extended and self.pipeline.normalizer is None
        return without_unlikely_spaces(text) if self.is_wordpiece and not keeps_spaces else text

    def export(self, folder: Path, peer: str, closes: bool = True) -> None:
        names = {role: self.pipeline.id_to_token(i) for role, i in self.special.items()}
        start, end = [names["start"]] if "start" in names else [], names["end"]
        second = [end, "$B", end] if self.doubles_separator else ["$B:1", f"{end}:1"]
        pipeline = tokenizers.Tokenizer.from_str(self.pipeline.to_str())
        pipeline.add_special_tokens(list(names.values()))
        pipeline.post_processor = tokenizers.processors.TemplateProcessing(
            [*start, "$A", *[end] * closes],
            [*start, "$A", end, *second],
            [(token, pipeline.token_to_id(token)) for token in (*start, end)],
        )
        options = {f"{key}_token": names[r] for key, r in _PEER_ROLES.items() if r in names}
        if peer != "paddlenlp":
            pipeline.save(str(folder / "tokenizer.json"))
            options = {"pad_token": end, **options, "eos_token": end}
            options["split_special_tokens"] = True
            options["tokenizer_class"] = "PreTrainedTokenizerFast"
            if template := self.chat_template:
                # transformers finds a template's markers in the text, like any special tokens.
                options |= template.variables | {"split_special_tokens": False}
                (folder / JINJA_FILE).write_text(template.source, "utf-8")
        elif self.is_wordpiece:
            own = pipeline.get_vocab_size(with_added_tokens=False)
            added = {
                token.content: i
                for i, token in pipeline.get_added_tokens_decoder().items()
                if pipeline.model.id_to_token(i) is None
            }
            self._write_vocabulary(folder, max(own, len(self) - len(added)), {})
            (folder / "added_tokens.json").write_text(json.dumps(added))
            options["tokenizer_class"] = "BertTokenizer"
            options["do_lower_case"] = getattr(pipeline.normalizer, "lowercase", False)
        else:
            raise NlpkitError("PaddleNLP takes WordPiece from nlpkit. Export --to transformers.")
        (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))

    def _write_vocabulary(self, folder: Path, count: int, renames: dict[str, str]) -> None:
        if self.is_extended:
            logger.warning(
                "A vocab.txt can't hold bytes. The exported model reads a word as unknown if "
                "it has a character that is in neither the backbone nor the training data."
            )
        # A line of white space would be stripped, or split, by whatever reads the file.
        named = {i: token for token, i in self.vocabulary.items() if token.strip(string.whitespace)}
        tokens = (named.get(i, f"[repeated{i}]") for i in range(count))
        lines = "".join(f"{renames.get(token, token)}\n" for token in tokens)
        (folder / "vocab.txt").write_text(lines, "utf-8")
