"""Which tokens of a vocabulary are special, and how they frame a text."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers

from nlpkit.helpers.model_files import optional_json, read_json

FILE = "special_tokens.json"
# These are the spellings that transformers assumes when a model's files name no token. A role takes
# the first spelling that the vocabulary has. If it has none, nlpkit adds the first in the list.
USUAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "start": ("[CLS]", "<s>"),
    "end": ("[SEP]", "</s>", "<|endoftext|>"),
    "mask": ("[MASK]", "<mask>", "<mask_2>", "<extra_id_0>", "▁<extra_id_0>"),
    "gap": ("<mask_1>",),
    "query": ("[ATTN]",),
    "noise": ("[NOISE]",),
}
_PEGASUS_SPELLINGS = USUAL_SPELLINGS | {"end": ("</s>",), "mask": ("<mask_2>",)}
ROLE_KEYS = {
    "pad": ("pad_token",),
    "unk": ("unk_token",),
    "start": ("cls_token", "bos_token"),
    "end": ("sep_token", "eos_token"),
    "mask": ("mask_token",),
}
_CLASSES_WITHOUT_START = ("t5", "mt5", "pegasus", "gpt2")


@dataclass
class SpecialTokens:
    ids: dict[str, int]
    """Each role's id."""
    doubles_separator: bool = False

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self)) + "\n")


def read_special_tokens(folder: Path, pipeline: Any) -> SpecialTokens:
    if (folder / FILE).exists():
        return SpecialTokens(**read_json(folder / FILE))
    ids = (usual := usual_special_tokens(pipeline)).ids
    if (folder / "run.json").exists():  # A run without that file used the usual tokens.
        return usual

    # A BPE's tokenizer.json flags its special tokens. Qwen's <unk> and </s> are ordinary pieces.
    is_whole_bpe = isinstance(pipeline.model, tokenizers.models.BPE)
    is_whole_bpe &= (folder / "tokenizer.json").exists()
    if is_whole_bpe and (marked := marked_ids(pipeline)):
        ids = {role: token_id for role, token_id in ids.items() if token_id in marked}
    options, config = read_options(folder), optional_json(folder / "config.json")
    is_wordpiece = isinstance(pipeline.model, tokenizers.models.WordPiece)
    family = (options.get("tokenizer_class") or config.get("model_type") or "").lower()
    for role, keys in ROLE_KEYS.items():
        named = (pipeline.token_to_id(options[key]) for key in keys if options.get(key))
        ids |= next(({role: found} for found in named if found is not None), {})
    if not is_wordpiece:  # BERT configs often carry an eos_token_id that means nothing
        ends = end_ids(folder, pipeline)
        named_end = pipeline.token_to_id(options.get("eos_token") or "")
        ids |= {"end": named_end if named_end in ends else ends[0]} if ends else {}

    before, between, after = _template(pipeline)
    ids |= {"start": before[0]} if before else {}
    ids |= {"end": after[-1]} if after else {}
    has_none = (
        after or is_whole_bpe or (family.startswith(_CLASSES_WITHOUT_START) and not is_wordpiece)
    )
    if has_none and not (before or options.get("add_bos_token")):
        ids.pop("start", None)
    doubles = len(between) > 1 if after else usual.doubles_separator and "start" in ids
    return SpecialTokens(ids, doubles)


def end_ids(folder: Path, pipeline: Any) -> list[int]:
    """The tokens at which the model's configs say that it stops."""
    config = optional_json(folder / "config.json")
    given = (config | optional_json(folder / "generation_config.json")).get("eos_token_id")
    size = pipeline.get_vocab_size()
    listed = given if isinstance(given, list) else [given]
    return [end for end in listed if isinstance(end, int) and 0 <= end < size]


def read_options(folder: Path) -> dict[str, Any]:
    """Merge tokenizer_config.json and special_tokens_map.json, giving each token as its text."""
    options = optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:  # which transformers writes in place of the map
        options |= optional_json(folder / "special_tokens_map.json")
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in options.items()
    }


def usual_special_tokens(pipeline: Any) -> SpecialTokens:
    find = pipeline.token_to_id
    is_pegasus = find("<mask_1>") is not None
    ids: dict[str, int] = {}
    for role, spellings in (_PEGASUS_SPELLINGS if is_pegasus else USUAL_SPELLINGS).items():
        ids |= next(({role: found} for found in map(find, spellings) if found is not None), {})
    if is_pegasus and ids.get("start") not in marked_ids(pipeline):
        ids.pop("start", None)  # Randeng's [CLS] is left over from BERT's vocabulary
    return SpecialTokens(ids, "start" in ids and ids["start"] == find("<s>"))


def marked_ids(pipeline: Any) -> set[int]:
    return {i for i, token in pipeline.get_added_tokens_decoder().items() if token.special}


def _template(pipeline: Any) -> tuple[list[int], list[int], list[int]]:
    """The ids that the pipeline puts before, between and after a pair of texts."""
    single, pair = pipeline.encode("a"), pipeline.encode("a", "a")
    if 0 not in single.special_tokens_mask:
        return [], [], []
    before = single.ids[: single.special_tokens_mask.index(0)]
    after = single.ids[len(before) + single.special_tokens_mask.count(0) :]
    added = [i for i, is_added in zip(pair.ids, pair.special_tokens_mask, strict=True) if is_added]
    return before, added[len(before) : len(added) - len(after)], after
