"""Decide whether a command is the same as the one that began an unfinished run.

A run records its settings, and which of them were defaults. Resuming uses the recorded defaults,
so that a run ends as it began even if nlpkit's own have changed since.
"""

import hashlib
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.splits import row_texts
from nlpkit.engine.models.fingerprints import differing_files, fingerprint
from nlpkit.engine.models.run_folder import RunFolder, with_current_decoder
from nlpkit.engine.models.vocabulary import WRITING, tokenizer_model, unknown_characters
from nlpkit.engine.settings import flatten
from nlpkit.engine.training.plans import Plan

# A run may resume with these changed.
FREE_TO_CHANGE = ("save_steps", "save_minutes", "accumulate", "predict_batch_size")
# Version 0.1.0 didn't have these settings, and behaved as these values do.
_IMPLIED_BY_0_1 = {"long_texts": "cut", "problem": "single-label"}
# It also read labels that are now refused until this setting is given, so that may be added.
_ADDED_ON_RESUMING = ("label_order",)


def run_identity(plan: Plan) -> dict[str, Any]:
    """The settings that decide a run's result, and its data's hashes."""
    settings = flatten([*plan.choices.all_settings(), plan.recipe])
    settings = {key: value for key, value in settings.items() if key not in FREE_TO_CHANGE}
    own = plan.choices.task_settings
    for name in (name for name, field in type(own).model_fields.items() if field.exclude):
        settings[f"{name} data"] = hashlib.sha256(repr(getattr(own, name)).encode()).hexdigest()
    settings["backbone"] = plan.stored.lasting_name
    return dict(json.loads(json.dumps({"task": plan.task, **settings, **plan.splits.digests()})))


def _fingerprints(plan: Plan, tokenizer: str | None) -> dict[str, dict[str, str]]:
    """The fingerprints of the backbone and of any model given as --tokenizer, by setting."""
    stored, has_weights, found = plan.stored, not plan.recipe.from_scratch, {}
    if tokenizer and not registry().has("tokenizer", tokenizer):
        found["tokenizer"] = fingerprint(tokenizer_model(tokenizer).folder, weights=False)
    if has_weights and not stored.run:
        stored.read(plan.choices.task)  # This fetches the weights, and keeps them for training.
    found["backbone"] = fingerprint(stored.folder, has_weights)
    if bridge := stored.config.get("bridge"):
        found["backbone"]["bridge"] = bridge
    return found


def refuse_changed_models(run: Path, plan: Plan, tokenizer: str | None) -> None:
    """Refuse to reuse a finished run whose backbone or tokenizer files have changed since."""
    earlier = RunFolder(run).description().get("fingerprints", {})
    for role, now in _fingerprints(plan, tokenizer).items():
        if files := differing_files(earlier.get(role, now), now):
            raise NlpkitError(
                f"The {role} has changed in {files} since {run} was trained from it. "
                "Choose another --out."
            )
    plan.stored.forget_weights()


@dataclass(frozen=True)
class Identity:
    values: dict[str, Any]
    fingerprints: dict[str, dict[str, str]]
    """For the values that name models, which are compared by content and not by name."""
    given: frozenset[str]
    """The settings that the user chose."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        fingerprints = _fingerprints(plan, plan.recipe.tokenizer)
        return cls(run_identity(plan), fingerprints, frozenset(plan.given))

    def record(self, resolved: dict[str, Any] | None = None) -> dict[str, Any]:
        """What unfinished.json holds. `resolved` has the defaults that were worked out later."""
        defaults = [key for key in self.values if key not in self.given and _is_setting(key)]
        others = {"defaults": defaults, "fingerprints": self.fingerprints}
        return self.values | (resolved or {}) | others

    def differences(self, record: dict[str, Any]) -> list[str]:
        """Why this command doesn't resume the recorded run, in words. Empty if it does."""
        record, found = _upgraded(record), []
        free, chosen = self._left_to(record), self.given.difference(_ADDED_ON_RESUMING)
        for key, value in self.values.items():
            earlier = record["fingerprints"].get(key)
            is_new = key not in record and key != "task"
            if earlier and key in self.fingerprints:
                if files := differing_files(earlier, self.fingerprints[key]):
                    found.append(f"{key} (it was {record[key]}, and these differ: {files})")
            elif key in free or (is_new and key.removesuffix(" data") not in chosen):
                continue
            elif record.get(key) != value:
                was = "" if key.endswith(" data") else f" (it was {record.get(key)!r:.200})"
                found.append(key + was)
        return found

    def earlier_defaults(self, record: dict[str, Any]) -> dict[str, Any]:
        """The settings that this command leaves open, and that the recorded run had otherwise."""
        record = _upgraded(record)
        return {
            key: record[key] for key in self._left_to(record) if record[key] != self.values[key]
        }

    def _left_to(self, record: dict[str, Any]) -> set[str]:
        shared = set(record["defaults"]) & record.keys() & self.values.keys()
        return shared - self.given - {"backbone"}


def _is_setting(key: str) -> bool:
    return key != "task" and not key.endswith(" data")


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 recorded only the values, and knew a model by its name."""
    record = with_current_decoder(record)
    if "defaults" in record:
        return record
    return _IMPLIED_BY_0_1 | record | {"defaults": list(_IMPLIED_BY_0_1), "fingerprints": {}}


def default_tokenizer_of_0_1(plan: Plan) -> str:
    """The tokenizer that 0.1.0 chose by default. Its unfinished runs didn't record the choice."""
    task = plan.choices.task
    name = task.default_tokenizer(plan.stored.family)
    if name not in ("pretrained", "extended", "verbatim"):
        return name
    sample = islice(row_texts(task, plan.rows), 2000)
    share = unknown_characters(plan.stored.tokenizer(), sample)[1]
    most = 0.02 if task.needs in WRITING else 0.15
    return "lossless" if share > most else "pretrained"
