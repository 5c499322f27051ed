"""Weight files that aren't safetensors, and folders that can't be read."""

import json
import os
import pickle

import numpy as np
import pytest
from support import invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.models import fingerprints
from nlpkit.engine.models.checkpoints import read_weights, write_weights
from nlpkit.engine.models.pickles import read_paddle_file


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pdparams_in_every_shape(protocol, tmp_path):
    square = np.arange(9, dtype="f4").reshape(3, 3)
    stored = {
        "plain": square,
        "by column": np.asfortranarray(square),
        "named": ("linear_0.w_0", square),
        "bf16": (square.view("u4") >> 16).astype("u2"),
        "big@@.0": square.ravel()[:5],
        "big@@.1": square.ravel()[5:],
        "UnpackBigParamInfor@@": {"big": {"OriginShape": (3, 3), "slices": ["big@@.0", "big@@.1"]}},
        "StructuredToParameterName@@": {"plain": "x"},
    }
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(stored, protocol))
    read = read_paddle_file(tmp_path / "a.pdparams")
    assert sorted(read) == ["bf16", "big", "by column", "named", "plain"]
    assert all(np.array_equal(value, square) for value in read.values())


def test_a_pdparams_with_an_old_config_gives_its_sources_outputs(backend_name, tmp_path):
    source = save_tiny_bert(tmp_path / "source")
    folder = nlpkit.export(source, "paddlenlp", tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    inner = {k: v for k, v in config.items() if k not in ("model_type", "architectures")}
    nested = {
        "init_args": [inner | {"init_class": "BertModel"}],
        "init_class": "BertForPretraining",
    }
    (folder / "config.json").unlink()
    (folder / "model_config.json").write_text(json.dumps(nested))
    weights = pickle.loads((folder / "model_state.pdparams").read_bytes())
    assert weights["encoder.layers.0.linear1.weight"].shape == (32, 48)
    machine = {"backend": backend_name, "precision": "fp32"}
    theirs, ours = (nlpkit.load(own, **machine).embed(["你好"]) for own in (source, folder))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("content", ["code", "objects", "truncated", "noise"])
def test_a_bad_pdparams_is_refused(content, tmp_path):
    class Asks:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (save_tiny_bert(tmp_path) / "model.safetensors").unlink()
    data = {
        "code": pickle.dumps({"a": Asks()}),
        "objects": pickle.dumps({"a": np.array([{}], dtype=object)}),
        "truncated": pickle.dumps({"a": np.ones(99)})[:-200],
        "noise": b"<html>not found</html>",
    }
    (tmp_path / "model_state.pdparams").write_bytes(data[content])
    with pytest.raises(NlpkitError, match=r"never runs a model's code|Can't read the weights"):
        nlpkit.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (["bert_model.ckpt.index", "bert_config.json"], "TensorFlow.*roberta-wwm-ext.*convert"),
        (["params/word_embedding", "ernie_config.json"], "Fluid.*ernie-1.0.*paddle.save"),
    ],
)
def test_older_formats_are_recognised(files, advice, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(NlpkitError, match=advice):
        nlpkit.run("classify", backbone=tmp_path)


def test_random_weights_are_used_only_when_asked_for(tmp_path):
    (save_tiny_bert(tmp_path / "bare") / "model.safetensors").unlink()
    command = ["run", "ernie-pretrain", "--backbone", tmp_path / "bare", "--max-steps", 2]
    assert "--set from_scratch=true" in invoke(*command, "--out", tmp_path / "a").stderr
    assert invoke(*command, "--out", tmp_path / "a", "--set", "from_scratch=true").exit_code == 0


def test_a_config_that_does_not_match_is_refused(tmp_path):
    config = save_tiny_bert(tmp_path) / "config.json"
    config.write_text(
        config.read_text().replace('"intermediate_size": 48', '"intermediate_size": 64')
    )
    with pytest.raises(
        NlpkitError, match=r"intermediate.dense.weight is \[48, 32\], not \[64, 32\]"
    ):
        nlpkit.load(tmp_path)


def test_transposed_and_sliced_weights_are_written_as_they_read(tmp_path):
    square = np.arange(9, dtype="f4").reshape(3, 3)
    weights = {"transposed": square.T, "sliced": square[:, :2], "single": np.array(2, "f4")}
    write_weights(weights, tmp_path / "a.safetensors")
    read = read_weights(tmp_path / "a.safetensors")
    assert {k: v.tolist() for k, v in read.items()} == {k: v.tolist() for k, v in weights.items()}


@pytest.mark.parametrize(
    ("architecture", "file", "first"),
    [
        ("RobertaForTokenClassification", "config.json", 1),
        ("RobertaForTokenClassification", "model_config.json", 0),
        ("RobertaModel", "config.json", 0),
    ],
)
def test_a_chinese_roberta_counts_positions_as_the_paddlenlp_that_trained_it(
    architecture, file, first, tmp_path
):
    own = {"architectures": [architecture], "paddlenlp_version": None, "pad_token_id": 0}
    folder = save_tiny_bert(tmp_path / "roberta", model_type="roberta", **own)
    (folder / "config.json").rename(folder / file)
    weights, name = read_weights(folder / "model.safetensors"), "embeddings.position_embeddings"
    weights[f"{name}.weight"] = np.roll(weights[f"{name}.weight"], -first, axis=0)
    bert = save_tiny_bert(tmp_path / "bert")
    write_weights(weights, bert / "model.safetensors")
    ours, expected = (nlpkit.load(f, precision="fp32").embed("你好") for f in (folder, bert))
    np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_weights_are_hashed_again_only_if_their_file_has_changed(tmp_path, monkeypatch):
    path = save_tiny_bert(tmp_path) / "model.safetensors"
    hashed, digest = [], fingerprints.digest
    monkeypatch.setattr(fingerprints, "digest", lambda paths: hashed.extend(paths) or digest(paths))
    before = fingerprints.fingerprint(tmp_path)  # The file is too new for its times to be trusted.
    monkeypatch.setattr("nlpkit.engine.models.memo._SETTLED_SECONDS", 0)
    assert [fingerprints.fingerprint(tmp_path) for _ in range(3)] == [before] * 3
    assert hashed.count(path) == 2
    times = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprints.differing_files(before, fingerprints.fingerprint(tmp_path)) == path.name
