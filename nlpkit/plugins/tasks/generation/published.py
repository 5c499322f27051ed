"""A published generator's own settings, read from and written as transformers' files."""

import logging
import re
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import TaskState
from nlpkit.helpers.json_files import optional_json

logger = logging.getLogger(__name__)

_OUR_NAMES = {
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
    "forced_bos_token_id": "forced_first_id",
    "forced_eos_token_id": "forced_last_id",
    "min_new_tokens": "min_length",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
_FROM_THE_CONFIG = ("decoder_start_token_id", "eos_token_id")
_UNSUPPORTED = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "diversity_penalty",
    "sequence_bias",
)
# These count a decoder's prompt too, and give way to those that count new tokens alone.
_TOTAL_LENGTHS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
GENERATION_KEYS = {*_OUR_NAMES, *_TOTAL_LENGTHS, "do_sample"}
# It follows any instruction, and only its name tells that its config's tasks are left over from T5.
_FLAN = re.compile("flan-t5-(small|base|large|x?xl)(/snapshots/|$)")
CONTINUES = ("LMHeadModel", "ForCausalLM")
TRANSLATES = ("ForConditionalGeneration", "WithLMHeadModel")


def published_generator(checkpoint: Checkpoint, folder: Path, kinds: tuple[str, ...]) -> TaskState:
    """Ready for use if its architecture's name ends in one of `kinds`."""
    config = checkpoint.config
    if not any(name.endswith(kinds) for name in config.get("architectures") or []):
        return TaskState()
    # 20 is transformers' default, which old configs spell out.
    theirs = {key: value for key, value in config.items() if (key, value) != ("max_length", 20)}
    theirs |= optional_json(folder / "generation_config.json")
    if not _FLAN.search(folder.resolve().as_posix()):
        theirs |= (config.get("task_specific_params") or {}).get("summarization", {})
    theirs = {key: value for key, value in theirs.items() if value is not None}
    settings = {ours: theirs[name] for name, ours in _OUR_NAMES.items() if name in theirs}
    if isinstance(last := settings.get("forced_last_id"), list):
        settings["forced_last_id"] = last[0]
    ids = (key for key in _FROM_THE_CONFIG if theirs.get(key, config.get(key)) != config.get(key))
    if unused := [*ids, *(key for key in _UNSUPPORTED if theirs.get(key))]:
        logger.warning("The model's generation settings %s are not applied.", ", ".join(unused))
    settings["decoder"] = "beam" if theirs.get("num_beams", 1) > 1 else "greedy"
    limits = ("max_position_embeddings", "n_positions")
    settings["max_length"] = next((config[key] for key in limits if key in config), 512)
    facts = {"published": True, "prefix": theirs.get("prefix", "").lstrip()}
    facts["banned_ids"] = theirs.get("suppress_tokens", [])
    if config.get("is_encoder_decoder", "d_model" in config):
        # transformers counts the decoder's start token in both lengths.
        settings.setdefault("min_length", max(0, theirs.get("min_length", 0) - 1))
        if facts["prefix"]:
            facts["summary_min_length"] = settings["min_length"]
        if "max_length" in theirs:
            settings["max_target_length"] = theirs["max_length"] - 1
    else:
        facts["total_lengths"] = {key: theirs[key] for key in _TOTAL_LENGTHS if theirs.get(key)}
    if "max_new_tokens" in theirs:
        settings["max_target_length"] = theirs["max_new_tokens"]
    return TaskState(facts=facts, trained=True, settings=settings)


def generation_config(
    decoding: dict[str, Any], limit: int, total_lengths: dict[str, int]
) -> dict[str, Any]:
    if decoding.get("length_penalty_style") == "ernie-gen" or (
        decoding.get("repeat_source") and decoding.get("no_repeat_ngram")
    ):
        raise NlpkitError(
            "transformers has no length_penalty_style or repeat_source. Export with "
            "--set repeat_source=false --set length_penalty_style=transformers."
        )
    config = {theirs: decoding[ours] for theirs, ours in _OUR_NAMES.items() if ours in decoding}
    config |= {"max_new_tokens": limit, "do_sample": "temperature" in decoding}
    for key in total_lengths:
        del config[_TOTAL_LENGTHS[key]]
    return config | total_lengths
