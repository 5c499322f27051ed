"""On the CPU kernels, a decoding step's layers are recorded once and then replayed."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from support import make_backend, make_task, tiny_for

from nlpkit.plugins.backbones.transformer import Transformer
from nlpkit.plugins.backends.kernels import replay
from nlpkit.plugins.backends.kernels.launching import Recording
from nlpkit.plugins.backends.kernels.vectors import supports

pytestmark = pytest.mark.skipif(not supports("fp32"), reason="the kernels need AVX2")

ROWS = [("加微信领红包" * 3, "加微信"), ("你好", "你好学习"), ("公司中标", "金额")]


def scores_by_step(task):
    """The cache grows on the way, rows change places, and then most of them leave."""
    ops, rng = task.backend, np.random.default_rng(0)
    with ops.inference():
        step = task.step(task.tokenizer.encode([source for source, _ in ROWS]), [99] * 3)
        found, rows = [ops.numpy(step.start())], 3
        for n in range(70):
            if kept := {5: [2, 0, 1], 10: [0, 0, 1, 2], 60: [3]}.get(n):
                step.select(np.array(kept))
                rows = len(kept)
            found.append(ops.numpy(step.advance(rng.integers(5, 40, (rows, 1)))))
    return np.concatenate(found)


@pytest.fixture
def counts(monkeypatch):
    counts, original = Counter(), Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda own: [counts.update(["replay"]), original(own)])
    return counts


@pytest.mark.parametrize("model_type", ["bert", "mt5", "pegasus", "llama", "qwen3"])
def test_a_replay_gives_the_same_bits(model_type, backend_name, counts, tmp_path):
    folder = tiny_for(tmp_path, model_type, ROWS)
    task = make_task("pegasus", folder, make_backend(backend_name), rows=ROWS)
    with patch.object(replay, "_MOST_ROWS", 0):
        expected = scores_by_step(task)
    assert not counts
    np.testing.assert_array_equal(scores_by_step(task), expected)
    assert counts["replay"] > 50


def test_layers_with_the_frameworks_operations_are_not_replayed(backend_name, counts, tmp_path):
    ops = make_backend(backend_name)
    task = make_task("pegasus", tiny_for(tmp_path, "llama", ROWS), ops, rows=ROWS)
    expected, add_linear = scores_by_step(task), ops.add_linear
    counts.clear()
    ops.add_linear = lambda residual, *rest: add_linear(residual * 1, *rest)
    np.testing.assert_array_equal(scores_by_step(task), expected)
    assert not counts


def test_a_cache_may_be_made_outside_inference(backend_name, tmp_path):
    task = make_task("pegasus", tiny_for(tmp_path, "llama", ROWS), make_backend(backend_name))
    expected, cache = scores_by_step(task), task.backbone.cache(len(ROWS))
    task.backbone.cache = lambda _: cache
    np.testing.assert_allclose(scores_by_step(task), expected, atol=1e-4)


def test_a_subclasss_override_runs_at_every_step(backend_name, counts, tmp_path):
    task = make_task("pegasus", tiny_for(tmp_path, "llama", ROWS), make_backend(backend_name))

    class Watching(type(task.backbone)):
        def norm(self, name, x):
            counts.update([name])
            return Transformer.norm(self, name, x)

    task.backbone.__class__ = Watching
    scores_by_step(task)
    assert counts["0.attention_norm"] == 71
