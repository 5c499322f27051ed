"""Positions that act inside attention: rotary ones, and buckets for a relative bias."""

import math
from typing import Any

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from nlpkit.core.backend import Rotary
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import describe
from nlpkit.core.tokens import Array

_SCALINGS = ("default", "linear", "llama3", "yarn")


class _RopeParameters(BaseModel):
    model_config = ConfigDict(extra="ignore")

    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat
    partial_rotary_factor: float = 1.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveFloat
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0
    mscale_all_dim: float = 0


def rotary(
    parameters: dict[str, Any], head_width: int, max_positions: int, interleaved: bool = False
) -> Rotary:
    """Rotary positions (Su et al., 2021), from what transformers calls `rope_parameters`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    try:
        rope = _RopeParameters.model_validate(
            {"original_max_position_embeddings": max_positions} | given
        )
    except ValidationError as error:
        raise NlpkitError(
            f"The model's rotary positions can't be used: {describe(error)}"
        ) from error
    if rope.kind not in _SCALINGS or rope.partial_rotary_factor != 1 or head_width % 2:
        what = "on part of a head" if rope.kind in _SCALINGS else f"with {rope.kind!r} scaling"
        raise NlpkitError(
            f"nlpkit doesn't run rotary positions {what}. Its scalings are {', '.join(_SCALINGS)}. "
            "Name the model through a bridge: transformers:MODEL, on torch."
        )
    pairs = np.arange(head_width // 2)
    # Rounded as transformers rounds them, since a far position multiplies the difference.
    frequencies = 1 / (rope.rope_theta ** (2 * pairs / head_width)).astype(np.float32)
    trained, slowed, gain = rope.original_max_position_embeddings, np.zeros(len(pairs)), 1.0
    if rope.kind == "linear":
        slowed += 1
    elif rope.kind == "llama3":
        # A pair that turned few times within the trained length is slowed, and a quick one isn't.
        turns = trained * frequencies / math.tau
        slowed = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (1, 0))
    elif rope.kind == "yarn":  # Peng et al., 2023: the same, on a ramp over the pairs' numbers
        if "factor" not in given:
            rope.factor = max_positions / trained
        first, last = (
            head_width / 2 * math.log(trained / math.tau / turns, rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if rope.truncate else (first, last)
        first, last = max(first, 0), min(last, head_width - 1)
        slowed = np.clip((pairs - first) / ((last - first) or 0.001), 0, 1)
        gain = rope.attention_factor or _yarn_gain(rope)
    scaled = frequencies * (1 - slowed + slowed / rope.factor)
    return Rotary(scaled.astype(np.float32), gain, interleaved)


def _yarn_gain(rope: _RopeParameters) -> float:
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def relative_buckets(offsets: Array, buckets: int, farthest: int, both_ways: bool) -> Array:
    """T5's: half the buckets are exact distances, and the rest grow logarithmically."""
    count = buckets // (1 + both_ways)
    distance, exact = abs(offsets) if both_ways else np.maximum(-offsets, 0), count // 2
    # In float32, as distances such as 16 and 32 lie right on a bucket's edge.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / exact)
    growth /= np.float32(np.log(farthest / exact))
    far = np.minimum(exact + (growth * (count - exact)).astype(np.int64), count - 1)
    later = count * (both_ways & (offsets > 0))
    return np.asarray(np.where(distance < exact, distance, far) + later)
