"""Weight files that aren't safetensors, and folders that can't be read."""

import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support import invoke, save_tiny_bert

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.checkpoints import read_weights, write_weights
from nlpkit.engine.files import write_json
from nlpkit.engine.paddle_pickle import read_paddle_file
from nlpkit.plugins.tasks.sentences.folder import recipe_files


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
    ("files", "mend"),
    [
        (["bert_model.ckpt.index", "bert_config.json"], "TensorFlow.*roberta-wwm-ext.*convert"),
        (["params/word_embedding", "ernie_config.json"], "Fluid.*ernie-1.0.*paddle.save"),
    ],
)
def test_older_formats_are_recognised(files, mend, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(NlpkitError, match=mend):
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, with one repository, and an empty cache."""
    stored = tmp_path / "cache" / "models--made--up"
    hub = SimpleNamespace(
        files=save_tiny_bert(tmp_path / "hub", architectures=["BertForMaskedLM"]),
        snapshot=stored / "snapshots" / "c0ffee",
        calls=0,
        most_calls=99,
    )

    def cache(*patterns):
        (stored / "refs").mkdir(parents=True, exist_ok=True)
        (stored / "refs" / "main").write_text("c0ffee")
        for path in (path for pattern in patterns for path in hub.files.glob(pattern)):
            copy = hub.snapshot / path.relative_to(hub.files)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)

    def snapshot_download(repository, revision, allow_patterns):
        hub.calls += 1
        if hub.calls > hub.most_calls:
            raise ConnectionError("no network")
        cache(*allow_patterns)
        return hub.snapshot

    def model_info(repository, revision, timeout):
        snapshot_download(repository, revision, [])
        files = [SimpleNamespace(rfilename=path.name) for path in hub.files.iterdir()]
        return SimpleNamespace(siblings=files)

    hub.cache = cache
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    return hub


TRANSFORMERS_FILES = ("config.json", "vocab.txt", "model.safetensors")


def make_headless(folder, pooling=None):
    save_tiny_bert(folder, architectures=["BertModel"])
    files = recipe_files({"pooling": [pooling], "max_length": 64}, 32) if pooling else {}
    for name, value in files.items():
        write_json(folder / name, value)


def vector(model):
    return nlpkit.load(model, precision="fp32").embed("你好").tolist()


@pytest.mark.parametrize("pooling", [None, "cls"])
def test_a_model_that_another_program_cached_needs_no_network(pooling, hub):
    if pooling:
        make_headless(hub.files, pooling)
    hub.cache("*.*", "*/*.json")
    assert (vector("made/up"), hub.calls) == (vector(hub.files), 0)


@pytest.mark.parametrize("pooling", [None, "cls"])
@pytest.mark.parametrize(
    "cached", [(), ("config.json",), ("config.json", "model.safetensors"), TRANSFORMERS_FILES]
)
def test_what_the_cache_lacks_is_fetched_once(cached, pooling, hub):
    make_headless(hub.files, pooling)
    hub.cache(*cached)
    assert vector("made/up") == vector(hub.files)
    hub.calls = 0
    assert (vector("made/up"), hub.calls) == (vector(hub.files), 0)


@pytest.mark.parametrize("pooling", [None, "cls"])
def test_the_caches_own_listing_says_whether_a_pooling_is_missing(pooling, hub):
    make_headless(hub.files, pooling)
    hub.cache(*TRANSFORMERS_FILES)
    listing = {"files": {path.name: {} for path in hub.files.iterdir()}}
    write_json(hub.snapshot.parents[1] / "trees" / "c0ffee.json", listing)
    assert (vector("made/up"), bool(hub.calls)) == (vector(hub.files), bool(pooling))


def test_a_load_with_no_network_does_not_hide_the_pooling_later(hub, caplog):
    make_headless(hub.files, "cls")
    hub.cache(*TRANSFORMERS_FILES)
    hub.most_calls = 0
    offline = vector("made/up")
    assert "pooling of its own" in caplog.text
    hub.most_calls = 99
    assert vector("made/up") == vector(hub.files) != offline


@pytest.mark.parametrize("calls", [1, 2])
def test_a_download_that_was_stopped_goes_on(calls, hub):
    hub.most_calls = calls
    with pytest.raises(NlpkitError, match="can't be fetched: no network"):
        nlpkit.load("made/up")
    hub.most_calls = 99
    assert vector("made/up") == vector(hub.files)


@pytest.mark.weights
def test_a_downloaded_model_needs_no_network(monkeypatch):
    nlpkit.load("all-MiniLM-L6-v2")
    for name in ("snapshot_download", "model_info"):
        monkeypatch.setattr(f"huggingface_hub.{name}", lambda *_, **__: pytest.fail("It asked."))
    assert nlpkit.load("all-MiniLM-L6-v2").dimension == 384
