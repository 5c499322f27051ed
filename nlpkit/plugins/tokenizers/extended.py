"""The backbone's own tokenizer, extended so that it loses no character.

Every id keeps its meaning. Nothing is lower-cased or normalised any more: spellings that the
backbone folded or didn't know become new pieces, and any other character is spelled in UTF-8 bytes.
The result is still a plain `tokenizers` pipeline, so other libraries can load it.
"""

import json
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tokenizers.byte_level import as_bytes, byte_steps
from nlpkit.plugins.tokenizers.lossless import LosslessTokenizer
from nlpkit.plugins.tokenizers.pipeline import PipelineTokenizer, stands_alone
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

_SAMPLE_CHARACTERS, _LONGEST_ACRONYM = 300_000, 4
# Accented Latin letters, punctuation and full-width forms. If the backbone normalises one of these
# to another character, it gets a piece that starts from that character, even if the data lacks it.
_OFTEN_FOLDED = [*range(0xC0, 0x180), *range(0x2010, 0x2028), *range(0xFF01, 0xFF5F)]
_BYTE = re.compile(r"\[byte\d+\]|<0x..>")
_PROBE = "Ab “ｃ，Éﬁ…” 𠮷👍🏽 ①"
_INVISIBLE = r"[[\p{Cc}\p{Cf}]&&\S]"
# WordPiece's time grows with the cube of a word's length, so a longer word is read in parts.
_LONGEST_WORD = 100
# This marks a word's start while decoding. Text can't produce it, as punctuation is split apart.
_WORD_START = "<|>"
# A Unigram piece with this log-probability never matches text that other pieces can spell.
_NEVER = -1e4


@dataclass(frozen=True)
class _Piece:
    token: str
    origins: list[int]
    """The backbone's ids that its embedding starts from."""


