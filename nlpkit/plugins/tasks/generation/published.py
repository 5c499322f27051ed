"""A published generator's own settings, read from and written as transformers' files."""

import re
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import TaskState
from nlpkit.helpers.model_files import read_json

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
# These count a decoder's prompt too, and give way to those that count new tokens alone.
_TOTAL_LENGTHS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
_TOKEN_IDS = ("eos_token_id", "decoder_start_token_id")
_APPLIED = {
    *_OUR_NAMES,
    *_TOTAL_LENGTHS,
    *_TOKEN_IDS,
    "max_new_tokens",
    "suppress_tokens",
    "prefix",
}
# These change only the speed, or what is returned beside the best text. Sampling and the number of
# results are the user's choice.
_HARMLESS = re.compile(
    r"_.*|transformers_version|(pad|bos)_token_id|do_sample|num_return_sequences|output_.*"
    r"|return_dict_in_generate|remove_invalid_values|low_memory|prefill_chunk_size"
    r"|.*(cache|compile|assistant|lookbehind).*|prompt_lookup_num_tokens|max_matching_ngram_size"
)
# Any other setting is refused unless it is off. These are off at 1, and the rest at 0 or empty.
_OFF_AT_ONE = ("encoder_repetition_penalty", "num_beam_groups", "typical_p", "guidance_scale")
GENERATION_KEYS = {
    *(_APPLIED - set(_TOKEN_IDS)),
    *(*_OFF_AT_ONE, "do_sample", "bad_words_ids", "force_words_ids", "begin_suppress_tokens"),
    *("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha", "sequence_bias"),
    *("exponential_decay_length_penalty", "renormalize_logits", "forced_decoder_ids"),
    *("stop_strings", "min_p", "epsilon_cutoff", "eta_cutoff"),
}
"""The settings that an older model keeps in config.json, among the keys of its architecture."""
PUBLISHED_FACTS = (
    *("published", "banned_ids", "end_ids", "decoder_start", "total_lengths", "instructions"),
)
CONTINUES = ("LMHeadModel", "ForCausalLM")
TRANSLATES = ("ForConditionalGeneration", "WithLMHeadModel")


def published_generator(checkpoint: Checkpoint, folder: Path, kinds: tuple[str, ...]) -> TaskState:
    """The state is trained if the architecture's name ends in one of `kinds`."""
    config = checkpoint.config
    if not any(name.endswith(kinds) for name in config.get("architectures") or []):
        return TaskState()
    if (folder / "modules.json").exists():  # an embedder, such as Qwen3-Embedding
        return TaskState()
    general, tasks = _general_settings(config, folder), _task_settings(config)
    theirs = general | tasks.pop("summarization", {})
    banned = _listed(theirs.get("suppress_tokens"))
    if all(len(word) == 1 for word in theirs.get("bad_words_ids") or []):
        ends = _listed(theirs.get("eos_token_id"))
        banned += [token for [token] in theirs.pop("bad_words_ids", []) if token not in ends]
    facts = {
        "published": True,
        "prefix": theirs.get("prefix", "").lstrip(),
        "banned_ids": banned,
        "end_ids": _listed(theirs.get("eos_token_id")),
    }
    if not _has_encoder(config):
        facts["total_lengths"] = {key: theirs[key] for key in _TOTAL_LENGTHS if theirs.get(key)}
    elif "decoder_start_token_id" in theirs:
        facts["decoder_start"] = theirs["decoder_start_token_id"]
    if facts["prefix"]:
        others = [{"prefix": "", "min_new_tokens": 0}, *tasks.values()]
        facts["instructions"] = {
            task["prefix"].strip().lower(): _our_settings(general | task, config)
            for task in others
            if "prefix" in task
        }
    return TaskState(
        facts=facts,
        trained=True,
        settings=_our_settings(theirs, config),
        unsupported=_unsupported(theirs),
    )


def _general_settings(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """As in transformers, a generation_config.json replaces the settings in config.json."""
    if (path := folder / "generation_config.json").exists():
        own = read_json(path)
    else:
        own = {key: config[key] for key in GENERATION_KEYS & config.keys()}
        if own.get("max_length") == 20:  # transformers' default, which old configs spell out
            del own["max_length"]
    shared = {key: config.get(key) for key in (*_TOKEN_IDS, "prefix")}
    return _without_nulls(shared) | _without_nulls(own)


def _task_settings(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's prefix and settings.

    Only T5 1.0 was trained on T5's table of tasks. Flan-T5 and its descendants, which have gated
    layers, copied the table with the config, and follow whatever instruction a text gives.
    """
    tasks = config.get("task_specific_params") or {}
    if "translation_en_to_de" in tasks and config.get("feed_forward_proj", "").startswith("gated"):
        return {}
    return {name: _without_nulls(task) for name, task in tasks.items() if isinstance(task, dict)}


def _our_settings(theirs: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    settings = {ours: theirs[name] for name, ours in _OUR_NAMES.items() if name in theirs}
    if "forced_last_id" in settings:
        settings["forced_last_id"] = min(_listed(settings["forced_last_id"]), default=None)
    settings["decoder"] = "beam" if theirs.get("num_beams", 1) > 1 else "greedy"
    limits = ("max_position_embeddings", "n_positions")
    settings["max_length"] = next((config[key] for key in limits if key in config), 512)
    if _has_encoder(config):
        # transformers counts the decoder's start token in both lengths.
        settings.setdefault("min_length", max(0, theirs.get("min_length", 0) - 1))
        if "max_length" in theirs:
            settings["max_target_length"] = theirs["max_length"] - 1
    if "max_new_tokens" in theirs:
        settings["max_target_length"] = theirs["max_new_tokens"]
    return settings


def _unsupported(theirs: dict[str, Any]) -> dict[str, Any]:
    """The settings that are on and can't be applied, each with the value that turns it off."""
    return {
        key: 1 if key in _OFF_AT_ONE else 0
        for key, value in theirs.items()
        if key not in _APPLIED and not _HARMLESS.fullmatch(key)
        if (value != 1 if key in _OFF_AT_ONE else value)
    }


def _has_encoder(config: dict[str, Any]) -> bool:
    return bool(config.get("is_encoder_decoder", "d_model" in config))


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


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
