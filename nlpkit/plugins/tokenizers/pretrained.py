"""A backbone's own tokenizer, from tokenizer.json or vocab.txt."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from nlpkit.core.errors import NlpkitError
from nlpkit.core.json_files import read_json
from nlpkit.core.text import IDEOGRAPH
from nlpkit.core.tokenizer import Tokenizer

_SPECIAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "start": ("[CLS]", "<s>"),
    "end": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "query": ("[ATTN]",),
    "noise": ("[NOISE]",),
}
_CHINESE = f"{IDEOGRAPH.pattern}|[\u3001-\u303f\uff01-\uff5e]"
_SPACE_BESIDE_CHINESE = re.compile(f"(?<={_CHINESE}) | (?={_CHINESE})")


class PretrainedTokenizer(Tokenizer):
    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        pipeline.no_padding()
        pipeline.no_truncation()
        pipeline.encode_special_tokens = True
        self.special = {
            role: token_id
            for role, spellings in _SPECIAL_SPELLINGS.items()
            for spelling in spellings
            if (token_id := pipeline.token_to_id(spelling)) is not None
        }
        self.doubles_separator = pipeline.token_to_id("[SEP]") is None
        self._special_ids = set(self.special.values())
        # A Unigram model holds special tokens as pieces too, and would match them in text.
        self._structural_ids = self._special_ids - {self.special.get("unk")}

    @classmethod
    def load(cls, folder: Path) -> Self:
        options_file = folder / "tokenizer_config.json"
        options = read_json(options_file) if options_file.exists() else {}
        try:
            if (folder / "tokenizer.json").exists():
                pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            else:
                pipeline = wordpiece(_read_vocabulary(folder / "vocab.txt"))
        except Exception as error:  # tokenizers raises bare Exceptions
            raise NlpkitError(
                f"Can't read a tokenizer from {folder}, which needs tokenizer.json or vocab.txt: "
                f"{error}"
            ) from error
        if isinstance(pipeline.normalizer, tokenizers.normalizers.BertNormalizer):
            normalizer = pipeline.normalizer
            normalizer.lowercase = options.get("do_lower_case", normalizer.lowercase)
        return cls(pipeline)

    def save(self, folder: Path) -> None:
        self.pipeline.save(str(folder / "tokenizer.json"))

    def __len__(self) -> int:
        return max(self.vocabulary().values()) + 1

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self.pipeline.model, tokenizers.models.WordPiece)

    def vocabulary(self) -> dict[str, int]:
        """Tokens in the order of their ids."""
        return dict(sorted(self.pipeline.get_vocab().items(), key=lambda item: item[1]))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self.pipeline.encode_batch_fast(list(texts), add_special_tokens=False)
        return [
            ids
            if self._structural_ids.isdisjoint(ids := encoding.ids)
            else [token_id for token_id, _ in self._spell_out(text)]
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return [span for _, span in self._spell_out(text)]

    def _spell_out(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        encoding = self.pipeline.encode(text, add_special_tokens=False)
        pieces = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._structural_ids:
                letters = map(self.pipeline.token_to_id, self.pipeline.id_to_token(token_id))
                pieces += [(letter or self.special["unk"], (start, end)) for letter in letters]
            else:
                pieces.append((token_id, (start, end)))
        return pieces

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self.pipeline.decode([i for i in ids if i not in self._special_ids]))
        return _SPACE_BESIDE_CHINESE.sub("", text) if self.is_wordpiece else text


def _read_vocabulary(path: Path) -> dict[str, int]:
    # Not splitlines: some tokens contain U+2028.
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    entries = (line.partition("\t") for line in lines)
    return {token: int(given or n) for n, (token, _, given) in enumerate(entries)}


def wordpiece(vocabulary: dict[str, int]) -> Any:
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    pipeline.normalizer = tokenizers.normalizers.BertNormalizer()
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = tokenizers.decoders.WordPiece()
    return pipeline