class ExtendedTokenizer(PretrainedTokenizer):
    keeps_spaces: ClassVar[bool] = False
    """If false, white space only separates words and invisible characters are dropped."""

    @classmethod
    def fit(cls, base: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        if base.chat_template:
            return base
        own = base if isinstance(base, PipelineTokenizer) else getattr(base, "as_pipeline", None)
        if own is None or not _can_extend(own):
            is_whole = base.decode(base.encode([_PROBE])[0]).strip() == _PROBE
            keeps = is_whole and not isinstance(base, LosslessTokenizer)
            return base if keeps else LosslessTokenizer.fit(base, texts)

        sample, characters, room = [], set(string.printable), _SAMPLE_CHARACTERS
        for text in texts:
            characters.update(text)
            if room > 0:
                sample.append(text[:room])
                room -= len(text)
        wanted = sorted(c for c in characters if cls.keeps_spaces or _is_visible(c))
        known, new = own.vocabulary, dict[str, _Piece]()
        folded = _characters(own, list(map(chr, _OFTEN_FOLDED)))
        for piece in (
            *_respellings(own, sample),
            *_characters(own, wanted),
            *(piece for piece in folded if own.special["unk"] not in piece.origins),
        ):
            if piece.token not in known:
                new.setdefault(piece.token, piece)

        extend = _extended_wordpiece if own.is_wordpiece else _extended_unigram
        pipeline = extend(own, list(new.values()), cls.keeps_spaces)
        tokenizer = type(own)(pipeline, own.special_tokens)
        origins = [[n] for n in range(len(own))] + [piece.origins for piece in new.values()]
        tokenizer.origins = origins + [[own.special["unk"]]] * (len(tokenizer) - len(origins))
        return tokenizer


class VerbatimTokenizer(ExtendedTokenizer):
    keeps_spaces = True


def _can_extend(base: PipelineTokenizer) -> bool:
    pipeline = base.pipeline
    if "unk" not in base.special or not pipeline.pre_tokenizer:
        return False
    if base.is_wordpiece:
        is_bert = isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        return is_bert or bool(byte_steps(pipeline))
    is_unigram = isinstance(pipeline.model, tokenizers.models.Unigram)
    return is_unigram and pipeline.pre_tokenizer.pre_tokenize_str("a b")[-1][0] == "▁b"


def _is_visible(character: str) -> bool:
    return not character.isspace() and unicodedata.category(character) not in ("Cc", "Cf")


def _respellings(base: PipelineTokenizer, texts: list[str]) -> Iterator[_Piece]:
    """Yield the backbone's pieces as the texts spell them, such as "Paris" for "paris".

    Words are then split as before. An uncased backbone also gains a capitalised form of each word.
    """
    pipeline = tokenizers.Tokenizer.from_str(base.pipeline.to_str())
    steps = [pipeline.normalizer] if pipeline.normalizer else []
    known, word_start = base.vocabulary, "" if base.is_wordpiece else "▁"
    if base.decode(base.encode(["The Q"])[0]) != "The Q":
        steps.append(normalizers.Lowercase())
        for token, token_id in known.items():
            word = token.removeprefix(word_start)
            if token.startswith(word_start) and word.isalnum() and word[0].islower():
                yield _Piece(word_start + word.capitalize(), [token_id])
                if len(word) <= _LONGEST_ACRONYM:
                    yield _Piece(word_start + word.upper(), [token_id])
    pipeline.normalizer = normalizer = normalizers.Sequence(steps)
    tokens = {token_id: token for token, token_id in known.items()}
    found: dict[tuple[int, str], None] = {}
    for text, encoding in zip(texts, pipeline.encode_batch(texts, False, False), strict=True):
        spans = (text[start:end].strip() for start, end in encoding.offsets)
        found |= dict.fromkeys(zip(encoding.ids, spans, strict=True))
    for token_id, spelled in found:
        token = tokens[token_id]
        bare = token.removeprefix("##" if base.is_wordpiece else "▁")
        if bare and spelled != bare == normalizer.normalize_str(spelled).strip(" ▁"):
            yield _Piece(token.removesuffix(bare) + spelled, [token_id])


def _characters(base: PipelineTokenizer, characters: list[str]) -> Iterator[_Piece]:
    """Yield a piece for each character. It starts from the plain form ("a" for "Ａ") or [UNK]."""
    known, unknown = base.vocabulary, base.special["unk"]
    plain = [unicodedata.normalize("NFKC", character).lower() for character in characters]
    tokens = {token_id: token for token, token_id in known.items()}
    for character, form, ids in zip(characters, plain, base.encode(plain), strict=True):
        origins = [i for i in ids if tokens[i] != "▁" and not _BYTE.fullmatch(tokens[i])]
        origins = [known[form]] if form in known else origins or [unknown]
        if base.is_wordpiece or character != " ":
            yield _Piece(character, origins)
        if base.is_wordpiece and not (stands_alone(character) or character.isspace()):
            yield _Piece(
                f"##{character}", [known[f"##{form}"]] if f"##{form}" in known else origins
            )


def _extended_wordpiece(base: PipelineTokenizer, new: list[_Piece], keeps_spaces: bool) -> Any:
    """WordPiece has no byte fallback, so it is run over bytes, with the same longest matches."""
    described, size = json.loads(base.pipeline.to_str()), len(base)
    vocabulary = described["model"]["vocab"]
    if not byte_steps(base.pipeline):
        vocabulary = {as_bytes(token): token_id for token, token_id in vocabulary.items()}
    vocabulary |= {token["content"]: token["id"] for token in described["added_tokens"]}
    tokens = [as_bytes(piece.token) for piece in new]
    single_bytes = [p + byte for p in ("", "##") for byte in pre_tokenizers.ByteLevel.alphabet()]
    tokens += sorted(set(single_bytes) - {*vocabulary, *tokens})
    vocabulary |= {token: token_id for token_id, token in enumerate(tokens, size)}
    described["model"] |= {"vocab": vocabulary, "max_input_chars_per_word": 4 * _LONGEST_WORD}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(described))

    splits_ideographs = getattr(base.pipeline.normalizer, "handle_chinese_chars", True)
    alone = r"\p{P}!-/:-@\[-`{-~" + IDEOGRAPH.pattern[1:-1] * splits_ideographs
    letter = rf"[^\s{alone}]"
    # One space between two words needs no token, as the second word's first piece implies it.
    spaces = rf"|[^\S ]|(?<!{letter}) | (?!{letter})" * keeps_spaces
    words = Regex(f"[{alone}]|{letter}{{1,{_LONGEST_WORD}}}{spaces}")
    pipeline.normalizer = None if keeps_spaces else normalizers.Replace(Regex(_INVISIBLE), "")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    start = _WORD_START.replace("|", r"\|")
    pipeline.decoder = decoders.Sequence(
        [
            decoders.WordPiece(cleanup=False),
            decoders.Replace(Regex("^##"), ""),
            decoders.Replace(Regex("^ "), _WORD_START),
            decoders.ByteLevel(),
            decoders.Replace(Regex(f"(?<={letter}){start}(?={letter})"), " "),
            decoders.Replace(_WORD_START, "" if keeps_spaces else " "),
        ]
    )
    return pipeline


def _extended_unigram(base: PipelineTokenizer, new: list[_Piece], keeps_spaces: bool) -> Any:
    described = json.loads(base.pipeline.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary += [
        [base.pipeline.id_to_token(token_id) or f"<unused{token_id}>", _NEVER]
        for token_id in range(len(vocabulary), len(base))
    ]
    rarest = min(score for _, score in vocabulary if score > _NEVER)
    for token_id in base.special_ids:
        vocabulary[token_id][1] = _NEVER
    for piece in new:
        first, *others = piece.origins
        is_respelling = not others and first not in base.special_ids
        vocabulary.append([piece.token, vocabulary[first][1] if is_respelling else rarest])
    single_bytes = (f"<0x{value:02X}>" for value in range(256))
    vocabulary += [[byte, _NEVER] for byte in single_bytes if not base.pipeline.token_to_id(byte)]
    described["model"]["byte_fallback"] = True
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(described))

    tidying = [
        normalizers.Replace(Regex(_INVISIBLE), ""),
        normalizers.Replace(Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]
    has_prefix = base.pipeline.pre_tokenizer.pre_tokenize_str("a")[0][0] == "▁a"
    scheme = "never" if not has_prefix else "first" if keeps_spaces else "always"
    pipeline.normalizer = None if keeps_spaces else normalizers.Sequence(tidying)
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    pipeline.decoder = decoders.Sequence(
        [decoders.Metaspace(prepend_scheme=scheme), decoders.ByteFallback(), decoders.Fuse()]
    )
    return pipeline
