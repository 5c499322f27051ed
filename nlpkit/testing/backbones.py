"""The conformance check for backbones."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nlpkit.core.backbone import Backbone, Changes
from nlpkit.core.registry import registry
from nlpkit.core.tokens import Array, Tokens
from nlpkit.engine.models.checkpoints import read_checkpoint
from nlpkit.plugins.tasks.generation.layouts import PrefixLayout
from nlpkit.testing.expecting import (
    backend_names,
    exact_backend,
    expect,
    expect_alike,
    expect_all_trained,
)
from nlpkit.testing.tiny import tiny_model

_LAYOUT = PrefixLayout(segment=0)
_SOURCES = [[2, 9, 20, 31, 8, 3], [2, 11, 3]]
_TARGETS = [[0, 12, 13, 14], [0, 15, 16, 17]]


def check_backbone(
    model_type: str, *, backends: Sequence[str] | None = None, device: str = "cpu", **config: Any
) -> None:
    """`config` has small sizes, as the backbone's config.json would."""
    kind: type[Backbone] = registry().load("backbone", model_type)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = read_checkpoint(tiny_model(scratch, model_type, **config))
    results = []
    for name in backend_names(backends):
        backbone = kind(checkpoint, exact_backend(name, device), Changes(dropout=0.0))
        tokens = _pairs(backbone, _TARGETS)
        results.append(whole := _logits(backbone, tokens))
        alone = [_logits(backbone, tokens.rows(n, n + 1)) for n in range(len(_SOURCES))]
        expect_alike(whole, np.vstack(alone), "a sequence has the same states in a batch as alone")
        wanted = np.array([len(tokens.ids) - 1, 7, 0])
        expect_alike(
            _logits(backbone, tokens, wanted=wanted), whole[wanted], "`wanted` picks states"
        )
        changed = replace(tokens, ids=np.where(tokens.ids == 14, 25, tokens.ids))
        same = np.isclose(_logits(backbone, changed), whole, atol=1e-5).all(axis=1)
        expect((same == (tokens.ids != 14)).all(), "a token sees only what its reach allows")
        _check_cache(backbone, whole[tokens.levels > 0])

        reloaded = kind(backbone.checkpoint(), backbone.backend, Changes())
        expect_alike(_logits(reloaded, tokens), whole, "its checkpoint loads to the same model")
        order = np.arange(backbone.vocabulary_size)
        order[[9, 20]] = order[[20, 9]]
        moved = kind(checkpoint, backbone.backend, Changes(origins=order[:, None].tolist()))
        after = _logits(moved, replace(tokens, ids=order[tokens.ids]))[:, order]
        expect_alike(after, whole, "embeddings follow their tokens to a new vocabulary")
        _check_gradients(backbone, tokens)
    expect_alike(results[1:], results[:-1], "the backends agree")


def _pairs(backbone: Backbone, targets: list[list[int]]) -> Tokens:
    source = Tokens.bidirectional(_SOURCES)
    firsts = source.lengths * (backbone.decoder_start is None)
    return Tokens.join(source, _LAYOUT.target_flow(targets, firsts))


def _logits(backbone: Backbone, tokens: Tokens, cache: Any = None, wanted: Any = None) -> Array:
    with backbone.backend.inference():
        return backbone.backend.numpy(backbone.logits(backbone.forward(tokens, cache, wanted)))


def _check_cache(backbone: Backbone, expected: Array) -> None:
    """Start with one target token, swap and repeat the rows, then feed the rest one at a time."""
    cache, rows = backbone.cache(len(_SOURCES)), np.array([1, 0, 0])
    tokens = _pairs(backbone, [target[:1] for target in _TARGETS])
    found = [_logits(backbone, tokens, cache)[tokens.levels > 0][rows]]
    cache.lengths = tokens.positions[tokens.levels > 0] + 1
    cache.select(rows)
    for column in np.array(_TARGETS)[rows, 1:].T:
        tokens = _LAYOUT.target_flow(column[:, None].tolist(), cache.lengths)
        found.append(_logits(backbone, tokens, cache))
        cache.lengths = cache.lengths + 1
    expected = expected.reshape(len(_SOURCES), len(found), -1)[rows]
    expect_alike(np.stack(found, axis=1), expected, "cached steps equal one uncached pass")


def _check_gradients(backbone: Backbone, tokens: Tokens) -> None:
    ops, parameters = backbone.backend, backbone.parameters
    optimizer = ops.optimizer([(list(parameters.values()), 0.0)], clip=0)
    with ops.training(0):
        logits = backbone.logits(backbone.forward(tokens))
        optimizer.backward(ops.sum(ops.cross_entropy(logits, tokens.ids[::-1].copy())))
    with expect_all_trained(ops, parameters):
        optimizer.step(0.01)
