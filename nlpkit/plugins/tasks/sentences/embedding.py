"""From texts to vectors: prompts, length limits, windows and pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.task import EmbeddingTask, Export, TaskState
from nlpkit.core.tokens import Array
from nlpkit.helpers.similarity import Similarity, unit_rows
from nlpkit.plugins.tasks.encoding import Framed
from nlpkit.plugins.tasks.sentences.folder import (
    ROLE_LENGTHS,
    ROLES,
    card_prompts,
    read_recipe,
    recipe_files,
)
from nlpkit.plugins.tasks.sentences.pooling import pool
from nlpkit.plugins.tasks.windows import WindowedTask, Windows, WindowSettings

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_DENSE = ("weight", "bias")
_STRIDE = 0.75
"""The furthest that a passage starts after the one before it, as a share of its length."""
_SPARE_TOKENS = 3
"""A passage that starts within a word may take more tokens alone than it did in its text."""


class EmbeddingSettings(WindowSettings):
    pooling: Literal["mean", "cls", "max"] | None = Field(
        None, description="How token states become one vector. Default: the model's, or mean"
    )
    normalize: bool | None = Field(
        None, description="Scale vectors to length 1. Default: as the model does"
    )
    similarity: Similarity | None = Field(
        None, description="How two vectors are scored. Default: the model's, or cosine"
    )
    prompt: str | None = Field(None, description="Text put before every input")
    prompt_name: str | None = Field(None, description="One of the model's own prompts")
    query_prompt: str | None = Field(None, description="Text put before every query")
    document_prompt: str | None = Field(None, description="Text put before every document")


class Embedder(WindowedTask, EmbeddingTask):
    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        facts = read_recipe(folder)
        if not any(facts.get("prompts", {}).values()):
            facts |= card_prompts(folder, checkpoint.config.get("vocab_size"))
        dense = tuple(own["path"] for own in facts.get("dense", ()))
        return TaskState(facts=facts, trained=True, weight_folders=dense)

    def build(self) -> None:
        settings, facts = self.settings, self.facts
        # As facts, these outlast the settings when the run becomes another's backbone.
        facts["pooling"] = (
            [settings.pooling] if settings.pooling else facts.get("pooling", ["mean"])
        )
        by_role = {role: f"{role}_prompt" for role in ROLES}
        if settings.prompt is not None or settings.prompt_name:
            for name in by_role.values():
                facts.pop(name, None)
        prompts = ("prompt", "prompt_name", *by_role.values())
        for name in ("normalize", "similarity", "max_length", *prompts):
            if getattr(settings, name) is not None:
                facts[name] = getattr(settings, name)
        for name in ROLE_LENGTHS if settings.max_length else ():
            facts.pop(name, None)
        self.similarity = facts.get("similarity", "cosine")
        self.role_prompts = {role: facts[name] for role, name in by_role.items() if name in facts}
        self.width = self.backbone.width * len(facts["pooling"])
        for own in facts.get("dense", ()):
            self._add_dense(own["path"], own["config"])
        self.dimension = min(facts.get("truncate_dim") or self.width, self.width)

    def _add_dense(self, path: str, config: dict[str, Any]) -> None:
        if config["in_features"] != self.width:
            raise NlpkitError(
                f"The module {path} takes {config['in_features']} numbers, and the pooling gives "
                f"{self.width}. Leave the pooling as the model has it."
            )
        shape = (config["out_features"], self.width)
        self.add_parameter(f"{path}.linear.weight", np.zeros(shape))
        if config["bias"]:
            self.add_parameter(f"{path}.linear.bias", np.zeros(shape[0]))
        self.width = shape[0]

    def export(self, peer: str) -> Export:
        checkpoint = self.backbone.export("", peer)
        facts = self.facts | {"max_length": self.max_length}
        dense = {
            f"{n}_Dense/model.safetensors": {
                name.partition(".")[2]: self.backend.numpy(value)
                for name, value in self.parameters.items()
                if name.startswith(f"{own['path']}.")
            }
            for n, own in enumerate(self.facts.get("dense", ()), 2)
        }
        return Export(checkpoint, recipe_files(facts, self.backbone.width), weight_files=dense)

    def embed(self, texts: Sequence[str], batch_size: int, role: str | None = None) -> Array:
        def start(part: Sequence[str]) -> Callable[[], Array]:
            return self.start_vectors(self.text_windows(part, role), batch_size)

        return np.concatenate(list(self.overlapped(texts, start)))

    def characters_embedded(
        self, texts: Sequence[str], role: str | None = None
    ) -> list[int | None]:
        if not self.cuts:
            return [None] * len(texts)
        rows, prompt = [(text,) for text in self._prompted(texts, role)], self._prompt(role)
        counts = self.characters_framed(rows, self._limit(role))
        return [None if count is None else max(0, count - len(prompt)) for count in counts]

    def passages(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """Passages overlap, so that a sentence on the border between two is whole in one."""
        spans, limit = super().passages(texts), self._limit("document")
        prompted = [(text,) for text in self._prompted(texts, "document")]
        prompt = len(self.tokenizer.encode(self._prompted([""], "document"))[0])
        room = max(self.room(limit=limit) - prompt - _SPARE_TOKENS, self.room(limit=limit) // 2)
        for n, count in enumerate(self.characters_framed(prompted, limit)):
            if count is not None and len(offsets := self.tokenizer.offsets(texts[n])) > room:
                last = len(offsets) - room
                starts = np.linspace(0, last, 1 + math.ceil(last / (room * _STRIDE))).astype(int)
                spans[n] = [(offsets[s][0], offsets[s + room - 1][1]) for s in starts]
        return spans

    def start_vectors(self, texts: Sequence[Windows], batch_size: int) -> Callable[[], Array]:
        read = self.backend.read_later
        means = self.start_means(texts, batch_size, lambda batch: read(self.pooled(batch)))

        def vectors() -> Array:
            found = np.stack(means())
            return (unit_rows(found) if self.facts.get("normalize") else found)[:, : self.dimension]

        return vectors

    def text_windows(self, texts: Sequence[str], role: str | None) -> list[Windows]:
        encode, limit = self.tokenizer.encode, self._limit(role)
        prompt = encode(self._prompted([""], role))[0] if self._prompt(role) else []
        found = [
            self.windows(ids, None, limit, _shared_start(prompt, ids))
            for ids in encode(self._prompted(texts, role))
        ]
        if not prompt or self.facts.get("pools_prompt", True):
            return found
        unpooled = len(self.opening) + len(prompt)
        return [tuple(replace(window, unpooled=unpooled) for window in own) for own in found]

    def pooled(self, batch: Sequence[Framed]) -> Tensor:
        tokens, modes = self.tokens(batch), self.facts["pooling"]
        skip = np.array([window.unpooled for window in batch])
        if modes == ["cls"] and not skip.any():
            vectors = self.backbone.forward(tokens, wanted=tokens.starts)
        else:
            vectors = pool(self.backend, self.backbone.forward(tokens), tokens, modes, skip)
        for own in self.facts.get("dense", ()):
            weight, bias = (self.parameters.get(f"{own['path']}.linear.{n}") for n in _DENSE)
            vectors = self.backend.linear(vectors, weight, bias, own["activation"])
            vectors = self.backend.float32(vectors)
        return vectors

    def _limit(self, role: str | None) -> int:
        own = self.facts.get(f"{role}_length")
        return min(int(own), self.backbone.max_positions) if own else self.max_length

    def _prompt(self, role: str | None) -> str:
        if role and role not in _PROMPT_NAMES:
            raise unknown_name("role", role, _PROMPT_NAMES)
        if role and role in self.role_prompts:
            return self.role_prompts[role]
        if "prompt" in self.facts:
            return str(self.facts["prompt"])
        prompts = self.facts.get("prompts", {})
        if (asked := self.facts.get("prompt_name")) and asked not in prompts:
            raise unknown_name("prompt_name", asked, prompts)
        names = (asked, *_PROMPT_NAMES.get(role or "", ()), self.facts.get("default_prompt"))
        return next((prompts[name] for name in names if name in prompts), "")

    def _prompted(self, texts: Sequence[str], role: str | None) -> list[str]:
        prompt = self._prompt(role)
        prompted = [prompt + text for text in texts]
        return [text.lower() for text in prompted] if self.facts.get("lower_case") else prompted


def _shared_start(prompt: Sequence[int], ids: Sequence[int]) -> int:
    """A prompt's last token may merge with the text's first, as a trailing space does."""
    return next((n for n, token in enumerate(prompt) if ids[n : n + 1] != [token]), len(prompt))
