"""Make a `tokenizers` pipeline from whichever files a model's folder has."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.model_files import optional_json
from nlpkit.plugins.tokenizers.special import read_options

ERNIE_TINY_PIECES = "spm_cased_simp_sampled.model"
_FILES = "tokenizer.json, vocab.txt, spiece.model, or vocab.json with merges.txt"


def read_pipeline(folder: Path) -> Any:
    options = read_options(folder)
    try:
        pipeline = _read(folder, options)
    except NlpkitError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions
        raise NlpkitError(f"Can't read the tokenizer in {folder}: {error}") from error
    if isinstance(normalizer := pipeline.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = options.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = options.get("strip_accents", normalizer.strip_accents)
        splits = options.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        normalizer.handle_chinese_chars = splits
    if optional_json(folder / "config.json").get("model_type") == "llama":
        _split_as_transformers_does(pipeline, options)
    if isinstance(first := pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
        first.add_prefix_space = bool(options.get("add_prefix_space", first.add_prefix_space))
    pipeline.no_padding()
    pipeline.no_truncation()
    return pipeline


def _split_as_transformers_does(pipeline: Any, options: dict[str, Any]) -> None:
    """transformers rebuilds these two tokenizers by their class, and not from tokenizer.json.

    Llama 2's file puts a space after every special token, and SmolLM2's splits digits off first.
    """
    named, first = options.get("tokenizer_class") or "", pipeline.pre_tokenizer
    steps = list(first) if isinstance(first, pre_tokenizers.Sequence) else []
    if named.startswith("GPT2") and steps[1:] and isinstance(steps[0], pre_tokenizers.Digits):
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif named.startswith("Llama") and getattr(pipeline.model, "byte_fallback", False):
        has_prefix = options.get("add_prefix_space") is not False
        scheme = "never" if not has_prefix else "always" if options.get("legacy") else "first"
        pipeline.normalizer = normalizers.Sequence([])
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        pipeline.decoder = decoders.Sequence([*joining, decoders.Strip(" ", int(has_prefix))])


def _read(folder: Path, options: dict[str, Any]) -> Any:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if (folder / "vocab.txt").exists():
        vocabulary, unknown = read_vocabulary(folder / "vocab.txt"), options.get("unk_token")
        unknown = unknown if unknown in vocabulary else "[UNK]"
        if unknown not in vocabulary:
            raise NlpkitError(
                f"{folder / 'vocab.txt'} has no [UNK]. Name its unknown token as unk_token, in "
                "tokenizer_config.json."
            )
        pipeline = wordpiece(vocabulary, unknown)
    elif (folder / "merges.txt").exists():
        pipeline = tokenizers.Tokenizer(
            models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        )
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder = decoders.ByteLevel()
    elif found := [*folder.glob("spiece.model"), *folder.glob("sentencepiece*.model")]:
        pipeline = sentencepiece(found[0], optional_json(folder / "config.json").get("model_type"))
    else:
        raise NlpkitError(f"{folder} has no tokenizer. It needs {_FILES}.")
    added = {
        i: {"content": text} for text, i in optional_json(folder / "added_tokens.json").items()
    }
    added |= {int(i): token for i, token in options.get("added_tokens_decoder", {}).items()}
    for token_id, token in sorted(added.items()):
        pipeline.add_tokens([tokenizers.AddedToken(**token)])
        if pipeline.token_to_id(token["content"]) != token_id:
            raise NlpkitError(f"The added tokens in {folder} don't follow on its vocabulary.")
    return pipeline


def read_vocabulary(path: Path) -> dict[str, int]:
    # Not splitlines: some tokens contain U+2028.
    lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    entries = (line.partition("\t") for line in lines)
    return {token: int(given or n) for n, (token, _, given) in enumerate(entries)}


def wordpiece(vocabulary: dict[str, int], unknown: str = "[UNK]") -> Any:
    pipeline = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    pipeline.normalizer = normalizers.BertNormalizer()
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    return pipeline


def sentencepiece(path: Path, model_type: str | None) -> Any:
    """Each family puts special tokens of its own before or after the model's pieces."""
    from sentencepiece import sentencepiece_model_pb2  # slow to import, and seldom needed

    model = sentencepiece_model_pb2.ModelProto()
    model.ParseFromString(path.read_bytes())
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise NlpkitError(f"{path} is not a unigram model. Give a folder with its tokenizer.json.")
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    before, after = [], []
    if model_type == "pegasus":
        before = ["<pad>", "</s>", "<mask_1>", "<mask_2>", *(f"<unk_{n}>" for n in range(2, 103))]
        pieces = pieces[2:]
    elif model_type == "xlm-roberta":
        before, pieces, after = ["<s>", "<pad>", "</s>", "<unk>"], pieces[3:], ["<mask>"]
    elif model_type == "t5" and not any("<extra_id_0>" in piece for piece, _ in pieces):
        after = [f"<extra_id_{n}>" for n in reversed(range(100))]
    pieces = [*((token, 0.0) for token in before), *pieces, *((token, 0.0) for token in after)]
    unknown = [token for token, _ in pieces].index(model.trainer_spec.unk_piece)
    unigram = models.Unigram(pieces, unknown, model.trainer_spec.byte_fallback)
    pipeline = tokenizers.Tokenizer(unigram)
    steps = [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    if charsmap := model.normalizer_spec.precompiled_charsmap:
        steps.insert(0, normalizers.Precompiled(charsmap))
    pipeline.normalizer = normalizers.Sequence(steps)
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
    pipeline.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    pipeline.add_special_tokens(before + after)
    return pipeline
