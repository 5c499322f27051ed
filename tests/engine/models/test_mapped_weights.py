"""A model that is loaded to predict leaves its matrices in their file."""

import os
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import nlpkit
from nlpkit.core.tokens import Tokens
from nlpkit.engine.models.checkpoints import read_weights
from nlpkit.helpers import mapped
from nlpkit.plugins.backends.kernels.vectors import supports
from nlpkit.testing import tiny_model

needs_kernels = pytest.mark.skipif(not supports("int8"), reason="the kernels need AVX2")
TEXTS = ["你好学习", "公司中标金额"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its tables and matrices span several blocks."""
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 30_000)
    sizes = {"hidden_size": 256, "intermediate_size": 1000, "num_hidden_layers": 2}
    return tiny_model(tmp_path / "bert", "bert", **sizes)


def load(folder, backend_name, precision="fp32", **settings):
    return nlpkit.load(folder, backend=backend_name, device="cpu", precision=precision, **settings)


def resident_bytes(path):
    maps = Path("/proc/self/smaps").read_text()
    [kilobytes] = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", maps)
    return 1024 * int(kilobytes)


@needs_kernels
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_predicting_makes_no_fp32_copy(folder, backend_name, file):
    if file.endswith(".bin"):
        torch, old = pytest.importorskip("torch"), folder / "model.safetensors"
        torch.save({k: torch.tensor(v) for k, v in read_weights(old).items()}, folder / file)
        old.unlink()
    load(shutil.copytree(folder, folder.with_name("warm")), backend_name, "int8").embed(TEXTS)
    tracemalloc.start()  # A tensor is made from an array, so the peak would show it.
    model = load(folder, backend_name, "int8")
    model.embed(TEXTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * (folder / file).stat().st_size
    assert resident_bytes(folder / file) == 0
    held = model.task.backbone.weights.data
    assert all(isinstance(held[f"1.{n}.weight"], mapped.StoredWeight) for n in ("qkv", "expand"))


@needs_kernels
def test_the_exact_weights_outlive_packing_and_their_file(folder, backend_name):
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    expected = load(folder, backend_name, kernels=False).embed(TEXTS)
    exact, model = load(folder, backend_name), load(folder, backend_name, "int8")
    vectors, backbone = model.embed(TEXTS), model.task.backbone
    shutil.rmtree(folder)
    np.testing.assert_allclose(exact.embed(TEXTS), expected, atol=1e-4)
    stored = {name.removeprefix("bert."): value for name, value in stored.items()}
    for name, value in backbone.checkpoint().weights.items():
        np.testing.assert_array_equal(value, stored[name])
    np.testing.assert_array_equal(model.embed(TEXTS), vectors)


def test_a_loaded_backbone_follows_its_parameters_and_runs_with_gradients_on(folder, backend_name):
    model = load(folder, backend_name)
    before, backbone = model.embed(TEXTS), model.task.backbone
    ops, tokens = backbone.backend, Tokens.bidirectional([[5, 6, 7]])
    with ops.inference():
        expected = ops.numpy(backbone.forward(tokens))
    np.testing.assert_allclose(ops.numpy(backbone.forward(tokens)), expected, atol=1e-4)
    ops.assign(words := backbone.parameters["words.weight"], -ops.numpy(words))
    assert backbone.weights["head.output.weight"] is words
    assert abs(model.embed(TEXTS) - before).max() > 0.01


@needs_kernels
def test_a_file_that_is_overwritten_in_place_is_refused(folder, backend_name):
    model = load(folder, backend_name)
    model.embed(TEXTS)
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(nlpkit.NlpkitError, match="changed while its model was in use"):
        model.embed(TEXTS)


@given(seed=st.integers(0, 2**32), count=st.integers(1, 3), block_rows=st.integers(1, 9))
def test_rows_of_stacked_and_transposed_parts(seed, count, block_rows):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(size=(3, 7)).astype("f2").T for _ in range(count)]
    weight, whole = mapped.StoredWeight(parts), np.vstack(parts).astype("f4")
    weight.block_rows, rows = block_rows, rng.integers(len(whole), size=(2, 4))
    np.testing.assert_array_equal(weight.take(rows), whole[rows], strict=True)
    np.testing.assert_array_equal(weight[rows.min() : 12], whole[rows.min() : 12], strict=True)
    np.testing.assert_array_equal(weight.read(), whole, strict=True)
